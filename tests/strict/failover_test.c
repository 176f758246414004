/* A link outlives a failed completion, port, path or device, and no operation fails. */
#include <stdlib.h>

#include "tests/strict/failover.h"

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
