/* An allocator that grows and releases its own regions. Thread-safe. */
#pragma once

#include <stdatomic.h>

#include "mem/spans.h"
#include "mem/tracker.h"

struct arena_rules {
    size_t split_cap;      /* see bfc_init */
    size_t doubling_end;   /* only a larger request gets a larger region than this */
    size_t retained_bytes; /* the most that idle regions may add up to; 0: no bound */
    bool keeps_regions;    /* until arena_reset; such an arena has no limit */
};

struct arena {
    struct arena_rules rules;
    const struct pool_options *options;
    struct spans *spans;

    /* Lets one thread at a time add or release regions, so that their sum stays within the limit.
     * It is taken before any other lock. An arena that keeps its regions does not use it: there,
     * each thread that needs a region makes one, and waits for nobody. */
    pthread_mutex_t growth_lock;
    atomic_size_t next_region_bytes;

    pthread_mutex_t lock; /* on the allocator; not held while a region is made or released */
    size_t limit;         /* on the sum of its regions; 0: none */
    struct bfc bfc;
    uint64_t *size_gauge; /* follows the sum of its regions, unless it is NULL */
    pthread_cond_t freed;
    unsigned waiters;
    _Atomic uint64_t openings;    /* counts events that may let it grow: releases, new limits */
    _Atomic int64_t last_release; /* when it last gave a region up, or 0 */
    struct tracker *tracker;      /* NULL: chunks have no labels */
};

struct arena_usage {
    size_t limit, region_bytes, largest_free;
    size_t idle_bytes;  /* in wholly free regions that could be released */
    size_t taken_bytes; /* in use or held */
    size_t held_bytes;
};

struct arena_request {
    size_t bytes;
    const char *name; /* may be NULL */

    enum bfc_result result; /* of the last search among the free chunks */
    uint64_t address;
    uint64_t openings; /* the arena's, when it last tried to grow */
};

void arena_init(struct arena *arena, struct arena_rules rules, const struct pool_options *options,
                struct spans *spans, struct tracker *tracker);
/* Closes every region, used or not. The contents stay for peers that map them. */
void arena_reset(struct arena *arena);
/* Frees every chunk, and keeps the regions. For an arena without a tracker. */
void arena_free_all(struct arena *arena);

/* Releases idle regions that no longer fit. Others stay, even above the limit. */
void arena_set_limit(struct arena *arena, size_t limit, size_t split_cap);
/* Takes all the room under the limit as one region. */
vb_status arena_fill(struct arena *arena);

/* Only from a free chunk. */
bool arena_take(struct arena *arena, struct arena_request *request);
/* Grows, or releases idle regions, where it must. Success leaves the last error as it was. */
vb_status arena_alloc(struct arena *arena, struct arena_request *request);

/* Without a tracker. The first is arena_take with less to do; it gives NULL if no chunk fits. */
void *arena_take_plain(struct arena *arena, size_t bytes);
vb_status arena_free_plain(struct arena *arena, void *ptr);

/* With a tracker. For the numbers of Work, see tracker_free. */
vb_status arena_free(struct arena *arena, void *ptr, uint64_t awaited_work);
void arena_release(struct arena *arena, uint64_t ended_work);
bool arena_holds_chunks(struct arena *arena);

/* Whether the request might succeed once everything is freed. */
bool arena_frees_could_help(struct arena *arena, size_t bytes);
/* Waits until there is room for a request that arena_alloc refused; false if there is none by the
 * deadline. */
bool arena_await_room(struct arena *arena, const struct arena_request *request, int64_t deadline);

struct arena_usage arena_usage(struct arena *arena);
