/* Rails that fail and return in the middle of operations, none of which may fail.
 *
 * These tests mostly wait, so tests/strict/run starts them side by side. On a busy machine a probe
 * may be late, and a rail then sits out for a while. So they wait for what must come to pass. */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/strict/rail_profiles.h"
#include "tests/support/steady.h"
#include "tests/support/sweep.h"

#define BYTES (96 * KIB + 5)
#define PATIENCE_MS 90000
#define WARNS "VERBENA_DEBUG=warn"
#define QUICK WARNS " VERBENA_IB_FAILOVER_MS=1000"
#define WITH_TCP .hosts = "ab", .networks = ON_SHM_AND_VERBS, .joins_itself = true

enum { TCP = 1, SPARE = 1 << SPARE_PORT, MAIN = 1 << STRICT_PORT, BOTH = SPARE | MAIN };

/* Eager, in parts and large; staged and not. A sum shows a message that is taken twice. */
static void transfer(vb_comm *comm)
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

static bool all_agree(vb_comm *comm, bool holds)
{
    int32_t all = holds;
    MUST(vb_allreduce(comm, &all, &all, 1, VB_I32, VB_MIN, NULL, NULL));
    return all;
}

/* Until large messages take just those ways. */
static void transfer_until_on(vb_comm *comm, unsigned ways)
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

static vb_rail rail_of(vb_comm *comm, int port)
{
    vb_rail rail = {.size = sizeof rail};
    MUST(vb_get_rail(comm, vb_rail_count(comm) == 2 && port == STRICT_PORT, &rail));
    return rail;
}

static int count_warnings(const char *words)
{
    int count = 0;
    for (const char *at = job_stderr(); (at = strstr(at, words)); at++)
        count++;
    return count;
}

static void leave(vb_comm *comm)
{
    CHECK_EQ(vb_generation(comm), 0);
    strict_leave(comm);
    job_check_nothing_left();
}

/* ---- Each completion in turn ---- */

/* With STRICT_EVERY=1 in the environment, the stride is 1. */
static void fail_each_completion(vb_comm *comm, int rank, unsigned stride)
{
    static const struct fault faults[] = {{VERB_SEND_COMPLETION, IBV_WC_RETRY_EXC_ERR},
                                          {VERB_RECV_COMPLETION, IBV_WC_WR_FLUSH_ERR},
                                          {VERB_EVENT, IBV_EVENT_QP_FATAL}};
    stride = getenv("STRICT_EVERY") ? 1 : stride;
    transfer(comm);
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        unsigned turn = 0;
        for (bool is_past_end = false; !is_past_end;) {
            struct fault fault = faults[i];
            fault.first = strict_occurrences(fault.verb) + 1 + stride * turn++;
            fault.times = rank == (int)(i % 2);
            strict_inject(fault);
            transfer(comm);
            strict_inject((struct fault){0});
            is_past_end =
                all_agree(comm, !fault.times || strict_occurrences(fault.verb) < fault.first);
        }
        CHECK_THAT((turn - 1) * stride >= 3, "only %u faults have struck", turn - 1);
    }
    leave(comm);
}

JOB(failover, from_each_completion_on_one_rail, .ranks = 2, ON_STRICT, .deadline_s = 400)
{
    fail_each_completion(strict_join(rank, one_rail(rank)), rank, 1);
}

JOB(failover, from_each_completion_on_two_rails, .ranks = 2, ON_STRICT, .deadline_s = 400)
{
    fail_each_completion(strict_join(rank, two_rails(rank)), rank, 5);
}

JOB(failover, from_each_completion_on_a_narrow_link, .ranks = 2, ON_STRICT, .deadline_s = 400)
{
    fail_each_completion(strict_join(rank, narrow(two_rails(rank))), rank, 7);
}

/* ---- Ports, paths and devices ---- */

JOB(failover, from_each_port_and_back_with_one_warning, .ranks = 2, ON_STRICT, .settings = WARNS)
{
    comm = strict_join(rank, two_rails(rank));
    transfer_until_on(comm, BOTH);
    CHECK_EQ(vb_rail_count(comm), 2);
    MUST_FAIL(VB_ERR_INVALID, vb_get_rail(comm, 2, &(vb_rail){sizeof(vb_rail)}), "2 rails");
    for (int port = SPARE_PORT; port <= STRICT_PORT; port++) {
        bool is_victim = rank == port % 2;
        if (is_victim)
            strict_set_port(port, false);
        transfer_until_on(comm, BOTH & ~(1U << port));
        vb_rail rail = rail_of(comm, port);
        CHECK(rail.sent_bytes >= strict_written(port));
        if (is_victim) {
            CHECK(rail.state == VB_RAIL_DOWN && rail.failures == 1);
            CHECK_EQ(count_warnings("it has gone down"), 1);
            CHECK_EQ(count_warnings(": it reports"), 1);
            CHECK_SAYS(job_stderr(), rail.name);
            strict_set_port(port, true);
        }
        transfer_until_on(comm, BOTH);
        CHECK_EQ(rail_of(comm, port).state, VB_RAIL_UP);
    }
    leave(comm);
}

/* The old set breaks while the link thread registers the new one's slots. */
JOB(failover, back_to_a_port_that_broke_the_old_set_late, .ranks = 2, ON_STRICT, .settings = QUICK)
{
    comm = strict_join(rank, two_rails(rank));
    transfer_until_on(comm, BOTH);
    job_meet();
    if (rank == 0) {
        strict_delay((struct delay){SLOW_REGISTRATION, 1000, 1});
        strict_set_port(SPARE_PORT, false);
        while (!strict_delays_begun())
            sleep_ms(1);
        strict_inject(
            (struct fault){VERB_EVENT, IBV_EVENT_QP_FATAL, strict_occurrences(VERB_EVENT) + 1, 1});
    }
    transfer_until_on(comm, MAIN);
    if (rank == 0)
        strict_set_port(SPARE_PORT, true);
    transfer_until_on(comm, BOTH);
    leave(comm);
}

JOB(failover, from_a_silent_rail_and_back, .ranks = 2, ON_STRICT, .settings = QUICK)
{
    comm = strict_join(rank, two_rails(rank));
    transfer_until_on(comm, BOTH);
    strict_set_silent(SPARE_PORT, rank == 0);
    transfer_until_on(comm, MAIN);
    CHECK_EQ(rail_of(comm, SPARE_PORT).state, VB_RAIL_AVOIDED);
    sleep_ms(3000); /* in which both ends try it again */
    CHECK_EQ(count_warnings("without rxe0:1, which is up but does not reach rank"), 1);
    job_meet();
    strict_set_silent(SPARE_PORT, false);
    transfer_until_on(comm, BOTH);
    leave(comm);
}

/* Each of the others waits for rank 0's link thread, which must not block for each in turn. */
JOB(failover, from_a_rail_whose_neighbours_do_not_resolve, .ranks = 4, ON_STRICT, .settings = QUICK)
{
    struct profile profile = two_rails(rank);
    profile.resolve_ms = 400;
    for (int is_linked = 0; is_linked < 2; is_linked++, job_meet()) {
        comm = strict_join(rank, profile);
        struct trial alltoall = {
            .form = FORM_ALLTOALL, .algo = VB_ALGO_DIRECT, .count = BYTES / 4, .dtype = VB_I32};
        if (is_linked)
            trial_pass(comm, alltoall);
        strict_set_silent(SPARE_PORT, rank == 0);
        job_meet();
        trial_pass(comm, alltoall);
        CHECK(rank || strict_blocks());
        CHECK_EQ(strict_blocks_in_a_row(), 0);
        strict_set_silent(SPARE_PORT, false);
        /* Until the spare has more than its half of the blocks for two peers. */
        for (uint64_t bytes = 0; !all_agree(comm, bytes > BYTES * 5 / 4); sleep_ms(200)) {
            uint64_t before = strict_written(SPARE_PORT);
            trial_pass(comm, alltoall);
            bytes = strict_written(SPARE_PORT) - before;
        }
        leave(comm);
    }
}

/* The link from rank 0 to rank 1 begins narrow, on the rail that works. Without failover, the
 * silent one gets no pause, so each further change would meet it again. */
JOB(failover, a_probe_that_ends_in_an_event_costs_only_its_rail, .ranks = 3, ON_STRICT,
    .settings = "VERBENA_IB_FAILOVER_MS=0")
{
    struct profile profile = two_rails(rank);
    void *buffer;
    profile.max_qp = 56;
    profile.gives_up_on_probes = true;
    comm = strict_join(rank, profile);
    MUST(vb_alloc(comm, MIB, &buffer));
    strict_set_silent(SPARE_PORT, true);
    for (int round = 0; rank < 2 && round < 2; round++) {
        MUST(rank ? vb_recv(comm, buffer, MIB, VB_U8, 0, 0, NULL, NULL)
                  : vb_send(comm, buffer, MIB, VB_U8, 1, 0, NULL, NULL));
        while (!strict_occurrences(VERB_MODIFY_TO_ERROR))
            sleep_ms(10);
    }
    CHECK_EQ(strict_occurrences(VERB_MODIFY_TO_ERROR), rank < 2);
    job_meet();
    MUST(vb_free(comm, buffer));
    leave(comm);
}

/* Only a change of set moves a queue pair to the error state. */
JOB(failover, from_a_rail_with_a_wrong_mtu_until_it_is_right, .ranks = 2, ON_STRICT,
    .settings = QUICK)
{
    comm = strict_join(rank, two_rails(rank));
    strict_limit_path(STRICT_PORT, 1500);
    transfer_until_on(comm, SPARE);
    unsigned changes = strict_occurrences(VERB_MODIFY_TO_ERROR);
    unsigned connected = strict_occurrences(VERB_MODIFY_TO_RTS);
    while (!all_agree(comm, strict_occurrences(VERB_MODIFY_TO_RTS) > connected + 2 * 4))
        sleep_ms(100); /* until a third try, with four queue pairs, has begun */
    CHECK_EQ(strict_occurrences(VERB_MODIFY_TO_ERROR), changes);
    CHECK_EQ(rail_of(comm, STRICT_PORT).state, VB_RAIL_AVOIDED);
    job_meet();
    strict_limit_path(STRICT_PORT, 0);
    transfer_until_on(comm, BOTH);
    leave(comm);
}

/* Probes pass, but no long message does, through three changes of set. */
JOB(failover, not_from_a_congested_rail, .ranks = 2, WITH_TCP, .settings = QUICK)
{
    comm = strict_join(rank, two_rails(rank));
    transfer_until_on(comm, BOTH);
    unsigned changes = strict_occurrences(VERB_MODIFY_TO_ERROR);
    strict_limit_path(STRICT_PORT, 10 * KIB);
    job_meet();
    struct trial_run *run = trial_start(
        comm, &(struct trial){.form = FORM_ALLREDUCE, .count = BYTES / 4, .dtype = VB_I32}, false);
    while (strict_occurrences(VERB_MODIFY_TO_ERROR) < changes + 3 * 3)
        sleep_ms(50);
    strict_limit_path(STRICT_PORT, 0);
    trial_finish(run);
    CHECK_EQ(rail_of(comm, STRICT_PORT).failures, 0);
    CHECK_EQ(counters_of(comm).tcp_bytes, 0);
    leave(comm);
}

/* The same for longer than the NIC would retry, which is 4.3 s here. */
JOB(failover, from_a_rail_that_drops_long_messages, .ranks = 2, ON_STRICT,
    .settings = QUICK " VERBENA_IB_TIMEOUT=17")
{
    comm = strict_join(rank, two_rails(rank));
    strict_limit_path(STRICT_PORT, 10 * KIB);
    transfer(comm);
    CHECK(!all_agree(comm, !rail_of(comm, STRICT_PORT).failures));
    leave(comm);
}

/* The send has returned, and was not signalled, so only the link thread can find it lost. */
JOB(failover, while_the_sender_is_away, .ranks = 2, ON_STRICT, .settings = QUICK)
{
    int value = rank ? 0 : 7;
    comm = strict_join(rank, two_rails(rank));
    for (int tag = 0; tag < 2; tag++, job_meet()) {
        strict_set_silent(SPARE_PORT, tag == 1);
        MUST(rank ? vb_recv(comm, &value, 1, VB_I32, 0, tag, NULL, NULL)
                  : vb_send(comm, &(int){value + tag}, 1, VB_I32, 1, tag, NULL, NULL));
    }
    CHECK_EQ(value, 7 + rank);
    CHECK(rail_of(comm, SPARE_PORT).failures);
    leave(comm);
}

JOB(failover, from_a_device_and_to_a_new_lid, .ranks = 2, ON_STRICT, .settings = WARNS)
{
    comm = strict_join(rank, two_devices(rank));
    transfer_until_on(comm, BOTH);
    job_meet();
    if (rank == 0)
        strict_raise(IBV_EVENT_DEVICE_FATAL, SPARE_PORT);
    transfer_until_on(comm, MAIN);
    CHECK_EQ(count_warnings("catastrophic"), rank == 0);

    unsigned made = strict_occurrences(VERB_MODIFY_TO_RTS);
    job_meet();
    if (rank == 1)
        strict_set_lid(9); /* the layer checks that each new queue pair has it */
    while (!all_agree(comm, strict_occurrences(VERB_MODIFY_TO_RTS) > made))
        sleep_ms(100);
    transfer_until_on(comm, MAIN);
    leave(comm);
}

/* ---- A device that refuses a call before its failure is known ---- */

static void lose_spare_at_next(enum verb verb)
{
    strict_inject(
        (struct fault){verb, EINVAL, strict_occurrences(verb) + 1, 1, .loses_spare = true});
}

/* The first three strike in the link's handshake. */
JOB(failover, from_a_device_that_refuses_a_call, .ranks = 2, ON_STRICT)
{
    static const enum verb verbs[] = {VERB_MODIFY_TO_INIT, VERB_MODIFY_TO_RTR, VERB_POST_RECV,
                                      VERB_POST_SEND};
    for (size_t i = 0; i < COUNT_OF(verbs); i++, job_meet()) {
        comm = strict_join(rank, two_devices(rank));
        if (rank == 0)
            lose_spare_at_next(verbs[i]);
        job_meet();
        transfer_until_on(comm, MAIN);
        CHECK(strict_struck(0));
        leave(comm);
    }
}

/* The fault strikes on rank 0, while the link makes the set that has the spare again. */
static vb_comm *strike_during_failback(int rank, struct fault fault)
{
    vb_comm *comm = strict_join(rank, two_devices(rank));
    transfer_until_on(comm, BOTH);
    if (rank == 0)
        strict_set_port(SPARE_PORT, false);
    transfer_until_on(comm, MAIN);
    job_meet();
    if (rank == 0) {
        fault.first = strict_occurrences(fault.verb) + 1;
        strict_inject(fault);
        strict_set_port(SPARE_PORT, true);
    }
    for (int64_t deadline = now_ms() + PATIENCE_MS; !strict_struck(0); sleep_ms(10))
        CHECK_THAT(now_ms() < deadline, "the link has kept its set");
    return comm;
}

JOB(failover, from_a_device_that_fails_during_a_change, .ranks = 2, ON_STRICT, .settings = QUICK)
{
    comm = strike_during_failback(
        rank, (struct fault){VERB_REG_MR, EIO, .times = 1, .loses_spare = true});
    transfer_until_on(comm, MAIN);
    leave(comm);
}

JOB(failover, names_a_refused_queue_pair, .ranks = 2, ON_STRICT, .settings = QUICK)
{
    comm = strike_during_failback(rank, (struct fault){VERB_MODIFY_TO_INIT, ENOMEM, .times = 1});
    transfer_until_on(comm, BOTH);
    CHECK_EQ(count_warnings("ibv_modify_qp to INIT failed"), rank == 0);
    leave(comm);
}

/* A message that got no scratch cannot be sent again, so the link must not go on without it. */
JOB(failover, not_past_a_message_that_got_no_scratch, .ranks = 2, ON_STRICT,
    .settings = "VERBENA_IB_REG_CACHE=0 VERBENA_CHUNK_BYTES=4M VERBENA_TIMEOUT_MS=30000")
{
    size_t bytes = 16 * MIB;
    void *buffer = calloc(1, bytes);
    for (int victim = 0; victim < 2; victim++, job_meet()) {
        comm = strict_join(rank, two_devices(rank));
        transfer_until_on(comm, BOTH);
        if (rank == victim)
            lose_spare_at_next(VERB_REG_MR);
        vb_status status = rank ? vb_recv(comm, buffer, bytes, VB_U8, 0, 0, NULL, NULL)
                                : vb_send(comm, buffer, bytes, VB_U8, 1, 0, NULL, NULL);
        CHECK(status != VB_OK);
        CHECK_SAYS(vb_last_error(), "ibv_reg_mr");
        job_meet();
        vb_finalize(comm);
        strict_check_no_leaks();
    }
    free(buffer);
}

/* ---- The memlock limit ---- */

/* Rank 0 sends to rank 1 until it has tried that many registrations. */
static void stream_until_registrations(vb_comm *comm, int rank, void *buffer, unsigned count)
{
    while (!all_agree(comm, rank || strict_occurrences(VERB_REG_MR) >= count))
        if (rank < 2)
            MUST(rank ? vb_recv(comm, buffer, MIB, VB_U8, 0, 0, NULL, NULL)
                      : vb_send(comm, buffer, MIB, VB_U8, 1, 0, NULL, NULL));
}

/* The device has queue pairs for three narrow links, and for one of them to widen. */
JOB(failover, a_link_stays_narrow_until_it_can_pin_more, .ranks = 4, ON_STRICT, .settings = WARNS)
{
    struct profile profile = one_rail(rank);
    void *buffer;
    profile.max_qp = 40;
    comm = strict_join(rank, profile);
    MUST(vb_alloc(comm, MIB, &buffer));
    trial_pass(
        comm,
        (struct trial){.form = FORM_ALLTOALL, .algo = VB_ALGO_DIRECT, .count = 4, .dtype = VB_I32});
    all_agree(comm, true);
    unsigned next = strict_occurrences(VERB_REG_MR) + 1;
    strict_inject((struct fault){VERB_REG_MR, ENOMEM, next, rank ? 0 : 2});
    stream_until_registrations(comm, rank, buffer, next + 2);
    while (rank == 0 && !strict_occurrences(VERB_MODIFY_TO_ERROR))
        sleep_ms(10);
    CHECK_EQ(count_warnings("cannot have all its rails"), rank == 0);
    CHECK_EQ(count_warnings("going on without"), 0);
    transfer(comm);
    MUST(vb_free(comm, buffer));
    leave(comm);
}

JOB(failover, with_room_to_pin_only_one_set, .ranks = 2, ON_STRICT, .settings = QUICK)
{
    comm = strike_during_failback(rank, (struct fault){VERB_REG_MR, ENOMEM, .times = 1});
    transfer_until_on(comm, BOTH);
    leave(comm);
}

/* Its slots are part of a shared queue's, so the link frees no memory by leaving its rail. */
static vb_comm *lose_narrow_rail_at_the_limit(int rank)
{
    vb_comm *comm = strict_join(rank, narrow(two_devices(rank)));
    transfer_until_on(comm, SPARE);
    job_meet();
    if (rank == 0) {
        strict_inject((struct fault){VERB_REG_MR, ENOMEM, 1, UINT_MAX});
        strict_set_port(SPARE_PORT, false);
    }
    job_meet();
    return comm;
}

JOB(failover, to_tcp_while_a_narrow_link_can_pin_nothing, .ranks = 2, WITH_TCP, .settings = QUICK)
{
    comm = lose_narrow_rail_at_the_limit(rank);
    while (!all_agree(comm, counters_of(comm).tcp_bytes > 0))
        continue;
    CHECK_EQ(count_warnings("ibv_reg_mr"), rank == 0);
    strict_inject((struct fault){0});
    transfer_until_on(comm, MAIN);
    leave(comm);
}

/* Rank 1 would wait for ever, so the error is rank 0's. */
JOB(failover, names_the_refusal_that_left_it_no_rail, .ranks = 2, ON_STRICT,
    .settings = QUICK " 0:VERBENA_IB_TIMEOUT=16 1:VERBENA_IB_TIMEOUT=0")
{
    comm = lose_narrow_rail_at_the_limit(rank);
    CHECK(vb_barrier(comm, NULL, NULL) != VB_OK);
    CHECK_SAYS(vb_last_error(), "it has gone down");
    CHECK_SAYS(vb_last_error(), "ibv_reg_mr");
    job_meet();
    vb_finalize(comm);
    strict_check_no_leaks();
}

/* ---- Ports that could pair in several ways ---- */

static struct profile in_one_subnet(int rank, bool has_spare)
{
    struct profile profile = one_rail(rank);
    if (has_spare)
        snprintf(profile.spare.address, sizeof profile.spare.address, "::ffff:203.0.113.%d",
                 101 + rank);
    return profile;
}

JOB(failover, to_the_port_that_had_no_counterpart, .ranks = 2, ON_STRICT, .settings = QUICK)
{
    for (int owner = 0; owner < 2; owner++, job_meet()) {
        struct profile profile = in_one_subnet(rank, rank == owner);
        profile.cabling = ONE_SWITCH;
        comm = strict_join(rank, profile);
        transfer_until_on(comm, MAIN);
        strict_set_silent(STRICT_PORT, rank == owner);
        transfer_until_on(comm, rank == owner ? SPARE : MAIN);
        leave(comm);
    }
}

JOB(failover, to_the_cable_between_neighbours_in_a_ring, .ranks = 2, ON_STRICT, .settings = QUICK)
{
    struct profile profile = in_one_subnet(rank, true);
    profile.cabling = RING;
    comm = strict_join(rank, profile);
    transfer_until_on(comm, rank ? MAIN : SPARE);
    leave(comm);
}

/* ---- No rail at all ---- */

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

/* The ranks have their rails in opposite orders, so the first guess misses. */
JOB(failover, narrow_links_find_the_rail_that_unlike_hosts_share, .ranks = 3, ON_STRICT)
{
    struct profile profile = narrow(rank == 2 ? one_rail(rank) : two_rails(rank));
    profile.spare_apart = rank == 1;
    comm = strict_join(rank, profile);
    sweep_run(comm, (struct sweep){.trials = 19, .max_bytes = 64 * KIB, .seed = 11});
    leave(comm);
}
