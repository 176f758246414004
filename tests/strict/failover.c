#include "tests/strict/failover.h"

#include <string.h>

void transfer(vb_comm *comm)
{
    static const size_t counts[] = {2, 700, BYTES / 4, 5000};
    static uint64_t seed;
    struct trial_run *runs[COUNT_OF(counts)];
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        runs[i] = trial_start(comm,
                              &(struct trial){.seed = ++seed,
                                              .form = FORM_ALLREDUCE,
                                              .algo = VB_ALGO_RING,
                                              .count = counts[i],
                                              .dtype = VB_I32,
                                              .in_pool = i == 2},
                              false);
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        trial_finish(runs[i]);
}

bool all_agree(vb_comm *comm, bool holds)
{
    int32_t all = holds;
    MUST(vb_allreduce(comm, &all, &all, 1, VB_I32, VB_MIN, NULL, NULL));
    return all;
}

void transfer_until_on(vb_comm *comm, unsigned ways)
{
    for (int64_t deadline = now_ms() + PATIENCE_MS;; sleep_ms(100)) {
        uint64_t tcp = counters_of(comm).tcp_bytes, spare = strict_written(SPARE_PORT),
                 main = strict_written(STRICT_PORT);
        transfer(comm);
        unsigned taken = (counters_of(comm).tcp_bytes > tcp ? TCP : 0) |
                         (strict_written(SPARE_PORT) > spare ? SPARE : 0) |
                         (strict_written(STRICT_PORT) > main ? MAIN : 0);
        if (all_agree(comm, taken == ways))
            return;
        CHECK_THAT(now_ms() < deadline, "it takes the ways %u, and not %u", taken, ways);
    }
}

vb_rail rail_of(vb_comm *comm, int port)
{
    vb_rail rail = {.size = sizeof rail};
    MUST(vb_get_rail(comm, vb_rail_count(comm) == 2 && port == STRICT_PORT, &rail));
    return rail;
}

int count_warnings(const char *words)
{
    int count = 0;
    for (const char *at = job_stderr(); (at = strstr(at, words)); at++)
        count++;
    return count;
}

void leave(vb_comm *comm)
{
    CHECK_EQ(vb_generation(comm), 0);
    strict_leave(comm);
    job_check_nothing_left();
}
