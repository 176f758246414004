/* Any number of conveners may be connected at once. The voter answers each one's motions with its
 * stance and its votes: its own, and those of the dead whose vitals it has mapped. The ballots are
 * kept in the vitals (vote.h), and the generation that was accepted is kept here. A convener that
 * is behind is told of the later generation instead. */
#include "membership/acceptor.h"

#include <stdlib.h>

#include "base/heap.h"
#include "base/message.h"
#include "membership/membership.h"
#include "membership/vote.h"

#define IDLERS_MAX 32

/* A convener's connection. */
struct caller {
    struct membership *membership;
    Verbena__Generation *generation; /* from its Prepare; NULL before that */
    uint32_t ballot;
};

static struct caller *caller_of(const struct connection *connection)
{
    return connection->owner;
}

static bool is_same(const Verbena__Generation *one, const Verbena__Generation *other)
{
    return one && other && one->job == other->job && one->number == other->number;
}

static bool is_running(const struct membership *membership, const Verbena__Generation *generation)
{
    return is_same(membership->roster->generation, generation);
}

void acceptor_learn(struct membership *membership, const Verbena__Generation *generation)
{
    struct acceptor *acceptor = &membership->acceptor;
    int rank = generation_find(generation, membership->info->id);
    bool is_news = acceptor->latest ? generation->job == acceptor->latest->job &&
                                          generation->number > acceptor->latest->number
                                    : rank >= 0;
    Verbena__Generation *copy = is_news ? message_copy(generation) : NULL;
    if (!copy)
        return;
    if (!acceptor->adopted)
        message_free(&acceptor->latest);
    message_free(&acceptor->accepted);
    acceptor->latest = copy;
    acceptor->adopted = acceptor->saw_failure = false;
    acceptor->status = rank >= 0 ? ACCEPTOR_BUSY : ACCEPTOR_LEAVING;
    if (rank >= 0)
        failure_detector_publish(&membership->detector, generation, rank);
    signal_raise(membership->changed);
}

/* ---- Responding ---- */

struct votes {
    size_t count;
    Verbena__Vote items[NEIGHBOURS_MAX + 2], *pointers[NEIGHBOURS_MAX + 2];
};

static void cast_for(const struct caller *caller, struct liveness_page *page, bool accepts,
                     struct votes *votes)
{
    int rank = generation_find(caller->generation, page->member);
    if (rank < 0)
        return;
    struct vote vote =
        (accepts ? vote_accept : vote_promise)(page, caller->generation->number, caller->ballot);
    Verbena__Vote *item = votes->pointers[votes->count] = &votes->items[votes->count];
    votes->count++;
    verbena__vote__init(item);
    item->rank = rank;
    item->promised = vote.promised;
    item->accepted = vote.accepted;
    item->superseded = vote.superseded;
    item->by_proxy = page != caller->membership->detector.own;
}

/* Promising twice is harmless, so every response does it, and catches up on fresh deaths. */
static void respond(struct connection *connection, const Verbena__Generation *proposal)
{
    const struct caller *caller = connection->owner;
    struct membership *membership = caller->membership;
    struct acceptor *acceptor = &membership->acceptor;
    Verbena__Response response = VERBENA__RESPONSE__INIT;
    if (acceptor->latest && acceptor->latest->number > caller->generation->number) {
        response.later = acceptor->latest;
        connection_send(connection, &response.base);
        return;
    }

    /* The copy comes first: a ballot must never be accepted without its value. */
    Verbena__Generation *value = proposal ? message_copy(proposal) : NULL;
    struct votes votes = {0};
    struct liveness_page *gone[NEIGHBOURS_MAX + 1];
    cast_for(caller, membership->detector.own, value != NULL, &votes);
    bool accepts = votes.count && votes.items[0].accepted == caller->ballot;
    if (value && accepts) {
        message_free(&acceptor->accepted);
        acceptor->accepted = value;
        value = NULL;
    }
    message_free(&value);
    for (int i = failure_detector_list_gone(&membership->detector, gone); i--;)
        cast_for(caller, gone[i], proposal != NULL, &votes);

    bool running = is_running(membership, caller->generation);
    bool evicted = running && membership->control->status == VB_ERR_EVICTED;
    response.status = evicted ? ACCEPTOR_LEAVING : acceptor->status;
    response.saw_failure = acceptor->saw_failure;
    response.saw_it_run = running && membership->control->joined;
    response.joiner = running ? membership_next_joiner(membership) : NULL;
    response.votes = votes.pointers;
    response.n_votes = votes.count;
    response.accepted = accepts ? NULL : acceptor->accepted;
    connection_send(connection, &response.base);
}

void acceptor_respond_to_all(struct membership *membership)
{
    list_for_each (connection, &membership->acceptor.proposers, struct connection, node)
        if (caller_of(connection)->generation)
            respond(connection, NULL);
}

void acceptor_set_status(struct membership *membership, Verbena__Response__Status status)
{
    membership->acceptor.status = status;
    acceptor_respond_to_all(membership);
}

/* ---- Motions ---- */

static bool on_prepare(struct connection *connection, const Verbena__Prepare *prepare)
{
    struct caller *caller = connection->owner;
    struct membership *membership = caller->membership;
    const Verbena__Generation *latest = membership->acceptor.latest;
    if (caller->generation || !generation_is_sound(prepare->generation) ||
        !ballot_round(prepare->ballot) || (latest && latest->job != prepare->generation->job) ||
        !(caller->generation = message_copy(prepare->generation)))
        return false;
    caller->ballot = prepare->ballot;
    acceptor_learn(membership, caller->generation);
    if (prepare->cause && is_running(membership, caller->generation))
        control_take_relayed_failure(membership->control, *prepare->cause);
    respond(connection, NULL);
    return true;
}

static void on_adjourn(struct caller *caller, const Verbena__Failure *failure)
{
    struct acceptor *acceptor = &caller->membership->acceptor;
    if (!is_same(acceptor->latest, caller->generation))
        return;
    acceptor->abort_status = error_from_peer(failure->status);
    text_copy(acceptor->reason, sizeof acceptor->reason, failure->text);
}

static bool follows(const Verbena__Generation *next, const Verbena__Generation *generation)
{
    return generation && generation_is_sound(next) && next->job == generation->job &&
           next->number > generation->number;
}

/* False if it makes no sense. */
static bool take_motion(struct connection *connection, const Verbena__PaxosMessage *motion)
{
    struct caller *caller = connection->owner;
    switch (motion->kind_case) {
    case VERBENA__PAXOS_MESSAGE__KIND_PREPARE:
        return on_prepare(connection, motion->prepare);
    case VERBENA__PAXOS_MESSAGE__KIND_PROPOSE:
        if (!follows(motion->propose, caller->generation))
            return false;
        respond(connection, motion->propose);
        return true;
    case VERBENA__PAXOS_MESSAGE__KIND_DECIDED:
        if (!follows(motion->decided, caller->generation))
            return false;
        acceptor_learn(caller->membership, motion->decided);
        return true;
    case VERBENA__PAXOS_MESSAGE__KIND_ABORT:
        on_adjourn(caller, motion->abort);
        return true;
    default:
        return false;
    }
}

static void drop_caller(struct connection *connection)
{
    struct caller *caller = connection->owner;
    signal_raise(caller->membership->changed);
    message_free(&caller->generation);
    free(caller);
    connection_close(&connection);
}

static void on_motion(struct connection *connection, const void *motion)
{
    signal_raise(caller_of(connection)->membership->changed);
    if (!take_motion(connection, motion))
        drop_caller(connection);
}

/* A convener sends its Prepare at once, so those that have not are few. */
static void drop_oldest_idlers(struct acceptor *acceptor)
{
    int idlers = 0;
    list_for_each (connection, &acceptor->proposers, struct connection, node)
        idlers += !caller_of(connection)->generation;
    list_for_each (connection, &acceptor->proposers, struct connection, node)
        if (!caller_of(connection)->generation && idlers-- >= IDLERS_MAX)
            drop_caller(connection);
}

void acceptor_add_proposer(struct membership *membership, struct connection *connection)
{
    static const struct connection_handler handler = {
        &verbena__paxos_message__descriptor, CONNECTION_MESSAGE_MAX, on_motion, drop_caller};
    struct caller *caller = heap_calloc(1, sizeof *caller);
    if (!caller) {
        connection_close(&connection);
        return;
    }
    drop_oldest_idlers(&membership->acceptor);
    caller->membership = membership;
    connection->handler = &handler;
    connection->owner = caller;
    list_append(&membership->acceptor.proposers, &connection->node);
}

void acceptor_beat(struct membership *membership)
{
    list_for_each (connection, &membership->acceptor.proposers, struct connection, node) {
        if (connection_is_silent(connection, membership->settings->heartbeat_timeout_ms))
            drop_caller(connection);
        else
            connection_send(connection, NULL);
    }
}

bool acceptor_has_leader(struct membership *membership)
{
    const Verbena__Generation *latest = membership->acceptor.latest;
    uint32_t promised = vote_enter(membership->detector.own, latest->number).promised;
    list_for_each (connection, &membership->acceptor.proposers, struct connection, node) {
        const struct caller *caller = connection->owner;
        if (is_same(caller->generation, latest) && caller->ballot == promised)
            return true;
    }
    return false;
}

void acceptor_init(struct acceptor *acceptor)
{
    *acceptor = (struct acceptor){0};
    list_init(&acceptor->proposers);
}

void acceptor_close(struct acceptor *acceptor)
{
    list_for_each (connection, &acceptor->proposers, struct connection, node)
        drop_caller(connection);
    if (!acceptor->adopted)
        message_free(&acceptor->latest);
    message_free(&acceptor->accepted);
}
