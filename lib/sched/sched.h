/* Algorithms: pure functions from a plan and a round's number to that round's steps. */
#pragma once

#include "sched/step.h"

enum collective {
    COLLECTIVE_ALLREDUCE,
    COLLECTIVE_REDUCE,
    COLLECTIVE_REDUCE_SCATTER,
    COLLECTIVE_BROADCAST,
    COLLECTIVE_ALLGATHER,
    COLLECTIVE_GATHER,
    COLLECTIVE_SCATTER,
    COLLECTIVE_ALLTOALL,
    COLLECTIVE_BARRIER,
    COLLECTIVE_COUNT
};

extern const char *const collective_names[COLLECTIVE_COUNT + 1]; /* ends in NULL */

/* Sets of collectives, for plan_is. */
#define COLLECTIVE_BIT(name) (1U << COLLECTIVE_##name)
#define REDUCTIONS                                                                                 \
    (COLLECTIVE_BIT(ALLREDUCE) | COLLECTIVE_BIT(REDUCE) | COLLECTIVE_BIT(REDUCE_SCATTER))
#define INPUT_IN_BLOCKS                                                                            \
    (COLLECTIVE_BIT(REDUCE_SCATTER) | COLLECTIVE_BIT(SCATTER) | COLLECTIVE_BIT(ALLTOALL))
#define OUTPUT_IN_BLOCKS                                                                           \
    (COLLECTIVE_BIT(ALLGATHER) | COLLECTIVE_BIT(GATHER) | COLLECTIVE_BIT(ALLTOALL))

/* The agreed topology. A host is a set of ranks that map each other's memory. */
struct layout {
    int size, hosts;
    const int *order;      /* position in the ring -> rank; a host's ranks are neighbours */
    const int *position;   /* rank -> position */
    const int *host_of;    /* rank -> host */
    const int *host_start; /* host -> its first position; hosts + 1 entries */
    bool oversubscribed;   /* some machine has more ranks than cores for them */
};

/* The longest run of messages that each wait for the one before: what the cost model cannot see in
 * one rank's steps. */
struct chain {
    int hops;
    int crossings; /* the hops between hosts */
    int fill;      /* for how many chunks' time the busiest rank idles while a pipeline fills */
    int period;    /* if it is run again and again, the rounds that it takes; or else 0 */
};

struct plan {
    /* The same on every rank. Only these may shape the messages. */
    enum collective collective;
    const struct layout *layout;
    int root;
    size_t count;         /* elements in a block; the largest, if they are uneven */
    const size_t *counts; /* by rank if they are uneven, or else NULL */
    size_t element_size, partial_size;
    size_t chunk_bytes; /* the longest message; 64 or more */
    bool deterministic; /* a reduction must be the left fold in rank order */

    /* This rank's own. In an uneven alltoall `count` is 0, and `counts` is this rank's too;
     * the caller has checked that its two counts for this rank are equal. */
    int rank;
    const size_t *out_counts; /* an uneven alltoall's; `counts` are its input's */
    bool in_place;
    bool private_output; /* peers cannot read the output where it lies, as they can scratch */

    /* Set by sched_prepare. */
    size_t rounds;
    size_t scratch_bytes; /* bounded, however long the message */
    void (*yield_round)(const struct plan *plan, size_t round, struct step_sink *sink);
    struct chain chain;
    size_t chunks, slices, piece_max, slot_bytes; /* see cut.h */
    size_t notes[8];                              /* what else the algorithm worked out once */
};

static inline bool plan_is(const struct plan *plan, unsigned collectives)
{
    return collectives >> plan->collective & 1;
}

static inline bool plan_has_blocks(const struct plan *plan)
{
    return plan_is(plan, INPUT_IN_BLOCKS) || plan_is(plan, OUTPUT_IN_BLOCKS);
}

static inline size_t plan_bytes(const struct plan *plan)
{
    return plan->count * plan->element_size;
}

/* What a message and a byte cost. Integers, so that every rank prices alike. */
struct link_cost {
    uint64_t latency_ns;  /* until a message's first byte arrives */
    uint64_t overhead_ns; /* of a rank's own time, for each message */
    uint64_t ps_per_byte;
};

struct costs {
    struct link_cost local, network;
    uint64_t reduce_ps_per_byte; /* for each input */
};

/* Rough figures for mapped memory, and for a network of RDMA or TCP. */
struct costs sched_default_costs(bool rdma);
size_t sched_default_chunk_bytes(const struct layout *layout);
/* As the chunk, it asks for no pipelining: only what is longer is cut. */
#define CHUNK_MAX_BYTES (16 * MIB)

/* These three read only the part of the plan that all ranks share. In deterministic mode only
 * direct and local cover a reduction. */
bool sched_covers(vb_algo algo, const struct plan *plan);
/* False where it would take too many links, or make a copy that a large operation must not. */
bool sched_is_advisable(vb_algo algo, const struct plan *plan);
/* The cheapest algorithm that covers the plan. It is slow next to a small operation, so cache it.
 * Apart from speed, the answer holds for any count, counts and root. */
vb_algo sched_choose(const struct plan *plan, const struct costs *costs);
/* What the cost model expects of an algorithm that covers the plan, with even counts. */
uint64_t sched_predict_ns(vb_algo algo, const struct plan *plan, const struct costs *costs);

/* Fills in the rest of the plan, for an algorithm that covers it. A group of one has local steps
 * only. With more ranks there are messages even for a count of 0, so that a mismatch shows. */
void sched_prepare(vb_algo algo, struct plan *plan);
