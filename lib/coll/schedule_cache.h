/* A cached schedule is a small collective's steps, worked out once, with channels and offsets.
 * Training repeats the same few calls, and planning would be half of their latency. */
#pragma once

#include "coll/planner.h"
#include "coll/runner.h"

#define CACHED_SCHEDULES 16

/* A slice, or a message. */
struct operand {
    struct channel *channel;
    uint32_t bytes;
    uint32_t offset; /* from the start of its place */
};

struct cached_step {
    unsigned message_mask; /* bit i: from[i] is a peer's message */
    struct operand to, from[REDUCE_INPUTS_MAX];
    struct reduction reduction; /* all but the addresses */
    struct step step;
};

struct cached_schedule {
    struct call call;
    bool usable; /* false if it has too many steps, or needs too much scratch */
    size_t length, capacity;
    struct cached_step *steps;
};

struct schedule_cache {
    uint64_t keys[CACHED_SCHEDULES]; /* 0: none */
    struct cached_schedule schedules[CACHED_SCHEDULES];
    unsigned next; /* to be replaced */
};

/* For an even operation of up to STEP_BUFFERED_BYTES. */
static inline uint64_t schedule_key(const struct operation *operation)
{
    const struct call *call = &operation->call;
    return (uint64_t)call->peer << 40 | call->count << 24 | call->kind << 20 | call->form << 16 |
           call->dtype << 12 | call->op << 8 | operation->asked_algo << 4 |
           operation->in_place << 1 | 1;
}

static inline struct cached_schedule *schedule_cache_find(struct schedule_cache *cache,
                                                          const struct operation *operation)
{
    uint64_t key = schedule_key(operation);
    for (int i = 0; i < CACHED_SCHEDULES; i++)
        if (cache->keys[i] == key)
            return &cache->schedules[i];
    return NULL;
}

/* The runner is idle. NULL while a link is being made. */
struct cached_schedule *schedule_cache_build(struct schedule_cache *cache, struct planner *planner,
                                             struct runner *runner,
                                             const struct operation *operation);
void schedule_cache_free(struct schedule_cache *cache);
