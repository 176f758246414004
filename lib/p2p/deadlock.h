/* Finds ranks that wait for each other in a cycle, as two do that both send before they receive. */
#pragma once

#include "p2p/notice.h"

/* Whether only a message from another rank can make this process call the library again: its one
 * thread is the one that waits, and no callback is due. */
bool deadlock_is_final(void);

/* For the unmatched request that a caller waits for. It has a flow. */
void deadlock_start_probe(const struct p2p_request *request);
void deadlock_take_probe(struct p2p *p2p, int rank, const void *data, size_t bytes);
