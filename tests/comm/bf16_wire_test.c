/* fp32 reductions that travel as bf16. */
#include <math.h>

#include "tests/support/job.h"
#include "tests/support/steady.h"

#define COUNT 40000
#define RANKS_MAX 5
#define NARROW "VERBENA_BF16_WIRE=1 VERBENA_CHUNK_BYTES=16K"

static float in[RANKS_MAX * COUNT], out[COUNT], all[RANKS_MAX][COUNT];

static float value_of(int rank, size_t element)
{
    return 1 + (float)((element * 31 + (size_t)rank * 17) % 1000) / 997;
}

static void fill(int rank, size_t count)
{
    for (size_t i = 0; i < count; i++)
        in[i] = value_of(rank, i);
}

/* Each rank's input and each partial sum is rounded once, by up to 2^-9 of itself. */
static void check_close(const float *result, size_t count, size_t first, int size, float divisor)
{
    for (size_t i = 0; i < count; i++) {
        float sum = 0;
        for (int rank = 0; rank < size; rank++)
            sum += value_of(rank, first + i);
        CHECK_THAT(fabsf(result[i] * divisor - sum) <= sum * (float)(size + 1) / 256,
                   "element %zu is %g, not %g", i, result[i], sum / divisor);
    }
}

static void reduce_by_each_algorithm(vb_comm *comm, int rank, int size)
{
    vb_opts opts = VB_OPTS_INIT;
    for (opts.algo = VB_ALGO_AUTO; opts.algo <= VB_ALGO_HIERARCHICAL; opts.algo++) {
        for (size_t count = 4; count <= COUNT; count *= 100) {
            check_context("algorithm %d, count %zu", opts.algo, count);
            fill(rank, count * size);
            float *result = rank % 2 ? in : out;
            MUST(vb_allreduce(comm, in, result, count, VB_F32, VB_AVG, &opts, NULL));
            check_close(result, count, 0, size, (float)size);
            MUST(vb_allgather(comm, result, all, count, VB_F32, NULL, NULL));
            for (size_t i = 0; i < count * size; i++)
                CHECK(((float *)all)[i] == result[i % count]);

            fill(rank, count * size);
            MUST(vb_reduce_scatter(comm, in, out, count, VB_F32, VB_SUM, &opts, NULL));
            check_close(out, count, rank * count, size, 1);
            MUST(vb_reduce(comm, in, out, count, VB_F32, VB_SUM, 1, &opts, NULL));
            check_close(out, rank == 1 ? count : 0, 0, size, 1);
        }
    }
}

JOB_OF(bf16_wire, gives_all_ranks_the_same_close_result, reduce_by_each_algorithm, .ranks = 3,
       .up_to = RANKS_MAX, .networks = ON_TCP | ON_SHM_AND_TCP, .settings = NARROW)
JOB_OF(bf16_wire, gives_that_on_the_late_executor, reduce_by_each_algorithm, .ranks = 3,
       .networks = ON_SHM_AND_TCP, .settings = NARROW " LATE_EXECUTOR=13")

JOB(bf16_wire, takes_a_list, .ranks = 3, .networks = ON_TCP, .settings = NARROW)
{
    size_t counts[] = {5, 0, COUNT - 105, 100};
    const void *ins[] = {in, NULL, in + 5, in + COUNT - 100};
    void *outs[] = {out, NULL, out + 5, out + COUNT - 100};
    fill(rank, RANKS_MAX * (size_t)COUNT);
    MUST(vb_allreduce_list(comm, ins, outs, counts, 4, VB_F32, VB_SUM, NULL, NULL));
    check_close(out, COUNT, 0, size, 1);
}

JOB(bf16_wire, halves_the_bytes, .ranks = 2, .networks = ON_TCP, .settings = NARROW)
{
    uint64_t before = counters_of(comm).tcp_bytes;
    MUST(vb_allreduce(comm, in, out, COUNT, VB_F32, VB_SUM, NULL, NULL));
    CHECK_EQ(counters_of(comm).tcp_bytes - before, COUNT * 2);
}

JOB(bf16_wire, leaves_one_host_exact, .ranks = 2, .settings = NARROW)
{
    fill(rank, RANKS_MAX * (size_t)COUNT);
    MUST(vb_allreduce(comm, in, out, COUNT, VB_F32, VB_SUM, NULL, NULL));
    for (size_t i = 0; i < COUNT; i++)
        CHECK(out[i] == value_of(0, i) + value_of(1, i));
}

JOB(bf16_wire, is_refused_in_deterministic_mode, .ranks = 1, .joins_itself = true,
    .settings = NARROW " VERBENA_DETERMINISTIC=1")
{
    MUST_FAIL(VB_ERR_INVALID, vb_init(NULL, &comm), "VERBENA_BF16_WIRE", "VERBENA_DETERMINISTIC");
}
