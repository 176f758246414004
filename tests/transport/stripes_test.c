/* Large messages over several TCP connections, and the choice of their number. */
#include <stdlib.h>
#include <sys/resource.h>

#include "tests/support/job.h"
#include "tests/support/sweep.h"
#include "transport/tcp/stripe_count.h"

/* Feeds samples of a network with those limits, and gives how many were taken with each count. */
static void run_on(struct stripe_count *count, unsigned flow_cap, unsigned link,
                   int samples[TCP_STRIPES_MAX + 1])
{
    for (int i = 0; i < 10000; i++) {
        samples[count->wanted]++;
        uint64_t rate = MIN(count->wanted * flow_cap, link) * (95 + i * 7 % 11);
        stripe_count_learn(count, (struct flow_sample){rate, .has_backlog = true});
    }
}

Test(stripe_count, grows_until_the_link_is_full_and_seldom_tries_more)
{
    static const unsigned cases[][2] = {{100, 1}, {80, 1}, {50, 2}, {25, 4}, {20, 8}, {5, 8}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int samples[TCP_STRIPES_MAX + 1] = {0};
        run_on(&(struct stripe_count){1}, cases[i][0], 100, samples);
        cr_expect_gt(samples[cases[i][1]], 9950, "with flows capped to %u%%", cases[i][0]);
    }
}

Test(stripe_count, finds_a_cap_that_comes_late)
{
    struct stripe_count count = {1};
    int samples[TCP_STRIPES_MAX + 1] = {0};
    run_on(&count, 100, 100, samples);
    run_on(&count, 25, 100, samples);
    cr_expect_geq(count.wanted, 4);
}

Test(stripe_count, stays_at_one_while_the_network_takes_all_at_once)
{
    struct stripe_count count = {1};
    for (int i = 0; i < 100; i++) {
        stripe_count_learn(&count, (struct flow_sample){1000});
        cr_assert_eq(count.wanted, 1);
    }
}

#define FLOATS (3 * MIB / 4 + 1)

/* Gives the descriptors that large messages have added, once there are so many or after a while. */
static int descriptors_added(vb_comm *comm, int awaited, int calls_max)
{
    float *data = calloc(FLOATS, sizeof *data);
    CHECK(data);
    MUST(vb_allreduce(comm, data, data, 1, VB_F32, VB_SUM, NULL, NULL));
    int before = job_count_descriptors(), added = 0;
    job_meet();
    for (int call = 0, least = 0; call < calls_max && least < awaited; call++) {
        MUST(vb_allreduce(comm, data, data, FLOATS, VB_F32, VB_SUM, NULL, NULL));
        added = job_count_descriptors() - before;
        MUST(vb_allreduce(comm, &added, &least, 1, VB_I32, VB_MIN, NULL, NULL));
    }
    free(data);
    return added;
}

JOB(stripes, each_rank_sends_on_as_many_as_it_is_told, .ranks = 2, .networks = ON_TCP,
    .settings = "0:VERBENA_TCP_STRIPES=3 1:VERBENA_TCP_STRIPES=8")
{
    CHECK(descriptors_added(comm, 3 + 8, 10000) >= 3 + 8);
    vb_counters before = {.size = sizeof before}, after = before;
    float *data = calloc(FLOATS, sizeof *data);
    MUST(vb_get_counters(comm, &before));
    MUST(vb_broadcast(comm, data, FLOATS, VB_F32, 0, NULL, NULL));
    MUST(vb_get_counters(comm, &after));
    CHECK(rank || after.tcp_bytes - before.tcp_bytes == FLOATS * sizeof *data);
    free(data);
    sweep_run(comm, (struct sweep){.trials = SWEEP_CYCLE, .max_bytes = 2 << 20});
}

/* The first messages go while their sockets are still coming. */
JOB(stripes, are_exact_between_sleeping_ranks_with_a_token, .ranks = 3, .networks = ON_TCP,
    .settings = "VERBENA_TCP_STRIPES=5 VERBENA_SPIN_US=0 VERBENA_TOKEN=sesame")
{
    sweep_run(comm, (struct sweep){.trials = SWEEP_CYCLE, .max_bytes = 2 << 20});
}

JOB(stripes, are_not_tried_inside_a_host, .ranks = 2, .networks = ON_TCP)
{
    CHECK(descriptors_added(comm, 2, 20) < 2);
}

static void limit_rank_1(int rank, int size)
{
    if (rank == 1)
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){63, 63}) == 0);
}

JOB(stripes, take_only_a_share_of_the_descriptors, .ranks = 2, .networks = ON_TCP,
    .settings = "VERBENA_TCP_STRIPES=8", .before_init = limit_rank_1)
{
    CHECK(descriptors_added(comm, 8, 10000) >= 8);
    CHECK(descriptors_added(comm, 3, 5) < 3);
    sweep_run(comm, (struct sweep){.trials = SWEEP_CYCLE / 4, .max_bytes = 2 << 20});
}
