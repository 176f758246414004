/* The settings that shape the pool. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "mem/host.h"
#include "tests/mem/dumps.h"
#include "tests/support/steady.h"

JOB(pool_settings, a_fraction_is_of_this_ranks_part, .ranks = 2, .up_to = 3, .joins_itself = true)
{
    char fraction[32];
    snprintf(fraction, sizeof fraction, "%.15f", 12.0 * MIB / (double)host_memory_read(NULL).total);
    setenv("VERBENA_POOL_FRACTION", fraction, 1);
    comm = job_join();
    void *ptr;
    size_t limit = 12 * MIB / size;
    MUST_FAIL(VB_ERR_NOMEM, vb_alloc(comm, limit + KIB, &ptr), "the pool is exhausted");
    MUST(vb_free(comm, named(comm, limit - KIB, NULL)));

    /* The part grows when the others leave. */
    MUST(rank ? vb_leave(comm) : vb_admit(comm, NULL));
    if (rank == 0) {
        MUST_FAIL(VB_ERR_NOMEM, vb_alloc(comm, 12 * MIB + KIB, &ptr), "the pool is exhausted");
        named(comm, 12 * MIB - KIB, NULL);
    }
    MUST(vb_finalize(comm));
}

JOB(pool_settings, a_preallocated_fraction_is_there_at_the_start, .ranks = 2,
    .settings = "VERBENA_POOL_FRACTION=0.00001 VERBENA_POOL_PREALLOCATE=1")
{
    size_t expected = host_memory_read(NULL).total / 200000;
    CHECK(counters_of(comm).pool_bytes + 1 >= expected &&
          counters_of(comm).pool_bytes <= expected + 256);
}

JOB(pool_settings, the_limit_wins_and_a_preallocated_one_stays, .ranks = 2,
    .settings = "VERBENA_POOL_LIMIT=7M VERBENA_POOL_FRACTION=0.9 VERBENA_POOL_PREALLOCATE=1 "
                "VERBENA_POOL_RETAINED_BYTES=1M")
{
    void *ptr;
    CHECK_EQ(counters_of(comm).pool_bytes, 7 * MIB);
    CHECK_EQ(take_dump(comm)->n_chunk, 1);
    MUST(vb_free(comm, named(comm, 7 * MIB, NULL)));
    MUST_FAIL(VB_ERR_NOMEM, vb_alloc(comm, 8 * MIB, &ptr), "limit 7 MiB");
    CHECK_EQ(counters_of(comm).pool_bytes, 7 * MIB);
}

JOB(pool_settings, preallocation_needs_a_limit, .ranks = 1,
    .settings = "VERBENA_POOL_PREALLOCATE=1")
{
    CHECK_EQ(counters_of(comm).pool_bytes, 0);
    CHECK_SAYS(job_stderr(), "VERBENA_POOL_PREALLOCATE needs");
    named(comm, 1, NULL);
}

JOB(pool_settings, preallocation_beyond_the_host_fails_the_start, .ranks = 1, .joins_itself = true,
    .settings = "VERBENA_POOL_LIMIT=1000000G VERBENA_POOL_PREALLOCATE=1 VERBENA_HUGE_PAGES=0")
{
    MUST_FAIL(VB_ERR_NOMEM, vb_init(NULL, &comm), "VERBENA_POOL_PREALLOCATE", "available");
}

JOB(pool_settings, the_others_learn_why_a_preallocated_fraction_failed, .ranks = 2,
    .joins_itself = true, .settings = "1:VERBENA_POOL_FRACTION=0.9 1:VERBENA_POOL_PREALLOCATE=1")
{
    if (rank == 1) {
        CHECK_EQ(setrlimit(RLIMIT_FSIZE, &(struct rlimit){16 * MIB, 16 * MIB}), 0);
        MUST_FAIL(VB_ERR_NOMEM, vb_init(NULL, &comm), "VERBENA_POOL_PREALLOCATE");
        return;
    }
    MUST(vb_init(NULL, &comm));
    MUST_FAIL(VB_ERR_PEER, vb_barrier(comm, NULL, NULL), "rank 1", "VERBENA_POOL_PREALLOCATE");
    vb_finalize(comm);
}

JOB(pool_settings, idle_regions_beyond_the_retained_bytes_go, .ranks = 2,
    .settings = "0:VERBENA_POOL_RETAINED_BYTES=5M")
{
    void *small = named(comm, 2 * MIB, NULL), *middle = named(comm, 4 * MIB, NULL);
    void *large = named(comm, 8 * MIB, NULL);
    MUST(vb_allreduce(comm, large, large, MIB, VB_U8, VB_MAX, NULL, NULL));
    MUST(vb_free(comm, small));
    CHECK_EQ(counters_of(comm).pool_bytes, 14 * MIB);
    MUST(vb_free(comm, large));
    CHECK_EQ(counters_of(comm).pool_bytes, (rank ? 14 : 6) * MIB);
    MUST(vb_free(comm, middle));
    CHECK_EQ(counters_of(comm).pool_bytes, (rank ? 14 : 4) * MIB);

    for (int round = 0; round < 3; round++) {
        large = named(comm, 8 * MIB, NULL);
        CHECK_EQ(counters_of(comm).pool_bytes, (rank ? 14 : 12) * MIB);
        MUST(vb_allreduce(comm, large, large, MIB, VB_U8, VB_MAX, NULL, NULL));
        MUST(vb_free(comm, large));
    }
}

JOB(pool_settings, the_fragmentation_fraction_sets_the_split, .ranks = 2,
    .settings = "VERBENA_POOL_LIMIT=4M 0:VERBENA_POOL_FRAGMENTATION_FRACTION=0.125")
{
    void *ptr = named(comm, 3 * MIB / 2, NULL);
    CHECK_EQ(chunk_at(take_dump(comm), ptr)->size, rank ? 2 * MIB : 3 * MIB / 2);
    MUST(vb_free(comm, ptr));
    ptr = named(comm, 3 * MIB / 2 + 1, NULL);
    CHECK_EQ(chunk_at(take_dump(comm), ptr)->size, 2 * MIB);
}

JOB(pool_settings, the_error_can_list_the_largest_chunks, .ranks = 2,
    .settings = "VERBENA_POOL_LIMIT=2M 0:VERBENA_REPORT_ALLOCATIONS=1")
{
    void *ptr;
    named(comm, MIB / 4, NULL);
    named(comm, MIB / 2, "weights\n");
    for (int i = 0; i < 100; i++)
        named(comm, 1, "crumb");
    MUST_FAIL(VB_ERR_NOMEM, vb_alloc_named(comm, 2 * MIB, "new\033", &ptr), "2 MiB for \"new?\"");
    const char *list = strstr(vb_last_error(), "chunks are 512 KiB for \"weights?\" from step 0, "
                                               "256 KiB from step 0, 256 B for \"crumb\"");
    CHECK(rank ? !list : list && strlen(list) < 400);
}

JOB(pool_settings, success_leaves_the_last_error_alone, .ranks = 1,
    .settings = "VERBENA_POOL_LIMIT=4M")
{
    MUST_GIVE(VB_ERR_INVALID, vb_free(comm, &comm));
    MUST(vb_free(comm, named(comm, 1, NULL))); /* tries hugetlb first */
    named(comm, 4 * MIB, NULL);                /* is over the limit at first */
    CHECK_SAYS(vb_last_error(), "vb_free: cannot free");
}
