#include "tests/support/steady.h"

#include "tests/support/elements.h"
#include "tests/support/job.h"

vb_counters counters_of(vb_comm *comm)
{
    vb_counters counters = {.size = sizeof counters};
    MUST(vb_get_counters(comm, &counters));
    return counters;
}

/* Odd rounds are in place. */
static void allreduce(vb_comm *comm, int32_t *in, int32_t *out, size_t count, vb_algo algo,
                      int round)
{
    int rank = vb_rank(comm), size = vb_size(comm);
    vb_opts opts = VB_OPTS_INIT;
    opts.algo = algo;
    if (round % 2)
        out = in;
    for (size_t i = 0; i < count; i++)
        in[i] = (int32_t)i + round + rank;
    MUST(vb_allreduce(comm, in, out, count, VB_I32, VB_SUM, &opts, NULL));
    for (size_t i = 0; i < count; i++)
        CHECK_THAT(out[i] == ((int32_t)i + round) * size + size * (size - 1) / 2,
                   "element %zu is wrong in round %d", i, round);
}

vb_counters steady_allreduce(vb_comm *comm, size_t bytes, vb_algo algo, int rounds,
                             void (*warmed_up)(void))
{
    check_context("a steady allreduce of %zu bytes, %s", bytes, algo_names[algo]);
    void *in, *out;
    MUST(vb_alloc(comm, bytes, &in));
    MUST(vb_alloc(comm, bytes, &out));
    for (int round = 0; round < 2; round++)
        allreduce(comm, in, out, bytes / sizeof(int32_t), algo, round);
    int64_t start = now_ms();
    if (warmed_up)
        warmed_up();

    vb_counters before = counters_of(comm);
    for (int round = 0; round < rounds; round++)
        allreduce(comm, in, out, bytes / sizeof(int32_t), algo, round);
    vb_counters after = counters_of(comm);
    CHECK_EQ(after.operations - before.operations, rounds);
    CHECK_EQ(after.staged_bytes - before.staged_bytes, 0);
    CHECK_EQ(after.registrations - before.registrations, 0);
    /* On a machine so slow that a call takes a second, rank 0 allocates to look into each stall. */
    uint64_t stalls = vb_rank(comm) == 0 ? (now_ms() - start) / 1000 : 0;
    uint64_t allocations = after.heap_allocations - before.heap_allocations;
    CHECK_THAT(allocations <= stalls, "%d heap allocations", (int)allocations);

    /* A peer that ran ahead to its next call would otherwise show in these counters. */
    job_meet();
    MUST(vb_free(comm, in));
    MUST(vb_free(comm, out));
    return (vb_counters){.shm_bytes = after.shm_bytes - before.shm_bytes,
                         .verbs_bytes = after.verbs_bytes - before.verbs_bytes,
                         .tcp_bytes = after.tcp_bytes - before.tcp_bytes};
}
