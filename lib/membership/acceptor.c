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

void voter_learn(struct membership *membership, const Verbena__Generation *generation)
{
    struct voter *voter = &membership->voter;
    int rank = generation_find(generation, membership->info->id);
    bool is_news = voter->latest ? generation->job == voter->latest->job &&
                                       generation->number > voter->latest->number
                                 : rank >= 0;
    Verbena__Generation *copy = is_news ? message_copy(generation) : NULL;
    if (!copy)
        return;
    if (!voter->adopted)
        message_free(&voter->latest);
    message_free(&voter->accepted);
    voter->latest = copy;
    voter->adopted = voter->saw_failure = false;
    voter->stance = rank >= 0 ? STANCE_BUSY : STANCE_LEAVING;
    if (rank >= 0)
        witness_note(&membership->witness, generation, rank);
    signal_raise(membership->changed);
}

/* ---- Responding ---- */

struct votes {
    size_t count;
    Verbena__Vote items[NEIGHBOURS_MAX + 2], *pointers[NEIGHBOURS_MAX + 2];
};

static void cast_for(const struct caller *caller, struct vitals *vitals, bool accepts,
                     struct votes *votes)
{
    int rank = generation_find(caller->generation, vitals->member);
    if (rank < 0)
        return;
    struct vote vote =
        (accepts ? vote_accept : vote_promise)(vitals, caller->generation->number, caller->ballot);
    Verbena__Vote *item = votes->pointers[votes->count] = &votes->items[votes->count];
    votes->count++;
    verbena__vote__init(item);
    item->rank = rank;
    item->promised = vote.promised;
    item->accepted = vote.accepted;
    item->superseded = vote.superseded;
    item->by_proxy = vitals != caller->membership->witness.own;
}

/* Promising twice is harmless, so every response does it, and catches up on fresh deaths. */
static void respond(struct connection *connection, const Verbena__Generation *proposal)
{
    const struct caller *caller = connection->owner;
    struct membership *membership = caller->membership;
    struct voter *voter = &membership->voter;
    Verbena__Response response = VERBENA__RESPONSE__INIT;
    if (voter->latest && voter->latest->number > caller->generation->number) {
        response.later = voter->latest;
        connection_send(connection, &response.base);
        return;
    }

    /* The copy comes first: a ballot must never be accepted without its value. */
    Verbena__Generation *value = proposal ? message_copy(proposal) : NULL;
    struct votes votes = {0};
    struct vitals *gone[NEIGHBOURS_MAX + 1];
    cast_for(caller, membership->witness.own, value != NULL, &votes);
    bool accepts = votes.count && votes.items[0].accepted == caller->ballot;
    if (value && accepts) {
        message_free(&voter->accepted);
        voter->accepted = value;
        value = NULL;
    }
    message_free(&value);
    for (int i = witness_list_gone(&membership->witness, gone); i--;)
        cast_for(caller, gone[i], proposal != NULL, &votes);

    bool running = is_running(membership, caller->generation);
    bool evicted = running && membership->control->status == VB_ERR_EVICTED;
    response.stance = evicted ? STANCE_LEAVING : voter->stance;
    response.saw_failure = voter->saw_failure;
    response.saw_it_run = running && membership->control->joined;
    response.applicant = running ? membership_next_applicant(membership) : NULL;
    response.votes = votes.pointers;
    response.n_votes = votes.count;
    response.accepted = accepts ? NULL : voter->accepted;
    connection_send(connection, &response.base);
}

void voter_respond_to_all(struct membership *membership)
{
    list_for_each (connection, &membership->voter.conveners, struct connection, node)
        if (caller_of(connection)->generation)
            respond(connection, NULL);
}

void voter_take_stance(struct membership *membership, Verbena__Response__Stance stance)
{
    membership->voter.stance = stance;
    voter_respond_to_all(membership);
}

/* ---- Motions ---- */

static bool on_prepare(struct connection *connection, const Verbena__Prepare *prepare)
{
    struct caller *caller = connection->owner;
    struct membership *membership = caller->membership;
    const Verbena__Generation *latest = membership->voter.latest;
    if (caller->generation || !generation_is_sound(prepare->generation) ||
        !ballot_round(prepare->ballot) || (latest && latest->job != prepare->generation->job) ||
        !(caller->generation = message_copy(prepare->generation)))
        return false;
    caller->ballot = prepare->ballot;
    voter_learn(membership, caller->generation);
    if (prepare->cause && is_running(membership, caller->generation))
        control_take_hearsay(membership->control, *prepare->cause);
    respond(connection, NULL);
    return true;
}

static void on_adjourn(struct caller *caller, const Verbena__Failure *failure)
{
    struct voter *voter = &caller->membership->voter;
    if (!is_same(voter->latest, caller->generation))
        return;
    voter->adjourned = error_from_peer(failure->status);
    text_copy(voter->reason, sizeof voter->reason, failure->text);
}

static bool follows(const Verbena__Generation *next, const Verbena__Generation *generation)
{
    return generation && generation_is_sound(next) && next->job == generation->job &&
           next->number > generation->number;
}

/* False if it makes no sense. */
static bool take_motion(struct connection *connection, const Verbena__Motion *motion)
{
    struct caller *caller = connection->owner;
    switch (motion->kind_case) {
    case VERBENA__MOTION__KIND_PREPARE:
        return on_prepare(connection, motion->prepare);
    case VERBENA__MOTION__KIND_PROPOSE:
        if (!follows(motion->propose, caller->generation))
            return false;
        respond(connection, motion->propose);
        return true;
    case VERBENA__MOTION__KIND_DECIDED:
        if (!follows(motion->decided, caller->generation))
            return false;
        voter_learn(caller->membership, motion->decided);
        return true;
    case VERBENA__MOTION__KIND_ADJOURN:
        on_adjourn(caller, motion->adjourn);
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
static void drop_oldest_idlers(struct voter *voter)
{
    int idlers = 0;
    list_for_each (connection, &voter->conveners, struct connection, node)
        idlers += !caller_of(connection)->generation;
    list_for_each (connection, &voter->conveners, struct connection, node)
        if (!caller_of(connection)->generation && idlers-- >= IDLERS_MAX)
            drop_caller(connection);
}

void voter_admit(struct membership *membership, struct connection *connection)
{
    static const struct connection_handler handler = {
        &verbena__motion__descriptor, CONNECTION_MESSAGE_MAX, on_motion, drop_caller};
    struct caller *caller = heap_calloc(1, sizeof *caller);
    if (!caller) {
        connection_close(&connection);
        return;
    }
    drop_oldest_idlers(&membership->voter);
    caller->membership = membership;
    connection->handler = &handler;
    connection->owner = caller;
    list_append(&membership->voter.conveners, &connection->node);
}

void voter_beat(struct membership *membership)
{
    list_for_each (connection, &membership->voter.conveners, struct connection, node) {
        if (connection_is_silent(connection, membership->settings->heartbeat_timeout_ms))
            drop_caller(connection);
        else
            connection_send(connection, NULL);
    }
}

bool voter_is_led(struct membership *membership)
{
    const Verbena__Generation *latest = membership->voter.latest;
    uint32_t promised = vote_enter(membership->witness.own, latest->number).promised;
    list_for_each (connection, &membership->voter.conveners, struct connection, node) {
        const struct caller *caller = connection->owner;
        if (is_same(caller->generation, latest) && caller->ballot == promised)
            return true;
    }
    return false;
}

void voter_init(struct voter *voter)
{
    *voter = (struct voter){0};
    list_init(&voter->conveners);
}

void voter_close(struct voter *voter)
{
    list_for_each (connection, &voter->conveners, struct connection, node)
        drop_caller(connection);
    if (!voter->adopted)
        message_free(&voter->latest);
    message_free(&voter->accepted);
}
