#include "p2p/peer.h"

/* A fragment. It lies in scratch, from which a transport can send without registering anything. */
struct outgoing {
    struct list node;
    struct request request;
    char data[];
};

struct p2p_peer *peer_get(struct p2p *p2p, int rank)
{
    struct p2p_peer *peer = p2p->peers[rank];
    if (likely(peer) || !(peer = heap_calloc(1, sizeof *peer)))
        return peer;
    peer->rank = rank;
    list_init(&peer->unposted);
    list_init(&peer->posted);
    list_init(&peer->closing);
    list_init(&peer->outbound.requests);
    list_init(&peer->inbound.requests);
    list_append(&p2p->peer_list, &peer->node);
    return p2p->peers[rank] = peer;
}

void peer_free_all(struct p2p *p2p)
{
    list_for_each (peer, &p2p->peer_list, struct p2p_peer, node)
        free(peer);
    free(p2p->peers);
}

void peer_report_malformed(struct p2p *p2p, const struct p2p_peer *peer)
{
    engine_fail(p2p->engine,
                FAIL(VB_ERR_PEER, "a malformed message came from rank %d", peer->rank));
}

/* ---- Sending ---- */

/* The header is NULL for all but a message's first. */
static inline bool queue_fragment(struct p2p *p2p, struct p2p_peer *peer,
                                  const struct message_header *header, const char *payload,
                                  size_t payload_bytes)
{
    size_t header_bytes = header ? sizeof *header : 0, bytes = header_bytes + payload_bytes;
    struct outgoing *fragment = engine_alloc_scratch(p2p->engine, sizeof *fragment + bytes);
    if (!fragment)
        return false;
    fragment->request = (struct request){.buffer = fragment->data, .bytes = bytes};
    exec_copy_small(fragment->data, header, header_bytes);
    exec_copy_small(fragment->data + header_bytes, payload, payload_bytes);
    list_append(&peer->unposted, &fragment->node);
    peer->outgoing_count++;
    peer->sent++;
    return true;
}

void peer_send(struct p2p *p2p, struct p2p_peer *peer, const struct message_header *header,
               const void *payload)
{
    size_t bytes = message_payload_bytes(header);
    bool queued = queue_fragment(p2p, peer, header, payload, MIN(bytes, FRAGMENT_BYTES));
    for (size_t at = FRAGMENT_BYTES; queued && at < bytes; at += FRAGMENT_BYTES)
        queued = queue_fragment(p2p, peer, NULL, (const char *)payload + at,
                                MIN(bytes - at, FRAGMENT_BYTES));
}

static void discard(struct p2p *p2p, struct p2p_peer *peer, struct outgoing *message)
{
    list_remove(&message->node);
    pool_scratch_free(p2p->engine->pool, message);
    peer->outgoing_count--;
}

static bool post_messages(struct p2p *p2p, struct p2p_peer *peer)
{
    bool moved = !list_empty(&peer->unposted);
    list_for_each (message, &peer->unposted, struct outgoing, node) {
        list_remove(&message->node);
        list_append(&peer->posted, &message->node);
        peer->messages->ops->send(peer->messages, &message->request);
    }
    list_for_each (message, &peer->posted, struct outgoing, node) {
        if (!message->request.done)
            break;
        discard(p2p, peer, message);
        moved = true;
    }
    return moved;
}

/* ---- Receiving ---- */

static void reassemble(struct p2p *p2p, struct p2p_peer *peer, const char *data, size_t bytes,
                       message_handler *handle)
{
    struct reassembly *message = &peer->reassembly;
    if (bytes != MIN(message->header.bytes - message->bytes, FRAGMENT_BYTES)) {
        peer_report_malformed(p2p, peer);
        return;
    }
    exec_copy_small(message->payload + message->bytes, data, bytes);
    message->bytes += bytes;
    if (message->bytes < message->header.bytes)
        return;
    handle(p2p, peer, &message->header, message->payload);
    pool_scratch_free(p2p->engine->pool, message->payload);
    message->payload = NULL;
}

static void parse(struct p2p *p2p, struct p2p_peer *peer, const char *data, size_t bytes,
                  message_handler *handle)
{
    peer->received++;
    if (unlikely(peer->reassembly.payload)) {
        reassemble(p2p, peer, data, bytes, handle);
        return;
    }
    struct message_header header = {0};
    memcpy(&header, data, MIN(bytes, sizeof header));
    size_t payload_bytes = message_payload_bytes(&header);
    if (bytes != sizeof header + MIN(payload_bytes, FRAGMENT_BYTES) ||
        payload_bytes > EAGER_BYTES_MAX || header.kind > MESSAGE_CREDITS ||
        header.dtype >= DTYPE_COUNT) {
        peer_report_malformed(p2p, peer);
    } else if (likely(payload_bytes <= FRAGMENT_BYTES)) {
        handle(p2p, peer, &header, data + sizeof header);
    } else {
        peer->reassembly =
            (struct reassembly){header, engine_alloc_scratch(p2p->engine, payload_bytes)};
        if (peer->reassembly.payload)
            reassemble(p2p, peer, data + sizeof header, FRAGMENT_BYTES, handle);
    }
}

static bool read_messages(struct p2p *p2p, struct p2p_peer *peer, message_handler *handle)
{
    struct channel *channel = peer->messages;
    for (bool moved = false;; moved = true) {
        if (!peer->incoming_posted) {
            peer->incoming = (struct request){.any_length = true};
            channel->ops->receive(channel, &peer->incoming);
            peer->incoming_posted = true;
        }
        if (!peer->incoming.done || !engine_is_healthy(p2p->engine))
            return moved;
        parse(p2p, peer, peer->incoming.data.at, peer->incoming.bytes, handle);
        channel->ops->release(channel, &peer->incoming);
        peer->incoming_posted = false;
    }
}

static bool read_own_messages(struct p2p *p2p, struct p2p_peer *self, message_handler *handle)
{
    bool moved = false;
    struct outgoing *message;
    while (engine_is_healthy(p2p->engine) &&
           (message = list_first(&self->unposted, struct outgoing, node))) {
        parse(p2p, self, message->request.buffer, message->request.bytes, handle);
        discard(p2p, self, message);
        moved = true;
    }
    return moved;
}

bool peer_advance(struct p2p *p2p, struct p2p_peer *peer, message_handler *handle)
{
    if (peer_is_self(p2p, peer))
        return read_own_messages(p2p, peer, handle);
    if (unlikely(!peer->messages) &&
        !(peer->messages = engine_open_channel(p2p->engine, peer->rank, CHANNEL_MESSAGES)))
        return false;
    bool moved = read_messages(p2p, peer, handle);
    return post_messages(p2p, peer) | moved;
}
