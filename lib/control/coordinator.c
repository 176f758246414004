/* Each rank has a seat, which it takes through rank 0's door; rank 0 does too. A hub serves one
 * generation, and ends once: with all ranks having left, or with its verdict. */
#include "control/coordinator.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/heap.h"
#include "bootstrap/failure.h"
#include "control/heartbeat.h"
#include "control/inquiry.h"

#define MESSAGE_MAX MIB
#define NAMED_MAX 8

static int rank_of(const struct seat *seat)
{
    return seat - seat->hub->seats;
}

void hub_tell(struct hub *hub, int rank, Verbena__FromHub__BodyCase kind, const void *body)
{
    Verbena__FromHub message = VERBENA__FROM_HUB__INIT;
    message.body_case = kind;
    message.failure = (void *)body; /* every case is a pointer in one union */
    if (hub->seats[rank].connection)
        connection_send(hub->seats[rank].connection, &message.base);
}

/* NULL is a heartbeat. */
static void broadcast(struct hub *hub, const ProtobufCMessage *message)
{
    for (int rank = 0; rank < hub->roster->size; rank++)
        if (hub->seats[rank].connection)
            connection_send(hub->seats[rank].connection, message);
}

/* ---- The verdict ---- */

/* A host takes all its ranks with it, and the survivors should not wait for each in turn. */
static size_t list_suspects(struct hub *hub)
{
    size_t count = 0;
    for (int rank = 0; rank < hub->roster->size && count < SUSPECTS_MAX; rank++) {
        const struct connection *connection = hub->seats[rank].connection;
        if (connection &&
            clock_now() > clock_add_ms(connection->heard, hub->settings->heartbeat_timeout_ms / 2))
            hub->suspects[count++] = rank;
    }
    return count;
}

static void announce_failure(struct hub *hub, Verbena__Failure failure)
{
    if (hub->ended)
        return;
    /* Ranks that went while rank 0 was stopped went because of that, whomever they blame. */
    if (failure.status == VB_ERR_PEER &&
        (hub->was_away || heartbeat_is_overdue(hub->last_beat, hub->settings))) {
        roster_fail_silent(hub->roster, 0, hub->settings->heartbeat_timeout_ms);
        failure = failure_of(VB_ERR_PEER, vb_last_error());
        failure.evicted = 0;
    }
    hub->ended = true;
    text_copy(hub->failure_text, sizeof hub->failure_text, failure.text);
    hub->failure = failure_of(failure.status, hub->failure_text);
    hub->failure.origin = failure.origin;
    hub->failure.origin_status = failure.origin_status;
    hub->failure.evicted = failure.evicted;
    hub->failure.suspects = hub->suspects;
    hub->failure.n_suspects = list_suspects(hub);
    for (int rank = 0; rank < hub->roster->size; rank++)
        hub_tell(hub, rank, VERBENA__FROM_HUB__BODY_FAILURE, &hub->failure);
}

void hub_fail(struct hub *hub, vb_status status, int evicted)
{
    Verbena__Failure failure = failure_of(status, vb_last_error());
    failure.evicted = evicted;
    announce_failure(hub, failure);
}

/* ---- What ranks say ---- */

static void announce_milestone(struct hub *hub, Verbena__FromHub__BodyCase milestone)
{
    Verbena__FromHub message = VERBENA__FROM_HUB__INIT;
    message.body_case = milestone;
    message.all_joined = true; /* shares its storage with all_left */
    hub->deadline = NEVER;
    broadcast(hub, &message.base);
}

static void on_leave(struct hub *hub, struct seat *seat, const Verbena__Leave *leave)
{
    if (seat->left)
        return;
    seat->left = true;
    if (hub->left++ == 0) {
        hub->patience_ms = leave->timeout_ms;
        hub->deadline = clock_after_ms(MAX(leave->timeout_ms, 0));
    }
    if (hub->left == hub->roster->size) {
        hub->ended = true;
        announce_milestone(hub, VERBENA__FROM_HUB__BODY_ALL_LEFT);
    }
}

static void tell_time(struct hub *hub, int rank, Verbena__Time time)
{
    time.realtime = clock_read(CLOCK_REALTIME);
    hub_tell(hub, rank, VERBENA__FROM_HUB__BODY_TIME, &time);
}

static void on_message(struct connection *connection, const void *received)
{
    const Verbena__ToHub *message = received;
    struct seat *seat = connection->owner;
    struct hub *hub = seat->hub;
    if (hub->ended)
        return;
    if (message->body_case == VERBENA__TO_HUB__BODY_FAILURE)
        announce_failure(hub, *message->failure);
    else if (message->body_case == VERBENA__TO_HUB__BODY_INQUIRY)
        inquiry_open(hub, rank_of(seat), message->inquiry);
    else if (message->body_case == VERBENA__TO_HUB__BODY_ANSWER)
        inquiry_take_answer(hub, rank_of(seat), message->answer);
    else if (message->body_case == VERBENA__TO_HUB__BODY_LEAVE)
        on_leave(hub, seat, message->leave);
    else if (message->body_case == VERBENA__TO_HUB__BODY_TIME)
        tell_time(hub, rank_of(seat), *message->time);
}

static void on_broken(struct connection *connection)
{
    struct seat *seat = connection->owner;
    connection_close(&seat->connection);
    hub_fail(seat->hub, roster_fail_dead(seat->hub->roster, rank_of(seat)), rank_of(seat));
}

static const struct connection_handler seat_handler = {&verbena__to_hub__descriptor, MESSAGE_MAX,
                                                       on_message, on_broken};

void hub_seat(struct hub *hub, struct connection *connection, const Verbena__Join *join)
{
    if (join->rank < 0 || join->rank >= hub->roster->size || hub->seats[join->rank].joined) {
        connection_close(&connection);
        return;
    }
    struct seat *seat = &hub->seats[join->rank];
    *seat = (struct seat){.hub = hub, .connection = connection, .joined = true};
    connection->handler = &seat_handler;
    connection->owner = seat;
    hub->joined++;

    if (hub->ended)
        hub_tell(hub, join->rank, VERBENA__FROM_HUB__BODY_FAILURE, &hub->failure);
    else if (join->failure)
        announce_failure(hub, *join->failure);
    else if (hub->joined == hub->roster->size)
        announce_milestone(hub, VERBENA__FROM_HUB__BODY_ALL_JOINED);
}

/* ---- Heartbeats and deadlines ---- */

void hub_beat(struct hub *hub, int64_t heard_since)
{
    hub->was_away = heartbeat_is_overdue(hub->last_beat, hub->settings);
    hub->last_beat = clock_now();
    broadcast(hub, NULL);
    for (int rank = 0; rank < hub->roster->size && !hub->ended; rank++) {
        const struct connection *connection = hub->seats[rank].connection;
        if (connection && connection->heard < heard_since)
            hub_fail(hub,
                     roster_fail_silent(hub->roster, rank, hub->settings->heartbeat_timeout_ms),
                     rank);
    }
}

/* Members that a vote or a lobby has chosen were all there a moment ago. */
static bool expects_prompt_joins(const struct hub *hub)
{
    return hub->roster->generation->number || hub->settings->elastic;
}

static void fail_for_latecomers(struct hub *hub)
{
    bool joining = hub->joined < hub->roster->size;
    char names[KIB] = "";
    int late = 0;
    for (int rank = 0; rank < hub->roster->size; rank++)
        if (!(joining ? hub->seats[rank].joined : hub->seats[rank].left) && ++late <= NAMED_MAX)
            text_append(names, sizeof names, "%s%s", late > 1 ? ", " : "",
                        roster_name(hub->roster, rank).text);
    if (late > NAMED_MAX)
        text_append(names, sizeof names, " and %d more", late - NAMED_MAX);
    error_set("%s did not %s within %lld ms (%s)", names,
              joining ? "connect to rank 0" : "call vb_finalize", (long long)hub->patience_ms,
              !joining                    ? "VERBENA_FINALIZE_TIMEOUT_MS"
              : expects_prompt_joins(hub) ? "VERBENA_HEARTBEAT_TIMEOUT_MS"
                                          : "VERBENA_JOIN_TIMEOUT_MS");
    hub_fail(hub, VB_ERR_TIMEOUT, -1);
}

int64_t hub_tick(struct hub *hub, int64_t now)
{
    if (!hub->ended && now >= hub->deadline)
        fail_for_latecomers(hub);
    if (hub->ended)
        return NEVER;
    int64_t next = inquiries_tick(hub, now);
    return MIN(next, hub->deadline);
}

/* ---- Opening and closing ---- */

vb_status hub_serve(struct hub *hub, const struct roster *roster, const struct settings *settings)
{
    hub->roster = roster;
    hub->settings = settings;
    hub->patience_ms =
        expects_prompt_joins(hub) ? settings->heartbeat_timeout_ms : settings->join_timeout_ms;
    hub->last_beat = clock_now();
    hub->deadline = clock_after_ms(hub->patience_ms);
    list_init(&hub->inquiries);
    hub->seats = heap_calloc(roster->size, sizeof *hub->seats);
    return hub->seats ? VB_OK : VB_ERR_NOMEM;
}

void hub_close(struct hub *hub)
{
    if (!hub->seats)
        return;
    inquiries_free(hub);
    for (int rank = 0; rank < hub->roster->size; rank++)
        connection_close(&hub->seats[rank].connection);
    free(hub->seats);
    hub->seats = NULL;
}
