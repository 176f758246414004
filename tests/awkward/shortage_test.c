/* One rank of three runs short: each allocation fails in turn, or each limit on descriptors holds
 * in turn. Rank 0 has the rendezvous server and the coordinator; rank 2 reaches it by shared
 * memory, and rank 1 by TCP.
 *
 * A run takes a sample, which AWKWARD_SEED chooses. AWKWARD_EVERY=1 takes all, and
 * AWKWARD_ONLY=N the one that a failure named. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/util.h"
#include "tests/awkward/allocations.h"
#include "tests/awkward/scenario.h"

#define SAMPLES 10
#define PATIENCE_MS 250
#define HUNG_S 200
#define DESCRIPTORS_ENOUGH 48

/* What the short rank tells the others. */
struct tally {
    atomic_long allocations;
    atomic_bool settled;
};

/* Runs the scenario with the shortage of that number, or with none for 0. False if it failed
 * before the shortage was felt. */
typedef bool trial_fn(long number, int patience_ms);

static long variable(const char *name)
{
    const char *value = getenv(name);
    return value ? strtol(value, NULL, 10) : 0;
}

/* A loaded machine may use up the ranks' patience before the shortage is felt. */
static void try_patiently(trial_fn *trial, long number, bool is_short)
{
    struct tally *tally = job_shared();
    for (int patience_ms = PATIENCE_MS;; patience_ms *= 4) {
        check_context("number %ld", number);
        alarm(HUNG_S);
        /* A report shows only the start of what a rank wrote. */
        CHECK(ftruncate(STDERR_FILENO, 0) == 0 && lseek(STDERR_FILENO, 0, SEEK_SET) == 0);
        long live = allocations_live();
        bool settled = trial(is_short ? number : 0, patience_ms);
        CHECK_THAT(allocations_live() <= live, "%ld heap blocks leaked", allocations_live() - live);
        job_check_nothing_left();
        if (is_short)
            tally->settled = settled;
        job_meet();
        settled = tally->settled;
        job_meet();
        if (settled)
            return;
        CHECK_THAT(patience_ms < 60000, "the job fails, and the error does not name the shortage");
    }
}

/* A sample has one number from each of SAMPLES equal stretches. */
static void sweep(trial_fn *trial, long last, bool is_short)
{
    long stride = variable("AWKWARD_EVERY") ? 1 : (last + SAMPLES - 1) / SAMPLES;
    long only = variable("AWKWARD_ONLY");
    for (long first = 1; first <= last && !only; first += stride)
        try_patiently(trial, first + (long)(hash_mix(variable("AWKWARD_SEED"), first) % stride),
                      is_short);
    if (only)
        try_patiently(trial, only, is_short);
    check_context("afterwards");
    alarm(HUNG_S);
    scenario_must_pass();
}

static bool fail_allocation(long number, int patience_ms)
{
    allocations_fail_at(number);
    struct outcome outcome = scenario_run(patience_ms);
    bool felt = allocations_made() >= number;
    allocations_fail_at(0);
    return felt || outcome.status == VB_OK;
}

static void sweep_allocations(bool is_short)
{
    struct tally *tally = job_shared();
    allocations_fail_at(0);
    scenario_must_pass();
    CHECK(allocations_made() > 100);
    if (is_short)
        tally->allocations = allocations_made();
    job_meet();
    sweep(fail_allocation, tally->allocations, is_short);
}

static bool limit_descriptors(long number, int patience_ms)
{
    struct rlimit usual;
    CHECK(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    if (number)
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){number, usual.rlim_max}) == 0);
    struct outcome outcome = scenario_run(patience_ms);
    CHECK(setrlimit(RLIMIT_NOFILE, &usual) == 0);
    /* A rank that has to refuse a call can only warn: the error is the caller's. */
    bool explained = strstr(outcome.error, "ulimit -n") ||
                     strstr(outcome.error, "Too many open files") ||
                     strstr(job_stderr(), "ulimit -n");
    return outcome.status == VB_OK || (explained && number < DESCRIPTORS_ENOUGH);
}

#define THREE_RANKS                                                                                \
    .ranks = 3, .networks = ON_SHM_AND_TCP, .hosts = "aba", .joins_itself = true, .deadline_s = 3600
#define ELASTIC .settings = "VERBENA_MIN_REPLICAS=3 VERBENA_MAX_REPLICAS=3"

JOB(allocations, fail_on_rank_0, THREE_RANKS)
{
    sweep_allocations(rank == 0);
}

JOB(allocations, fail_on_another_rank, THREE_RANKS)
{
    sweep_allocations(rank == 2);
}

JOB(allocations, fail_in_an_elastic_job, THREE_RANKS, ELASTIC)
{
    sweep_allocations(rank == 0);
}

JOB(allocations, fail_a_call_by_its_name_and_leave_the_group_sound, .ranks = 1)
{
    int32_t value = 0;
    vb_work *work;
    allocations_fail_at(1);
    MUST_FAIL(VB_ERR_NOMEM, vb_barrier(comm, NULL, &work), "barrier: the heap has no room");
    allocations_fail_at(1);
    MUST_FAIL(VB_ERR_NOMEM, vb_send(comm, &value, 1, VB_I32, 0, 0, NULL, NULL),
              "send: the heap has no room");
    MUST(vb_barrier(comm, NULL, &work));
    MUST(vb_wait(work));
}

JOB(descriptors, run_out_on_rank_0, THREE_RANKS)
{
    sweep(limit_descriptors, DESCRIPTORS_ENOUGH, rank == 0);
}

JOB(descriptors, run_out_on_another_rank, THREE_RANKS)
{
    sweep(limit_descriptors, DESCRIPTORS_ENOUGH, rank == 2);
}

JOB(descriptors, run_out_in_an_elastic_job, THREE_RANKS, ELASTIC)
{
    sweep(limit_descriptors, DESCRIPTORS_ENOUGH, rank == 0);
}
