/* A layer over the allocator for the user's memory. It labels each chunk for dumps and errors,
 * keeps totals, and defers the reuse of freed chunks. The allocator must be tagged. It takes no
 * lock. */
#pragma once

#include "mem/bfc.h"
#include "mem/options.h"

typedef uint32_t label_id; /* an index into the labels; 0 is none */

struct label {
    uint64_t address;
    size_t bytes, requested_bytes;
    uint64_t action; /* the count of allocations and frees, with this allocation */
    uint64_t step;
    bool named;

    /* A held chunk is a deferred free: the user has freed it, but Work in flight may still use
     * it. */
    label_id next_held;
    uint64_t freed_at_count; /* 0 unless it is held */
    uint64_t awaited_work;
};

/* Zeroed, it is empty. */
struct tracker {
    struct label *labels;
    char (*names)[POOL_NAME_MAX]; /* apart, since most are never touched */
    label_id *spares;
    label_id capacity, ever_used, spare_count;
    /* Freed labels wait here while they are prefetched, so that reusing one misses no cache. */
    label_id warming[8];
    unsigned next_warming;

    label_id first_held, last_held;
    uint64_t step, actions, allocations, total_bytes;
    size_t bytes_in_use, peak_bytes_in_use, largest_allocation;

    uint64_t *use_gauge; /* follows bytes_in_use, unless it is NULL */
    pool_observer *observer;
    void *observer_context;
    enum memory_kind memory; /* for the observer */

    size_t history[POOL_HISTORY]; /* bytes in use after an action, at its count modulo this */
};

void tracker_clear(struct tracker *tracker);

/* The name may be NULL. */
enum bfc_result tracker_alloc(struct tracker *tracker, struct bfc *bfc, size_t bytes,
                              const char *name, uint64_t *address);
/* Unless `awaited_work` is 0, the chunk is held until tracker_release gets that far. */
enum bfc_result tracker_free(struct tracker *tracker, struct bfc *bfc, uint64_t address,
                             uint64_t awaited_work);
void tracker_release(struct tracker *tracker, struct bfc *bfc, uint64_t ended_work);

/* The label of the chunk around an address, in use or held; or NULL. */
const struct label *tracker_find(const struct tracker *tracker, const struct bfc *bfc,
                                 uint64_t address);
const char *tracker_name(const struct tracker *tracker, const struct label *label);
