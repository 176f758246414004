#include "perf/p2p/traffic.h"
#include "tests/support/job.h"

static const struct window_ops *real_ops;

static void start_short(struct window *window, const struct transfer *transfer)
{
    struct transfer shorter = *transfer;
    shorter.bytes--;
    real_ops->start(window, &shorter);
}

JOB(traffic, a_byte_that_one_lane_drops_is_found, .ranks = 2)
{
    struct raw_context context;
    struct raw_link raw;
    struct raw_link_spec spec = {.verb = VERB_READ, .largest = 1000, .lanes = 2, .depth = 4};
    MUST(raw_context_open(&context, NULL));
    MUST(raw_context_connect(&context, comm));
    MUST(raw_link_open(&raw, &context, !rank, &spec));
    real_ops = raw.lanes[1].window->ops;
    struct window_ops faulty = *real_ops;
    faulty.start = start_short;
    raw.lanes[1].window->ops = &faulty;

    struct outcome outcome;
    MUST(traffic_measure(&raw, &(struct traffic){1000, 10, 0, rank, !rank}, &outcome));
    CHECK_EQ(outcome.wrong, 1 + 4); /* the warm-up's place, and the four that fit in the cycle */
    raw_link_close(&raw, VB_OK);
    raw_context_close(&context);
}

JOB(traffic, each_message_is_really_sent, .ranks = 2, .networks = ON_SHM | ON_TCP)
{
    struct raw_context context;
    struct raw_link raw;
    struct raw_link_spec spec = {.verb = VERB_SEND, .largest = 1 << 17, .lanes = 3, .depth = 4};
    struct outcome outcome;
    MUST(raw_context_open(&context, NULL));
    MUST(raw_context_connect(&context, comm));
    MUST(raw_link_open(&raw, &context, !rank, &spec));
    MUST(traffic_measure(&raw, &(struct traffic){1 << 17, 10, 0, rank, !rank}, &outcome));
    uint64_t sent = context.counters.shm_bytes + context.counters.tcp_bytes;
    CHECK_EQ(sent >> 17, rank ? 3 * (1 + 10) : 0);
    CHECK_EQ(outcome.messages, 30);
    raw_link_close(&raw, VB_OK);
    raw_context_close(&context);
}

Test(traffic, the_peak_counts_only_messages_that_lie_wholly_within_it)
{
    /* Ten complete in a burst that took them a second; the next twenty take half of one. */
    static const struct mark marks[] = {
        {0, 0, 0}, {999999000, 10, 1}, {1000000000, 10, 10}, {1500000000, 30, 30}};
    cr_expect_float_eq(traffic_peak_rate(marks, COUNT_OF(marks)), 40, 1e-9);
}
