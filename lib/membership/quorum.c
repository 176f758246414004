/* The convener's clerk, for one ballot. It calls every door until that answers, repeats to each
 * what has been moved so far, and records the responses. It decides nothing. The convener calls its
 * own door too, so that it votes as any member does. */
#include "membership/quorum.h"

#include <stdlib.h>

#include "base/heap.h"
#include "base/message.h"
#include "control/heartbeat.h"
#include "membership/rendezvous_client.h"

#define CALL_INTERVAL (200 * MILLISECOND)

static void tell(struct attendee *attendee, Verbena__PaxosMessage__KindCase kind, const void *body)
{
    Verbena__PaxosMessage motion = VERBENA__PAXOS_MESSAGE__INIT;
    motion.kind_case = kind;
    motion.prepare = (void *)body; /* every case is a pointer in one union */
    if (attendee->connection)
        connection_send(attendee->connection, &motion.base);
}

/* Itself last: what a dead convener alone had accepted could never be found out. */
void attendance_tell(struct attendance *attendance, Verbena__PaxosMessage__KindCase kind,
                     const void *body)
{
    struct attendee *self = &attendance->members[attendance->membership->roster->rank];
    list_for_each (attendee, &attendance->everyone, struct attendee, node)
        if (attendee != self)
            tell(attendee, kind, body);
    tell(self, kind, body);
}

bool attendance_flushed(const struct attendance *attendance)
{
    list_for_each (attendee, &attendance->everyone, struct attendee, node)
        if (attendee->answers && !attendee->gone && !connection_flushed(attendee->connection))
            return false;
    return true;
}

/* ---- Who attends ---- */

static void enlist(struct attendance *attendance, struct attendee *attendee,
                   Verbena__MemberInfo *info, int rank)
{
    *attendee = (struct attendee){
        .attendance = attendance, .info = info, .rank = rank, .first_call = clock_now()};
    list_append(&attendance->everyone, &attendee->node);
}

static bool is_enlisted(const struct attendance *attendance, uint64_t id)
{
    list_for_each (attendee, &attendance->everyone, struct attendee, node)
        if (attendee->info->id == id)
            return true;
    return false;
}

static void enlist_joiner(struct attendance *attendance, const Verbena__MemberInfo *info)
{
    if (is_enlisted(attendance, info->id) || !member_info_is_sound(info))
        return;
    struct attendee *attendee = heap_calloc(1, sizeof *attendee);
    Verbena__MemberInfo *copy = attendee ? message_copy(info) : NULL;
    if (copy)
        enlist(attendance, attendee, copy, -1);
    else
        free(attendee);
}

static void enlist_joiners(struct attendance *attendance)
{
    const struct rendezvous_client *lobby = attendance->membership->rendezvous;
    for (size_t i = 0; lobby && lobby->queue && i < lobby->queue->n_joiners; i++)
        enlist_joiner(attendance, lobby->queue->joiners[i]);
}

/* ---- Responses ---- */

static void take_vote(struct attendance *attendance, const Verbena__Vote *vote)
{
    struct attendee *member = &attendance->members[vote->rank];
    member->promised = MAX(member->promised, vote->promised);
    member->accepted = MAX(member->accepted, vote->accepted);
    member->gone |= vote->by_proxy;
    member->superseded |= vote->superseded;
    if (vote->promised > attendance->ballot)
        attendance->rival = MAX(attendance->rival, vote->promised);
}

static void take_earlier_value(struct attendance *attendance, uint32_t ballot,
                               const Verbena__Generation *value)
{
    Verbena__Generation *copy = ballot > attendance->earlier_ballot && generation_is_sound(value)
                                    ? message_copy(value)
                                    : NULL;
    if (!copy)
        return;
    message_free(&attendance->earlier);
    attendance->earlier = copy;
    attendance->earlier_ballot = ballot;
}

static void on_response(struct connection *connection, const void *message)
{
    const Verbena__Response *response = message;
    struct attendee *attendee = connection->owner;
    struct attendance *attendance = attendee->attendance;
    signal_raise(attendance->membership->changed);
    if (response->later) {
        if (generation_is_sound(response->later))
            acceptor_learn(attendance->membership, response->later);
        return;
    }
    attendee->answers = true;
    attendee->status = response->status;
    attendance->saw_failure |= response->saw_failure;
    attendance->saw_it_run |= response->saw_it_run;
    /* Whoever hears of a newcomer first asks for the change, which would be in vain without it. */
    if (response->joiner && attendance->membership->rendezvous)
        enlist_joiner(attendance, response->joiner);
    for (size_t i = 0; i < response->n_votes; i++) {
        const Verbena__Vote *vote = response->votes[i];
        if (vote->rank >= attendance->generation->n_members)
            continue;
        take_vote(attendance, vote);
        if (!vote->by_proxy)
            take_earlier_value(attendance, vote->accepted, response->accepted);
    }
}

/* One that was answering gets a second call before it is given up. */
static void hang_up(struct attendee *attendee, bool silent)
{
    connection_close(&attendee->connection);
    attendee->broke = silent || !attendee->answers;
    attendee->answers = false;
    attendee->next_call = attendee->broke ? clock_now() + CALL_INTERVAL : 0;
    if (!attendee->broke)
        attendee->first_call = clock_now();
}

static void on_broken(struct connection *connection)
{
    struct attendee *attendee = connection->owner;
    hang_up(attendee, false);
    signal_raise(attendee->attendance->membership->changed);
}

/* ---- Calling ---- */

/* An error is this rank's own, and says nothing of the attendee. */
static vb_status call(struct attendee *attendee)
{
    static const struct connection_handler handler = {
        &verbena__response__descriptor, CONNECTION_MESSAGE_MAX, on_response, on_broken};
    struct attendance *attendance = attendee->attendance;
    struct membership *membership = attendance->membership;
    struct address door =
        member_info_address(attendee->info->address, (int)attendee->info->control_port,
                            &membership->roster->store_host);
    vb_status status = connection_call(membership->loop, &door, membership->settings->token,
                                       &handler, attendee, &attendee->connection);
    if (status != VB_OK) {
        hang_up(attendee, false);
        return status == VB_ERR_PEER ? VB_OK : status;
    }
    Verbena__ControlHello hello = VERBENA__CONTROL_HELLO__INIT;
    hello.purpose_case = VERBENA__CONTROL_HELLO__PURPOSE_VOTE;
    hello.vote = true;
    connection_send(attendee->connection, &hello.base);

    Verbena__Failure cause = control_root_cause(membership->control);
    Verbena__Prepare prepare = VERBENA__PREPARE__INIT;
    cause.origin = -1;
    prepare.generation = (Verbena__Generation *)attendance->generation;
    prepare.ballot = attendance->ballot;
    prepare.cause = membership->acceptor.saw_failure ? &cause : NULL;
    tell(attendee, VERBENA__PAXOS_MESSAGE__KIND_PREPARE, &prepare);
    if (attendance->proposal)
        tell(attendee, VERBENA__PAXOS_MESSAGE__KIND_PROPOSE, attendance->proposal);
    return VB_OK;
}

vb_status attendance_tend(struct attendance *attendance)
{
    const struct settings *settings = attendance->membership->settings;
    int64_t now = clock_now();
    bool beats = heartbeat_take_turn(&attendance->last_beat, settings, now);
    enlist_joiners(attendance);
    list_for_each (attendee, &attendance->everyone, struct attendee, node) {
        if (!attendee->connection) {
            if (!attendee->gone && now >= attendee->next_call)
                TRY(call(attendee));
        } else if (connection_is_silent(attendee->connection, settings->heartbeat_timeout_ms)) {
            hang_up(attendee, true);
        } else if (beats) {
            connection_send(attendee->connection, NULL);
        }
    }
    return VB_OK;
}

vb_status attendance_open(struct attendance *attendance, struct membership *membership,
                          uint32_t ballot)
{
    const struct roster *roster = membership->roster;
    *attendance = (struct attendance){.membership = membership,
                                      .generation = roster->generation,
                                      .ballot = ballot,
                                      .members = heap_calloc(roster->size, sizeof(struct attendee)),
                                      .last_beat = clock_now()};
    if (!attendance->members)
        return VB_ERR_NOMEM;
    list_init(&attendance->everyone);
    for (int rank = 0; rank < roster->size; rank++)
        enlist(attendance, &attendance->members[rank], roster->members[rank], rank);
    return VB_OK;
}

void attendance_close(struct attendance *attendance)
{
    list_for_each (attendee, &attendance->everyone, struct attendee, node) {
        connection_close(&attendee->connection);
        if (attendee->rank < 0) {
            message_free(&attendee->info);
            free(attendee);
        }
    }
    free(attendance->members);
    message_free(&attendance->proposal);
    message_free(&attendance->earlier);
}
