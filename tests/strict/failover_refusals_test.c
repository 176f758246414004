/* Failover when a device refuses a call that the link needs. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include "tests/strict/failover.h"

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
