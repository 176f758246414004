/* A session's pool. All run with the lock held. */
#pragma once

#include "session/session.h"

/* Before the ranks meet. */
vb_status memory_open(struct session *session);
/* For each generation, once the roster is set and the transports are chosen. */
void memory_settle(struct session *session);
/* Takes the pool's whole limit, if the settings ask for that and it has not been done. That can
 * outlast the heartbeat timeout, so it releases the lock, and must not hold up a join. */
vb_status memory_preallocate(struct session *session);
/* When no Work is left, and before the transports go. The session keeps its hold on the pool. Safe
 * if memory_open failed, or never ran. It releases the lock for a while. */
void memory_close(struct session *session);
