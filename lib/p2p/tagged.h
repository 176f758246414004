/* Tagged sends and receives, by the eager and rendezvous protocols that p2p.h draws. */
#pragma once

#include "p2p/peer.h"

void tagged_send(struct p2p_request *send);
void tagged_receive(struct p2p_request *receive);
message_handler tagged_take_message;
