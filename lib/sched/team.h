/* Who takes part: places on a circle, a host's ranks, and teams. */
#pragma once

#include "sched/plan.h"

/* An index that is less than one turn off a circle of `size`, brought onto it. */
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

/* A host's ranks sit in seats 0, 1 and so on. Seats past the last go round again. */
static inline int host_rank(const struct layout *layout, int host, int seat)
{
    return layout->order[layout->host_start[host] + seat % host_size(layout, host)];
}

static inline int seat_of(const struct layout *layout, int rank)
{
    return layout->position[rank] - layout->host_start[layout->host_of[rank]];
}

/* The members of an exchange: all ranks, or the rank in one seat of every host. */
struct team {
    const struct layout *hosts; /* NULL for all ranks */
    int seat;
    int size, me;
};

static inline struct team team_of_all(const struct plan *plan)
{
    return (struct team){.size = plan->layout->size, .me = plan->rank};
}

static inline struct team team_of_seat(const struct plan *plan, int seat)
{
    const struct layout *layout = plan->layout;
    return (struct team){layout, seat, layout->hosts, layout->host_of[plan->rank]};
}

static inline int team_rank(const struct team *team, int member)
{
    return team->hosts ? host_rank(team->hosts, member, team->seat) : member;
}
