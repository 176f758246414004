/* A link that has no rail left goes over TCP, or waits for one. */
#include <sys/resource.h>
#include <unistd.h>

#include "tests/strict/failover.h"

static void go_over_tcp_and_back(vb_comm *comm, int rank)
{
    transfer_until_on(comm, MAIN);
    if (rank == 1)
        strict_set_port(STRICT_PORT, false);
    transfer_until_on(comm, TCP);
    sweep_run(comm, (struct sweep){.trials = 19, .max_bytes = 512 * KIB, .seed = 5});
    CHECK_EQ(count_warnings("using TCP in place of RDMA"), 1);
    if (rank == 1)
        strict_set_port(STRICT_PORT, true);
    transfer_until_on(comm, MAIN);
    leave(comm);
}

JOB(failover, to_tcp_and_back, .ranks = 2, WITH_TCP, .settings = QUICK)
{
    go_over_tcp_and_back(strict_join(rank, one_rail(rank)), rank);
}

JOB(failover, to_tcp_and_back_on_a_narrow_link, .ranks = 2, WITH_TCP, .settings = QUICK)
{
    go_over_tcp_and_back(strict_join(rank, narrow(one_rail(rank))), rank);
}

JOB(failover, to_tcp_only_with_descriptors_to_spare, .ranks = 2, WITH_TCP, .settings = QUICK)
{
    struct rlimit limit;
    int taken[128], count = 0;
    vb_work *barrier;
    comm = strict_join(rank, one_rail(rank));
    transfer_until_on(comm, MAIN);
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, limit.rlim_max}) == 0);
    while (rank == 0 && (taken[count++] = dup(STDERR_FILENO)) < 100)
        continue;
    strict_set_silent(STRICT_PORT, true);
    job_meet();
    MUST(vb_barrier(comm, NULL, &barrier));
    while (rank == 0 && !count_warnings("raise `ulimit -n`"))
        sleep_ms(50);
    CHECK(rank || !count_warnings("using TCP"));
    while (count)
        close(taken[--count]);
    MUST(vb_wait(barrier));
    transfer_until_on(comm, TCP);
    leave(comm);
}

/* It is down when the link is first needed. Without TCP, the wait is the NIC's: 4.3 s here. */
JOB(failover, waits_for_the_only_rail_but_not_for_ever, .ranks = 2, ON_STRICT,
    .settings = QUICK " VERBENA_IB_TIMEOUT=17")
{
    vb_work *barrier;
    comm = strict_join(rank, one_rail(rank));
    if (rank == 0)
        strict_set_port(STRICT_PORT, false);
    while (rank == 0 && rail_of(comm, STRICT_PORT).state != VB_RAIL_DOWN)
        sleep_ms(1);
    job_meet();
    MUST(vb_barrier(comm, NULL, &barrier));
    sleep_ms(300);
    if (rank == 0)
        strict_set_port(STRICT_PORT, true);
    MUST(vb_wait(barrier));
    transfer(comm);
    job_meet();

    strict_set_silent(STRICT_PORT, true);
    CHECK(vb_barrier(comm, NULL, NULL) != VB_OK);
    CHECK_SAYS(vb_last_error(), "no rail has joined");
    CHECK_SAYS(vb_last_error(), "rxe0:2");
    strict_check_fenced();
    vb_finalize(comm);
    strict_check_no_leaks();
}
