/* The message protocol that verbs and TCP have in common.
 *
 *   eager        sender --EAGER--> receiver   A short message goes at once, if the channel has the
 *                                             credits. If no receive is posted, it waits in scratch
 *                                             as an unexpected message, so the link never blocks.
 *   rendezvous   sender <---CTS--- receiver   For a long one, the receiver sends a clear-to-send
 *                sender ---DATA--> receiver   when it posts its receive. The payload then goes
 *                                             straight to the receive's buffer.
 *
 * There is no RTS, since both ends know each message's length. protocol.c decides which packet goes
 * next, and matches those that arrive. The transport moves them:
 *
 *   out   protocol_send queues a request; the transport's flush takes packets from protocol_next
 *   in    the transport's poll calls protocol_arrive, stores the payload, and calls protocol_finish
 */
#pragma once

#include "base/hash_table.h"
#include "transport/transport.h"

#define PROTOCOL_SHORT_ID_BITS 26 /* verbs uses the rest of 32 to count a write's stripes */
#define PROTOCOL_SHORT_ID_MAX ((UINT32_C(1) << PROTOCOL_SHORT_ID_BITS) - 1)
#define TARGET_KEYS_MAX 8

enum packet_kind { PACKET_EAGER, PACKET_CTS, PACKET_DATA, PACKET_EAGER_CREDITS, PACKET_CLOSE };

struct packet {
    uint64_t channel;
    uint64_t call_hash;
    uint32_t bytes;         /* of the message */
    uint32_t eager_credits; /* given back to the channel's other direction */
    union {
        uint32_t short_id;   /* CTS and DATA: the channel, as the receiver numbers it */
        uint32_t part_bytes; /* EAGER, on verbs: those of the message that are in this packet */
    };
    uint16_t kind;
    uint8_t receive_credits[2]; /* verbs only: receives that have been posted again */
};

/* Where a large message goes, over verbs. */
struct target {
    uint64_t address;
    uint32_t keys[TARGET_KEYS_MAX]; /* one for each of the receiver's rails */
};

struct outgoing {
    struct packet packet;
    struct request *request; /* the send; the receive, for a CTS; otherwise NULL */
    struct target target;    /* for DATA */
};

struct protocol_link {
    struct link link;
    size_t eager_limit; /* the same at both ends */
    struct hash_table channels_by_id, channels_by_short_id;
    struct protocol_channel *recent; /* the last one found by id, or NULL */
    struct list sending_channels;    /* channels that may have a packet to send */
    uint32_t last_short_id;
    size_t waiting;          /* requests and closed channels that wait for a packet */
    struct list *busy_links; /* the transport's list of links that have work */
    struct list busy_node;
    bool polled_if_busy; /* so a receive makes it busy, and not only a packet to send */

    /* The EAGER or DATA packet that is coming in goes to one of these. */
    struct request *receiving;
    struct unexpected_message *unexpected;
};

void protocol_link_init(struct protocol_link *link, struct transport *transport, int peer,
                        struct list *busy_links);
void protocol_link_free_channels(struct protocol_link *link);

/* A transport may have room for DATA packets and not for the others, or the other way round. */
enum packet_class { CLASS_CONTROL = 1 << 0, CLASS_DATA = 1 << 1 };

/* The next packet of those classes. The transport sets a send's `done`. */
bool protocol_next_of(struct protocol_link *link, unsigned classes, struct outgoing *outgoing);
static inline bool protocol_next(struct protocol_link *link, struct outgoing *outgoing)
{
    return protocol_next_of(link, CLASS_CONTROL | CLASS_DATA, outgoing);
}
/* Sends a large receive's data to scratch, since the transport cannot reach its buffer. */
vb_status protocol_redirect(struct protocol_link *link, struct request *request);

/* For each packet that arrives. If it has a payload, the transport stores that at *destination, and
 * then calls protocol_finish; otherwise *destination is NULL. Only a CTS has a target. */
vb_status protocol_arrive(struct protocol_link *link, const struct packet *packet,
                          const struct target *target, void **destination);
void protocol_finish(struct protocol_link *link);
/* In place of both, when the peer has written a DATA packet's payload by itself. Sets *on_device if
 * that went to device memory, and otherwise leaves it. */
vb_status protocol_written(struct protocol_link *link, uint32_t short_id, bool *on_device);
/* Where the next such payload goes, for a transport that must store it before that call. */
vb_status protocol_find_destination(struct protocol_link *link, uint32_t short_id, size_t bytes,
                                    struct memory_ref *destination);

vb_status protocol_channel_open(struct link *link, uint64_t id, struct channel **channel);
void protocol_channel_close(struct link *link, uint64_t id);
void protocol_send(struct channel *channel, struct request *request);
void protocol_receive(struct channel *channel, struct request *request);
void protocol_release(struct channel *channel, struct request *request);
