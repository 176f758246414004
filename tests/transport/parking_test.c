/* Shared-memory channels that go through the change log, which a link's first few do not. */
#include "tests/support/sweep.h"

#define GROUPS 8

static void sweep_on_a_late_group(vb_comm *comm, int rank, int size)
{
    vb_comm *groups[GROUPS];
    for (int i = 0; i < GROUPS; i++) {
        MUST(vb_subgroup(comm, (int[]){0, 1, 2}, size, i, &groups[i]));
        trial_pass(groups[i],
                   (struct trial){
                       .form = FORM_ALLTOALL, .algo = VB_ALGO_DIRECT, .count = 1, .dtype = VB_U8});
    }
    sweep_run(groups[GROUPS - 1], (struct sweep){.trials = SWEEP_CYCLE, .max_bytes = 2 << 20});
    for (int i = 0; i < GROUPS; i++)
        MUST(vb_finalize(groups[i]));
}

JOB_OF(parking, loses_no_message, sweep_on_a_late_group, .ranks = 3)
JOB_OF(parking, loses_no_wake_up, sweep_on_a_late_group, .ranks = 3,
       .settings = "VERBENA_SPIN_US=0 LATE_EXECUTOR=4")
