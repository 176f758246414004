/* A session's step statistics: what the data path tells its recorder, which it always has. All of
 * this runs with the lock held. */
#pragma once

#include "engine/operation.h"
#include "engine/timing.h"
#include "session/session.h"

/* After memory_open, and before the ranks meet. */
vb_status recording_open(struct session *session);
/* When no Work is left. The roster may be empty. Safe if recording_open failed, or never ran. */
void recording_close(struct session *session);

/* The call is the operation's, with its algorithm settled. */
void recording_add_operation(vb_comm *comm, const struct operation *operation,
                             const struct call *call, const struct timing *timing,
                             vb_status status);
/* A message with that rank of the group, which is done now. */
void recording_add_transfer(vb_comm *comm, const struct timing *timing, int peer, size_t bytes,
                            bool sends, uint64_t posted);
