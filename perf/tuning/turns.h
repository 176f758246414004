/* Times several algorithms on one collective. They take turns, so that a spell of noise hits all of
 * them, and each is judged by the median call of its median turn. Every rank makes the same calls,
 * and gets the same times. */
#pragma once

#include "base/names.h"
#include "perf/collectives/bench.h"

#define TURNS 5
/* Of each algorithm, however short the budget. */
#define TURNS_CALLS_MIN (TURNS + 2)

struct turns {
    enum collective collective;
    vb_dtype dtype;
    size_t block_bytes;
    unsigned algos;   /* a bit for each */
    bool synchronize; /* a barrier follows each call, so that calls cannot overlap */
};

/* The buffers, which serve any group that shares the pool. */
struct turns_bench {
    struct bench bench;
    struct sweep_options options;
};

/* Close its `bench` in any case. */
vb_status turns_open(vb_comm *comm, size_t max_bytes, struct turns_bench *shared);

/* Takes about budget_us. Gives a call's microseconds, for each of the algorithms. */
vb_status turns_run(struct turns_bench *shared, vb_comm *comm, const struct turns *turns,
                    double budget_us, double medians[ALGO_COUNT]);
