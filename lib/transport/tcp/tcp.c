/* The packets of protocol.h, on one socket for each link.
 *
 * tcp_flush gathers packets into a batch, and hands headers and payloads to one sendmsg. tcp_poll
 * reads headers into a small inbox, and the bulk of a payload straight to its destination.
 *
 * Where one connection cannot fill the network, large payloads take others: see stripes.h. */
#include "transport/tcp/tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/heap.h"
#include "base/log.h"
#include "transport/links.h"
#include "transport/protocol.h"
#include "transport/tcp/bad_buffer.h"
#include "transport/tcp/stripe_count.h"
#include "transport/tcp/stripes.h"

/* A CTS costs two system calls, which only a message this long hides. */
#define EAGER_LIMIT (128 * KIB)
/* A header and a small payload come in one read; the rest of a longer one bypasses the inbox. */
#define INBOX_BYTES (4 * KIB)
#define LOW_WATER_MAX (512 * KIB)
#define BATCH_MAX 32
/* With more busy links than this, asking epoll is cheaper than trying each. */
#define LINKS_TRIED_MAX 4

_Static_assert(INBOX_BYTES < EXEC_SMALL_BYTES, "the inbox is emptied with no task");

struct tcp_transport {
    struct transport transport;
    struct list links, busy_links;
    bool moved, armed;
};

struct tcp_link {
    struct protocol_link protocol;
    struct list node;
    struct watch watch;
    bool watched, awaits_room;

    struct outgoing batch[BATCH_MAX];
    size_t batch_start, batch_end;
    size_t batch_sent; /* bytes of the first packet */

    char *destination; /* of the payload that is coming in, or NULL */
    size_t payload_left;
    int low_water; /* above 1, never more than payload_left */
    size_t inbox_used;
    char inbox[INBOX_BYTES];

    struct stripes stripes_out, stripes_in;
    struct stripe_count stripe_count;
    struct flow_meter meter;
    bool learns_count;
    bool awaits_socket; /* for ever, if it cannot be had */
};

static struct tcp_transport *as_tcp(struct transport *transport)
{
    return container_of(transport, struct tcp_transport, transport);
}

static struct transport_context *context_of(const struct tcp_link *link)
{
    return link->protocol.link.transport->context;
}

/* How many other sockets carry the payload, or 0. A DATA packet returns no credits, which leaves
 * that field free. */
static unsigned stripes_of(const struct packet *packet)
{
    return packet->kind == PACKET_DATA ? packet->eager_credits : 0;
}

static bool has_payload(const struct packet *packet)
{
    return packet->kind == PACKET_EAGER || (packet->kind == PACKET_DATA && !stripes_of(packet));
}

/* Those that follow the header on the link's own socket. */
static size_t payload_bytes(const struct packet *packet)
{
    return has_payload(packet) ? packet->bytes : 0;
}

static void stop_watching(struct tcp_link *link)
{
    if (link->watched)
        loop_remove(context_of(link)->engine_loop, &link->watch);
    link->watched = false;
    stripes_stop(&link->stripes_out);
    stripes_stop(&link->stripes_in);
}

static void fail_link(struct tcp_link *link, vb_status status)
{
    link_fault(&link->protocol.link, status);
    stop_watching(link);
}

/* ---- Choosing stripes ---- */

static bool lacks_sockets(const struct tcp_link *link)
{
    return link->stripe_count.wanted > MAX(link->stripes_out.count, 1);
}

static void request_socket_if_lacking(struct tcp_link *link)
{
    if (link->awaits_socket || !lacks_sockets(link))
        return;
    link->awaits_socket = true;
    links_request_socket(context_of(link)->links, link->protocol.link.peer);
}

/* 0 stands for the link's own socket. */
static unsigned stripes_to_use(const struct tcp_link *link)
{
    unsigned count = MIN(link->stripe_count.wanted, link->stripes_out.count);
    return count > 1 ? count : 0;
}

static void learn_stripe_count(struct tcp_link *link)
{
    if (!link->learns_count || lacks_sockets(link) || !flow_meter_is_due(&link->meter))
        return;
    int sockets[TCP_STRIPES_MAX] = {link->watch.fd};
    for (unsigned i = 0; i < stripes_to_use(link); i++)
        sockets[i] = link->stripes_out.sockets[i].watch.fd;
    unsigned before = link->stripe_count.wanted;
    struct flow_sample sample;
    if (flow_meter_read(&link->meter, sockets, before, &sample))
        stripe_count_learn(&link->stripe_count, sample);
    if (link->stripe_count.wanted != before)
        log_trace("TCP to rank %d delivers %ju Mb/s with %u stripes; going to %u",
                  link->protocol.link.peer, (uintmax_t)sample.bytes_per_ms / 125, before,
                  link->stripe_count.wanted);
}

static void choose_stripes(struct tcp_link *link, struct packet *data)
{
    learn_stripe_count(link);
    request_socket_if_lacking(link);
    data->eager_credits = stripes_to_use(link);
}

/* ---- Sending ---- */

static size_t gather_batch(struct tcp_link *link, struct iovec *parts)
{
    if (link->batch_start == link->batch_end)
        link->batch_start = link->batch_end = 0;
    while (link->batch_end < BATCH_MAX &&
           protocol_next(&link->protocol, &link->batch[link->batch_end])) {
        struct packet *packet = &link->batch[link->batch_end++].packet;
        if (packet->kind == PACKET_DATA)
            choose_stripes(link, packet);
    }

    size_t count = 0, skip = link->batch_sent;
    for (size_t i = link->batch_start; i < link->batch_end; i++, skip = 0) {
        struct outgoing *outgoing = &link->batch[i];
        size_t header_sent = MIN(skip, sizeof(struct packet)), payload_sent = skip - header_sent;
        size_t payload = payload_bytes(&outgoing->packet);
        if (header_sent < sizeof(struct packet))
            parts[count++] = (struct iovec){(char *)&outgoing->packet + header_sent,
                                            sizeof(struct packet) - header_sent};
        if (payload)
            parts[count++] = (struct iovec){(char *)outgoing->request->buffer + payload_sent,
                                            payload - payload_sent};
    }
    return count;
}

static void account_sent(struct tcp_link *link, size_t bytes)
{
    link->batch_sent += bytes;
    for (; link->batch_start < link->batch_end; link->batch_start++) {
        struct outgoing *outgoing = &link->batch[link->batch_start];
        size_t payload = payload_bytes(&outgoing->packet);
        if (link->batch_sent < sizeof(struct packet) + payload)
            break;
        link->batch_sent -= sizeof(struct packet) + payload;
        context_of(link)->counters->tcp_bytes += payload;
        if (has_payload(&outgoing->packet))
            outgoing->request->done = true;
        else if (outgoing->packet.kind == PACKET_DATA)
            stripes_start(&link->stripes_out, outgoing->request, stripes_of(&outgoing->packet));
    }
}

/* The kernel does not say which buffer of the batch an EFAULT means. */
static vb_status explain_send_error(const struct tcp_link *link)
{
    if (errno != EFAULT)
        return FAIL(VB_ERR_PEER, "cannot send over TCP: %m");
    for (size_t i = link->batch_start; i < link->batch_end; i++) {
        size_t bytes = payload_bytes(&link->batch[i].packet);
        if (bytes && !buffer_is_mapped(link->batch[i].request->buffer, bytes))
            return fail_unreadable(link->batch[i].request->buffer, bytes);
    }
    return fail_unreadable(NULL, 0);
}

static void send_packets(struct tcp_link *link)
{
    struct iovec parts[2 * BATCH_MAX];
    struct msghdr message = {.msg_iov = parts};
    while (link->watched && (message.msg_iovlen = gather_batch(link, parts))) {
        ssize_t sent = sendmsg(link->watch.fd, &message, MSG_NOSIGNAL);
        if (sent < 0) {
            if (errno != EAGAIN)
                fail_link(link, explain_send_error(link));
            break;
        }
        as_tcp(link->protocol.link.transport)->moved = true;
        account_sent(link, sent);
        if (link->batch_start < link->batch_end)
            break; /* the socket is full */
    }
}

/* ---- Receiving ---- */

/* So that a long payload wakes a sleeper once, and not for each few segments. The kernel still
 * wakes it if its buffer runs short, and reads that do not block ignore this. */
static void set_low_water(struct tcp_link *link, int bytes)
{
    if (link->watched && bytes != link->low_water)
        setsockopt(link->watch.fd, SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof bytes);
    link->low_water = bytes;
}

static void account_received(struct tcp_link *link, size_t bytes)
{
    link->destination += bytes;
    link->payload_left -= bytes;
    if (link->payload_left == 0) {
        link->destination = NULL;
        protocol_finish(&link->protocol);
    }
}

/* Has the kernel write one byte there, by way of a socket option that costs nothing to read. */
static bool probe_byte(const struct tcp_link *link, char *byte)
{
    return getsockopt(link->watch.fd, SOL_SOCKET, SO_TYPE, byte, &(socklen_t){1}) == 0 ||
           errno != EFAULT;
}

/* The kernel writes most of a large message, and reports a bad buffer. But the message's start
 * comes through the inbox, and copying that would crash. It spans at most two pages. */
static vb_status check_writable(const struct tcp_link *link, char *destination, size_t bytes)
{
    char *last = destination + bytes - 1;
    bool one_page = (uintptr_t)destination / INBOX_BYTES == (uintptr_t)last / INBOX_BYTES;
    if (probe_byte(link, destination) && (one_page || probe_byte(link, last)))
        return VB_OK;
    return fail_unwritable(destination, bytes);
}

/* Later packets may be taken in while its payload is still on the way. */
static vb_status receive_on_stripes(struct tcp_link *link, const struct packet *packet)
{
    if (stripes_of(packet) > link->stripes_in.count)
        return FAIL(VB_ERR_PEER, "it broke the protocol with more stripes than connections");
    stripes_start(&link->stripes_in, link->protocol.receiving, stripes_of(packet));
    link->protocol.receiving = NULL;
    return VB_OK;
}

static vb_status empty_inbox(struct tcp_link *link)
{
    const char *next = link->inbox, *end = next + link->inbox_used;
    while ((size_t)(end - next) >= sizeof(struct packet)) {
        struct packet packet;
        memcpy(&packet, next, sizeof packet);
        next += sizeof packet;
        void *destination;
        TRY(protocol_arrive(&link->protocol, &packet, &(struct target){0}, &destination));
        if (stripes_of(&packet))
            TRY(receive_on_stripes(link, &packet));
        if (!has_payload(&packet))
            continue;
        size_t here = MIN(packet.bytes, (size_t)(end - next));
        if (packet.kind == PACKET_DATA && here)
            TRY(check_writable(link, destination, here));
        exec_copy_small(destination, next, here);
        link->destination = destination;
        link->payload_left = packet.bytes;
        account_received(link, here);
        next += here;
    }
    link->inbox_used = end - next;
    memmove(link->inbox, next, link->inbox_used);
    return VB_OK;
}

/* Gives VB_PENDING when the socket is likely to be empty, or a long payload is complete: that
 * should be used while it is in the cache. */
static vb_status receive_once(struct tcp_link *link)
{
    struct iovec parts[] = {
        {link->destination, link->payload_left},
        {link->inbox + link->inbox_used, INBOX_BYTES - link->inbox_used},
    };
    ssize_t got =
        link->destination
            ? recvmsg(link->watch.fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0)
            : recv(link->watch.fd, parts[1].iov_base, parts[1].iov_len, 0);
    if (got == 0)
        return FAIL(VB_ERR_PEER, "its TCP connection closed");
    if (got < 0 && errno == EFAULT)
        return fail_unwritable(link->destination, link->payload_left);
    if (got < 0)
        return errno == EAGAIN ? VB_PENDING : FAIL(VB_ERR_PEER, "cannot receive over TCP: %m");

    as_tcp(link->protocol.link.transport)->moved = true;
    size_t stored = MIN((size_t)got, link->payload_left);
    if (stored)
        account_received(link, stored);
    link->inbox_used += got - stored;
    TRY(empty_inbox(link));
    bool filled = (size_t)got == parts[0].iov_len + parts[1].iov_len;
    return filled && stored < INBOX_BYTES ? VB_OK : VB_PENDING;
}

static void receive_packets(struct tcp_link *link)
{
    vb_status status = link->watched ? VB_OK : VB_PENDING;
    while (status == VB_OK)
        status = receive_once(link);
    if (status != VB_PENDING)
        fail_link(link, status);
    if (unlikely(stripes_are_busy(&link->stripes_in)))
        stripes_advance(&link->stripes_in);
    if (link->payload_left < (size_t)link->low_water)
        set_low_water(link, 1);
}

static void on_ready(struct watch *watch, uint32_t events)
{
    if (events & ~EPOLLOUT)
        receive_packets(container_of(watch, struct tcp_link, watch));
}

/* ---- The transport ---- */

static bool expects_packets(const struct tcp_link *link)
{
    return link->protocol.waiting || link->destination || stripes_are_busy(&link->stripes_in);
}

static bool take_moved(struct tcp_transport *tcp)
{
    bool moved = tcp->moved;
    tcp->moved = false;
    return moved;
}

static bool tcp_poll(struct transport *transport)
{
    struct tcp_transport *tcp = as_tcp(transport);
    if (tcp->armed)
        return false;
    size_t tried = 0;
    list_for_each (link, &tcp->busy_links, struct tcp_link, protocol.busy_node) {
        if (++tried > LINKS_TRIED_MAX) {
            loop_run(transport->context->engine_loop, 0, NULL);
            break;
        }
        receive_packets(link);
    }
    return take_moved(tcp);
}

static bool tcp_flush(struct transport *transport)
{
    list_for_each (link, &as_tcp(transport)->busy_links, struct tcp_link, protocol.busy_node) {
        send_packets(link);
        if (unlikely(stripes_are_busy(&link->stripes_out)))
            stripes_advance(&link->stripes_out);
        bool blocked = link->batch_start < link->batch_end;
        if (link->watched && blocked != link->awaits_room)
            loop_modify(transport->context->engine_loop, &link->watch,
                        EPOLLIN | (blocked ? EPOLLOUT : 0));
        link->awaits_room = blocked;
        if (!blocked && !expects_packets(link) && !stripes_are_busy(&link->stripes_out))
            list_remove(&link->protocol.busy_node);
    }
    return take_moved(as_tcp(transport));
}

/* The sockets are always in the engine's loop, so an armed poll has nothing to do. It must not run
 * that loop either, which would use up another transport's wake. */
static void tcp_arm(struct transport *transport, bool armed)
{
    as_tcp(transport)->armed = armed;
    list_for_each (link, &as_tcp(transport)->busy_links, struct tcp_link, protocol.busy_node)
        if (armed && link->payload_left > INBOX_BYTES)
            set_low_water(link, MIN(link->payload_left, LOW_WATER_MAX));
}

static vb_status tcp_link_create(struct transport *transport, int peer, struct link **made,
                                 struct endpoint_info *own)
{
    struct tcp_link *link = heap_calloc(1, sizeof *link);
    if (!link)
        return VB_ERR_NOMEM;
    protocol_link_init(&link->protocol, transport, peer, &as_tcp(transport)->busy_links);
    link->protocol.polled_if_busy = true;
    link->protocol.eager_limit = EAGER_LIMIT;
    link->watch = (struct watch){-1, on_ready};
    link->low_water = 1;
    stripes_init(&link->stripes_out, &link->protocol.link, true, &as_tcp(transport)->moved);
    stripes_init(&link->stripes_in, &link->protocol.link, false, &as_tcp(transport)->moved);
    link->stripe_count.wanted = MAX(transport->context->settings->tcp_stripes, 1);
    list_append(&as_tcp(transport)->links, &link->node);
    *made = &link->protocol.link;
    return VB_OK;
}

static vb_status tcp_link_connect(struct link *link, const struct endpoint_info *theirs)
{
    return VB_OK;
}

static bool stays_on_this_host(int socket)
{
    struct address own = socket_own_address(socket), theirs = socket_peer_address(socket);
    return address_is_loopback(&theirs) ||
           strcmp(address_host(&own).text, address_host(&theirs).text) == 0;
}

static vb_status tcp_link_start(struct link *base, int socket)
{
    struct tcp_link *link = container_of(base, struct tcp_link, protocol.link);
    link->watch.fd = socket;
    TRY(loop_add(context_of(link)->engine_loop, &link->watch, EPOLLIN));
    link->watched = true;
    link->learns_count = !context_of(link)->settings->tcp_stripes && !stays_on_this_host(socket);
    return VB_OK;
}

static void tcp_link_add_socket(struct link *base, int socket, bool was_requested)
{
    struct tcp_link *link = container_of(base, struct tcp_link, protocol.link);
    stripes_add_socket(was_requested ? &link->stripes_out : &link->stripes_in, socket);
    if (was_requested) {
        link->awaits_socket = false;
        request_socket_if_lacking(link);
    }
}

/* The sockets stay open, so that peers hear the real cause before they see them close. */
static void tcp_halt(struct transport *transport)
{
    list_for_each (link, &as_tcp(transport)->links, struct tcp_link, node)
        stop_watching(link);
}

static void tcp_destroy(struct transport *transport)
{
    list_for_each (link, &as_tcp(transport)->links, struct tcp_link, node) {
        stop_watching(link);
        fd_close(&link->watch.fd);
        stripes_close(&link->stripes_out);
        stripes_close(&link->stripes_in);
        protocol_link_free_channels(&link->protocol);
        free(link);
    }
    free(as_tcp(transport));
}

static const struct transport_ops tcp_ops = {
    .kind = TRANSPORT_TCP,
    .link_create = tcp_link_create,
    .link_connect = tcp_link_connect,
    .link_start = tcp_link_start,
    .link_add_socket = tcp_link_add_socket,
    .channel_open = protocol_channel_open,
    .channel_close = protocol_channel_close,
    .send = protocol_send,
    .receive = protocol_receive,
    .release = protocol_release,
    .poll = tcp_poll,
    .flush = tcp_flush,
    .arm = tcp_arm,
    .halt = tcp_halt,
    .destroy = tcp_destroy,
};

vb_status tcp_transport_create(struct transport_context *context, struct transport **transport)
{
    struct tcp_transport *tcp = heap_calloc(1, sizeof *tcp);
    if (!tcp)
        return VB_ERR_NOMEM;
    tcp->transport = (struct transport){&tcp_ops, context};
    list_init(&tcp->links);
    list_init(&tcp->busy_links);
    *transport = &tcp->transport;
    return VB_OK;
}
