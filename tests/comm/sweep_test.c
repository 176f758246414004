/* Every operation, type and algorithm against a reference, at each size of group. */
#include "tests/support/sweep.h"

static void sweep_large_messages(vb_comm *comm, int rank, int size)
{
    sweep_run(comm, (struct sweep){.trials = SWEEP_CYCLE, .max_bytes = 2 << 20});
}

static void sweep_small_messages(vb_comm *comm, int rank, int size)
{
    sweep_run(comm, (struct sweep){.trials = 3 * SWEEP_CYCLE, .max_bytes = 64 << 10});
}

static void sweep_both(vb_comm *comm, int rank, int size)
{
    sweep_small_messages(comm, rank, size);
    sweep_large_messages(comm, rank, size);
}

JOB_OF(sweep, shm, sweep_both, .ranks = 1, .up_to = 9)
JOB_OF(sweep, tcp, sweep_both, .ranks = 2, .up_to = 9, .networks = ON_TCP)
JOB_OF(sweep, tcp_over_ipv6, sweep_both, .ranks = 3, .networks = ON_TCP6)
JOB_OF(sweep, unequal_hosts, sweep_both, .ranks = 2, .up_to = 9, .networks = ON_SHM_AND_TCP)
JOB_OF(sweep, equal_hosts, sweep_both, .ranks = 6, .networks = ON_SHM_AND_TCP, .hosts = "aabbcc")
JOB_OF(sweep, never_spinning, sweep_small_messages, .ranks = 3, .networks = ON_EACH,
       .settings = "VERBENA_SPIN_US=0")

JOB_OF(sweep, on_the_late_executor, sweep_both, .ranks = 1, .up_to = 5,
       .networks = ON_SHM | ON_SHM_AND_TCP, .settings = "LATE_EXECUTOR=11")

JOB(sweep, smallest_chunks, .ranks = 1, .up_to = 5, .networks = ON_EACH,
    .settings = "VERBENA_CHUNK_BYTES=64")
{
    sweep_run(comm, (struct sweep){.trials = SWEEP_CYCLE, .max_bytes = 4 << 10});
}

JOB(sweep, small_chunks, .ranks = 6, .up_to = 7, .networks = ON_EACH,
    .settings = "VERBENA_CHUNK_BYTES=4096")
{
    sweep_run(comm, (struct sweep){.trials = SWEEP_CYCLE, .max_bytes = 256 << 10});
}

JOB(sweep, chunks_that_split_elements, .ranks = 3, .networks = ON_EACH,
    .settings = "VERBENA_CHUNK_BYTES=1001")
{
    sweep_run(comm, (struct sweep){.trials = SWEEP_CYCLE, .max_bytes = 32 << 10});
}

/* Past the caches, where stores stream and scratch is reused many times. */
JOB(sweep, many_megabytes, .ranks = 2, .up_to = 3, .networks = ON_EACH)
{
    for (enum form form = 0; form < FORM_COUNT; form++) {
        size_t blocks = form == FORM_ALLREDUCE ? 1 : 4;
        trial_pass(comm, (struct trial){.seed = form + 100 * size + 1000 * job_network(),
                                        .form = form,
                                        .count = (6 << 20) / blocks + 1,
                                        .dtype = form % 2 ? VB_BF16 : VB_F32,
                                        .root = 1});
    }
}
