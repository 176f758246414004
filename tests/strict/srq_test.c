/* Narrow links and their shared receive queues. The layer fails a send that would find none. */
#include <errno.h>

#include "tests/strict/rail_profiles.h"
#include "tests/support/sweep.h"

#define BURST 12 /* three times a link's credits */

/* With 5,000 elements a block is a write, and with 200 it goes in parts. */
static void alltoall(vb_comm *comm, size_t count)
{
    trial_pass(comm,
               (struct trial){
                   .form = FORM_ALLTOALL, .algo = VB_ALGO_DIRECT, .count = count, .dtype = VB_I32});
}

/* The peers spend their credits while rank 0 is away. */
static void flood_rank_0(vb_comm *comm, int rank)
{
    job_meet();
    for (int value = rank * BURST; rank && value < (rank + 1) * BURST; value++)
        MUST(vb_send(comm, &value, 1, VB_I32, 0, 0, NULL, NULL));
    sleep_ms(rank ? 0 : 30);
    for (int i = BURST, value; rank == 0 && i < vb_size(comm) * BURST; i++) {
        MUST(vb_recv(comm, &value, 1, VB_I32, i / BURST, 0, NULL, NULL));
        CHECK_EQ(value, i);
    }
}

static void strike_next(enum verb verb, int error, bool strikes)
{
    strict_inject((struct fault){verb, error, strict_occurrences(verb) + 1, strikes});
}

/* Rank 0's queues hold two links each, rank 1 has none, and rank 2 is refused its first. */
JOB(srq, serves_links_where_the_device_can, .ranks = 5, ON_STRICT)
{
    static const unsigned queues[] = {2, 0, 1, 1, 1};
    struct profile profile = narrow(one_rail(rank));
    profile.max_qp_wr = rank ? 0 : 8;
    profile.lacks_srqs = rank == 1;
    strict_plug(rank, &profile);
    strike_next(VERB_CREATE_SRQ, ENOMEM, rank == 2);
    comm = job_join();
    alltoall(comm, 200);
    CHECK_EQ(strict_srqs_alive(), queues[rank]);
    CHECK_EQ(strict_occurrences(VERB_POST_RECV) > 0, rank == 1 || rank == 2);
    alltoall(comm, 5000);
    flood_rank_0(comm, rank);
    strict_leave(comm);
}

/* Each broken set takes receives with it, while the other link goes on in the same queue. */
JOB(srq, is_replaced_before_lost_receives_empty_it, .ranks = 3, ON_STRICT)
{
    struct profile profile = narrow(one_rail(rank));
    profile.max_qp_wr = 16;
    comm = strict_join(rank, profile);
    alltoall(comm, 200);
    unsigned first = strict_occurrences(VERB_CREATE_SRQ);
    for (int i = 0; i < 8; i++) {
        strike_next(VERB_RECV_COMPLETION, IBV_WC_WR_FLUSH_ERR, rank == 0);
        flood_rank_0(comm, rank);
    }
    CHECK(rank || strict_occurrences(VERB_CREATE_SRQ) > first);
    CHECK(rank || strict_occurrences(VERB_DESTROY_SRQ) > 0);
    CHECK_EQ(vb_generation(comm), 0);
    strict_leave(comm);
}

JOB(srq, is_left_with_a_device_that_refuses_a_receive, .ranks = 2, ON_STRICT)
{
    comm = strict_join(rank, narrow(two_devices(rank)));
    alltoall(comm, 200);
    job_meet();
    strict_inject((struct fault){VERB_POST_SRQ_RECV, EINVAL,
                                 strict_occurrences(VERB_POST_SRQ_RECV) + 1, rank == 0,
                                 .loses_spare = true});
    flood_rank_0(comm, rank);
    CHECK(rank || strict_struck(0));
    strict_leave(comm);
}

/* A write that is stuck makes the link from rank 0 to rank 2 change its set. Rank 0 gets no queue
 * on its other device, and so pins slots for that rail, but the link stays on the first. */
JOB(srq, makes_slots_for_another_rail_needless, .ranks = 3, ON_STRICT,
    .settings = "VERBENA_IB_FAILOVER_MS=1000")
{
    void *buffer;
    comm = strict_join(rank, narrow(two_devices(rank)));
    MUST(vb_alloc(comm, 20 * KIB, &buffer));
    for (int is_stuck = 0; rank == 2 && is_stuck < 2; is_stuck++)
        MUST(vb_recv(comm, buffer, 20 * KIB, VB_U8, 0, 0, NULL, NULL));
    if (rank == 0) {
        MUST(vb_send(comm, buffer, 20 * KIB, VB_U8, 2, 0, NULL, NULL));
        unsigned registrations = strict_occurrences(VERB_REG_MR);
        strike_next(VERB_CREATE_SRQ, ENOMEM, true);
        strict_limit_path(STRICT_PORT, 10 * KIB);
        vb_work *send;
        MUST(vb_send(comm, buffer, 20 * KIB, VB_U8, 2, 0, NULL, &send));
        while (!strict_occurrences(VERB_MODIFY_TO_ERROR))
            sleep_ms(10);
        strict_limit_path(STRICT_PORT, 0);
        MUST(vb_wait(send));
        /* The refused queue's slots, and the needless ones. */
        CHECK_EQ(strict_occurrences(VERB_REG_MR), registrations + 2);
        CHECK_EQ(strict_occurrences(VERB_POST_RECV), 0);
    }
    MUST(vb_free(comm, buffer));
    strict_leave(comm);
}

JOB(srq, names_its_failure, .ranks = 2, ON_STRICT)
{
    static const struct {
        enum verb verb;
        int error;
        const char *words;
    } cases[] = {{VERB_POST_SRQ_RECV, ENOMEM, "ibv_post_srq_recv"},
                 {VERB_EVENT, IBV_EVENT_SRQ_ERR, "SRQ catastrophic error"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++, job_meet()) {
        comm = strict_join(rank, narrow(one_rail(rank)));
        alltoall(comm, 200);
        job_meet();
        strike_next(cases[i].verb, cases[i].error, rank == 0);
        while (vb_barrier(comm, NULL, NULL) == VB_OK)
            continue;
        CHECK_SAYS(vb_last_error(), cases[i].words);
        job_meet();
        vb_finalize(comm);
        strict_check_no_leaks();
    }
}
