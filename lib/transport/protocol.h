/* Channels for wires on which the sender pushes: verbs and TCP.
 *
 *   small   sender --EAGER--> receiver    Within the channel's budget. If no receive is posted, the
 *                                         message waits in scratch, so the wire is always drained.
 *   large   sender <--OFFER-- receiver    The receiver says where, and the sender writes straight
 *           sender --DATA---> receiver    there.
 *
 * This file decides what is sent and matches what arrives. The wire moves the packets. */
#pragma once

#include "base/hash_table.h"
#include "transport/transport.h"

#define PROTOCOL_TOKEN_MAX INT32_MAX /* the top bit is the wire's own */
#define TARGET_KEYS_MAX 8

enum packet_kind { PACKET_EAGER, PACKET_CTS, PACKET_DATA, PACKET_EAGER_CREDITS, PACKET_CLOSE };

struct packet {
    uint64_t channel;
    uint64_t call_hash;
    uint32_t bytes;         /* of the message */
    uint32_t eager_credits; /* given back to the channel's other direction */
    uint32_t token;         /* the offer's channel, as its receiver numbers it */
    uint16_t kind;
    uint16_t receive_credits; /* the wire's own */
};

/* Where a large message goes, on a wire that writes memory. */
struct target {
    uint64_t address;
    uint32_t keys[TARGET_KEYS_MAX]; /* one for each way into that memory */
};

struct outgoing {
    struct packet packet;
    struct request *request; /* the send; an OFFER's receive; otherwise NULL */
    struct target target;    /* for DATA */
};

struct protocol_link {
    struct link link;
    size_t eager_limit; /* the same at both ends */
    struct hash_table channels_by_id, channels_by_token;
    struct protocol_channel *recent; /* the last one found by id, or NULL */
    struct list sending_channels;    /* channels that may have a packet to send */
    uint32_t last_token;
    size_t waiting;          /* requests and closed channels that wait for a packet */
    struct list *busy_links; /* the wire's; a link joins it when there is something to do */
    struct list busy_node;

    /* The EAGER or DATA packet that is coming in goes to one of these. */
    struct request *receiving;
    struct unexpected_message *unexpected;
};

void protocol_link_init(struct protocol_link *link, struct transport *transport, int peer,
                        struct list *busy_links);
void protocol_link_free_channels(struct protocol_link *link);

/* The next packet, when the wire has room for one. The wire sets a send's `done`. */
bool protocol_next(struct protocol_link *link, struct outgoing *outgoing);
/* Makes an offered receive land in scratch, since the wire cannot reach its buffer. */
vb_status protocol_redirect(struct protocol_link *link, struct request *request);

/* For each packet that arrives. If it has a payload, the wire stores that at *landing, and then
 * calls protocol_finish; otherwise *landing is NULL. The target is an OFFER's. */
vb_status protocol_arrive(struct protocol_link *link, const struct packet *packet,
                          const struct target *target, void **destination);
void protocol_finish(struct protocol_link *link);
/* In place of both, when the peer has written a DATA packet's payload by itself. */
vb_status protocol_written(struct protocol_link *link, uint32_t token);

vb_status protocol_channel_open(struct link *link, uint64_t id, struct channel **channel);
void protocol_channel_close(struct link *link, uint64_t id);
void protocol_send(struct channel *channel, struct request *request);
void protocol_receive(struct channel *channel, struct request *request);
void protocol_release(struct channel *channel, struct request *request);
