#include "tests/elastic/team.h"

#define LARGE 50000

void team_check(vb_comm *comm, int process, unsigned processes)
{
    CHECK_EQ(vb_size(comm), __builtin_popcount(processes));
    CHECK_EQ(vb_rank(comm), __builtin_popcount(processes & (BIT(process) - 1)));
    uint32_t seen = BIT(process), *large;
    MUST(vb_allreduce(comm, &seen, &seen, 1, VB_U32, VB_SUM, NULL, NULL));
    CHECK_EQ(seen, processes);

    MUST(vb_alloc(comm, LARGE * sizeof *large, (void **)&large));
    for (uint32_t i = 0; i < LARGE; i++)
        large[i] = i * BIT(process);
    MUST(vb_allreduce(comm, large, large, LARGE, VB_U32, VB_SUM, NULL, NULL));
    for (uint32_t i = 0; i < LARGE; i++)
        CHECK_EQ(large[i], i * processes);
    MUST(vb_free(comm, large));
    /* So that a fault that one rank brings about next does not fail the above on another. */
    vb_barrier(comm, NULL, NULL);
}

vb_status team_run_until_failure(vb_comm *comm)
{
    vb_status status;
    while ((status = vb_barrier(comm, NULL, NULL)) == VB_OK)
        sleep_ms(1);
    return status;
}

void team_admit(vb_comm *comm, int joiners)
{
    for (int joined; joiners > 0; joiners -= joined) {
        sleep_ms(1);
        MUST(vb_admit(comm, &joined));
    }
    CHECK_EQ(joiners, 0);
}

vb_comm *team_join(void)
{
    vb_comm *comm;
    MUST(vb_init(NULL, &comm));
    return comm;
}

void stage_reach(int stage)
{
    *(atomic_int *)job_shared() = stage;
}

void stage_await(int stage)
{
    while (*(atomic_int *)job_shared() < stage)
        sleep_ms(1);
}
