/* The same bits on every rank, the left fold in deterministic mode, and particular values. */
#include <math.h>
#include <string.h>

#include "tests/support/sweep.h"

#define DETERMINISTIC "VERBENA_DETERMINISTIC=1"

static const vb_dtype floats[] = {VB_F16, VB_BF16, VB_F32, VB_F64};

static vb_opts with_algo(vb_algo algo)
{
    vb_opts opts = VB_OPTS_INIT;
    opts.algo = algo;
    return opts;
}

static void fill_inexact(void *array, size_t count, vb_dtype dtype, vb_op op, uint64_t seed)
{
    for (size_t i = 0; i < count; i++)
        element_store(dtype, array, i, element_inexact(dtype, op, &seed));
}

/* Outside the library, so that a faulty collective cannot vouch for another. */
static void check_same_on_all_ranks(int rank, const void *data, size_t bytes)
{
    if (rank == 0)
        memcpy(job_shared(), data, bytes);
    job_meet();
    CHECK(memcmp(job_shared(), data, bytes) == 0);
    job_meet();
}

static void same_bits(vb_comm *comm, int rank, int size)
{
    static const size_t counts[] = {5, 300, 20011};
    static const vb_op ops[] = {VB_SUM, VB_AVG, VB_PROD, VB_PREMUL_SUM};
    for (int i = 0; i < ALGO_COUNT * 3 * 4; i++) {
        vb_opts opts = with_algo(i % ALGO_COUNT);
        opts.premul_factor = 1 / (rank + 3.0);
        size_t count = counts[i % 3];
        vb_dtype dtype = floats[i % 4];
        vb_op op = ops[(i / 4 + size) % 4];
        check_context("%zu %s, %s, %s", count, dtype_names[dtype], op_names[op],
                      algo_names[opts.algo]);

        size_t bytes = count * vb_dtype_size(dtype);
        struct buffer in = buffer_create(comm, (rank + i / 5) % MEMORY_KINDS, bytes, rank % 3);
        struct buffer out = buffer_create(comm, (rank + i / 2) % MEMORY_KINDS, bytes, 0);
        char *result = (rank + i / 3) % 2 ? in.data : out.data;
        fill_inexact(in.data, count, dtype, op, i * 100 + rank);
        MUST(vb_allreduce(comm, in.data, result, count, dtype, op, &opts, NULL));
        check_same_on_all_ranks(rank, result, bytes);
        buffer_destroy(&in);
        buffer_destroy(&out);
    }
}

JOB_OF(same_bits, with_a_few_ranks, same_bits, .ranks = 3, .up_to = 4, .networks = ON_EACH)
JOB_OF(same_bits, with_small_chunks_and_other_kernels, same_bits, .ranks = 7, .networks = ON_EACH,
       .settings = "VERBENA_CHUNK_BYTES=8192 1:VERBENA_KERNELS=portable 4:VERBENA_KERNELS=portable")

static void left_fold(vb_comm *comm, int rank, int size)
{
    sweep_run(comm,
              (struct sweep){.trials = SWEEP_CYCLE, .max_bytes = 512 << 10, .deterministic = true});
}

JOB_OF(deterministic, is_the_left_fold, left_fold, .ranks = 2, .up_to = 5, .networks = ON_EACH,
       .settings = DETERMINISTIC)
JOB_OF(deterministic, with_more_ranks_than_a_kernel_takes, left_fold, .ranks = 9,
       .networks = ON_EACH, .settings = DETERMINISTIC)
JOB_OF(deterministic, on_another_placement, left_fold, .ranks = 6, .networks = ON_SHM_AND_TCP,
       .hosts = "cbacba", .settings = DETERMINISTIC " VERBENA_CHUNK_BYTES=4096")

JOB(deterministic, fused_and_separate_give_the_same_bits, .ranks = 5, .networks = ON_EACH,
    .settings = DETERMINISTIC)
{
    enum { PARTS = 4, TOTAL = 1 + 7 + 1000 + 70000 };
    static const size_t counts[PARTS] = {1, 7, 1000, 70000};
    static float in[TOTAL], fused[TOTAL], separate[TOTAL], listed[TOTAL];
    fill_inexact(in, TOTAL, VB_F32, VB_SUM, rank);

    const void *ins[PARTS];
    void *outs[PARTS];
    for (size_t part = 0, at = 0; part < PARTS; at += counts[part++]) {
        ins[part] = in + at;
        outs[part] = listed + at;
        MUST(vb_allreduce(comm, in + at, separate + at, counts[part], VB_F32, VB_SUM, NULL, NULL));
    }
    MUST(vb_allreduce(comm, in, fused, TOTAL, VB_F32, VB_SUM, NULL, NULL));
    MUST(vb_allreduce_list(comm, ins, outs, counts, PARTS, VB_F32, VB_SUM, NULL, NULL));
    for (size_t i = 0; i < TOTAL; i++) {
        CHECK_EQ(element_load(VB_F32, separate, i), element_load(VB_F32, fused, i));
        CHECK_EQ(element_load(VB_F32, listed, i), element_load(VB_F32, fused, i));
    }
}

JOB(deterministic, refuses_an_algorithm_of_another_order, .ranks = 3, .settings = DETERMINISTIC)
{
    static const vb_algo others[] = {VB_ALGO_RING, VB_ALGO_TREE, VB_ALGO_DOUBLING};
    float value = 1;
    for (int i = 0; i < 3; i++) {
        vb_opts opts = with_algo(others[i]);
        MUST_FAIL(VB_ERR_INVALID,
                  vb_allreduce(comm, &value, &value, 1, VB_F32, VB_SUM, &opts, NULL),
                  algo_names[others[i]]);
    }
    MUST(vb_allreduce(comm, &value, &value, 1, VB_F32, VB_SUM, NULL, NULL));
    CHECK(value == 3);
}

/* Reduces this rank's value in every reducing operation, under every algorithm. */
static void check_reduction(vb_comm *comm, vb_dtype dtype, vb_op op, double mine, double expected)
{
    enum { COUNT = 37, FORMS = 6 };
    int rank = vb_rank(comm), size = vb_size(comm);
    element in[COUNT * JOB_RANKS_MAX], out[FORMS][COUNT];
    size_t counts[JOB_RANKS_MAX];
    const void *ins[JOB_RANKS_MAX];
    for (int i = 0; i < COUNT * size; i++)
        element_store(dtype, in, i, element_from(dtype, mine));
    for (int peer = 0; peer < JOB_RANKS_MAX; peer++) {
        counts[peer] = COUNT;
        ins[peer] = (char *)in + peer * COUNT * vb_dtype_size(dtype);
    }

    for (vb_algo algo = 0; algo < ALGO_COUNT; algo++) {
        check_context("%s of %g as %s, %s", op_names[op], mine, dtype_names[dtype],
                      algo_names[algo]);
        vb_opts opts = with_algo(algo);
        int root = (int)algo % size;
        memset(out, BUFFER_FILL, sizeof out);
        MUST(vb_allreduce(comm, in, out[0], COUNT, dtype, op, &opts, NULL));
        MUST(vb_allreduce_list(comm, ins, (void *[]){out[1]}, counts, 1, dtype, op, &opts, NULL));
        MUST(vb_reduce_scatter(comm, in, out[2], COUNT, dtype, op, &opts, NULL));
        MUST(vb_reduce_scatterv(comm, in, out[3], counts, dtype, op, &opts, NULL));
        MUST(vb_reduce_scatter_list(comm, ins, out[4], counts, dtype, op, &opts, NULL));
        MUST(vb_reduce(comm, in, out[5], COUNT, dtype, op, root, &opts, NULL));
        for (int form = 0; form < FORMS - (rank != root); form++) {
            for (int i = 0; i < COUNT; i++) {
                double actual = element_value(dtype, element_load(dtype, out[form], i));
                CHECK_THAT(isnan(expected)
                               ? isnan(actual)
                               : actual == expected && !signbit(actual) == !signbit(expected),
                           "call %d gave %g, not %g", form, actual, expected);
            }
        }
    }
}

JOB(values, the_average_of_1_and_3_is_2, .ranks = 2, .networks = ON_EACH)
{
    for (vb_dtype dtype = 0; dtype < VB_BOOL; dtype++)
        check_reduction(comm, dtype, VB_AVG, rank ? 3 : 1, 2);
    check_reduction(comm, VB_I32, VB_AVG, rank ? -4 : -1, -2);
}

JOB(values, the_average_in_a_group_of_one_is_the_input, .ranks = 1)
{
    for (vb_dtype dtype = 0; dtype < VB_BOOL; dtype++)
        check_reduction(comm, dtype, VB_AVG, 7, 7);
}

JOB(values, half_types_round_once, .ranks = 5, .networks = ON_EACH)
{
    for (int large = 0; large < size; large += 2) {
        check_reduction(comm, VB_BF16, VB_SUM, rank == large ? 256 : 1, 260);
        check_reduction(comm, VB_F16, VB_SUM, rank == large ? 2048 : 1, 2052);
    }
    check_reduction(comm, VB_F16, VB_AVG, 60000, 60000);
}

JOB(values, nan_on_any_rank_wins_min_and_max, .ranks = 3, .networks = ON_EACH)
{
    for (int i = 0; i < 4 * size; i++) {
        double mine = rank == i % size ? NAN : (double)rank;
        check_reduction(comm, floats[i % 4], VB_MIN, mine, NAN);
        check_reduction(comm, floats[i % 4], VB_MAX, mine, NAN);
    }
}

JOB(values, negative_zero_is_below_zero, .ranks = 3, .networks = ON_SHM_AND_TCP)
{
    for (int i = 0; i < 4 * size; i++) {
        check_reduction(comm, floats[i % 4], VB_MIN, rank == i % size ? -0.0 : 0.0, -0.0);
        check_reduction(comm, floats[i % 4], VB_MAX, rank == i % size ? 0.0 : -0.0, 0.0);
    }
}

JOB(values, integers_wrap, .ranks = 2)
{
    check_reduction(comm, VB_I8, VB_SUM, 100, -56);
    check_reduction(comm, VB_U8, VB_PROD, 20, 144);
    check_reduction(comm, VB_I32, VB_SUM, rank ? INT32_MAX : 1, INT32_MIN);
}

JOB(values, bool_sum_is_or_and_prod_is_and, .ranks = 3, .networks = ON_EACH)
{
    check_reduction(comm, VB_BOOL, VB_SUM, 0, 0);
    check_reduction(comm, VB_BOOL, VB_SUM, rank == 1, 1);
    check_reduction(comm, VB_BOOL, VB_SUM, rank ? 128 : 0, 1);
    check_reduction(comm, VB_BOOL, VB_PROD, rank != 1, 0);
    check_reduction(comm, VB_BOOL, VB_PROD, 16 << rank, 1);
}

JOB(values, a_reduction_that_the_type_lacks_is_an_error, .ranks = 2)
{
    element data[3] = {0};
    for (vb_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        for (vb_op op = 0; op < OP_COUNT; op++) {
            if (type_takes(dtype, op))
                continue;
            MUST_FAIL(VB_ERR_INVALID, vb_allreduce(comm, data, data, 1, dtype, op, NULL, NULL),
                      op_names[op]);
            MUST_GIVE(VB_ERR_INVALID, vb_reduce(comm, data, data, 1, dtype, op, 0, NULL, NULL));
            MUST_GIVE(VB_ERR_INVALID,
                      vb_reduce_scatter(comm, data, data + 2, 1, dtype, op, NULL, NULL));
        }
    }
    MUST(vb_barrier(comm, NULL, NULL));
}
