/* What the fields of config files do to a running job. */
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "session/placement.h"
#include "session/session.h"
#include "tests/support/job.h"
#include "tests/support/steady.h"

#define CONFIGURED(name, ...) JOB(effects, name, .joins_itself = true, __VA_ARGS__)

static vb_status try_to_join(vb_config_message message, const char *text, vb_comm **comm)
{
    vb_config *config;
    MUST(vb_config_create(&config));
    MUST(vb_config_load_bytes(config, message, VB_ENCODING_TEXT, text, strlen(text)));
    vb_status status = vb_init(config, comm);
    vb_config_destroy(config);
    return status;
}

static vb_comm *join(const char *config_proto)
{
    vb_comm *comm;
    MUST(try_to_join(VB_CONFIG_PROTO, config_proto, &comm));
    return comm;
}

static float sum(vb_comm *comm, float value, size_t count)
{
    static float values[1 << 18];
    for (size_t i = 0; i < count; i++)
        values[i] = value;
    MUST(vb_allreduce(comm, values, values, count, VB_F32, VB_SUM, NULL, NULL));
    CHECK(values[0] == values[count - 1]);
    return values[0];
}

CONFIGURED(log_device_placement, .ranks = 3, .networks = ON_SHM_AND_TCP, .hosts = "aab")
{
    comm = join("log_device_placement: true");
    CHECK_SAYS(job_stderr(), "placement of rank", "NIC none; NUMA node ",
               rank < 2 ? "shm to 1 peer, tcp to 1 peer" : "transports tcp to 2 peers");
    MUST(vb_finalize(comm));
}

CONFIGURED(collective_ring_order, .ranks = 5, .networks = ON_SHM_AND_TCP, .hosts = "abaab",
           .settings = "VERBENA_ALGO=ring")
{
    comm = join("gpu_options { experimental { collective_ring_order: '1,2,0' } }");
    CHECK(!memcmp(comm->communicator->layout.order, (int[]){2, 3, 0, 4, 1}, 5 * sizeof(int)));
    CHECK(sum(comm, (float)rank, 1000) == 10);
    CHECK_EQ(strstr(job_stderr(), "lists 3 ranks, but this host has 2") != NULL, rank == 1);
    vb_comm *subgroup;
    MUST(vb_split(comm, rank == 0 || rank == 3, rank, &subgroup));
    if (rank == 0 || rank == 3)
        CHECK_EQ(subgroup->communicator->layout.order[0], 1);
    MUST(vb_finalize(subgroup));
    MUST(vb_finalize(comm));
}

CONFIGURED(ranks_must_agree_on_the_ring_order, .ranks = 2)
{
    MUST_FAIL(
        VB_ERR_MISMATCH,
        try_to_join(VB_CONFIG_PROTO,
                    rank ? "gpu_options { experimental { collective_ring_order: '1,0' } }" : "",
                    &comm),
        "VERBENA_RING_ORDER=1,0");
}

/* Only the leader's address is real. Each process takes another rank than the harness gave it. */
CONFIGURED(cluster_def_and_its_leader, .ranks = 3)
{
    char text[512];
    snprintf(
        text, sizeof text,
        "cluster_def { job { name: 'chief' tasks { value: 'localhost:1' } } job { name: 'worker' "
        "tasks { key: 1 value: 'localhost:%d' } tasks { value: 'localhost:2' } } } "
        "experimental { collective_group_leader: '/job:worker/replica:0/task:1' }",
        job_port());
    static const char *const unwanted[] = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
                                           "VERBENA_RDZV_ENDPOINT"};
    for (size_t i = 0; i < COUNT_OF(unwanted); i++)
        unsetenv(unwanted[i]);
    setenv("VERBENA_TASK", (const char *[]){"worker:0", "worker:1", "chief:0"}[rank], 1);
    comm = join(text);
    CHECK_EQ(vb_rank(comm), (rank + 1) % 3);
    CHECK_EQ(comm->session->settings.store_rank, 2);
    CHECK(sum(comm, 1, 1) == 3);
    MUST(vb_finalize(comm));
}

CONFIGURED(recv_buf_max_chunk, .ranks = 2, .networks = ON_TCP, .settings = "VERBENA_ALGO=doubling")
{
    static const struct {
        const char *text;
        size_t chunks;
    } cases[] = {{"", 2},
                 {"experimental { recv_buf_max_chunk: 65536 }", 16},
                 {"experimental { recv_buf_max_chunk: -1 }", 1}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        comm = join(cases[i].text);
        CHECK(sum(comm, 1, MIB / sizeof(float)) == 2);
        CHECK_EQ(comm->communicator->collectives.runner.plan.chunks, cases[i].chunks);
        MUST(vb_finalize(comm));
        job_meet();
    }
}

CONFIGURED(no_chunking_in_a_pipeline, .ranks = 3, .networks = ON_TCP,
           .settings = "VERBENA_ALGO=tree")
{
    comm = join("experimental { recv_buf_max_chunk: -1 }");
    CHECK(sum(comm, 1, MIB / sizeof(float)) == 3);
    CHECK_EQ(comm->communicator->collectives.runner.plan.chunks, 1);
    MUST(vb_finalize(comm));
}

CONFIGURED(enable_bfloat16_sendrecv, .ranks = 2, .networks = ON_TCP)
{
    comm = join("graph_options { enable_bfloat16_sendrecv: true }");
    CHECK(sum(comm, 1.0001F, 1 << 16) == 2);
    CHECK(counters_of(comm).tcp_bytes < 3 << 16);
    MUST(vb_finalize(comm));
}

/* Only the fold in rank order loses the first 1 and keeps the last. */
CONFIGURED(deterministic_execution, .ranks = 4, .networks = ON_TCP)
{
    comm = join("experimental { collective_deterministic_sequential_execution: true }");
    CHECK(sum(comm, (float[]){1, 1e9F, -1e9F, 1}[rank], 1) == 1);
    CHECK(sum(comm, (float[]){1, 1e9F, -1e9F, 1}[rank], 1 << 16) == 1);
    MUST(vb_finalize(comm));
}

/* The environment's setting would spin for longer than the job's deadline. */
CONFIGURED(disable_thread_spinning, .ranks = 2, .settings = "VERBENA_SPIN_US=1000000000")
{
    char cpu[16];
    snprintf(cpu, sizeof cpu, "%d", sched_getcpu());
    setenv("VERBENA_PROGRESS_CPU", cpu, 1); /* or the background thread would hardly spin anyway */
    comm = join("experimental { disable_thread_spinning: true }");
    vb_work *work;
    if (rank == 0) {
        MUST(vb_barrier(comm, NULL, &work));
        for (uint64_t before = counters_of(comm).sleeps; counters_of(comm).sleeps == before;)
            MUST_GIVE(VB_PENDING, vb_wait_for(work, 20));
    }
    job_meet();
    MUST(rank == 0 ? vb_wait(work) : vb_barrier(comm, NULL, NULL));
    MUST(vb_finalize(comm));
}

/* An idle one that no setting wakes keeps this from returning. */
static void see_background_thread_wake_often(vb_comm *comm)
{
    clockid_t clock;
    CHECK_EQ(pthread_getcpuclockid(comm->session->background.thread, &clock), 0);
    struct timespec before = {0}, now;
    for (int wakings = 0; wakings < 30; before = now) {
        sleep_ms(1);
        CHECK_EQ(clock_gettime(clock, &now), 0);
        wakings += now.tv_nsec != before.tv_nsec;
    }
}

CONFIGURED(polling_inactive_delay, .ranks = 2)
{
    comm = join("gpu_options { polling_inactive_delay_msecs: 1 }");
    see_background_thread_wake_often(comm);
    MUST(vb_finalize(comm));
}

CONFIGURED(polling_active_delay, .ranks = 2, .settings = "VERBENA_SPIN_US=0")
{
    comm = join("gpu_options { polling_active_delay_usecs: 500 }");
    vb_work *work;
    if (rank == 0) {
        uint64_t sleeps = counters_of(comm).sleeps;
        MUST(vb_recv(comm, NULL, 0, VB_U8, 1, 0, NULL, &work));
        see_background_thread_wake_often(comm);
        CHECK_EQ(counters_of(comm).sleeps, sleeps); /* it pauses, and does not wait for news */
    }
    job_meet();
    MUST(rank == 0 ? vb_wait(work) : vb_send(comm, NULL, 0, VB_U8, 0, 0, NULL, NULL));
    MUST(vb_finalize(comm));
}

static void miss_a_deadline(vb_config_message message, const char *text, int rank)
{
    vb_comm *comm;
    MUST(try_to_join(message, rank ? "" : text, &comm));
    if (rank == 0)
        MUST_FAIL(VB_ERR_TIMEOUT, vb_barrier(comm, NULL, NULL), "rank 1");
    job_meet();
    vb_finalize(comm);
}

CONFIGURED(operation_timeout, .ranks = 2)
{
    miss_a_deadline(VB_CONFIG_PROTO, "operation_timeout_in_ms: 50", rank);
}

CONFIGURED(run_options_timeout, .ranks = 2)
{
    miss_a_deadline(VB_CONFIG_RUN_OPTIONS, "timeout_in_ms: 50", rank);
}

CONFIGURED(cluster_register_timeout, .ranks = 2)
{
    if (rank == 0)
        MUST_FAIL(VB_ERR_TIMEOUT,
                  try_to_join(
                      VB_CONFIG_PROTO,
                      "experimental { coordination_config { cluster_register_timeout_in_ms: 50 } }",
                      &comm),
                  "rank 1");
}

CONFIGURED(shutdown_barrier_timeout, .ranks = 2)
{
    comm = join(
        rank ? "" : "experimental { coordination_config { shutdown_barrier_timeout_in_ms: 50 } }");
    job_meet();
    if (rank == 0)
        MUST_GIVE(VB_ERR_TIMEOUT, vb_finalize(comm));
    job_meet();
    if (rank == 1)
        vb_finalize(comm);
}

CONFIGURED(heartbeat_timeout, .ranks = 2)
{
    comm = join("experimental { coordination_config { heartbeat_timeout_in_ms: 2000 } }");
    job_meet();
    if (rank == 1)
        for (;;)
            pause();
    job_signal(1, SIGSTOP);
    MUST_FAIL(VB_ERR_PEER, vb_barrier(comm, NULL, NULL), "no heartbeat for 2000 ms");
    job_signal(1, SIGKILL);
    vb_finalize(comm);
}

CONFIGURED(session_metadata_names_the_job, .ranks = 2)
{
    const char *ours = "experimental { session_metadata { name: 'ours' } }";
    if (rank == 1)
        MUST_GIVE(VB_ERR_MISMATCH,
                  try_to_join(VB_CONFIG_PROTO,
                              "experimental { session_metadata { name: 'theirs' } }", &comm));
    MUST(vb_finalize(join(ours)));
}

CONFIGURED(batching_options, .ranks = 2)
{
    MUST(try_to_join(VB_CONFIG_BATCHING_OPTIONS,
                     "max_batch_size: 8 batch_timeout_micros: 1000000 max_enqueued_batches: 1",
                     &comm));
    int32_t values[64] = {0};
    vb_work *works[COUNT_OF(values)];
    for (size_t i = 0; i < COUNT_OF(values); i++)
        MUST(vb_allreduce(comm, &values[i], &values[i], 1, VB_I32, VB_SUM, NULL, &works[i]));
    CHECK(counters_of(comm).operations >= 8); /* the later calls waited for earlier batches */
    for (size_t i = 0; i < COUNT_OF(values); i++)
        MUST(vb_wait(works[i]));
    CHECK(counters_of(comm).batches >= 8 && counters_of(comm).batches < COUNT_OF(values));
    MUST(vb_finalize(comm));
}

/* A host without RDMA has no NIC to be near, so this hands placement_bind a node, of a machine that
 * has one for each CPU. */
Test(effects, use_numa_affinity)
{
    static struct settings settings;
    const char text[] = "experimental { use_numa_affinity: true }";
    cpu_set_t before, after;
    cr_assert_eq(sched_getaffinity(0, sizeof before, &before), 0);
    int cpu = sched_getcpu();
    char machine[64];
    snprintf(machine, sizeof machine, "node:%d pu:1", MAX(cpu + 1, 2));
    clearenv();
    setenv("HWLOC_SYNTHETIC", machine, 1);
    struct topo *topo;
    cr_assert_eq(topo_load_cpus(&topo), VB_OK);

    placement_bind(&settings, topo, cpu);
    sched_getaffinity(0, sizeof after, &after);
    cr_expect(CPU_EQUAL(&before, &after));

    vb_config *config;
    cr_assert_eq(vb_config_create(&config), VB_OK);
    cr_assert_eq(
        vb_config_load_bytes(config, VB_CONFIG_PROTO, VB_ENCODING_TEXT, text, strlen(text)), VB_OK);
    cr_assert_eq(settings_load(config, &settings), VB_OK);
    placement_bind(&settings, topo, cpu);
    sched_getaffinity(0, sizeof after, &after);
    cr_expect(CPU_COUNT(&after) == 1 && CPU_ISSET(cpu, &after));
    cr_expect_eq(topo_numa_node(topo), cpu);
    vb_config_destroy(config);
    topo_destroy(topo);
}
