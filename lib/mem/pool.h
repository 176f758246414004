/* The pool: the user's memory and the library's scratch, each under an allocator of its own, and
 * the ranges that the user has registered. Every function is thread-safe, and a user's allocation
 * that grows the pool does not hold up pool_find or scratch.
 *
 * With a GPU, the pool has a part for each kind of memory, and each part is a pool in its turn. A
 * call that takes an address finds its part. One that concerns the owner, the registrar or all
 * scratch covers them all. */
#pragma once

#include "mem/gauges.h"
#include "mem/options.h"
#include "mem/pool_span.h"

/* Work is numbered from 1, in the order that it starts. */
struct pool_work {
    uint64_t latest;
    uint64_t ended;     /* this one has, and all before it */
    bool has_callbacks; /* that have yet to return, and so might free */
};

/* The session, as the pool sees it. The pool calls it from users' threads, with no lock held. */
struct pool_owner {
    struct pool_work (*look_at_work)(struct pool_owner *owner);
    /* An allocation from that part is about to fail with the last error, to which this may add. */
    void (*exhausted)(struct pool_owner *owner, vb_pool *part);
};

struct pool_usage {
    size_t region_bytes, bytes_in_use, scratch_bytes;
    size_t peak_bytes_in_use;
    uint64_t total_bytes, allocations; /* the user's, ever */
};

struct pool_allocation {
    void *base;
    uint64_t id; /* from 1, never reused */
    size_t requested_bytes, allocated_bytes;
    char name[POOL_NAME_MAX]; /* as the user gave it, or empty: see printable_copy */
};

/* It starts with one reference, and no region. vb_pool_alloc, vb_pool_free and vb_pool_release are
 * its public side. */
vb_status pool_create(const struct pool_options *options, vb_pool **pool);
void pool_retain(vb_pool *pool);
/* Adds the pinned and the device part, which hold the GPU. Only once. They take the
 * host's options, but for `retained_bytes`. */
vb_status pool_add_gpu(vb_pool *pool, struct gpu *gpu, size_t retained_bytes);
/* NULL for those two, until then. */
vb_pool *pool_part(vb_pool *pool, enum memory_kind kind);
enum memory_kind pool_memory(const vb_pool *part);

/* Replaces the owner, and gives the old one once no call of it is running. Either may be NULL. */
struct pool_owner *pool_set_owner(vb_pool *pool, struct pool_owner *owner);
struct pool_owner *pool_owner(vb_pool *pool);

/* The limit is on the user's regions; 0, as at first, is what the host and the cgroup can give.
 * Regions above a lower one go if they are idle. For split_cap, see bfc_init; 0: the usual. */
void pool_set_limit(vb_pool *pool, size_t limit, size_t split_cap);
/* Grows to the limit, in one region. */
vb_status pool_preallocate(vb_pool *pool);

/* Attaches all present and future memory; on failure, none. One registrar at a time. */
vb_status pool_set_registrar(vb_pool *pool, const struct pool_registrar *registrar);
/* For the end of the last group: detaches everything, and drops the registrar, the registered
 * ranges and all scratch. Peers may still map that scratch, so its contents stay. */
void pool_retire(vb_pool *pool);

/* For the end of a generation: drops the host's scratch in the same way, and frees the rest. That
 * holds only payloads, which a late reader knows not to trust, and unpinning it would wait for all
 * of the application's streams. */
void pool_drop_scratch(vb_pool *pool);

vb_status pool_register(vb_pool *pool, void *ptr, size_t bytes);
/* For memory of the pool's GPU, which the caller has checked. See pool_span.h for the id. */
vb_status pool_register_device(vb_pool *pool, void *ptr, size_t bytes, uint64_t buffer_id);
vb_status pool_deregister(vb_pool *pool, void *ptr);
/* The lowest registered range that shares a byte with this one, if there is any. */
bool pool_first_registered(vb_pool *pool, const void *ptr, size_t bytes, struct pool_span *range);

/* Scratch is aligned to 256 bytes, does not count against the limit, and its regions stay until
 * pool_drop_scratch or pool_retire. Freeing NULL does nothing. */
vb_status pool_scratch_alloc(vb_pool *pool, size_t bytes, void **ptr);
/* Of the wanted kind. If the device is full it gives pinned memory, which the GPU can use too. */
vb_status pool_scratch_alloc_of(vb_pool *pool, enum memory_kind wanted, size_t bytes,
                                struct memory_ref *scratch);
void pool_scratch_free(vb_pool *pool, void *ptr);

/* Whether one span holds the whole range. */
bool pool_find(vb_pool *pool, const void *ptr, size_t bytes, struct pool_span *span);
/* The same, but only for a region that peers can map. */
static inline bool pool_find_region(vb_pool *pool, const void *ptr, size_t bytes,
                                    struct pool_span *span)
{
    return pool_find(pool, ptr, bytes, span) && span->mappable;
}
/* False once a region is released. Its pages are gone by then, even where a peer maps them. */
bool pool_has_region(vb_pool *pool, uint32_t id);
struct pool_usage pool_usage(vb_pool *pool);
/* Keeps these up to date, one for each kind of memory. Call it while the pool is empty, or with
 * NULL, which stops it. */
void pool_publish(vb_pool *pool, struct pool_gauges *gauges);

/* Later allocations carry this step. */
void pool_set_step(vb_pool *pool, uint64_t step);
/* The user's live allocation that holds the address, if there is one. */
bool pool_describe(vb_pool *pool, const void *ptr, struct pool_allocation *allocation);
/* Reports each of the user's allocations (positive) and frees (negative), in allocated bytes. The
 * observer runs on the user's thread under the part's lock, so one at a time for each kind of
 * memory: it must not call the pool or take the engine's lock. NULL stops it; no call is running
 * once this returns. */
void pool_observe(vb_pool *pool, pool_observer *observer, void *context);
