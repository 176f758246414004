/* The inside of the pool, for the files that make it up. */
#pragma once

#include "mem/arena.h"
#include "mem/pool.h"

struct vb_pool {
    struct pool_options options;
    unsigned fork_depth;
    atomic_size_t references;
    struct arena user;
    struct arena scratch;
    struct tracker tracker; /* under the lock of `user` */

    _Atomic int64_t full_until; /* for a device: its scratch does not grow before then */
    vb_pool *host;              /* itself, or the pool that this one is a part of */

    /* The rest is used only in the host's pool, for all the parts. */
    vb_pool *_Atomic parts[MEMORY_KIND_COUNT];
    struct spans spans;
    struct pool_gauges *gauges; /* or NULL */
    pthread_mutex_t owner_lock; /* not held during a call of the owner */
    pthread_cond_t owner_idle;
    struct pool_owner *owner;
    unsigned owner_calls;
};

/* Also releases the chunks that were held for Work that has ended; without an owner, all has. */
struct pool_work owner_look_at_work(vb_pool *pool);
/* Only releases those chunks. */
void owner_catch_up(vb_pool *pool);
void owner_tell_exhausted(vb_pool *pool);

/* For a user's request that no free chunk fits: grows the pool, waits, or words the failure. */
vb_status shortage_alloc(vb_pool *pool, struct arena_request *request);
/* Puts the request and the arena's figures before the last error. */
void shortage_explain(struct arena *arena, const struct arena_request *request);
