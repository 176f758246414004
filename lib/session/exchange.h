/* The rendezvous of a job of a fixed size whose ranks know of no endpoint. Its messages then go
 * through the application's allgather or store, or through the store of torchrun's agent. */
#pragma once

#include "bootstrap/store.h"

/* Once. Without a store it uses the allgather, which a group of one does not need. The caller frees
 * the first generation. */
vb_status exchange_run(const struct settings *settings, struct store *store, int64_t deadline,
                       Verbena__MemberInfo *info, Verbena__Generation **first);
