/* The proposer's messaging, for one ballot. It keeps calling each participant's control listener
 * until that answers. On each new connection it sends the Prepare, and the proposal if there is one
 * by then. It records the responses, and decides nothing.
 *
 * The proposer connects to its own listener too, so that it votes as any other member does. */
#include "membership/quorum.h"

#include <stdlib.h>

#include "base/heap.h"
#include "base/message.h"
#include "membership/membership.h"

#define CALL_INTERVAL (200 * MILLISECOND)
#define RESETS_MAX 16

static int64_t now_of(const struct quorum *quorum)
{
    return loop_now(quorum->membership->loop);
}

static void send_to(struct participant *participant, Verbena__PaxosMessage__KindCase kind,
                    const void *body)
{
    Verbena__PaxosMessage message = VERBENA__PAXOS_MESSAGE__INIT;
    message.kind_case = kind;
    message.prepare = (void *)body; /* every case is a pointer in one union */
    if (participant->connection)
        connection_send(participant->connection, &message.base);
}

/* The proposer's own acceptor comes last. If it alone had accepted a proposal and then died, its
 * liveness page would show the ballot, but no survivor could tell what was proposed. */
void quorum_send(struct quorum *quorum, Verbena__PaxosMessage__KindCase kind, const void *body)
{
    struct participant *self = &quorum->members[quorum->rank];
    list_for_each (participant, &quorum->everyone, struct participant, node)
        if (participant != self)
            send_to(participant, kind, body);
    send_to(self, kind, body);
}

void quorum_tell_decision(struct participant *participant)
{
    if (participant_answers(participant) && !participant->was_told)
        send_to(participant, VERBENA__PAXOS_MESSAGE__KIND_DECIDED, participant->quorum->proposal);
    participant->was_told = participant_answers(participant);
}

static vb_status call(struct participant *participant);

void quorum_announce(struct quorum *quorum)
{
    quorum->announces = true;
    quorum_send(quorum, VERBENA__PAXOS_MESSAGE__KIND_DECIDED, quorum->membership->latest);
    list_for_each (participant, &quorum->everyone, struct participant, node) {
        bool is_taken_in = participant->rank < 0 &&
                           generation_find(quorum->membership->latest, participant->info->id) >= 0;
        if (is_taken_in && !participant->connection)
            call(participant);
        else if (!is_taken_in && (!participant_answers(participant) || participant->gone))
            connection_close(&participant->connection);
    }
}

/* ---- Participants ---- */

static void add_participant(struct quorum *quorum, struct participant *participant,
                            Verbena__MemberInfo *info, int rank)
{
    *participant = (struct participant){
        .quorum = quorum, .info = info, .rank = rank, .first_call = now_of(quorum)};
    list_append(&quorum->everyone, &participant->node);
}

static void add_joiner(struct quorum *quorum, const Verbena__MemberInfo *info)
{
    list_for_each (other, &quorum->everyone, struct participant, node)
        if (other->info->id == info->id)
            return;
    struct participant *participant = heap_calloc(1, sizeof *participant);
    Verbena__MemberInfo *copy =
        participant && member_info_is_sound(info) ? message_copy(info) : NULL;
    if (copy)
        add_participant(quorum, participant, copy, -1);
    else
        free(participant);
}

/* ---- Responses ---- */

static void take_vote(struct quorum *quorum, const Verbena__Vote *vote)
{
    struct participant *member = &quorum->members[vote->rank];
    member->promised = MAX(member->promised, vote->promised);
    member->accepted = MAX(member->accepted, vote->accepted);
    quorum->ran |= vote->ran;
    member->gone |= vote->by_proxy;
    member->superseded |= vote->superseded;
    if (vote->promised > quorum->ballot)
        quorum->rival = MAX(quorum->rival, vote->promised);
}

/* Keeps the value that was accepted under the best ballot, which Paxos must propose again. */
static void take_earlier_value(struct quorum *quorum, uint32_t ballot,
                               const Verbena__Generation *value)
{
    Verbena__Generation *copy =
        ballot > quorum->earlier_ballot && generation_is_sound(value) ? message_copy(value) : NULL;
    if (!copy)
        return;
    message_free(&quorum->earlier);
    quorum->earlier = copy;
    quorum->earlier_ballot = ballot;
}

static void on_response(struct connection *connection, const void *message)
{
    const Verbena__Response *response = message;
    struct participant *participant = connection->owner;
    struct quorum *quorum = participant->quorum;
    membership_review_soon(quorum->membership);
    if (response->later) {
        participant->has_heard = quorum->is_chosen && participant->rank < 0;
        if (!participant->has_heard && generation_is_sound(response->later))
            membership_learn(quorum->membership, response->later);
        return;
    }
    if (participant->status != response->status)
        participant->status_since = now_of(quorum);
    participant->reach = REACH_ANSWERS;
    participant->resets = 0;
    participant->status = response->status;
    quorum->saw_failure |= response->saw_failure;
    quorum->excused |= response->excused;
    /* The member that called for this vote may have heard of a joiner before the proposer has.
     * Without that joiner, the new generation would change nothing. */
    if (response->joiner && quorum->membership->rendezvous)
        add_joiner(quorum, response->joiner);
    for (size_t i = 0; i < response->n_votes; i++) {
        const Verbena__Vote *vote = response->votes[i];
        if (vote->rank >= quorum->generation->n_members)
            continue;
        take_vote(quorum, vote);
        if (!vote->by_proxy)
            take_earlier_value(quorum, vote->accepted, response->accepted);
    }
}

static void start_afresh(struct participant *participant)
{
    participant->reach = REACH_UNKNOWN;
    participant->first_call = participant->next_call = now_of(participant->quorum);
}

/* A participant that was answering is called again at once, and is given up only if that call fails
 * too. `silent` means that nothing came from its host, so that this is no refusal. */
static void hang_up(struct participant *participant, bool silent)
{
    connection_close(&participant->connection);
    participant->was_told = false;
    participant->next_call = now_of(participant->quorum) + CALL_INTERVAL;
    if (silent)
        participant->reach = REACH_NO_PATH;
    else if (participant_answers(participant))
        start_afresh(participant);
    else if (participant->reach == REACH_REFUSED || participant->reach == REACH_EXITED)
        participant->reach = REACH_EXITED;
    else
        participant->reach = REACH_REFUSED;
}

/* If a reset came from the participant's death, the next call is refused. */
static void on_broken(struct connection *connection)
{
    struct participant *participant = connection->owner;
    bool was_reset = connection_was_reset(connection) && participant->resets++ < RESETS_MAX;
    if (was_reset && !participant_answers(participant))
        connection_close(&participant->connection);
    else
        hang_up(participant,
                !participant_answers(participant) && connection_found_no_path(connection));
    if (was_reset && participant->quorum->announces)
        call(participant);
    membership_review_soon(participant->quorum->membership);
}

/* ---- Calling ---- */

/* An error is this rank's own, and says nothing of the participant. */
static vb_status call(struct participant *participant)
{
    static const struct connection_handler handler = {
        &verbena__response__descriptor, CONNECTION_MESSAGE_MAX, on_response, on_broken};
    struct quorum *quorum = participant->quorum;
    struct membership *membership = quorum->membership;
    struct address address =
        member_info_reach(membership->info, participant->info, (int)participant->info->control_port,
                          &membership->roster->store_host);
    vb_status status =
        connection_call(membership->loop, &address, membership->settings->token, SERVICE_CONTROL,
                        &handler, participant, &participant->connection);
    if (status != VB_OK) {
        hang_up(participant, true);
        return status == VB_ERR_PEER ? VB_OK : status;
    }
    Verbena__ControlHello hello = VERBENA__CONTROL_HELLO__INIT;
    hello.purpose_case = VERBENA__CONTROL_HELLO__PURPOSE_VOTE;
    hello.vote = true;
    connection_send(participant->connection, &hello.base);

    Verbena__Failure cause;
    Verbena__Prepare prepare = VERBENA__PREPARE__INIT;
    prepare.generation = quorum->generation;
    prepare.ballot = quorum->ballot;
    prepare.callee = participant->info->id;
    if (membership->change.after_failure) {
        cause = control_root_cause(membership->control);
        cause.origin = -1;
        prepare.cause = &cause;
    }
    send_to(participant, VERBENA__PAXOS_MESSAGE__KIND_PREPARE, &prepare);
    if (quorum->announces)
        send_to(participant, VERBENA__PAXOS_MESSAGE__KIND_DECIDED, membership->latest);
    else if (quorum->proposal && !settings_use_etcd(membership->settings))
        send_to(participant, VERBENA__PAXOS_MESSAGE__KIND_PROPOSE, quorum->proposal);
    return VB_OK;
}

vb_status quorum_keep_connected(struct quorum *quorum)
{
    int64_t now = now_of(quorum);
    const Verbena__Queue *queue = rendezvous_client_queue(quorum->membership->rendezvous);
    for (size_t i = 0; queue && i < queue->n_joiners; i++)
        add_joiner(quorum, queue->joiners[i]);
    list_for_each (participant, &quorum->everyone, struct participant, node)
        if (!participant->connection && !participant->gone && now >= participant->next_call)
            TRY(call(participant));
    return VB_OK;
}

void quorum_call_again(struct quorum *quorum)
{
    list_for_each (participant, &quorum->everyone, struct participant, node) {
        if (participant_answers(participant))
            continue;
        connection_close(&participant->connection);
        start_afresh(participant);
    }
}

void quorum_beat(struct quorum *quorum)
{
    if (!quorum)
        return;
    list_for_each (participant, &quorum->everyone, struct participant, node) {
        if (!participant->connection)
            continue;
        if (connection_is_silent(participant->connection,
                                 quorum->membership->settings->heartbeat_timeout_ms))
            hang_up(participant, true);
        else
            connection_send(participant->connection, NULL);
    }
}

vb_status quorum_open(struct membership *membership, uint32_t ballot, struct quorum **quorum)
{
    const Verbena__Generation *latest = membership->latest;
    struct quorum *made = *quorum = heap_calloc(1, sizeof *made);
    if (!made)
        return VB_ERR_NOMEM;
    *made = (struct quorum){.membership = membership,
                            .generation = message_copy(latest),
                            .rank = generation_find(latest, membership->id),
                            .ballot = ballot,
                            .members = heap_calloc(latest->n_members, sizeof(struct participant))};
    list_init(&made->everyone);
    if (!made->generation || !made->members) {
        quorum_close(quorum);
        return VB_ERR_NOMEM;
    }
    for (int rank = 0; rank < (int)latest->n_members; rank++)
        add_participant(made, &made->members[rank], made->generation->members[rank], rank);
    return VB_OK;
}

void quorum_close(struct quorum **quorum)
{
    struct quorum *old = *quorum;
    if (!old)
        return;
    *quorum = NULL;
    list_for_each (participant, &old->everyone, struct participant, node) {
        connection_close(&participant->connection);
        if (participant->rank < 0) {
            message_free(&participant->info);
            free(participant);
        }
    }
    free(old->members);
    message_free(&old->generation);
    message_free(&old->proposal);
    message_free(&old->earlier);
    free(old);
}
