/* Ranks that skip a call, abort, stop or die. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/trial.h"

/* Far below the operations' deadline and the heartbeat timeout, which must not end the wait. */
#define PROMPT_MS 10000

#define LOSS(name, ...) JOB(loss, name, .networks = ON_EACH, .ends_in_failure = true, __VA_ARGS__)

static int32_t data[100001];

static vb_status allreduce(vb_comm *comm, size_t count, int64_t timeout_ms)
{
    vb_opts opts = VB_OPTS_INIT;
    opts.timeout_ms = timeout_ms;
    return vb_allreduce(comm, data, data, count, VB_I32, VB_SUM, &opts, NULL);
}

/* The error names the operation, and the rank with its host. */
static void check_loses(vb_comm *comm, int lost, int32_t *values, size_t count)
{
    char name[32];
    snprintf(name, sizeof name, "rank %d", lost);
    vb_member member = {.size = sizeof member};
    MUST(vb_get_member(comm, lost, &member));
    int64_t start = now_ms();
    vb_status status;
    while ((status = vb_allreduce(comm, values, values, count, VB_I32, VB_SUM, NULL, NULL)) ==
           VB_OK)
        continue;
    MUST_FAIL(VB_ERR_PEER, status, "allreduce", name, member.host);
    CHECK(now_ms() - start < PROMPT_MS);
    MUST_FAIL(VB_ERR_PEER, vb_barrier(comm, NULL, NULL), name);
}

LOSS(a_deadline_names_the_absent_ranks_and_their_last_call, .ranks = 5)
{
    MUST(vb_allgather(comm, data + rank, data, 1, VB_I32, NULL, NULL));
    job_meet();
    if (rank != 1 && rank != 3) {
        int64_t start = now_ms();
        MUST_FAIL(VB_ERR_TIMEOUT, allreduce(comm, 100, rank == 2 ? 300 : 0), "allreduce", "rank 1",
                  "rank 3", "allgather");
        CHECK(now_ms() - start < PROMPT_MS && (rank != 2 || now_ms() - start >= 300));
    }
    job_meet();
    MUST_GIVE(VB_ERR_TIMEOUT, allreduce(comm, 100, 0));
}

LOSS(the_default_deadline_is_a_setting, .ranks = 2, .settings = "1:VERBENA_TIMEOUT_MS=200")
{
    if (rank == 1)
        MUST_FAIL(VB_ERR_TIMEOUT, vb_barrier(comm, NULL, NULL), "barrier", "rank 0",
                  "VERBENA_TIMEOUT_MS");
    job_meet();
}

LOSS(a_receive_has_a_deadline, .ranks = 2)
{
    vb_opts opts = VB_OPTS_INIT;
    opts.timeout_ms = 100;
    if (rank == 0)
        MUST_FAIL(VB_ERR_TIMEOUT, vb_recv(comm, data, 1, VB_I32, 1, 4711, &opts, NULL), "recv",
                  "rank 1", "4711");
    job_meet();
}

JOB(loss, a_receive_from_any_source_has_a_deadline, .ranks = 1, .ends_in_failure = true)
{
    vb_opts opts = VB_OPTS_INIT;
    opts.timeout_ms = 1;
    MUST_FAIL(VB_ERR_TIMEOUT, vb_recv(comm, data, 1, VB_I32, VB_ANY_SOURCE, 0, &opts, NULL),
              "no rank has sent it");
}

/* Rank 0 also runs the control connection, so it cannot help to explain its own silence. */
static void stop_until_the_deadline(vb_comm *comm, int stopped)
{
    int rank = vb_rank(comm);
    MUST(vb_barrier(comm, NULL, NULL));
    job_meet();
    if (rank == stopped) {
        pause();
        return;
    }
    job_signal(stopped, SIGSTOP);
    int64_t start = now_ms();
    MUST_FAIL(VB_ERR_TIMEOUT, allreduce(comm, 100, 300), "allreduce",
              stopped ? "rank 2" : "rank 0");
    CHECK(now_ms() - start < PROMPT_MS);
    ++*(_Atomic int *)job_shared();
    while (*(_Atomic int *)job_shared() < 2)
        sleep_ms(1);
    if (rank == 1)
        job_signal(stopped, SIGKILL);
}

JOB(loss, a_deadline_names_a_stopped_rank, .ranks = 3, .networks = ON_SHM_AND_TCP,
    .ends_in_failure = true)
{
    stop_until_the_deadline(comm, 2);
}

JOB(loss, a_deadline_names_a_stopped_rank_0, .ranks = 3, .networks = ON_SHM_AND_TCP,
    .ends_in_failure = true)
{
    stop_until_the_deadline(comm, 0);
}

#define SHORT_HEARTBEAT "VERBENA_HEARTBEAT_TIMEOUT_MS=2500"

/* Gives the status that the stopped rank gets when it wakes. */
static vb_status stop_until_lost(vb_comm *comm, int stopped)
{
    int rank = vb_rank(comm);
    MUST(vb_barrier(comm, NULL, NULL));
    job_meet();
    if (rank == stopped) {
        job_signal(rank, SIGSTOP);
        return allreduce(comm, 100000, 0);
    }
    check_loses(comm, stopped, data, 100000);

    /* Once it has failed here, the rank that wakes must not write this buffer. */
    memset(data, 7, sizeof data);
    ++*(_Atomic int *)job_shared();
    while (*(_Atomic int *)job_shared() < 2)
        sleep_ms(1);
    if (rank == 1)
        job_signal(stopped, SIGCONT);
    job_meet();
    for (size_t i = 0; i < 100000; i++)
        CHECK(data[i] == 0x07070707);
    return VB_OK;
}

JOB(loss, a_stopped_rank_is_lost_and_learns_of_it, .ranks = 3, .networks = ON_SHM_AND_TCP,
    .ends_in_failure = true, .settings = SHORT_HEARTBEAT)
{
    MUST_GIVE(rank == 2 ? VB_ERR_EVICTED : VB_OK, stop_until_lost(comm, 2));
}

JOB(loss, a_stopped_rank_0_is_lost_and_learns_of_it, .ranks = 3, .networks = ON_SHM_AND_TCP,
    .ends_in_failure = true, .settings = SHORT_HEARTBEAT)
{
    MUST_GIVE(rank == 0 ? VB_ERR_EVICTED : VB_OK, stop_until_lost(comm, 0));
}

JOB(loss, a_rank_that_computes_is_not_lost, .ranks = 3, .settings = SHORT_HEARTBEAT)
{
    if (rank != 1)
        sleep_ms(4200);
    trial_pass(comm, (struct trial){.form = FORM_ALLREDUCE, .count = 100, .dtype = VB_I32});
}

static void kill_when_idle(vb_comm *comm, int victim)
{
    job_meet();
    if (vb_rank(comm) == victim)
        job_signal(victim, SIGKILL);
    check_loses(comm, victim, data, 1);
}

LOSS(a_rank_killed_before_any_call, .ranks = 4)
{
    kill_when_idle(comm, 3);
}

LOSS(rank_0_killed, .ranks = 4)
{
    MUST(vb_barrier(comm, NULL, NULL));
    kill_when_idle(comm, 0);
}

/* As a data loader would. The harness ends the child. */
static void fork_and_die(vb_comm *comm, int victim)
{
    MUST(allreduce(comm, 100000, 0));
    if (vb_rank(comm) == victim && fork() == 0) {
        sleep(120);
        _exit(0);
    }
    kill_when_idle(comm, victim);
}

LOSS(a_rank_killed_while_its_child_lives, .ranks = 3)
{
    fork_and_die(comm, 1);
}

LOSS(rank_0_killed_while_its_child_lives, .ranks = 3)
{
    fork_and_die(comm, 0);
}

LOSS(a_rank_killed_in_mid_transfer, .ranks = 2, .up_to = 4)
{
    enum { COUNT = 1 << 20 };
    static int32_t *large;
    CHECK((large = calloc(COUNT, sizeof *large)));
    int victim = size / 3;
    job_meet();
    if (rank == victim) {
        MUST(vb_allreduce(comm, large, large, COUNT, VB_I32, VB_SUM, NULL, NULL));
        vb_work *work;
        MUST(vb_allreduce(comm, large, large, COUNT, VB_I32, VB_SUM, NULL, &work));
        sleep_ms(1);
        job_signal(victim, SIGKILL);
    }
    check_loses(comm, victim, large, COUNT);
}

LOSS(a_rank_that_exits_without_finalize, .ranks = 3)
{
    job_meet();
    if (rank == 2)
        _exit(0);
    check_loses(comm, 2, data, 1);
}

LOSS(a_death_fails_all_pending_work, .ranks = 3)
{
    vb_work *works[3] = {0};
    if (rank != 2) {
        MUST(vb_recv(comm, data, 1, VB_I32, VB_ANY_SOURCE, 0, NULL, &works[0]));
        MUST(vb_send(comm, data + 1, 100000, VB_I32, !rank, 1, NULL, &works[1]));
        MUST(vb_barrier(comm, NULL, &works[2]));
    }
    job_meet();
    if (rank == 2)
        job_signal(rank, SIGKILL);
    for (int i = 0; i < 3; i++)
        MUST_FAIL(VB_ERR_PEER, vb_wait(works[i]), "rank 2");
}

LOSS(an_abort_reaches_every_rank_with_its_reason, .ranks = 4)
{
    job_meet();
    if (rank == 2)
        MUST(vb_abort(comm, "the loss is 100%s NaN"));
    MUST_FAIL(VB_ERR_ABORTED, allreduce(comm, 100, 0), "rank 2", "the loss is 100%s NaN");
    MUST(vb_abort(comm, "a later cause"));
    MUST_FAIL(VB_ERR_ABORTED, vb_send(comm, data, 1, VB_I32, 0, 0, NULL, NULL), "NaN");
}

JOB(loss, an_abort_outruns_the_exit_that_follows_it, .ranks = 3, .networks = ON_EACH,
    .ends_in_failure = true)
{
    job_meet();
    if (rank == 1)
        MUST(vb_abort(comm, NULL));
    else
        MUST_FAIL(VB_ERR_ABORTED, allreduce(comm, 100, 0), "rank 1");
}

JOB(loss, a_call_that_a_finalizing_rank_never_makes, .ranks = 3, .ends_in_failure = true)
{
    if (rank != 1) {
        vb_status status = allreduce(comm, 100, 500);
        CHECK(status == VB_ERR_MISMATCH || status == VB_ERR_TIMEOUT);
        CHECK_SAYS(vb_last_error(), "rank 1");
    }
}

JOB(loss, finalize_has_a_deadline, .ranks = 2, .joins_itself = true,
    .settings = "VERBENA_FINALIZE_TIMEOUT_MS=200")
{
    comm = job_join();
    job_meet();
    if (rank == 0)
        MUST_FAIL(VB_ERR_TIMEOUT, vb_finalize(comm), "rank 1");
    job_meet();
    if (rank == 1)
        vb_finalize(comm);
}

JOB(loss, a_stopped_rank_0_is_blamed_after_the_others_have_gone, .ranks = 4, .joins_itself = true,
    .settings = SHORT_HEARTBEAT)
{
    _Atomic int *gone = job_shared();
    comm = job_join();
    MUST(vb_barrier(comm, NULL, NULL));
    job_meet();
    if (rank == 0)
        job_signal(rank, SIGSTOP);
    MUST_FAIL(rank == 0 ? VB_ERR_EVICTED : VB_ERR_PEER, allreduce(comm, 100000, 0), "no heartbeat");
    CHECK(strstr(vb_last_error(), "rank 0") < strstr(vb_last_error(), "no heartbeat"));
    MUST(vb_finalize(comm));
    if (++*gone == size - 1)
        job_signal(0, SIGCONT);
}

LOSS(a_deadline_of_a_millisecond_still_names_the_absent_rank, .ranks = 3)
{
    MUST(vb_barrier(comm, NULL, NULL));
    job_meet();
    if (rank != 2)
        MUST_FAIL(VB_ERR_TIMEOUT, allreduce(comm, 1, rank == 1 ? 1 : 0), "rank 2");
    job_meet();
}
