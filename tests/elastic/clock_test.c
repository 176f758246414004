/* Statistics put all ranks on rank 0's clock. */
#include <sys/syscall.h>
#include <unistd.h>

#include "session/session.h"
#include "tests/support/job.h"

static int64_t skew_seconds;

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int clock_gettime(clockid_t clock, struct timespec *time)
{
    int result = (int)syscall(SYS_clock_gettime, clock, time);
    time->tv_sec += clock == CLOCK_REALTIME ? skew_seconds : 0;
    return result;
}

static void set_clock(int rank, int size)
{
    skew_seconds = rank == 2 ? 3600 : 0;
}

JOB(clock, of_rank_0_is_learnt_by_other_hosts, .ranks = 3, .networks = ON_SHM_AND_TCP,
    .hosts = "aab", .settings = "VERBENA_TRACE_LEVEL=1", .before_init = set_clock)
{
    struct session *session = comm->session;
    lock_acquire(&session->control_plane.lock);
    while (rank == 2 && !session->control_plane.control.clock_samples)
        signal_wait(&session->control_plane.changed, &session->control_plane.lock,
                    clock_after_ms(1));
    int64_t error = session->control_plane.control.clock_offset + skew_seconds * SECOND;
    CHECK(error <= session->control_plane.control.clock_round_trip &&
          -error <= session->control_plane.control.clock_round_trip);
    lock_release(&session->control_plane.lock);
}
