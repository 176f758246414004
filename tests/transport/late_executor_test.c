/* The transports' staging copies, on an executor that finishes tasks late and out of order. */
#include "tests/support/sweep.h"

JOB(late_executor, passes_the_sweep, .ranks = 3, .networks = ON_EACH, .settings = "LATE_EXECUTOR=1")
{
    sweep_run(comm, (struct sweep){.trials = SWEEP_CYCLE, .max_bytes = 1 << 20});
}

/* Many copies to each peer, with a sleep between any two. */
JOB(late_executor, passes_the_sweep_in_small_chunks, .ranks = 4, .networks = ON_EACH,
    .settings = "LATE_EXECUTOR=2 VERBENA_CHUNK_BYTES=4096 VERBENA_SPIN_US=0")
{
    sweep_run(comm, (struct sweep){.trials = SWEEP_CYCLE, .max_bytes = 128 << 10});
}
