/* Channels for wires on which the sender pushes: verbs and TCP.
 *
 *   small   sender --EAGER--> receiver    Within the channel's budget. If no receive is posted, the
 *                                         message waits in scratch, so the wire is always drained.
 *   large   sender <--OFFER-- receiver    The receiver says where, and the sender writes straight
 *           sender --DATA---> receiver    there.
 *
 * This file decides what is sent and matches what arrives. The wire moves the packets. */
#pragma once

#include "transport/transport.h"

#define PUSH_TOKEN_MAX INT32_MAX /* the top bit is the wire's own */
#define TARGET_KEYS_MAX 8

enum packet_kind { PACKET_EAGER, PACKET_OFFER, PACKET_DATA, PACKET_BUDGET, PACKET_CLOSE };

struct packet {
    uint64_t channel;
    uint64_t call_hash;
    uint32_t bytes;  /* of the message */
    uint32_t budget; /* given back to the channel's other direction */
    uint32_t token;  /* the offer's channel, as its receiver numbers it */
    uint16_t kind;
    uint16_t credits; /* the wire's own */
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

struct push_link {
    struct link link;
    size_t eager_limit; /* the same at both ends */
    struct list channels;
    struct list talkers; /* channels that may have a packet to send */
    uint32_t last_token;
    size_t waiting;          /* requests and closed channels that wait for a packet */
    struct list *busy_links; /* the wire's; a link joins it when there is something to do */
    struct list busy_node;

    /* The EAGER or DATA packet that is coming in goes to one of these. */
    struct request *filling;
    struct parcel *parcel;
};

void push_link_init(struct push_link *link, struct transport *transport, int peer,
                    struct list *busy_links);
void push_link_free_channels(struct push_link *link);

/* The next packet, when the wire has room for one. The wire sets a send's `done`. */
bool push_next(struct push_link *link, struct outgoing *outgoing);
/* Makes an offered receive land in scratch, since the wire cannot reach its buffer. */
vb_status push_redirect(struct push_link *link, struct request *request);

/* For each packet that arrives. If it has a payload, the wire stores that at *landing, and then
 * calls push_finish; otherwise *landing is NULL. The target is an OFFER's. */
vb_status push_arrive(struct push_link *link, const struct packet *packet,
                      const struct target *target, void **landing);
void push_finish(struct push_link *link);
/* In place of both, when the peer has written a DATA packet's payload by itself. */
vb_status push_written(struct push_link *link, uint32_t token);

vb_status push_channel_open(struct link *link, uint64_t id, struct channel **channel);
void push_channel_close(struct link *link, uint64_t id);
void push_send(struct channel *channel, struct request *request);
void push_receive(struct channel *channel, struct request *request);
void push_release(struct channel *channel, struct request *request);
