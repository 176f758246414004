/* Every public call works on a thread with a 32 KiB stack, as fibers and thread pools have. */
#include <ftw.h>
#include <glob.h>
#include <hwloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "tests/support/job.h"

/* A sanitizer pads every frame, and runs code of its own on the thread's stack. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define STACK_BYTES (256 * KIB)
#else
#define STACK_BYTES (32 * KIB)
#endif

#define RANKS 3
#define LARGE_COUNT (128 * KIB)

static char folder[] = "/tmp/verbena-small-stack-XXXXXX";

struct program {
    void (*main)(int rank);
    int rank;
};

static void *run_program(void *argument)
{
    const struct program *program = argument;
    program->main(program->rank);
    return NULL;
}

static void run_on_small_stack(void (*main)(int rank), int rank)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    /* Some platforms allow no stack this small. */
    CHECK_EQ(pthread_attr_setstacksize(&attributes, MAX(STACK_BYTES, (size_t)PTHREAD_STACK_MIN)),
             0);
    /* A large frame would step over the usual guard of one page. */
    CHECK_EQ(pthread_attr_setguardsize(&attributes, MIB), 0);
    pthread_t thread;
    struct program program = {main, rank};
    CHECK_EQ(pthread_create(&thread, &attributes, run_program, &program), 0);
    pthread_join(thread, NULL);
    pthread_attr_destroy(&attributes);
}

/* ---- Files ---- */

static struct short_text path_of(const char *name)
{
    struct short_text path = {""};
    text_append(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

static void give_file(const char *variable, const char *name, const char *text)
{
    FILE *file = fopen(path_of(name).text, "we");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
    setenv(variable, path_of(name).text, 1);
}

static void give_topology(void)
{
    hwloc_topology_t machine;
    CHECK_EQ(hwloc_topology_init(&machine), 0);
    CHECK_EQ(hwloc_topology_set_synthetic(machine, "pack:2 numa:2 l3:1 l2:2 l1:1 core:1 pu:2"), 0);
    CHECK_EQ(hwloc_topology_load(machine), 0);
    CHECK_EQ(hwloc_topology_export_xml(machine, path_of("machine.xml").text, 0), 0);
    hwloc_topology_destroy(machine);
    setenv("VERBENA_TOPO_FILE", path_of("machine.xml").text, 1);
}

static void give_files(void)
{
    CHECK(mkdtemp(folder));
    give_file("VERBENA_CONFIG", "config.json",
              "{\"gpuOptions\": {\"experimental\": {\"gpuHostMemLimitInMb\": 16.0,"
              " \"timestampedAllocator\": true}}, \"operationTimeoutInMz\": 1}");
    give_file("VERBENA_RUN_OPTIONS", "run.pbtxt",
              "trace_level: FULL_TRACE report_tensor_allocations_upon_oom: true");
    give_file("VERBENA_JOB", "job.pbtxt", "elastic_config { max_restarts: 3 }");
    give_file("VERBENA_TUNING_FILE", "tuning",
              "verbena-tuning version=1\ngroup ranks=3 hosts=1 transport=shm\n"
              "allreduce from=64K use=ring\n");
    give_topology();
    setenv("VERBENA_STEP_STATS", path_of("stats").text, 1);
    setenv("VERBENA_MEMORY_DUMP", path_of("dumps").text, 1);
}

static size_t count_files(const char *pattern)
{
    glob_t found = {0};
    glob(path_of(pattern).text, 0, NULL, &found);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static int remove_entry(const char *path, const struct stat *file, int kind, struct FTW *walk)
{
    return remove(path);
}

/* ---- The calls ---- */

static void call_collectives(vb_comm *comm, int rank, float *in, float *out, size_t count)
{
    const size_t counts[RANKS] = {count, count, count};
    const void *const ins[RANKS] = {in, in + count, in + 2 * count};
    void *const outs[RANKS] = {out, out + count, out + 2 * count};
    for (size_t i = 0; i < RANKS * count; i++)
        in[i] = (float)rank;
    for (vb_algo algo = VB_ALGO_AUTO; algo <= VB_ALGO_HIERARCHICAL; algo++) {
        vb_opts opts = VB_OPTS_INIT;
        opts.algo = algo;
        out[count - 1] = 0;
        MUST(vb_allreduce(comm, in, out, count, VB_F32, VB_SUM, &opts, NULL));
        CHECK_EQ(out[count - 1], 3);
    }
    MUST(vb_allreduce(comm, in, out, count, VB_BF16, VB_AVG, NULL, NULL));
    MUST(vb_reduce(comm, in, out, count, VB_F32, VB_MAX, 1, NULL, NULL));
    MUST(vb_reduce_scatter(comm, in, out, count, VB_F32, VB_SUM, NULL, NULL));
    MUST(vb_broadcast(comm, out, count, VB_F32, 2, NULL, NULL));
    MUST(vb_allgather(comm, in, out, count, VB_F32, NULL, NULL));
    MUST(vb_gather(comm, in, out, count, VB_F32, 0, NULL, NULL));
    MUST(vb_scatter(comm, in, out, count, VB_F32, 0, NULL, NULL));
    MUST(vb_alltoall(comm, in, out, count, VB_F32, NULL, NULL));
    MUST(vb_allgatherv(comm, in, out, counts, VB_F32, NULL, NULL));
    MUST(vb_reduce_scatterv(comm, in, out, counts, VB_F32, VB_SUM, NULL, NULL));
    MUST(vb_gatherv(comm, in, out, counts, VB_F32, 0, NULL, NULL));
    MUST(vb_scatterv(comm, in, out, counts, VB_F32, 0, NULL, NULL));
    MUST(vb_alltoallv(comm, in, counts, out, counts, VB_F32, NULL, NULL));
    MUST(vb_allgather_list(comm, in, outs, counts, VB_F32, NULL, NULL));
    MUST(vb_reduce_scatter_list(comm, ins, out, counts, VB_F32, VB_SUM, NULL, NULL));
    MUST(vb_gather_list(comm, in, outs, counts, VB_F32, 0, NULL, NULL));
    MUST(vb_scatter_list(comm, ins, out, counts, VB_F32, 0, NULL, NULL));
    MUST(vb_alltoall_list(comm, ins, counts, outs, counts, VB_F32, NULL, NULL));
    MUST(vb_allreduce_list(comm, ins, outs, counts, RANKS, VB_F32, VB_SUM, NULL, NULL));
    CHECK_EQ(out[RANKS * count - 1], 3);
    MUST(vb_barrier(comm, NULL, NULL));
}

static void store_status(vb_status status, void *context)
{
    *(vb_status *)context = status;
}

static void call_messages(vb_comm *comm, int rank, float *in, float *out, size_t count)
{
    vb_work *send, *receive;
    vb_status sent = VB_PENDING;
    int previous = (rank + RANKS - 1) % RANKS;
    MUST(vb_send(comm, in, count, VB_F32, (rank + 1) % RANKS, 7, NULL, &send));
    MUST(vb_on_done(send, store_status, &sent));
    MUST(vb_recv(comm, out, count, VB_F32, previous, 7, NULL, &receive));
    MUST(vb_wait_for(receive, 60000));
    MUST(vb_test(receive));
    vb_work_release(receive);
    MUST(vb_wait(send));
    CHECK_EQ(sent, VB_OK);
    CHECK_EQ(out[count - 1], previous);
}

static void call_operations(vb_comm *comm, int rank)
{
    size_t bytes = RANKS * LARGE_COUNT * sizeof(float);
    float *pooled, *own = malloc(bytes);
    MUST(vb_alloc_named(comm, bytes, "gradients", (void **)&pooled));
    call_collectives(comm, rank, pooled, own, 2);
    call_messages(comm, rank, pooled, own, 2);
    call_collectives(comm, rank, pooled, own, LARGE_COUNT);
    call_messages(comm, rank, pooled, own, LARGE_COUNT);
    MUST(vb_register(comm, own, bytes));
    call_collectives(comm, rank, own, pooled, LARGE_COUNT);
    MUST(vb_deregister(comm, own));
    MUST(vb_free(comm, pooled));
    free(own);
}

static void call_subgroups(vb_comm *comm, int rank)
{
    vb_comm *half, *reversed;
    MUST(vb_split(comm, rank % 2, 0, &half));
    MUST(vb_subgroup(comm, (int[]){2, 1, 0}, RANKS, 1, &reversed));
    CHECK_EQ(vb_rank(reversed), 2 - rank);
    CHECK(vb_local_rank(half) < vb_local_size(half));
    MUST(vb_barrier(half, NULL, NULL));
    MUST(vb_barrier(reversed, NULL, NULL));
    MUST(vb_finalize(half));
    MUST(vb_finalize(reversed));
}

static void call_memory(vb_comm *comm)
{
    vb_pool *pool;
    void *held, *refused, *data;
    size_t bytes;
    MUST(vb_pool_acquire(comm, &pool));
    MUST(vb_pool_alloc_named(pool, 9 * MIB, "weights", &held));
    MUST_FAIL(VB_ERR_NOMEM, vb_alloc(comm, 9 * MIB, &refused), "weights", "verbena mem");
    MUST(vb_get_memory_dump(comm, &data, &bytes));
    free(data);
    MUST(vb_dump_memory(comm, NULL));
    MUST(vb_pool_free(pool, held));
    vb_pool_release(pool);
}

static void use_everything(int rank)
{
    vb_comm *comm = job_join();
    MUST(vb_step_begin(comm, 1));
    call_operations(comm, rank);
    call_subgroups(comm, rank);
    call_memory(comm);
    MUST(vb_step_end(comm));

    void *data;
    size_t bytes;
    MUST(vb_get_step_stats(comm, VB_STATS_RUN_METADATA, &data, &bytes));
    CHECK(memmem(data, bytes, "allreduce", strlen("allreduce")));
    free(data);
    vb_counters counters = {.size = sizeof counters};
    MUST(vb_get_counters(comm, &counters));
    CHECK(counters.operations > 0);
    MUST(vb_finalize(comm));
}

JOB(small_stack, with_files_statistics_and_dumps, .ranks = RANKS, .networks = ON_EACH,
    .joins_itself = true,
    .settings = "VERBENA_DEBUG=info VERBENA_LOG_PLACEMENT=1 VERBENA_TOKEN=secret "
                "VERBENA_POOL_WAIT_MS=5 VERBENA_TIMEOUT_MZ=1")
{
    give_files();
    run_on_small_stack(use_everything, rank);
    CHECK_SAYS(job_stderr(), "did you mean operation_timeout_in_ms",
               "did you mean VERBENA_TIMEOUT_MS");
    CHECK_EQ(count_files("stats/*.step_stats.pb"), 1);
    CHECK_EQ(count_files("dumps/*.memory_dump.pb"), 3); /* exhausted, requested and final */
    CHECK_EQ(nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS), 0);
}

/* ---- Failures, and changes of members ---- */

/* A rank that is slow to leave a barrier may see the failure there, so all meet first. */
static void fail_and_reform(int rank)
{
    vb_comm *comm = job_join();
    int32_t values[2] = {0};
    job_meet();
    MUST_GIVE(VB_ERR_MISMATCH,
              vb_allreduce(comm, values, values, 1 + rank % 2, VB_I32, VB_SUM, NULL, NULL));
    MUST(vb_reform(comm));

    job_meet();
    vb_opts hasty = VB_OPTS_INIT;
    hasty.timeout_ms = 50;
    if (rank == 1)
        MUST_GIVE(VB_ERR_TIMEOUT, vb_barrier(comm, &hasty, NULL));
    job_meet();
    MUST(vb_reform(comm));

    job_meet();
    if (rank == 1)
        MUST(vb_abort(comm, "a test"));
    MUST_FAIL(VB_ERR_ABORTED, vb_barrier(comm, NULL, NULL), "a test");
    MUST(vb_reform(comm));

    job_meet();
    if (vb_rank(comm) == 0)
        job_signal(rank, SIGKILL);
    MUST_GIVE(VB_ERR_PEER, vb_barrier(comm, NULL, NULL));
    MUST(vb_reform(comm));
    vb_member lost = {.size = sizeof lost};
    MUST(vb_get_lost(comm, 0, &lost));
    CHECK(vb_lost_count(comm) == 1 && lost.previous_rank == 0 && vb_restarts(comm) == 4);

    if (vb_rank(comm) == 1) {
        MUST(vb_leave(comm));
    } else {
        MUST(vb_admit(comm, NULL));
        CHECK_EQ(vb_size(comm), 1);
    }
    MUST(vb_finalize(comm));
}

JOB(small_stack, through_failures_of_an_elastic_job, .ranks = RANKS, .networks = ON_SHM | ON_TCP,
    .joins_itself = true,
    .settings = "VERBENA_MIN_REPLICAS=1 VERBENA_MAX_REPLICAS=3 VERBENA_MAX_RESTARTS=9 "
                "VERBENA_LAST_CALL_MS=60000")
{
    run_on_small_stack(fail_and_reform, rank);
}

/* ---- Configs that make the readers recurse ---- */

static vb_status load_nested(vb_encoding encoding, const char *opener, const char *core,
                             const char *closer, int depth)
{
    char *text = malloc(depth * (strlen(opener) + strlen(closer)) + strlen(core) + 1), *end = text;
    for (int i = 0; i < depth; i++)
        end = stpcpy(end, opener);
    end = stpcpy(end, core);
    for (int i = 0; i < depth; i++)
        end = stpcpy(end, closer);
    vb_config *config;
    MUST(vb_config_create(&config));
    vb_status status = vb_config_load_bytes(config, VB_CONFIG_PROTO, encoding, text, end - text);
    vb_config_destroy(config);
    free(text);
    return status;
}

static void load_configs(int rank)
{
    MUST(load_nested(VB_ENCODING_JSON, "{\"a\":", "1.5", "}", 64));
    MUST(load_nested(VB_ENCODING_TEXT, "a:[{", "b:1.5", "}]", 64));
    MUST_FAIL(VB_ERR_INVALID, load_nested(VB_ENCODING_JSON, "{\"a\":", "?", "}", 64), "not valid");
    MUST_FAIL(VB_ERR_INVALID, load_nested(VB_ENCODING_JSON, "[", "", "]", 2000), "64 deep");
    MUST_FAIL(VB_ERR_INVALID, load_nested(VB_ENCODING_TEXT, "a:[{", "", "}]", 2000), "64 deep");
    MUST_FAIL(VB_ERR_INVALID,
              load_nested(VB_ENCODING_TEXT,
                          "cluster_def { job { name: 'a' tasks { value: ", "'no port'", "}}}", 1),
              "host:port");

    vb_config *config;
    vb_comm *comm;
    MUST(vb_config_create(&config));
    MUST_FAIL(VB_ERR_INVALID, vb_config_set(config, "VERBENA_POOL_FRACTION", "1e300"), "1e300");
    MUST(vb_config_set(config, "VERBENA_TOPO_FILE", "/dev/null"));
    MUST_FAIL(VB_ERR_INVALID, vb_init(config, &comm), "hwloc XML");
    vb_config_destroy(config);
}

JOB(small_stack, with_deep_and_bad_configs, .ranks = 1, .joins_itself = true)
{
    run_on_small_stack(load_configs, rank);
}
