/* Which ranks take part in an exchange: ring positions, a host's ranks, and teams. */
#pragma once

#include "sched/plan.h"

/* The index modulo `size`, for an index from -size to 2 * size - 1. */
static inline int wrap(int index, int size)
{
    if (index < 0)
        return index + size;
    return index < size ? index : index - size;
}

static inline int log2_down(int value)
{
    return 31 - __builtin_clz(value);
}

static inline int log2_up(int value)
{
    return value > 1 ? log2_down(value - 1) + 1 : 0;
}

static inline int host_size(const struct layout *layout, int host)
{
    return layout->host_start[host + 1] - layout->host_start[host];
}

/* A rank's local index is its position among its host's ranks, in ring order. An index past the
 * last wraps round. */
static inline int host_rank(const struct layout *layout, int host, int local_index)
{
    return layout->order[layout->host_start[host] + local_index % host_size(layout, host)];
}

static inline int local_index_of(const struct layout *layout, int rank)
{
    return layout->position[rank] - layout->host_start[layout->host_of[rank]];
}

/* The members of an exchange: all ranks, or a column, which is the rank with one local index on
 * every host. */
struct team {
    const struct layout *hosts; /* NULL for all ranks */
    int local_index;
    int size, me;
};

static inline struct team team_of_all(const struct plan *plan)
{
    return (struct team){.size = plan->layout->size, .me = plan->rank};
}

static inline struct team team_of_column(const struct plan *plan, int local_index)
{
    const struct layout *layout = plan->layout;
    return (struct team){layout, local_index, layout->hosts, layout->host_of[plan->rank]};
}

static inline int team_rank(const struct team *team, int member)
{
    return team->hosts ? host_rank(team->hosts, member, team->local_index) : member;
}
