/* The pool, as a group's user meets it. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "tests/support/steady.h"
#include "tests/support/trial.h"

#define MEGABYTE ((size_t)1 << 20)

static void check_sum(vb_comm *comm, char *data, size_t bytes, int round)
{
    int size = vb_size(comm);
    memset(data, round + vb_rank(comm), bytes);
    MUST(vb_allreduce(comm, data, data, bytes, VB_U8, VB_SUM, NULL, NULL));
    CHECK(data[0] == (char)(round * size + size * (size - 1) / 2));
    CHECK(memcmp(data, data + 1, bytes - 1) == 0);
}

JOB(memory, a_steady_allreduce_copies_registers_and_allocates_nothing, .ranks = 2, .up_to = 5)
{
    for (vb_algo algo = 0; algo < ALGO_COUNT; algo++) {
        /* In place, doubling sends the whole buffer that it overwrites, so it has to copy. */
        if (algo == VB_ALGO_DOUBLING)
            continue;
        vb_counters sent = steady_allreduce(comm, MEGABYTE, algo, 4, NULL);
        CHECK(sent.shm_bytes >= 4 * MEGABYTE && sent.tcp_bytes == 0);
    }
    steady_allreduce(comm, 6 * MEGABYTE, VB_ALGO_AUTO, 4, NULL);
}

/* TCP sends short chunks eagerly, and one that comes early waits in scratch. These are long. */
JOB(memory, a_steady_ring_over_tcp_does_neither, .ranks = 4, .networks = ON_TCP | ON_SHM_AND_TCP,
    .hosts = "abab")
{
    vb_counters sent = steady_allreduce(comm, 8 * MEGABYTE, VB_ALGO_RING, 4, NULL);
    CHECK(sent.shm_bytes + sent.tcp_bytes >= 32 * MEGABYTE);
    CHECK(job_network() != ON_TCP || sent.shm_bytes == 0);
}

JOB(memory, the_counters_do_see_a_staging_copy, .ranks = 2)
{
    static char data[MEGABYTE];
    check_sum(comm, data, sizeof data, 0);
    CHECK(counters_of(comm).staged_bytes >= sizeof data / 2);
    CHECK(counters_of(comm).heap_allocations > 0);
}

JOB(memory, misuse_gives_clear_errors, .ranks = 1)
{
    void *memory = &memory;
    static char own[8192];
    MUST(vb_alloc(comm, 0, &memory));
    CHECK(!memory);
    MUST(vb_free(comm, NULL));
    MUST_FAIL(VB_ERR_INVALID, vb_alloc(comm, 1, NULL), "NULL");
    MUST_GIVE(VB_ERR_NOMEM, vb_alloc(comm, SIZE_MAX, &memory));

    MUST(vb_alloc(comm, 1000, &memory));
    CHECK((uintptr_t)memory % 256 == 0);
    MUST_FAIL(VB_ERR_INVALID, vb_free(comm, own), "not an allocation");
    MUST_FAIL(VB_ERR_INVALID, vb_free(comm, (char *)memory + 256), "inside");
    MUST_FAIL(VB_ERR_INVALID, vb_register(comm, memory, 1000), "pool");
    MUST(vb_free(comm, memory));
    MUST_FAIL(VB_ERR_INVALID, vb_free(comm, memory), "double free");

    MUST_FAIL(VB_ERR_INVALID, vb_register(comm, NULL, 1), "NULL");
    MUST_FAIL(VB_ERR_INVALID, vb_deregister(comm, own), "vb_register");
    MUST(vb_register(comm, own, 4096));
    MUST_FAIL(VB_ERR_INVALID, vb_register(comm, own + 4095, 100), "overlaps");
    MUST_FAIL(VB_ERR_INVALID, vb_deregister(comm, own + 1), "inside");
    MUST(vb_deregister(comm, own));
    MUST_GIVE(VB_ERR_INVALID, vb_deregister(comm, own));
}

JOB(memory, a_full_pool_does_not_starve_a_collective, .ranks = 3, .networks = ON_EACH,
    .settings = "VERBENA_POOL_LIMIT=8M")
{
    void *all, *more = NULL;
    MUST(vb_alloc(comm, 8 * MEGABYTE, &all));
    MUST_FAIL(VB_ERR_NOMEM, vb_alloc(comm, 1, &more), "VERBENA_POOL_LIMIT", "8 MiB");
    CHECK(!more);
    check_sum(comm, all, 8 * MEGABYTE, 1);
    MUST(vb_free(comm, all));
}

/* The regions that peers have mapped are released on the way, and others take their place. */
JOB(memory, the_whole_limit_is_there_after_growth, .ranks = 2, .settings = "VERBENA_POOL_LIMIT=96M")
{
    void *parts[24], *all;
    for (int i = 0; i < 24; i++) {
        MUST(vb_alloc(comm, 2 * MEGABYTE, &parts[i]));
        check_sum(comm, parts[i], MEGABYTE, i);
    }
    for (int i = 0; i < 24; i++)
        MUST(vb_free(comm, parts[i]));
    MUST(vb_alloc(comm, 96 * MEGABYTE, &all));
    check_sum(comm, all, MEGABYTE, 30);
    check_sum(comm, (char *)all + 95 * MEGABYTE, MEGABYTE, 31);
    MUST(vb_free(comm, all));
}

JOB(memory, other_pages_at_the_same_address, .ranks = 2, .networks = ON_EACH)
{
    char *data = NULL;
    for (int round = 0; round < 4; round++) {
        data = mmap(data, MEGABYTE, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | (data ? MAP_FIXED : 0), -1, 0);
        CHECK(data != MAP_FAILED);
        if (round == 1)
            MUST(vb_register(comm, data, MEGABYTE / 2));
        check_sum(comm, data, MEGABYTE, round);
        if (round == 1)
            MUST(vb_deregister(comm, data));
    }
}

JOB(memory, an_input_may_be_read_only, .ranks = 2, .networks = ON_EACH)
{
    static char out[MEGABYTE];
    char *in = mmap(NULL, MEGABYTE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(in != MAP_FAILED);
    memset(in, rank + 1, MEGABYTE);
    CHECK(mprotect(in, MEGABYTE, PROT_READ) == 0);
    MUST(vb_allreduce(comm, in, out, MEGABYTE, VB_U8, VB_SUM, NULL, NULL));
    CHECK(out[0] == 3 && memcmp(out, out + 1, MEGABYTE - 1) == 0);
}

JOB(memory, a_handle_keeps_the_pool_after_finalize, .ranks = 2, .networks = ON_EACH,
    .joins_itself = true)
{
    comm = job_join();
    vb_pool *pool, *again;
    void *before, *after;
    MUST(vb_pool_acquire(comm, &pool));
    MUST(vb_pool_acquire(comm, &again));
    MUST(vb_alloc(comm, MEGABYTE, &before));
    check_sum(comm, before, MEGABYTE, 1);
    MUST(vb_finalize(comm));

    vb_pool_release(again);
    CHECK_EQ(((char *)before)[MEGABYTE - 1], 3);
    MUST(vb_pool_alloc(pool, 8 * MEGABYTE, &after));
    MUST(vb_pool_free(pool, before));

    /* To the next group it is memory like any other. */
    job_meet();
    comm = job_join();
    check_sum(comm, after, 8 * MEGABYTE, 2);
    MUST(vb_finalize(comm));
    vb_pool_release(pool);
}
