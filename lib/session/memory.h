/* Ties the pool to its session. None of these needs a lock. */
#pragma once

#include "engine/engine.h"
#include "stats/dump.h"

struct session_memory {
    struct pool_owner owner;
    struct engine *engine; /* which has the pool */
    int numa_node;         /* the pool's; -1 for none */
    struct dump_folder dumps;
    bool preallocated;
};

/* Before the ranks meet. */
vb_status memory_open(struct session_memory *memory, struct engine *engine, int numa_node);
/* For each generation, since the limit may be a share of the host's memory. */
void memory_set_limit(struct session_memory *memory);
/* Gives the pool its device memory, with the limit for that. */
vb_status memory_add_gpu(struct engine *engine, struct gpu *gpu);
/* Takes the pool's whole limit, if the settings ask for that and it has not been done. */
vb_status memory_preallocate(struct session_memory *memory);
/* When no Work is left, and before the transports go. The session keeps its hold on the pool. Safe
 * if memory_open failed, or never ran. The engine's lock must be free, since a thread that holds
 * the pool may be waiting for it. */
void memory_close(struct session_memory *memory);
