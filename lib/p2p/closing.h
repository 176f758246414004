/* Fails a send or receive whose peer has finalized the group.
 *
 * Finalizing sends nothing by itself, since most members never wait for it. A request that has
 * stalled asks to be told. The answer takes another way than the peer's messages, so it says how
 * many of those come before it. */
#pragma once

#include "p2p/notice.h"

/* This rank finalizes a group, or all of them. */
void closing_close_group(struct p2p *p2p, uint64_t group);
void closing_close_all(struct p2p *p2p);

void closing_watch(struct p2p *p2p, struct flow *flow);
/* For a receive from any source. Whether every other member is known to have finalized. */
bool closing_watch_all_others(struct p2p *p2p, const struct group *group);
void closing_take_notice(struct p2p *p2p, int rank, const struct notice *notice);
/* After the peer's messages have been read. Whether anything happened. */
bool closing_advance(struct p2p *p2p, struct p2p_peer *peer);

/* For an unmatched request of a flow that is closed. */
void closing_fail(struct p2p_request *request);
