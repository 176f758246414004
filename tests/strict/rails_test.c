/* Two rails, which do not reach each other, and their loss when failover is turned off. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/strict/strict.h"
#include "tests/support/steady.h"
#include "tests/support/sweep.h"

#define BYTES (96 * KIB + 5)

#define NO_FAILOVER "VERBENA_IB_FAILOVER_MS=0"

enum { SPARE = 1 << SPARE_PORT, MAIN = 1 << STRICT_PORT, BOTH = SPARE | MAIN };

static struct profile roce(int rank, bool spare_apart)
{
    struct profile profile = {.max_inline = 64, .spare_apart = spare_apart};
    snprintf(profile.gids[3].address, sizeof profile.spare.address, "::ffff:203.0.113.%d",
             1 + rank);
    snprintf(profile.spare.address, sizeof profile.spare.address, "::ffff:198.51.100.%d", 1 + rank);
    return profile;
}

/* It passes an exchange, with its payload evenly on just those ports. */
static void check_rails(vb_comm *comm, unsigned ports)
{
    uint64_t seed = 1 + vb_generation(comm);
    uint64_t before[] = {0, strict_written(SPARE_PORT), strict_written(STRICT_PORT)};
    trial_pass(comm, (struct trial){.seed = seed,
                                    .form = FORM_ALLTOALL,
                                    .algo = VB_ALGO_DIRECT,
                                    .count = BYTES,
                                    .dtype = VB_U8,
                                    .in_pool = seed % 2});
    for (int port = SPARE_PORT; port <= STRICT_PORT; port++) {
        int64_t written = (int64_t)(strict_written(port) - before[port]);
        int64_t expected = ports & 1U << port ? BYTES / __builtin_popcount(ports) : 0;
        CHECK_THAT(written > expected - 1024 && written < expected + 1024, "port %d wrote %d bytes",
                   port, (int)written);
    }
    job_meet();
}

static void run_until_failure(vb_comm *comm, const char *port, const char *cause)
{
    vb_status status = VB_OK;
    while (status == VB_OK)
        status = vb_barrier(comm, NULL, NULL);
    CHECK(status == VB_ERR_PEER || status == VB_ERR_SYSTEM);
    CHECK_SAYS(vb_last_error(), port);
    CHECK_SAYS(vb_last_error(), cause);
}

static void leave_next_send_unanswered(void)
{
    strict_inject((struct fault){VERB_SEND_COMPLETION, IBV_WC_RETRY_EXC_ERR,
                                 strict_occurrences(VERB_SEND_COMPLETION) + 1, 1});
}

static void reform_after(vb_comm *comm, const char *port, const char *cause)
{
    run_until_failure(comm, port, cause);
    MUST(vb_reform(comm));
    CHECK_EQ(vb_size(comm), 2);
}

static void lose_port(vb_comm *comm, int victim, int port, const char *name)
{
    if (vb_rank(comm) == victim)
        strict_set_port(port, false);
    reform_after(comm, name, "it has gone down");
}

/* The ports of ranks 0 and 1 come in opposite orders. Rank 2 has only one. */
JOB(rails, stripe_within_tiny_limits_between_unlike_hosts, .ranks = 3, ON_STRICT)
{
    struct profile profile = roce(rank, rank == 1);
    profile.max_qp_wr = rank ? 8 : 4;
    profile.max_msg_sz = 16 * KIB;
    profile.max_mr_size = 600 * KIB;
    if (rank == 2)
        profile.spare.address[0] = '\0';
    comm = strict_join(rank, profile);
    trial_pass(comm, (struct trial){.form = FORM_ALLTOALL,
                                    .algo = VB_ALGO_DIRECT,
                                    .count = 64 * KIB + 1,
                                    .dtype = VB_U8,
                                    .in_pool = true});
    CHECK_EQ(strict_written(SPARE_PORT) > 30 * KIB, rank < 2);
    sweep_run(comm, (struct sweep){.trials = 19, .max_bytes = 256 * KIB, .seed = 7});
    strict_leave(comm);
}

JOB(rails, go_and_come_back_with_no_rank_lost, .ranks = 2, ON_STRICT, .settings = NO_FAILOVER)
{
    comm = strict_join(rank, roce(rank, rank == 0));
    check_rails(comm, BOTH);
    lose_port(comm, 1, STRICT_PORT, "rxe0:2");
    check_rails(comm, SPARE);

    if (rank == 1)
        strict_set_port(STRICT_PORT, true);
    MUST(vb_reform(comm));
    check_rails(comm, BOTH);

    if (rank == 0)
        strict_raise(IBV_EVENT_DEVICE_FATAL, SPARE_PORT);
    reform_after(comm, "rxe1:1", "catastrophic");
    check_rails(comm, MAIN);

    lose_port(comm, 1, STRICT_PORT, "rxe0:2");
    MUST_FAIL(VB_ERR_MISMATCH, vb_barrier(comm, NULL, NULL), "no rail joins", "down");
    vb_finalize(comm);
    strict_check_no_leaks();
}

/* As behind a failed switch. The spare is the primary, so it has the barrier's completions. */
JOB(rails, one_that_fails_in_silence_becomes_the_last_resort, .ranks = 2, ON_STRICT,
    .settings = NO_FAILOVER)
{
    comm = strict_join(rank, roce(rank, false));
    check_rails(comm, BOTH);
    if (rank == 0)
        leave_next_send_unanswered();
    reform_after(comm, "rxe0:1", "retry");
    check_rails(comm, MAIN);
    lose_port(comm, 1, STRICT_PORT, "rxe0:2");
    check_rails(comm, SPARE);
    strict_leave(comm);
}

JOB(rails, tcp_follows_a_new_lid_and_the_loss_of_the_last, .ranks = 2, .hosts = "ab",
    .networks = ON_SHM_AND_VERBS, .joins_itself = true,
    .settings = NO_FAILOVER " VERBENA_DEBUG=warn VERBENA_TRACE_LEVEL=hardware")
{
    comm = strict_join(rank, (struct profile){.lid = 1 + rank,
                                              .gids = {rank ? (struct gid_row){"fe80::2"}
                                                            : (struct gid_row){"fe80::1"}}});
    check_rails(comm, MAIN);
    if (rank == 0)
        strict_set_lid(9);
    reform_after(comm, "rxe0:2", "LID change");
    check_rails(comm, MAIN);

    lose_port(comm, 0, STRICT_PORT, "rxe0:2");
    MUST(vb_step_begin(comm, 1));
    check_rails(comm, 0);
    MUST(vb_step_end(comm));
    void *step;
    size_t bytes;
    MUST(vb_get_step_stats(comm, VB_STATS_STEP_STATS, &step, &bytes));
    CHECK(memmem(step, bytes, "transport=tcp", strlen("transport=tcp")));
    free(step);
    CHECK(counters_of(comm).tcp_bytes >= BYTES);
    CHECK_SAYS(job_stderr(), "using TCP in place of RDMA");
    vb_member peer = {.size = sizeof peer};
    MUST(vb_get_member(comm, !rank, &peer));
    CHECK_SAYS(peer.transport, "tcp");
    strict_leave(comm);
}

JOB(rails, one_that_does_not_open_is_left_out, .ranks = 2, ON_STRICT,
    .settings = "VERBENA_DEBUG=warn")
{
    struct profile profile = roce(rank, true);
    strict_plug(rank, &profile);
    if (rank == 0)
        strict_inject((struct fault){VERB_ALLOC_PD, ENOMEM, 2, 1});
    comm = job_join();
    check_rails(comm, MAIN);
    if (rank == 0)
        CHECK_SAYS(job_stderr(), "going on without rxe1:1: ibv_alloc_pd");
    strict_leave(comm);
}

static void end_rank_1(vb_comm *comm, int process)
{
    if (vb_rank(comm) == 1)
        job_signal(process, SIGKILL);
    MUST(vb_reform(comm));
    CHECK_EQ(vb_size(comm), 1);
}

/* Rank 0 is left alone twice, and takes in process 2 in between. */
JOB(rails, are_judged_in_a_generation_that_needs_none, .ranks = 3, ON_STRICT,
    .settings = NO_FAILOVER
    " VERBENA_MIN_REPLICAS=1 VERBENA_MAX_REPLICAS=2 VERBENA_LAST_CALL_MS=600000")
{
    static char range[KIB];
    struct profile profile = roce(rank, true);
    strict_plug(rank, &profile);
    unsetenv("RANK");
    unsetenv("WORLD_SIZE");
    if (rank < 2)
        MUST(vb_init(NULL, &comm));
    job_meet();
    if (rank < 2) {
        if (vb_rank(comm) == 0)
            leave_next_send_unanswered();
        run_until_failure(comm, "rxe0:2", "retry"); /* the lower rank's turn is the first rail */
        end_rank_1(comm, rank);
    }
    job_meet();
    if (rank == 2)
        MUST(vb_init(NULL, &comm));
    for (; vb_size(comm) < 2; sleep_ms(1))
        MUST(vb_admit(comm, NULL));
    /* The peer's death explains the silence, so no rail is to blame. */
    check_rails(comm, BOTH);

    if (vb_rank(comm) == 0)
        strict_raise(IBV_EVENT_DEVICE_FATAL, SPARE_PORT);
    run_until_failure(comm, "rxe1:1", "catastrophic");
    end_rank_1(comm, rank);
    unsigned registrations = strict_occurrences(VERB_REG_MR);
    MUST(vb_register(comm, range, sizeof range));
    CHECK_THAT(strict_occurrences(VERB_REG_MR) == registrations + 1, "the failed device is used");
    strict_leave(comm);
}
