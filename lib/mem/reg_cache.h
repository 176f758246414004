/* Registrations of the application's ordinary memory.
 *
 * An address proves nothing about its pages. So an entry is one of these:
 *
 *     on demand     the NIC follows the page tables. A watch only tells when to prefetch again.
 *                   Inputs and outputs share no entry: under one that allows writes, mlx5 faults
 *                   every page in for writing, which fails if it has become read-only.
 *     pinned once   for one operation, where that takes less time than staging
 *     kept pinned   until a page_watch tells of a loss. The watch misses two calls, so this takes
 *                   the application's word that it makes neither.
 *
 * An entry is checked when an operation starts. From then until it ends, its caller must keep the
 * buffers mapped anyway. A buffer that gets no entry is staged, so nothing here is an error.
 *
 * All functions are thread-safe. */
#pragma once

#include "base/range.h"
#include "mem/pool_span.h"

/* Staging a shorter buffer costs too little to repay a registration soon. */
#define REG_CACHE_BYTES_MIN (128 * KIB)

struct reg_cache;
struct cache_entry;

enum cache_mapping { CACHE_PINNED, CACHE_ON_DEMAND, CACHE_ON_DEMAND_READ_ONLY };

/* The cache calls it with no lock held. */
struct cache_registrar {
    vb_status (*attach)(void *context, const struct pool_span *span, enum cache_mapping mapping,
                        void **registration);
    void (*detach)(void *context, void *registration);
    /* Has the NIC map a part of an on-demand span. NULL if it has no on-demand paging. */
    bool (*prefetch)(void *context, const struct pool_span *span, const char *start, size_t bytes,
                     bool writes);
    bool (*may_pin)(void *context, size_t bytes);
    void *context;
    unsigned devices;   /* each pins the pages for itself */
    double wire_gbytes; /* of all together; 0 if the processor does the wire's work */
};

/* What an operation does with a buffer. */
struct buffer_use {
    const void *start;
    size_t bytes;
    bool writes;
    double copies; /* of the whole buffer that each thread would make, if it were staged */
};

/* The entries that one operation uses, for its output and its input. Zeroed, it is empty. */
struct cache_holds {
    struct cache_hold {
        struct cache_entry *entry;
        struct range buffer; /* the entry may cover more, but is proven good only for this */
    } held[2];
};

vb_status reg_cache_create(const struct cache_registrar *registrar, bool keep_pinned,
                           struct reg_cache **cache);
/* Nothing is held any more. It may be NULL. */
void reg_cache_destroy(struct reg_cache *cache);

/* Adds an entry for the buffer, if it can. This may register, so the caller holds no lock. */
void reg_cache_hold(struct reg_cache *cache, const struct buffer_use *use,
                    struct cache_holds *holds);
/* Deregisters what is pinned and not held; whether that, or the reaper, has made room. */
bool reg_cache_unpin(struct reg_cache *cache);

/* These three neither block nor call the registrar. */
void cache_holds_retain(const struct cache_holds *holds);
void cache_holds_release(const struct cache_holds *holds);
const struct pool_span *cache_holds_find(const struct cache_holds *holds, const void *start,
                                         size_t bytes);

static inline bool cache_holds_any(const struct cache_holds *holds)
{
    return unlikely(holds->held[0].entry != NULL);
}
