/* A copy of the state of the user's memory, at one instant. */
#pragma once

#include "mem/pool.h"

/* A free chunk has only an address and a size. A held one (see tracker.h) keeps its other
 * fields. */
struct snapshot_chunk {
    uint64_t address;
    size_t bytes, requested_bytes;
    uint64_t action, step;
    uint64_t freed_at_count; /* 0 unless it is held */
    bool in_use;
    char name[POOL_NAME_MAX]; /* as the user gave it */
};

struct pool_snapshot {
    uint64_t allocations, actions;
    size_t bytes_in_use, peak_bytes_in_use, largest_allocation;
    size_t history[POOL_HISTORY]; /* bytes in use after an action, at its count modulo this */

    /* Regions come from the highest down, and their chunks upwards. So a chunk starts where the one
     * before it ends only within a region, even where regions touch. */
    size_t chunk_count;
    struct snapshot_chunk chunks[];
};

/* Release it with free(). */
vb_status pool_take_snapshot(vb_pool *pool, struct pool_snapshot **snapshot);
