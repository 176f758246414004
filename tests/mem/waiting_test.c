/* Timestamped frees, and waiting for a free. A wait that should not happen outlasts the job. */
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "mem/pool_internal.h"
#include "tests/mem/dumps.h"

#define PATIENT "VERBENA_POOL_LIMIT=2M VERBENA_POOL_WAIT_MS=1000000"

/* It stays pending until end_work. */
static vb_work *start_work(vb_comm *comm, int tag)
{
    vb_work *work;
    MUST(vb_recv(comm, NULL, 0, VB_U8, vb_rank(comm), tag, NULL, &work));
    return work;
}

static void end_work(vb_comm *comm, vb_work *work, int tag)
{
    MUST(vb_send(comm, NULL, 0, VB_U8, vb_rank(comm), tag, NULL, NULL));
    MUST(vb_wait(work));
}

static void await_waiter(vb_comm *comm)
{
    vb_pool *pool;
    MUST(vb_pool_acquire(comm, &pool));
    for (bool waits = false; !waits; sleep_ms(1)) {
        pthread_mutex_lock(&pool->user.lock);
        waits = pool->user.waiters;
        pthread_mutex_unlock(&pool->user.lock);
    }
    vb_pool_release(pool);
}

JOB(timestamps, hold_a_chunk_until_earlier_work_ends, .ranks = 2,
    .settings = "0:VERBENA_POOL_TIMESTAMPS=1")
{
    void *ptr = named(comm, KIB, "first");
    MUST(vb_free(comm, ptr));
    CHECK(named(comm, KIB, "second") == ptr);

    vb_work *oldest = start_work(comm, 1), *earlier = start_work(comm, 2);
    MUST_FAIL(VB_ERR_INVALID, vb_free(comm, (char *)ptr + 256), "inside");
    MUST(vb_free(comm, ptr));
    MUST_FAIL(VB_ERR_INVALID, vb_free(comm, ptr), "double free");
    vb_work *later = start_work(comm, 3);
    const Tensorflow__MemoryDump *dump = take_dump(comm);
    CHECK(!chunk_at(dump, ptr)->in_use && dump->stats->bytes_in_use == 0);
    CHECK_EQ(chunk_at(dump, ptr)->freed_at_count, rank ? 0 : 2);

    end_work(comm, earlier, 2);
    CHECK_EQ(named(comm, KIB, NULL) == ptr, rank);
    end_work(comm, oldest, 1);
    CHECK_EQ(named(comm, KIB, NULL) == ptr, !rank);
    end_work(comm, later, 3);
}

struct memory_call {
    vb_comm *comm;
    void *ptr;
    vb_status status;
};

static void *free_for_waiter(void *context)
{
    struct memory_call *call = context;
    await_waiter(call->comm);
    MUST(vb_free(call->comm, call->ptr));
    return NULL;
}

/* The freed region is too small, and has to make way. */
JOB(waiting, ends_with_another_threads_free, .ranks = 1, .settings = "VERBENA_POOL_LIMIT=4M")
{
    struct memory_call call = {comm, named(comm, MIB, NULL)};
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, free_for_waiter, &call), 0);
    named(comm, 4 * MIB, NULL);
    CHECK(!strstr(vb_last_error(), "exhausted"));
    pthread_join(thread, NULL);
}

static void *raise_limit_for_waiter(void *comm)
{
    vb_pool *pool;
    MUST(vb_pool_acquire(comm, &pool));
    await_waiter(comm);
    pool_set_limit(pool, 4 * MIB, 0);
    vb_pool_release(pool);
    return NULL;
}

/* As a generation with fewer ranks does to a share of the memory. */
JOB(waiting, ends_with_a_higher_limit, .ranks = 1, .settings = PATIENT)
{
    pthread_t thread;
    named(comm, 2 * MIB, NULL);
    CHECK_EQ(pthread_create(&thread, NULL, raise_limit_for_waiter, comm), 0);
    named(comm, 2 * MIB, NULL);
    pthread_join(thread, NULL);
}

static void free_on_done(vb_status status, void *context)
{
    struct memory_call *call = context;
    MUST(vb_free(call->comm, call->ptr));
}

static bool is_asleep(pid_t pid)
{
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "re");
    CHECK(file && fscanf(file, "%*s %*s %c", &state) == 1);
    fclose(file);
    return state == 'S';
}

/* Rank 0 has one thread. Rank 1 ends its Work once it is asleep, as it is in the pool. */
static void wait_for_work(vb_comm *comm, int rank, int size)
{
    vb_work *work;
    struct memory_call call = {comm, named(comm, 2 * MIB, NULL)};
    _Atomic pid_t *waiter = job_shared();
    if (rank == 1) {
        while (!*waiter || !is_asleep(*waiter))
            sleep_ms(1);
        MUST(vb_barrier(comm, NULL, NULL));
        return;
    }
    MUST(vb_barrier(comm, NULL, &work));
    if (getenv("VERBENA_POOL_TIMESTAMPS"))
        MUST(vb_free(comm, call.ptr));
    else
        MUST(vb_on_done(work, free_on_done, &call));
    *waiter = getpid();
    CHECK(named(comm, 2 * MIB, NULL) == call.ptr || getenv("VERBENA_POOL_RETAINED_BYTES"));
    MUST(vb_wait(work));
}

JOB_OF(waiting, ends_with_a_callbacks_free, wait_for_work, .ranks = 2, .settings = PATIENT)
JOB_OF(waiting, ends_with_the_work_that_held_a_chunk, wait_for_work, .ranks = 2,
       .settings = PATIENT " VERBENA_POOL_TIMESTAMPS=1")
JOB_OF(waiting, ends_though_the_freed_region_is_collected_first, wait_for_work, .ranks = 2,
       .settings = PATIENT " VERBENA_POOL_TIMESTAMPS=1 VERBENA_POOL_RETAINED_BYTES=1M")

JOB(waiting, does_not_happen_where_nobody_could_free, .ranks = 2,
    .settings = PATIENT " VERBENA_POOL_TIMESTAMPS=1")
{
    void *half = named(comm, MIB, NULL), *ptr = named(comm, MIB, NULL);
    MUST_GIVE(VB_ERR_NOMEM, vb_alloc(comm, 1, &ptr));
    vb_work *work = start_work(comm, 1);
    MUST_GIVE(VB_ERR_NOMEM, vb_alloc(comm, 1, &ptr));
    MUST(vb_free(comm, half));
    MUST_FAIL(VB_ERR_NOMEM, vb_alloc(comm, 2 * MIB, &ptr), "1 MiB held for pending Work");
    end_work(comm, work, 1);
}

static void *idle(void *done)
{
    sem_wait(done);
    return NULL;
}

static void allocate_on_done(vb_status status, void *context)
{
    struct memory_call *call = context;
    call->status = vb_alloc(call->comm, 1, &call->ptr);
    CHECK_SAYS(vb_last_error(), "the pool is exhausted");
}

JOB(waiting, is_bounded_and_skipped_where_it_must_be, .ranks = 3,
    .settings = "VERBENA_POOL_LIMIT=2M 0:VERBENA_POOL_WAIT_MS=1000000 1:VERBENA_POOL_WAIT_MS=30 "
                "2:VERBENA_POOL_WAIT_MS=0")
{
    sem_t done;
    pthread_t thread;
    sem_init(&done, 0, 0);
    CHECK_EQ(pthread_create(&thread, NULL, idle, &done), 0);
    struct memory_call call = {comm, named(comm, 2 * MIB, NULL)};
    MUST_GIVE(VB_ERR_NOMEM, vb_alloc(comm, 2 * MIB + 1, &call.ptr));
    MUST_GIVE(VB_ERR_NOMEM, vb_alloc(comm, SIZE_MAX, &call.ptr));

    vb_work *work = start_work(comm, 1);
    MUST(vb_on_done(work, allocate_on_done, &call));
    end_work(comm, work, 1);
    CHECK_EQ(call.status, VB_ERR_NOMEM);

    if (rank) {
        int64_t start = now_ms();
        MUST_FAIL(VB_ERR_NOMEM, vb_alloc(comm, 1, &call.ptr), "VERBENA_POOL_LIMIT");
        bool waited = strstr(vb_last_error(), "no free made room");
        CHECK(rank == 1 ? waited && now_ms() - start >= 30 : !waited);
    }
    sem_post(&done);
    pthread_join(thread, NULL);
}

static atomic_int rounds;
static atomic_bool finalized;

static void *churn(void *pool)
{
    for (bool last = false; !last; rounds++) {
        void *ptr;
        last = finalized;
        MUST(vb_pool_alloc(pool, 2 * MIB, &ptr));
        MUST(vb_pool_free(pool, ptr));
        sched_yield();
    }
    return NULL;
}

JOB(waiting, goes_on_through_finalize, .ranks = 2, .joins_itself = true,
    .settings = PATIENT " VERBENA_POOL_TIMESTAMPS=1")
{
    vb_pool *pool;
    pthread_t threads[2];
    comm = job_join();
    MUST(vb_pool_acquire(comm, &pool));
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, churn, pool), 0);
    for (; rounds < 10; sleep_ms(1))
        end_work(comm, start_work(comm, 1), 1);
    MUST(vb_finalize(comm));
    finalized = true;
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    CHECK_EQ(pool_usage(pool).bytes_in_use, 0);
    vb_pool_release(pool);
}

static void *take_turns(void *comm)
{
    for (int round = 0; round < 20000; round++)
        MUST(vb_free(comm, named(comm, 2 * MIB, NULL)));
    return NULL;
}

/* A waiter may find the pool empty, and yet lose the chunk to the thread that has just freed it. */
JOB(waiting, goes_on_after_a_lost_race, .ranks = 1, .settings = PATIENT)
{
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, take_turns, comm), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
}
