/* Re-forming over real verbs. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/reboot.h>

#include "tests/support/job.h"
#include "tests/support/steady.h"

#define RANGES 32
#define COUNT 16384

static int32_t ranges[RANGES][COUNT];

static vb_status sum(vb_comm *comm, int32_t *data)
{
    for (int i = 0; i < COUNT; i++)
        data[i] = i;
    vb_opts opts = VB_OPTS_INIT;
    opts.algo = VB_ALGO_RING;
    vb_status status = vb_allreduce(comm, data, data, COUNT, VB_I32, VB_SUM, &opts, NULL);
    for (int i = 0; i < COUNT && status == VB_OK; i++)
        CHECK_EQ(data[i], i * vb_size(comm));
    return status;
}

/* Links and scratch are registered anew, but they are far fewer than the ranges. */
static void outlive(vb_comm *comm, void (*strike)(int rank), int survivors)
{
    int32_t *pooled;
    MUST(vb_alloc(comm, sizeof *ranges, (void **)&pooled));
    for (int i = 0; i < RANGES; i++)
        MUST(vb_register(comm, ranges[i], sizeof ranges[i]));
    vb_status status = sum(comm, pooled);
    strike(vb_rank(comm));
    while (status == VB_OK)
        status = sum(comm, pooled);
    CHECK_EQ(status, VB_ERR_PEER);

    vb_counters before = counters_of(comm);
    MUST(vb_reform(comm));
    CHECK_EQ(vb_size(comm), survivors);
    MUST(sum(comm, pooled));
    MUST(sum(comm, ranges[RANGES - 1]));
    vb_counters after = counters_of(comm);
    CHECK(after.verbs_bytes >= before.verbs_bytes + 2 * sizeof *ranges);
    CHECK_EQ(after.staged_bytes, before.staged_bytes);
    CHECK(after.registrations - before.registrations < RANGES / 4);
}

static void kill_rank_0(int rank)
{
    if (rank == 0)
        job_signal(0, SIGKILL);
}

JOB(one_guest, survivors_reform_with_their_registrations, .ranks = 3, .networks = ON_VERBS,
    .deadline_s = 400)
{
    outlive(comm, kill_rank_0, 2);
}

/* Process 2, on another host, replaces process 1. So the device's first use comes after memory
 * was allocated and registered. */
JOB(one_guest, a_job_on_one_host_grows_over_verbs, .ranks = 3, .networks = ON_SHM_AND_VERBS,
    .hosts = "aab", .joins_itself = true, .deadline_s = 400,
    .settings = "VERBENA_MIN_REPLICAS=1 VERBENA_MAX_REPLICAS=2 VERBENA_LAST_CALL_MS=600000 "
                "HWLOC_SYNTHETIC=pu:1")
{
    int32_t *pooled;
    if (rank == 2)
        job_meet();
    unsetenv("WORLD_SIZE");
    MUST(vb_init(NULL, &comm));
    if (rank < 2)
        job_meet();
    if (rank == 1) {
        MUST(vb_leave(comm));
        MUST(vb_finalize(comm));
        return;
    }
    MUST(vb_alloc(comm, sizeof *ranges, (void **)&pooled));
    MUST(vb_register(comm, ranges[0], sizeof ranges[0]));
    for (int joined = rank == 2; !joined; sleep_ms(1))
        MUST(vb_admit(comm, &joined));

    vb_counters before = counters_of(comm);
    MUST(sum(comm, pooled));
    MUST(sum(comm, ranges[0]));
    vb_counters after = counters_of(comm);
    CHECK(after.verbs_bytes >= before.verbs_bytes + 2 * sizeof *ranges);
    CHECK_EQ(after.staged_bytes, before.staged_bytes);
    MUST(vb_free(comm, pooled));
    MUST(vb_finalize(comm));
}

/* With no word to the other guest. To scripts/softroce, this is how the guest should end. */
static void power_off_guest_1(int rank)
{
    if (rank != 2)
        return;
    char path[256];
    snprintf(path, sizeof path, "%s/status.1", getenv("OUT"));
    FILE *file = fopen(path, "we");
    CHECK(file && fputs("0\n", file) >= 0 && fclose(file) == 0);
    reboot(RB_POWER_OFF);
}

JOB(lost_guest, the_other_goes_on, .ranks = 4, .nodes = "0011", .networks = ON_VERBS,
    .settings = "VERBENA_HEARTBEAT_TIMEOUT_MS=10000", .deadline_s = 400)
{
    CHECK(getenv("OUT") && getenv("NODE"));
    outlive(comm, power_off_guest_1, 2);
}
