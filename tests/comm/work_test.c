/* Asynchronous operations. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "tests/support/trial.h"

struct outcome {
    atomic_int calls;
    vb_status status;
    char error[512];
};

static void record(vb_status status, void *context)
{
    struct outcome *outcome = context;
    outcome->status = status;
    strncpy(outcome->error, vb_last_error(), sizeof outcome->error - 1);
    outcome->calls++;
}

static void await(struct outcome *outcome)
{
    while (!outcome->calls)
        sleep_ms(1);
}

JOB(work, finishes_while_the_caller_makes_no_call, .ranks = 3, .networks = ON_EACH)
{
    for (enum memory_kind kind = 0; kind < MEMORY_KINDS; kind++) {
        struct buffer buffer = buffer_create(comm, kind, 4 << 20, 0);
        memset(buffer.data, 1 + rank, buffer.bytes);
        struct outcome outcome = {0};
        vb_work *work = NULL;
        /* Each rank has made its last call before the next one starts. */
        for (int turn = 0; turn < size; turn++) {
            if (turn == rank) {
                MUST(vb_allreduce(comm, buffer.data, buffer.data, buffer.bytes, VB_U8, VB_SUM, NULL,
                                  &work));
                MUST(vb_on_done(work, record, &outcome));
            }
            job_meet();
        }
        await(&outcome);
        CHECK_EQ(outcome.status, VB_OK);
        for (size_t i = 0; i < buffer.bytes; i++)
            CHECK(buffer.data[i] == 6);
        MUST(vb_wait(work));
        buffer_destroy(&buffer);
    }
}

JOB(work, a_wait_that_expires_harms_nothing, .ranks = 2, .networks = ON_EACH)
{
    int32_t value = rank + 1;
    vb_work *work;
    if (rank == 1)
        job_meet();
    MUST(vb_allreduce(comm, &value, &value, 1, VB_I32, VB_SUM, NULL, &work));
    if (rank == 0) {
        int64_t start = now_ms();
        MUST_GIVE(VB_PENDING, vb_test(work));
        MUST_GIVE(VB_PENDING, vb_wait_for(work, 0));
        MUST_GIVE(VB_PENDING, vb_wait_for(work, 50));
        CHECK(now_ms() - start >= 50);
        job_meet();
    }
    MUST(vb_wait_for(work, INT64_MAX));
    MUST(vb_test(work));
    MUST(vb_wait(work));
    CHECK_EQ(value, 3);
}

JOB(work, testing_alone_brings_it_to_an_end, .ranks = 2, .networks = ON_EACH)
{
    static int32_t values[100000];
    vb_work *work;
    values[99999] = rank + 1;
    MUST(vb_allreduce(comm, values, values, 100000, VB_I32, VB_SUM, NULL, &work));
    while (vb_test(work) == VB_PENDING)
        continue;
    MUST(vb_test(work));
    CHECK_EQ(values[99999], 3);
    vb_work_release(work);
}

JOB(work, collectives_run_in_the_order_of_their_calls, .ranks = 2, .networks = ON_EACH)
{
    enum { COUNT = 50 };
    int64_t value = 1;
    vb_work *works[COUNT];
    for (int i = 0; i < COUNT; i++)
        MUST(vb_allreduce(comm, &value, &value, 1, VB_I64, VB_SUM, NULL, &works[i]));
    MUST(vb_allreduce(comm, &value, &value, 1, VB_I64, VB_SUM, NULL, NULL));
    CHECK_EQ(value, INT64_C(2) << COUNT);
    for (int i = COUNT - 1; i >= 0; i--)
        MUST(vb_wait(works[i]));
}

JOB(work, a_callback_runs_once, .ranks = 2, .networks = ON_EACH)
{
    struct outcome early = {0}, late = {0}, released = {0};
    vb_work *work;
    if (rank == 1)
        job_meet();
    MUST(vb_barrier(comm, NULL, &work));
    MUST(vb_on_done(work, record, &early));
    MUST_GIVE(VB_ERR_INVALID, vb_on_done(work, record, &late));
    if (rank == 0) {
        CHECK_EQ(early.calls, 0);
        job_meet();
    }
    MUST(vb_wait(work));
    CHECK_EQ(early.calls, 1);

    MUST(vb_barrier(comm, NULL, &work));
    MUST(vb_wait_for(work, INT64_MAX));
    MUST(vb_on_done(work, record, &late));
    CHECK_EQ(late.calls, 1);
    MUST(vb_wait(work));

    MUST(vb_barrier(comm, NULL, &work));
    MUST(vb_on_done(work, record, &released));
    vb_work_release(work);
    await(&released);
    MUST(vb_barrier(comm, NULL, NULL));
    CHECK(early.calls == 1 && late.calls == 1 && released.calls == 1);
    CHECK(early.status == VB_OK && late.status == VB_OK && released.status == VB_OK);
}

static void try_to_block(vb_status status, void *comm)
{
    MUST_FAIL(VB_ERR_INVALID, vb_barrier(comm, NULL, NULL), "callback");
    ++*(atomic_int *)job_shared();
}

JOB(work, a_callback_may_not_block, .ranks = 2)
{
    vb_work *work;
    if (rank == 1)
        job_meet();
    MUST(vb_barrier(comm, NULL, &work));
    if (rank == 0) {
        MUST(vb_on_done(work, try_to_block, comm));
        job_meet();
    }
    MUST(vb_wait(work));
    MUST(vb_barrier(comm, NULL, NULL));
    CHECK_EQ(*(atomic_int *)job_shared(), 1);
}

JOB(work, its_error_reaches_the_callback_and_the_waiter, .ranks = 2, .ends_in_failure = true)
{
    if (rank == 0) {
        char name[] = "layer3.bias";
        vb_opts opts = VB_OPTS_INIT;
        opts.name = name;
        opts.timeout_ms = 100;
        struct outcome outcome = {0};
        vb_work *work, *next;
        MUST(vb_barrier(comm, &opts, &work));
        memset(name, 'x', sizeof name - 1);
        /* A rank that is held up until the deadline gets the error from this call itself. */
        vb_status queued = vb_barrier(comm, NULL, &next);
        if (queued != VB_OK)
            MUST_FAIL(VB_ERR_TIMEOUT, queued, "layer3.bias");
        MUST(vb_on_done(work, record, &outcome));
        await(&outcome);
        CHECK_EQ(outcome.status, VB_ERR_TIMEOUT);
        CHECK_SAYS(outcome.error, "layer3.bias", "barrier");
        MUST_GIVE(VB_ERR_INVALID, vb_free(comm, name));
        MUST_FAIL(VB_ERR_TIMEOUT, vb_test(work), "layer3.bias");
        MUST_FAIL(VB_ERR_TIMEOUT, vb_wait(work), "layer3.bias");
        if (queued == VB_OK)
            MUST_FAIL(VB_ERR_TIMEOUT, vb_wait(next), "layer3.bias");
    }
    job_meet();
}

JOB(work, finalize_waits_for_it_and_it_outlives_the_group, .ranks = 3, .networks = ON_EACH,
    .joins_itself = true)
{
    comm = job_join();
    static int32_t kept[50000], released[50000];
    kept[49999] = released[49999] = rank;
    vb_work *work, *other;
    MUST(vb_allreduce(comm, kept, kept, 50000, VB_I32, VB_SUM, NULL, &work));
    MUST(vb_allreduce(comm, released, released, 50000, VB_I32, VB_MAX, NULL, &other));
    vb_work_release(other);
    MUST(vb_finalize(comm));
    CHECK(kept[49999] == 3 && released[49999] == 2);
    MUST(vb_test(work));
    MUST(vb_wait(work));
}

/* The background thread pauses for longer than the test may take. */
JOB(work, testing_drives_it_without_the_background_thread, .ranks = 2, .networks = ON_EACH,
    .settings = "VERBENA_POLL_ACTIVE_US=2000000000")
{
    enum { COUNT = 1 << 18 };
    int32_t *data;
    MUST(vb_alloc(comm, COUNT * sizeof *data, (void **)&data));
    for (int round = 0; round < 5; round++) {
        vb_work *work;
        for (int i = 0; i < COUNT; i++)
            data[i] = i;
        sleep_ms(10 * rank);
        MUST(vb_allreduce(comm, data, data, COUNT, VB_I32, VB_SUM, NULL, &work));
        while (vb_test(work) == VB_PENDING)
            continue;
        MUST(vb_wait(work));
        CHECK_EQ(data[COUNT - 1], 2 * (COUNT - 1));
    }
}

static void lock_and_unlock(vb_status status, void *mutex)
{
    CHECK(pthread_mutex_lock(mutex) == 0);
    pthread_mutex_unlock(mutex);
}

/* The mutex gives an error to a thread that locks it twice. */
JOB(work, testing_runs_no_callback, .ranks = 2)
{
    pthread_mutex_t mutex = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP;
    for (int round = 0; round < 50; round++) {
        vb_work *work;
        if (rank == 1)
            job_meet();
        MUST(vb_barrier(comm, NULL, &work));
        if (rank == 0) {
            MUST(vb_on_done(work, lock_and_unlock, &mutex));
            job_meet();
        }
        for (vb_status status = VB_PENDING; status == VB_PENDING;) {
            pthread_mutex_lock(&mutex);
            status = vb_test(work);
            pthread_mutex_unlock(&mutex);
        }
        MUST(vb_wait(work));
    }
}

/* ---- Arrays of Work ---- */

JOB(work, wait_all_ends_everything_and_gives_the_first_error, .ranks = 2)
{
    int32_t sent[3] = {1, 2, 3}, got[3] = {0}, sum = 1;
    vb_work *works[8] = {0};
    MUST(vb_recv(comm, &got[0], 1, VB_I32, !rank, 0, NULL, &works[1]));
    MUST(vb_recv(comm, &got[1], 1, VB_F32, !rank, 1, NULL, &works[2]));
    MUST(vb_recv(comm, &got[2], 1, VB_I32, !rank, 2, NULL, &works[3]));
    MUST(vb_allreduce(comm, &sum, &sum, 1, VB_I32, VB_SUM, NULL, &works[4]));
    for (int tag = 2; tag >= 0; tag--)
        MUST(vb_send(comm, &sent[tag], tag ? 1 : 2, VB_I32, !rank, tag, NULL, &works[5 + tag]));
    MUST_FAIL(VB_ERR_MISMATCH, vb_wait_all(works, 8), "does not fit");
    for (int i = 0; i < 8; i++)
        CHECK(!works[i]);
    CHECK_EQ(got[2], 3);
    CHECK_EQ(sum, 2);
    MUST(vb_wait_all(works, 8));
    MUST(vb_wait_all(NULL, 0));
}

JOB(work, wait_any_gives_each_as_it_ends, .ranks = 2, .networks = ON_EACH)
{
    static const int32_t order[] = {2, 0, 3, 1};
    int32_t got[4];
    vb_work *works[4];
    size_t index;
    for (int tag = 0; tag < 4 && rank == 0; tag++)
        MUST(vb_recv(comm, &got[tag], 1, tag == 3 ? VB_F32 : VB_I32, 1, tag, NULL, &works[tag]));
    for (int i = 0; i < 4; i++) {
        job_meet();
        if (rank == 1) {
            sleep_ms(5);
            MUST(vb_send(comm, &order[i], 1, VB_I32, 0, order[i], NULL, NULL));
            continue;
        }
        MUST_GIVE(order[i] == 3 ? VB_ERR_MISMATCH : VB_OK, vb_wait_any(works, 4, &index));
        CHECK_EQ(index, order[i]);
        CHECK(!works[index] && (index == 3 || got[index] == order[i]));
    }
    if (rank == 0) {
        MUST(vb_wait_any(works, 4, &index));
        CHECK_EQ(index, 4);
    }
}

JOB(work, wait_any_starves_no_entry_of_an_array_that_is_refilled, .ranks = 1)
{
    vb_work *works[3];
    for (size_t turn = 0; turn < 9; turn++) {
        size_t index = turn;
        if (turn >= 3)
            MUST(vb_wait_any(works, 3, &index));
        CHECK_EQ(index, turn % 3);
        MUST(vb_barrier(comm, NULL, &works[index]));
        MUST(vb_wait_for(works[index], 60000));
    }
    MUST(vb_wait_all(works, 3));
}

JOB(work, a_bad_array_is_refused_whole, .ranks = 1)
{
    vb_comm *other;
    vb_work *works[2];
    size_t index;
    MUST(vb_barrier(comm, NULL, &works[0]));
    works[1] = works[0];
    MUST_FAIL(VB_ERR_INVALID, vb_wait_all(works, 2), "vb_wait_all", "entry 1 is the same Work");
    MUST_FAIL(VB_ERR_INVALID, vb_wait_any(works, 2, &index), "entry 1 is the same Work");
    CHECK_EQ(index, 2);
    MUST_FAIL(VB_ERR_INVALID, vb_wait_any(works, 1, NULL), "the index is NULL");
    MUST_FAIL(VB_ERR_INVALID, vb_wait_all(NULL, 1), "the array is NULL");

    MUST(vb_init(NULL, &other));
    MUST(vb_barrier(other, NULL, &works[1]));
    MUST_FAIL(VB_ERR_INVALID, vb_wait_any(works, 2, &index), "another vb_init");
    MUST(vb_wait_all(works, 2));
    MUST(vb_finalize(other));
}
