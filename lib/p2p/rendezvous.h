/* Moves the data of large sends that have had their CTS, piece by piece. */
#pragma once

#include "p2p/state.h"

void rendezvous_add(struct rendezvous_queue *queue, struct p2p_request *request);
/* In both directions. Whether anything happened. */
bool rendezvous_advance(struct p2p *p2p, struct p2p_peer *peer);

static inline bool rendezvous_is_idle(const struct p2p_peer *peer)
{
    return list_empty(&peer->outbound.requests) && list_empty(&peer->inbound.requests);
}
