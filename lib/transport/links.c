#include "transport/links.h"

#include <stdlib.h>
#include <string.h>
#include <sys/timerfd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/heap.h"
#include "base/log.h"
#include "proto/link.pb-c.h"

#define MEETING_PAUSE (60 * MILLISECOND)

enum peer_state {
    PEER_IDLE,
    PEER_CALLING,  /* we sent the first message */
    PEER_YIELDED,  /* and were told to wait for the peer's call instead, or told it to call again */
    PEER_CALLED,   /* we got the first, and have yet to meet */
    PEER_ANSWERED, /* we sent the second */
    PEER_REPLIED,  /* we got the second, and have yet to meet */
    PEER_UP,
    PEER_FAILED,
};

struct peer {
    struct links *links;
    int rank;
    enum peer_state state;
    struct transport *fallback; /* NULL while the route holds */
    struct link *link;
    struct endpoint_info own, theirs;
    struct connection *connection;
    struct watch pause; /* a timer between attempts to meet, or -1 */
};

static struct route find_route(const struct links *links, int rank)
{
    return links->handler->find_route(links->owner, rank);
}

static void end_pause(struct peer *peer)
{
    if (peer->pause.fd >= 0)
        loop_remove(peer->links->context->link_loop, &peer->pause);
    fd_close(&peer->pause.fd);
}

static void check(struct peer *peer, vb_status status)
{
    if (status == VB_OK)
        return;
    struct transport_context *context = peer->links->context;
    peer->state = PEER_FAILED;
    end_pause(peer);
    error_prefix("cannot make a link to rank %d", peer->rank);
    /* Before hanging up, so that the peer's complaint of that is not the first cause. */
    context->fault(context->owner, status, status == VB_ERR_PEER ? peer->rank : -1);
    connection_close(&peer->connection);
}

static void say(struct links *links, struct connection *connection,
                struct endpoint_info *endpoint_info, Verbena__Handshake__Refusal refusal)
{
    Verbena__Handshake message = VERBENA__HANDSHAKE__INIT;
    message.job = links->job;
    message.generation = links->generation;
    message.rank = links->rank;
    if (endpoint_info)
        message.endpoint_info =
            (ProtobufCBinaryData){sizeof endpoint_info->bytes, endpoint_info->bytes};
    message.refusal = refusal;
    connection_send(connection, &message.base);
}

static vb_status create(struct peer *peer)
{
    if (peer->link)
        return VB_OK;
    struct transport *transport =
        peer->fallback ? peer->fallback : find_route(peer->links, peer->rank).transport;
    return transport->ops->link_create(transport, peer->rank, &peer->link, &peer->own);
}

static vb_status start(struct peer *peer)
{
    if (!connection_flushed(peer->connection))
        return FAIL(VB_ERR_PEER, "it does not read its socket");
    int socket = connection_detach(&peer->connection);
    TRY(peer->link->transport->ops->link_start(peer->link, socket));
    peer->state = PEER_UP;
    peer->links->context->counters->links++;
    log_trace("linked to rank %d", peer->rank);
    return VB_OK;
}

static vb_status fall_back(struct peer *peer)
{
    if (peer->fallback)
        return VB_ERR_MISMATCH;
    TRY(peer->links->handler->find_fallback(peer->links->owner, peer->rank, &peer->fallback));
    peer->link = NULL;
    return VB_OK;
}

/* Not a sleep, which would hold up the session. */
static vb_status start_pause(struct peer *peer)
{
    peer->pause.fd = fd_own(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC));
    struct itimerspec once = {.it_value.tv_nsec = MEETING_PAUSE};
    if (peer->pause.fd < 0 || timerfd_settime(peer->pause.fd, 0, &once, NULL))
        return FAIL(VB_ERR_SYSTEM, "cannot set a timer: %m");
    return loop_add(peer->links->context->link_loop, &peer->pause, EPOLLIN);
}

/* And sends the next message. */
static vb_status connect_link(struct peer *peer)
{
    vb_status status = peer->link->transport->ops->link_connect(peer->link, &peer->theirs);
    if (status == VB_PENDING)
        return start_pause(peer);
    if (status == VB_ERR_MISMATCH && peer->state == PEER_CALLED) {
        TRY(fall_back(peer));
        say(peer->links, peer->connection, NULL, VERBENA__HANDSHAKE__REFUSAL__FALLBACK);
        connection_close(&peer->connection);
        peer->state = PEER_YIELDED;
        return VB_OK;
    }
    TRY(status);
    bool answers = peer->state == PEER_CALLED;
    say(peer->links, peer->connection, answers ? &peer->own : NULL,
        VERBENA__HANDSHAKE__REFUSAL__NONE);
    peer->state = PEER_ANSWERED;
    return answers ? VB_OK : start(peer);
}

static void on_pause_over(struct watch *watch, uint32_t events)
{
    struct peer *peer = container_of(watch, struct peer, pause);
    end_pause(peer);
    check(peer, connect_link(peer));
}

static vb_status take_info(struct peer *peer, const Verbena__Handshake *message,
                           enum peer_state state)
{
    if (message->job != peer->links->job || message->endpoint_info.len != sizeof peer->theirs.bytes)
        return FAIL(VB_ERR_PEER, "something else answered at its address");
    memcpy(peer->theirs.bytes, message->endpoint_info.data, sizeof peer->theirs.bytes);
    peer->state = state;
    return connect_link(peer);
}

static vb_status call(struct peer *peer);

static vb_status take_reply(struct peer *peer, const Verbena__Handshake *message)
{
    if (peer->state == PEER_ANSWERED)
        return start(peer);
    if (peer->state != PEER_CALLING)
        return FAIL(VB_ERR_PEER, "it spoke out of turn");
    if (message->refusal == VERBENA__HANDSHAKE__REFUSAL__NONE)
        return take_info(peer, message, PEER_REPLIED);
    connection_close(&peer->connection);
    peer->state = PEER_YIELDED;
    if (message->refusal != VERBENA__HANDSHAKE__REFUSAL__FALLBACK)
        return VB_OK;
    error_set("it finds no rail that joins them");
    if (fall_back(peer) != VB_OK)
        return VB_ERR_PEER;
    return call(peer);
}

static void on_reply(struct connection *connection, const void *message)
{
    struct peer *peer = connection->owner;
    check(peer, take_reply(peer, message));
}

static void on_broken(struct connection *connection)
{
    struct peer *peer = connection->owner;
    struct route route = find_route(peer->links, peer->rank);
    check(peer, FAIL_WITHIN(VB_ERR_PEER, "at %s", address_text(&route.address).text));
}

static const struct connection_handler handshake_handler = {&verbena__handshake__descriptor, KIB,
                                                            on_reply, on_broken};

static vb_status call(struct peer *peer)
{
    struct links *links = peer->links;
    struct route route = find_route(links, peer->rank);
    TRY(create(peer));
    TRY(connection_call(links->context->link_loop, &route.address, links->context->settings->token,
                        &handshake_handler, peer, &peer->connection));
    say(links, peer->connection, &peer->own, VERBENA__HANDSHAKE__REFUSAL__NONE);
    peer->state = PEER_CALLING;
    return VB_OK;
}

static vb_status answer(struct peer *peer, struct connection *connection,
                        const Verbena__Handshake *message)
{
    connection_close(&peer->connection);
    peer->connection = connection;
    connection->handler = &handshake_handler;
    connection->owner = peer;
    TRY(create(peer));
    return take_info(peer, message, PEER_CALLED);
}

static struct peer *find_peer(struct links *links, int rank)
{
    if (links->peers[rank])
        return links->peers[rank];
    struct peer *peer = heap_calloc(1, sizeof *peer);
    if (peer)
        *peer = (struct peer){.links = links, .rank = rank, .pause = {-1, on_pause_over}};
    else
        links->context->fault(links->context->owner, VB_ERR_NOMEM, -1);
    return links->peers[rank] = peer;
}

/* A rank on the network must not pass for one of this host, nor the other way round. */
static bool may_call(struct links *links, const struct connection *connection, int rank)
{
    bool local = socket_own_address(connection->watch.fd).any.sa_family == AF_UNIX;
    return local == (find_route(links, rank).address.any.sa_family == AF_UNIX);
}

static void on_call(void *owner, struct connection *connection, const void *received)
{
    struct links *links = owner;
    const Verbena__Handshake *message = received;
    bool member = links->peers && message->job == links->job &&
                  message->generation == links->generation && message->rank >= 0 &&
                  message->rank < links->size && message->rank != links->rank &&
                  may_call(links, connection, message->rank);
    struct peer *peer = member ? find_peer(links, message->rank) : NULL;

    if (peer && (peer->state == PEER_IDLE || peer->state == PEER_YIELDED ||
                 (peer->state == PEER_CALLING && peer->rank < links->rank))) {
        check(peer, answer(peer, connection, message));
        return;
    }
    if (peer)
        say(links, connection, NULL, VERBENA__HANDSHAKE__REFUSAL__YIELD);
    connection_close(&connection);
}

struct link *links_peek(const struct links *links, int rank)
{
    const struct peer *peer = links->peers ? links->peers[rank] : NULL;
    return peer && peer->state == PEER_UP ? peer->link : NULL;
}

struct link *links_get(struct links *links, int rank)
{
    struct peer *peer = find_peer(links, rank);
    if (peer && peer->state == PEER_IDLE)
        check(peer, call(peer));
    return links_peek(links, rank);
}

vb_status links_listen(struct links *links, struct transport_context *context,
                       const struct address *network, const struct address *local)
{
    links->context = context;
    TRY(listener_open(&links->network, context->link_loop, network, context->settings->token,
                      &verbena__handshake__descriptor, on_call, links));
    return listener_open(&links->local, context->link_loop, local, context->settings->token,
                         &verbena__handshake__descriptor, on_call, links);
}

vb_status links_serve(struct links *links, uint64_t job, uint64_t generation, int rank, int size,
                      const struct links_handler *handler, void *owner)
{
    links->job = job;
    links->generation = generation;
    links->rank = rank;
    links->size = size;
    links->handler = handler;
    links->owner = owner;
    links->peers = heap_calloc(links->size, sizeof(struct peer *));
    return links->peers ? VB_OK : VB_ERR_NOMEM;
}

void links_stop(struct links *links)
{
    for (int rank = 0; links->peers && rank < links->size; rank++) {
        if (!links->peers[rank])
            continue;
        end_pause(links->peers[rank]);
        connection_close(&links->peers[rank]->connection);
        free(links->peers[rank]);
    }
    free(links->peers);
    links->peers = NULL;
}

void links_close(struct links *links)
{
    links_stop(links);
    listener_close(&links->network);
    listener_close(&links->local);
}
