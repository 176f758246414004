/* The rendezvous server's news reaches each member at a time of its own. */
#include <stdlib.h>
#include <sys/epoll.h>

#include "membership/rendezvous_client.h"
#include "session/session.h"
#include "tests/elastic/team.h"

static atomic_int slow_epoll_fd = -1;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
int __real_epoll_wait(int fd, struct epoll_event *events, int capacity, int timeout_ms);
int __wrap_epoll_wait(int fd, struct epoll_event *events, int capacity, int timeout_ms);
int __wrap_epoll_wait(int fd, struct epoll_event *events, int capacity, int timeout_ms)
{
    int count = __real_epoll_wait(fd, events, capacity, timeout_ms);
    if (fd == slow_epoll_fd)
        sleep_ms(100);
    return count;
}
// NOLINTEND(bugprone-reserved-identifier)

/* Rank 1 asks for the change, and rank 0 leads the vote. */
JOB(news, that_the_proposer_gets_last_makes_no_generation_without_the_joiner, .ranks = 3,
    .joins_itself = true,
    .settings = "VERBENA_MIN_REPLICAS=2 VERBENA_MAX_REPLICAS=3 VERBENA_LAST_CALL_MS=1")
{
    stage_await(rank == 2);
    unsetenv("WORLD_SIZE");
    comm = team_join();
    if (rank == 0) {
        slow_epoll_fd = comm->session->control_plane.membership.rendezvous->loop.epoll_fd;
        stage_reach(1);
    }
    if (rank < 2)
        team_admit(comm, 1);
    slow_epoll_fd = -1;
    CHECK_EQ(vb_restarts(comm), 0);
    CHECK_EQ(vb_generation(comm), 1);
    team_check(comm, rank, 7);
    MUST(vb_finalize(comm));
}
