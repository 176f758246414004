/* A caller's first message, the knock, says who takes the connection: the hub, the voter, or the
 * owner's `report`. A rank may knock for a generation that this one has not opened yet, and is kept
 * waiting until it has. */
#include "membership/control_listener.h"

#include <stdlib.h>

#include "base/heap.h"
#include "base/message.h"
#include "membership/membership.h"

#define ASKER_PATIENCE (10 * SECOND)

struct early_rank {
    struct door *door;
    Verbena__Join *join;
};

/* ---- Ranks that join the hub ---- */

/* Leaves the connection open. */
static void forget_early_rank(struct connection *connection)
{
    struct early_rank *early = connection->owner;
    early->door->early_count--;
    list_remove(&connection->node);
    message_free(&early->join);
    free(early);
}

static void drop_early_rank(struct connection *connection)
{
    forget_early_rank(connection);
    connection_close(&connection);
}

/* What it says meanwhile is lost, but a rank that gets no verdict fails by itself. */
static void ignore(struct connection *connection, const void *message)
{
}

static void keep_waiting(struct membership *membership, struct connection *connection,
                         const Verbena__Join *join)
{
    static const struct connection_handler handler = {&verbena__to_coordinator__descriptor,
                                                      64 * KIB, ignore, drop_early_rank};
    struct door *door = &membership->door;
    struct early_rank *early = door->early_count < (size_t)membership->settings->world_size
                                   ? heap_calloc(1, sizeof *early)
                                   : NULL;
    if (!early || !(early->join = message_copy(join))) {
        free(early);
        connection_close(&connection);
        return;
    }
    early->door = door;
    door->early_count++;
    connection->handler = &handler;
    connection->owner = early;
    list_append(&door->early_ranks, &connection->node);
}

static void on_join(struct membership *membership, struct connection *connection,
                    const Verbena__Join *join)
{
    const Verbena__Generation *own = membership->roster->generation;
    struct coordinator *coordinator = &membership->control->coordinator;
    if (!own || (join->job == own->job && join->generation > own->number))
        keep_waiting(membership, connection, join);
    else if (join->job == own->job && join->generation == own->number && coordinator->ranks)
        coordinator_add_rank(coordinator, connection, join);
    else
        connection_close(&connection);
}

void door_seat_early_ranks(struct membership *membership)
{
    struct list *early_ranks = &membership->door.early_ranks;
    for (size_t left = membership->door.early_count; left--;) {
        struct connection *connection = container_of(early_ranks->next, struct connection, node);
        struct early_rank *early = connection->owner;
        Verbena__Join *join = early->join;
        early->join = NULL;
        forget_early_rank(connection);
        on_join(membership, connection, join);
        message_free(&join);
    }
}

/* ---- Those that ask for a report ---- */

static void drop_asker(struct connection *connection)
{
    connection_close(&connection);
}

/* The connection stays until the asker hangs up, since the answer may take a while to leave. */
static void on_status(struct membership *membership, struct connection *connection)
{
    static const struct connection_handler handler = {&verbena__control_hello__descriptor, 0,
                                                      ignore, drop_asker};
    list_for_each (asker, &membership->door.askers, struct connection, node)
        if (connection_flushed(asker) || clock_now() > asker->heard + ASKER_PATIENCE)
            drop_asker(asker);
    connection->handler = &handler;
    list_append(&membership->door.askers, &connection->node);
    membership->report(membership, connection);
}

/* ---- The door ---- */

static void on_hello(void *owner, struct connection *connection, const void *message)
{
    struct membership *membership = owner;
    const Verbena__ControlHello *hello = message;
    switch (membership->info ? hello->purpose_case : VERBENA__CONTROL_HELLO__PURPOSE__NOT_SET) {
    case VERBENA__CONTROL_HELLO__PURPOSE_JOIN:
        on_join(membership, connection, hello->join);
        break;
    case VERBENA__CONTROL_HELLO__PURPOSE_VOTE:
        acceptor_add_proposer(membership, connection);
        break;
    case VERBENA__CONTROL_HELLO__PURPOSE_STATUS:
        on_status(membership, connection);
        break;
    default:
        connection_close(&connection);
    }
}

void door_init(struct door *door)
{
    *door = (struct door){0};
    list_init(&door->early_ranks);
    list_init(&door->askers);
}

vb_status door_open(struct membership *membership, const struct address *address, uint32_t *port)
{
    struct listener *listener = &membership->door.listener;
    TRY(listener_open(listener, membership->loop, address, membership->settings->token,
                      &verbena__control_hello__descriptor, on_hello, membership));
    *port = listener_port(listener);
    return VB_OK;
}

void door_close(struct door *door)
{
    listener_close(&door->listener);
    list_for_each (connection, &door->early_ranks, struct connection, node)
        drop_early_rank(connection);
    list_for_each (connection, &door->askers, struct connection, node)
        drop_asker(connection);
}
