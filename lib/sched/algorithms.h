/* The entry points of each algorithm's file.
 *
 * A prepare function cuts the data, and sets the plan's rounds, scratch, critical path and
 * yield_round, for two ranks or more.
 *
 * Most are free of deadlock for one reason: all ranks count rounds alike, and a message is taken no
 * later than the round after the one that sent it. So a step never waits for a later one, as long
 * as a slot that was sent is left alone for the next round. That is why slots alternate. Where a
 * message is taken a longer lag after its send, there is one more slot than rounds in the lag.
 */
#pragma once

#include "sched/pipeline.h"
#include "sched/team.h"
#include "sched/yield.h"

void ring_prepare(struct plan *plan);
void tree_prepare(struct plan *plan);
void doubling_prepare(struct plan *plan);
void direct_prepare(struct plan *plan);
void local_prepare(struct plan *plan);
void hierarchical_prepare(struct plan *plan);

/* The parts that algorithms borrow from each other. */

void binomial_prepare(struct plan *plan);
void binomial_broadcast(const struct team *team, int root, struct data data,
                        struct step_sink *sink);

/* Reduces every member's `mine`, all of one form, into every member's `result`. */
#define DOUBLING_SLOTS 2
void doubling_allreduce(const struct plan *plan, const struct team *team, struct data mine,
                        struct data result, struct step_sink *sink);
int doubling_hops(int members);
void doubling_barrier(const struct team *team, struct step_sink *sink);

struct direct_cut {
    size_t slice_min_bytes; /* a buffer has no more owners than get this much each */
    size_t piece_max_bytes;
    size_t wanted_chunks; /* of a reduction, so that its stages overlap */
};
void direct_prepare_cut(struct plan *plan, const struct direct_cut *cut);

void pairwise_prepare(struct plan *plan, size_t longest_bytes);
void bruck_prepare(struct plan *plan); /* for even blocks that fit a bundle */
void host_ring_prepare(struct plan *plan);

/* A critical path on which any hop may be between hosts. */
static inline struct critical_path path_anywhere(const struct plan *plan, int hops)
{
    return (struct critical_path){.hops = hops, .crossings = plan->layout->hosts > 1 ? hops : 0};
}

/* A critical path of `passes` passes along a tree, whose lowest levels stay within hosts. */
static inline struct critical_path path_in_tree(const struct plan *plan, int passes, int height)
{
    int crossings = MIN(height, log2_up(plan->layout->hosts));
    return (struct critical_path){.hops = passes * height, .crossings = passes * crossings};
}

/* The rounds from one stage of a pipeline to the next. A lone chunk passes them all in one. */
static inline size_t stage_lag(const struct plan *plan)
{
    return plan->chunks > 1;
}

/* Scratch for `slots` slots that chunks use in turn. With fewer chunks, fewer are needed. */
static inline size_t slots_in_turn(const struct plan *plan, size_t slots)
{
    return MIN(slots, plan->chunks) * plan->slot_bytes;
}

/* False, with the plan unchanged, if the operation is too large for tiny.c. */
bool tiny_prepare(struct plan *plan);

/* For an algorithm of one round and one hop, with no scratch. */
static inline void prepare_one_round(struct plan *plan,
                                     void (*round)(const struct plan *, size_t, struct step_sink *))
{
    plan->rounds = plan->chunks = 1;
    plan->scratch_bytes = 0;
    plan->path = (struct critical_path){.hops = 1};
    plan->yield_round = round;
}
