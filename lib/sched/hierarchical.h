/* What the hierarchical algorithms do inside a host. */
#pragma once

#include "sched/algorithms.h"

static inline int own_host(const struct plan *plan)
{
    return plan->layout->host_of[plan->rank];
}

static inline int own_host_size(const struct plan *plan)
{
    return host_size(plan->layout, own_host(plan));
}

static inline bool alone_on_host(const struct plan *plan)
{
    return own_host_size(plan) == 1;
}

static inline int local_peer(const struct plan *plan, int local_index)
{
    return host_rank(plan->layout, own_host(plan), local_index);
}

static inline int smallest_host_size(const struct layout *layout)
{
    int smallest = layout->size;
    for (int host = 0; host < layout->hosts; host++)
        smallest = MIN(smallest, host_size(layout, host));
    return smallest;
}

/* As many columns as every host has a rank for, and as get least_bytes each. */
static inline int count_columns(const struct plan *plan, size_t least_bytes)
{
    if (plan_bytes(plan) < 2 * least_bytes)
        return 1;
    return cut_slices(plan, smallest_host_size(plan->layout), least_bytes);
}

static inline void fold_add_host(struct fold *fold, const struct plan *plan, struct piece piece)
{
    for (int local_index = 0; local_index < own_host_size(plan); local_index++)
        fold_add(fold, contribution(plan, local_peer(plan, local_index), piece));
}

static inline void yield_send_to_host(struct step_sink *sink, const struct plan *plan,
                                      struct data from)
{
    int own_index = local_index_of(plan->layout, plan->rank);
    for (int distance = 1; distance < own_host_size(plan); distance++)
        yield_send(sink, from, local_peer(plan, own_index + distance));
}
