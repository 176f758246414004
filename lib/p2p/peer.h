/* The channel that carries messages to and from a peer. A rank's messages to itself need none. */
#pragma once

#include "p2p/state.h"

/* Channel ids. A group's channel for collectives has the group's id, which is a hash. */
enum { CHANNEL_MESSAGES = 1, CHANNEL_RENDEZVOUS_DATA = 2 };

/* For a rank of the job. NULL if memory has run out. */
struct p2p_peer *peer_get(struct p2p *p2p, int rank);
void peer_free_all(struct p2p *p2p);

static inline bool peer_is_self(const struct p2p *p2p, const struct p2p_peer *peer)
{
    return peer->rank == p2p->engine->roster->rank;
}

/* Queues a copy of the message. If scratch runs out, it ends the generation. */
void peer_send(struct p2p *p2p, struct p2p_peer *peer, const struct message_header *header,
               const void *payload);

typedef void message_handler(struct p2p *p2p, struct p2p_peer *peer,
                             const struct message_header *header, const void *payload);
/* Hands over the messages that have come, and posts those that are queued. Whether anything
 * happened. */
bool peer_advance(struct p2p *p2p, struct p2p_peer *peer, message_handler *handle);
/* Ends the generation. */
void peer_report_malformed(struct p2p *p2p, const struct p2p_peer *peer);
