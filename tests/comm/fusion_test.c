/* Small asynchronous allreduces, fused. */
#include "tests/support/job.h"
#include "tests/support/steady.h"

#define OPERATIONS 300
#define LONGEST 200
#define FUSED "VERBENA_MAX_BATCH_SIZE=100 VERBENA_BATCH_TIMEOUT_US=1000000"

static float in[OPERATIONS][LONGEST], out[OPERATIONS][LONGEST];
static vb_work *works[OPERATIONS];

static size_t count_of(int operation)
{
    return operation * 7 % LONGEST;
}

/* Inexact, so that the order of a sum shows in its bits. */
static float value_of(int rank, int operation, size_t element)
{
    return 1.0F / (float)(3 + 7 * rank + operation + element) * (rank % 2 ? -1000.0F : 1.0F);
}

static void start(vb_comm *comm, int operation, bool in_place)
{
    float *source = in_place ? out[operation] : in[operation];
    for (size_t i = 0; i < LONGEST; i++)
        out[operation][i] = -1;
    for (size_t i = 0; i < count_of(operation); i++)
        source[i] = value_of(vb_rank(comm), operation, i);
    MUST(vb_allreduce(comm, source, out[operation], count_of(operation), VB_F32, VB_SUM, NULL,
                      &works[operation]));
}

static void finish(vb_comm *comm, int operation)
{
    MUST(vb_wait(works[operation]));
    for (size_t i = 0; i < LONGEST; i++) {
        float fold = value_of(0, operation, i);
        for (int rank = 1; rank < vb_size(comm); rank++)
            fold += value_of(rank, operation, i);
        CHECK_THAT(out[operation][i] == (i < count_of(operation) ? fold : -1),
                   "element %zu of operation %d", i, operation);
    }
}

static void fuse_many(vb_comm *comm, int rank, int size)
{
    for (int operation = 0; operation < OPERATIONS; operation++)
        start(comm, operation, (operation + rank) % 3 == 0);
    for (int operation = 0; operation < OPERATIONS; operation++)
        finish(comm, operation);
    CHECK(counters_of(comm).batches >= OPERATIONS / 100 &&
          counters_of(comm).batches < OPERATIONS / 10);
}

JOB_OF(fusion, gives_the_bits_of_separate_operations, fuse_many, .ranks = 4, .networks = ON_EACH,
       .settings = FUSED " VERBENA_DETERMINISTIC=1")
JOB_OF(fusion, works_on_the_late_executor, fuse_many, .ranks = 3, .networks = ON_EACH,
       .settings = FUSED " VERBENA_DETERMINISTIC=1 LATE_EXECUTOR=12")

JOB(fusion, is_off_by_default, .ranks = 2)
{
    start(comm, 1, false);
    finish(comm, 1);
    CHECK_EQ(counters_of(comm).batches, 0);
}

JOB(fusion, asks_no_rank_for_more_than_it_has_started, .ranks = 2, .networks = ON_EACH,
    .settings = FUSED)
{
    for (int operation = 0; operation < 50; operation++) {
        start(comm, operation, false);
        if (rank == 1)
            finish(comm, operation);
    }
    for (int operation = 0; rank == 0 && operation < 50; operation++)
        finish(comm, operation);
    CHECK_EQ(counters_of(comm).batches, 50);
}

JOB(fusion, closes_a_batch_while_nobody_waits, .ranks = 2,
    .settings =
        "VERBENA_MAX_BATCH_SIZE=100 0:VERBENA_BATCH_TIMEOUT_US=0 1:VERBENA_BATCH_TIMEOUT_US=20000")
{
    for (int operation = 0; operation < 5; operation++)
        start(comm, operation, false);
    while (vb_test(works[4]) == VB_PENDING)
        sleep_ms(1);
    for (int operation = 0; operation < 5; operation++)
        finish(comm, operation);
}

JOB(fusion, keeps_the_order_of_operations_on_one_buffer, .ranks = 2, .settings = FUSED)
{
    int32_t values[2] = {1, 0};
    for (int i = 0; i < 10; i++)
        MUST(vb_allreduce(comm, &values[i % 2], &values[1 - i % 2], 1, VB_I32, VB_SUM, NULL,
                          &works[i]));
    for (int i = 0; i < 10; i++)
        MUST(vb_wait(works[i]));
    CHECK_EQ(values[0], 1024);
}

JOB(fusion, holds_back_a_caller_that_runs_ahead, .ranks = 2,
    .settings = "VERBENA_MAX_BATCH_SIZE=4 VERBENA_MAX_ENQUEUED_BATCHES=2")
{
    _Atomic int *started = job_shared();
    if (rank == 1) {
        while (*started < 8)
            sleep_ms(1);
        sleep_ms(100);
        CHECK_EQ(*started, 8);
    }
    for (int operation = 0; operation < 40; operation++) {
        start(comm, operation, false);
        *started += rank == 0;
    }
    for (int operation = 0; operation < 40; operation++)
        finish(comm, operation);
}

JOB(fusion, shows_a_mismatch_early_in_a_long_batch, .ranks = 3, .networks = ON_EACH,
    .settings = FUSED, .ends_in_failure = true)
{
    int started = 0;
    while (started < 100 &&
           vb_allreduce(comm, in[started], out[started], started == 3 && rank == 2 ? 177 : 55,
                        VB_F32, VB_SUM, NULL, &works[started]) == VB_OK)
        started++;
    for (int operation = 0; operation < started; operation++)
        vb_work_release(works[operation]);
    MUST_FAIL(VB_ERR_MISMATCH, vb_barrier(comm, NULL, NULL), "number 4", "count 55", "count 177");
}

JOB(fusion, needs_a_call_to_be_asynchronous_on_all_ranks, .ranks = 2, .settings = FUSED,
    .ends_in_failure = true)
{
    vb_status status = vb_allreduce(comm, in, out, 10, VB_F32, VB_SUM, NULL, rank ? works : NULL);
    MUST_FAIL(VB_ERR_MISMATCH, rank ? vb_wait(works[0]) : status, "asynchronous with fusion");
}
