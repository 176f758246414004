/* Which algorithm covers which collective, and the call of its prepare function. */
#include "sched/sched.h"

#include "base/names.h"
#include "sched/algorithms.h"

#define ALL_COLLECTIVES ((1U << COLLECTIVE_COUNT) - 1)

const char *const collective_names[] = {"allreduce", "reduce", "reduce_scatter", "broadcast",
                                        "allgather", "gather", "scatter",        "alltoall",
                                        "barrier",   NULL};

static const struct {
    void (*prepare)(struct plan *plan);
    unsigned collectives;
    bool folds_in_rank_order;
} algorithms[ALGO_COUNT] = {
    [VB_ALGO_RING] = {ring_prepare,
                      REDUCTIONS | COLLECTIVE_BIT(BROADCAST) | COLLECTIVE_BIT(ALLGATHER)},
    [VB_ALGO_TREE] = {tree_prepare, COLLECTIVE_BIT(ALLREDUCE) | COLLECTIVE_BIT(REDUCE) |
                                        COLLECTIVE_BIT(BROADCAST) | COLLECTIVE_BIT(GATHER) |
                                        COLLECTIVE_BIT(SCATTER)},
    [VB_ALGO_DOUBLING] = {doubling_prepare, COLLECTIVE_BIT(ALLREDUCE) | COLLECTIVE_BIT(ALLGATHER) |
                                                COLLECTIVE_BIT(ALLTOALL) | COLLECTIVE_BIT(BARRIER)},
    [VB_ALGO_DIRECT] = {direct_prepare, ALL_COLLECTIVES & ~COLLECTIVE_BIT(BARRIER), true},
    [VB_ALGO_LOCAL] = {local_prepare, ALL_COLLECTIVES, true},
    [VB_ALGO_HIERARCHICAL] = {hierarchical_prepare,
                              COLLECTIVE_BIT(ALLREDUCE) | COLLECTIVE_BIT(REDUCE_SCATTER) |
                                  COLLECTIVE_BIT(BROADCAST) | COLLECTIVE_BIT(ALLGATHER) |
                                  COLLECTIVE_BIT(BARRIER)},
};

bool sched_covers(vb_algo algo, const struct plan *plan)
{
    const struct layout *layout = plan->layout;

    if ((unsigned)algo >= ALGO_COUNT || !plan_is(plan, algorithms[algo].collectives))
        return false;
    if (plan->deterministic && plan_is(plan, REDUCTIONS) && !algorithms[algo].folds_in_rank_order)
        return false;
    if (algo == VB_ALGO_LOCAL)
        return layout->hosts == 1;
    if (algo == VB_ALGO_HIERARCHICAL)
        return layout->hosts > 1 && layout->hosts < layout->size;
    return true;
}

/* Even one input has to be finished: premultiplied, say, or given the canonical NaN. */
static void alone_round(const struct plan *plan, size_t chunk, struct step_sink *sink)
{
    struct piece piece = cut_part(block_count(plan, 0), plan->chunks, chunk);

    if (plan_is(plan, REDUCTIONS))
        yield_fold_of_all(sink, plan, piece, 0, last_use(output(plan, piece)));
    else
        yield_keep(sink, plan, piece);
}

__attribute__((noinline)) static void prepare_alone(struct plan *plan)
{
    bool is_done = plan_is(plan, COLLECTIVE_BIT(BARRIER) | COLLECTIVE_BIT(BROADCAST)) ||
                   (plan->in_place && !plan_is(plan, REDUCTIONS));

    plan->chunks = is_done ? 0 : divide_up(block_count(plan, 0), cut_limit(plan, SIZE_MAX));
    plan->rounds = plan->chunks;
    plan->scratch_bytes = plan->slot_bytes = 0;
    plan->path = (struct critical_path){0};
    plan->yield_round = alone_round;
}

void sched_prepare(vb_algo algo, struct plan *plan)
{
    if (unlikely(plan->layout->size == 1))
        prepare_alone(plan);
    else
        algorithms[algo].prepare(plan);
}
