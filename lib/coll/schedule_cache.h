/* A cached schedule is a small collective's steps, worked out once, with channels and offsets.
 * Training repeats the same few calls, and planning would be half of their latency. */
#pragma once

#include "coll/planner.h"
#include "coll/runner.h"

/* In each group. A schedule is allocated when it is first needed, and takes 1 to 21 KiB. */
#define CACHED_SCHEDULES 128
#define SCHEDULE_BUCKET_BITS 7
#define SCHEDULE_BUCKETS (1 << SCHEDULE_BUCKET_BITS)
#define CACHED_BYTES_MAX (32 * KIB) /* in a block */

/* A slice, or a message. */
struct operand {
    struct channel *channel;
    size_t bytes;
    size_t offset; /* from the start of its place */
    enum place place;
    unsigned input; /* of the step */
    size_t request; /* a message's offset in struct active_step */
};

struct cached_step {
    enum step_kind kind; /* with no bytes, a reduction counts as a copy */
    /* The inputs are sorted, so that no loop has to test them: messages first, and then slices. */
    unsigned messages;
    struct operand to, from[REDUCE_INPUTS_MAX];
    struct reduction reduction; /* all but the addresses */
    struct step step;
};

struct schedule_key {
    uint64_t shape, rest;
};

struct cached_schedule {
    struct schedule_key key;
    struct cached_schedule *next; /* in its bucket, which has the newest first */
    struct call call;
    bool usable; /* false if it has too many steps, or needs too much scratch */
    size_t length, capacity;
    struct cached_step *steps, *end;
};

struct schedule_cache {
    struct cached_schedule *buckets[SCHEDULE_BUCKETS];
    unsigned count;
    unsigned hand; /* the bucket that last gave up a schedule */
};

/* For an even operation of up to CACHED_BYTES_MAX. */
static inline struct schedule_key schedule_key(const struct operation *operation)
{
    return (struct schedule_key){operation->call.shape,
                                 (operation->call.count * ALGO_COUNT + operation->asked_algo) * 2 +
                                     operation->in_place};
}

static inline size_t schedule_bucket(struct schedule_key key)
{
    return (key.shape + key.rest) * 0x9e3779b97f4a7c15U >> (64 - SCHEDULE_BUCKET_BITS);
}

static inline struct cached_schedule *schedule_cache_find(struct schedule_cache *cache,
                                                          const struct operation *operation)
{
    struct schedule_key key = schedule_key(operation);
    struct cached_schedule *schedule = cache->buckets[schedule_bucket(key)];
    while (schedule && unlikely(schedule->key.rest != key.rest || schedule->key.shape != key.shape))
        schedule = schedule->next;
    return schedule;
}

/* The runner is idle. Gives NULL while a link is being made, or with no memory. It may evict any
 * other schedule, so nothing may point to one once its call has left the fast path. */
struct cached_schedule *schedule_cache_build(struct schedule_cache *cache, struct planner *planner,
                                             struct runner *runner,
                                             const struct operation *operation);
void schedule_cache_free(struct schedule_cache *cache);
