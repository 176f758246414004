/* How data is cut into pieces, each of which travels as one message.
 *
 * One buffer is cut into chunks, which follow each other through an algorithm, and each chunk into
 * slices, which take different ways. Where there is a block for each rank, blocks stand for slices.
 *
 *     one buffer   | s0 s1 s2 | s0 s1 s2 |      blocks   | c0 c1 | c0 | c0 c1 |
 *                    chunk 0    chunk 1                   rank 0   rank 1  rank 2
 *
 * Cuts are even, so there is no tiny tail. Even a count of 0 has one chunk.
 */
#pragma once

#include "sched/plan.h"

/* Shorter messages get copied on the way, so nothing is sliced finer just to share out work. */
#define SLICE_MIN_BYTES (16 * KIB)
/* Nor is anything cut finer than this just to keep a pipeline full. */
#define CHUNK_MIN_BYTES (64 * KIB)

struct piece {
    int block;
    size_t offset, count;
};

/* The most bytes that an element takes in a message. Raw inputs widen too, if premultiplied. */
static inline size_t plan_width(const struct plan *plan)
{
    return plan_is(plan, REDUCTIONS) ? plan->partial_size : plan->element_size;
}

static inline size_t block_count(const struct plan *plan, int block)
{
    return plan->counts ? plan->counts[block] : plan->count;
}

/* One of `parts` nearly equal parts of `count` elements. The first is the longest. */
struct piece cut_part(size_t count, size_t parts, size_t index);
/* The most elements in a message of up to longest_bytes, and within the plan's own limit. */
size_t cut_limit(const struct plan *plan, size_t longest_bytes);
/* How many slices, from 1 to `most`, leave each at least least_bytes. */
int cut_slices(const struct plan *plan, int most, size_t least_bytes);

/* Sets the plan's chunks, slices, piece_max and slot_bytes. There are as many chunks as keep a
 * piece within longest_bytes, and up to wanted_chunks if pieces stay long enough. */
void cut_plan(struct plan *plan, int slices, size_t wanted_chunks, size_t longest_bytes);

static inline void cut_set(struct plan *plan, size_t chunks, size_t slices, size_t piece_max)
{
    plan->chunks = chunks;
    plan->slices = slices;
    plan->piece_max = piece_max;
    plan->slot_bytes = round_up(piece_max * plan_width(plan), CACHE_LINE);
}

/* cut_plan for one slice and the fewest chunks. A small operation gets by without a division. */
static inline void cut_chunks(struct plan *plan, size_t longest_bytes)
{
    if (likely(plan->count * plan_width(plan) <= MIN(longest_bytes, plan->chunk_bytes)))
        cut_set(plan, 1, 1, plan->count);
    else
        cut_plan(plan, 1, 1, longest_bytes);
}

/* Of uneven blocks, the shorter ones run out of chunks early. */
static inline size_t chunks_in(const struct plan *plan, int slice)
{
    if (!plan->counts || plan->chunks == 1)
        return plan->chunks;
    return MAX(1, divide_up(plan->counts[slice], plan->piece_max));
}

struct piece piece_of(const struct plan *plan, int slice, size_t chunk);

/* A whole chunk of one buffer that has one slice. */
static inline struct piece chunk_of(const struct plan *plan, size_t chunk)
{
    if (likely(plan->chunks == 1))
        return (struct piece){.count = plan->count};
    return cut_part(plan->count, plan->chunks, chunk);
}
