/* What each field of the messages stands for, and how the layers lie. */
#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <sched.h>
#include <stdio.h>

#include "tests/config/environment.h"
#include "tests/config/message.h"
#include "tools/machine.h"

Test(fields, of_config_proto)
{
    GIVES(PROTO, TEXT,
          "gpu_options { per_process_gpu_memory_fraction: 0.5 allocator_type: 'bfc' "
          "deferred_deletion_bytes: 4096 "
          "polling_active_delay_usecs: 7 polling_inactive_delay_msecs: 8 experimental { "
          "collective_ring_order: '0, 2,1' "
          "disallow_retry_on_allocation_failure: true gpu_host_mem_limit_in_mb: 1.5 "
          "gpu_host_mem_disallow_growth: true } }",
          "RING_ORDER=0,2,1 POLL_ACTIVE_US=7 POLL_INACTIVE_MS=8 POOL_LIMIT=1572864 "
          "POOL_FRACTION=0.5 POOL_PREALLOCATE=1 POOL_RETAINED_BYTES=4096 POOL_WAIT_MS=0");
    GIVES(PROTO, TEXT,
          "gpu_options { allow_growth: true experimental { gpu_host_mem_disallow_growth: true } }",
          "");
    GIVES(PROTO, TEXT,
          "gpu_options { visible_device_list: '3' } experimental { collective_group_leader: "
          "'/job:a' }",
          "");
    GIVES(PROTO, TEXT, "experimental { recv_buf_max_chunk: 2147483647 }", "CHUNK_BYTES=16777216");
    REFUSED(PROTO, TEXT, "gpu_options {\nallocator_type: 'cuda' }",
            "data:2: gpu_options.allocator_type is \"cuda\", but must be BFC or empty");
    REFUSED(PROTO, TEXT, "gpu_options { experimental { collective_ring_order: '0,2' } }",
            "each local rank once");
    REFUSED(PROTO, TEXT, "gpu_options { experimental { collective_ring_order: '0,0' } }",
            "each local rank once");
    REFUSED(PROTO, TEXT, "gpu_options { experimental { gpu_host_mem_limit_in_mb: -1 } }",
            "must be from 0 to");
    REFUSED(PROTO, TEXT, "log_device_placement: true operation_timeout_in_ms: -5",
            "operation_timeout_in_ms is \"-5\", but must be an integer from 1");
}

Test(fields, of_run_and_batching_options)
{
    GIVES(RUN_OPTIONS, TEXT,
          "trace_level: SOFTWARE_TRACE timeout_in_ms: 9 report_tensor_allocations_upon_oom: true",
          "TIMEOUT_MS=9 REPORT_ALLOCATIONS=1 TRACE_LEVEL=software");
    GIVES(BATCHING_OPTIONS, BINARY, "\x08\x02\x10\x20\x18\x07\x28\x03",
          "MAX_BATCH_SIZE=32 BATCH_TIMEOUT_US=7 MAX_ENQUEUED_BATCHES=3");
    cr_expect_eq(LOAD("VERBENA_TRACE_LEVEL=full_trace").trace_level, TRACE_FULL);
    cr_expect_eq(LOAD("VERBENA_TRACE_LEVEL=2").trace_level, TRACE_HARDWARE);
}

Test(fields, of_jobs)
{
    GIVES(JOB, TEXT, "workers: 2", "MIN_REPLICAS=3 MAX_REPLICAS=3 MAX_RESTARTS=0");
    GIVES(JOB, TEXT, "worker_replicas { replicas: 2 }",
          "MIN_REPLICAS=3 MAX_REPLICAS=3 MAX_RESTARTS=0");
    GIVES(JOB, TEXT, "workers: 3 elastic_config { min_replicas: 2 rdzv_backend: 'ETCD-v2' }",
          "RDZV_BACKEND=etcd-v2 MIN_REPLICAS=2 MAX_REPLICAS=3 MAX_RESTARTS=0");
    GIVES(JOB, TEXT,
          "worker_replicas { replicas: 9 common { replicas: 3 } } master_replicas { replicas: 1 } "
          "run_policy { backoff_limit: 2 }",
          "MIN_REPLICAS=4 MAX_REPLICAS=4 MAX_RESTARTS=0");
    REFUSED(JOB, TEXT, "max_replicas: 2\nmin_replicas: 3",
            "data:2: min_replicas is 3, above max_replicas, 2; lower");
    REFUSED(JOB, TEXT, "workers: -1", "workers is -1, but must be 0 or more");
    REFUSED(JOB, TEXT, "max_restarts: -1", "max_restarts is -1, but must be 0 or more");
    REFUSED(JOB, TEXT, "workers: 4 min_replicas: 2", "use the fields of one message");
}

Test(fields, a_task_template_holds_the_job_in_custom)
{
    GIVES(JOB, JSON, "{\"type\": \"pytorch\", \"custom\": {\"workers\": 2.0}, \"id\": {}}",
          "MIN_REPLICAS=3 MAX_REPLICAS=3 MAX_RESTARTS=0");
    GIVES(JOB, JSON, "{\"template\": {\"custom\": {\"elasticConfig\": {\"nprocPerNode\": 4}}}}",
          "NPROC_PER_NODE=4 MAX_RESTARTS=0");
}

Test(fields, a_job_of_which_no_field_is_known_is_an_error)
{
    REFUSED(JOB, JSON, "{\"type\": \"pytorch\", \"custom\": {}}",
            "no field of a job, only others such as type");
    REFUSED(JOB, TEXT, "worker: 4 image: 'x'", "worker is not a field; did you mean workers?");
    REFUSED(JOB, BINARY, "\x48\x01", "no field of a job");
    GIVES(JOB, JSON, "{}", "");
}

Test(fields, tensorflows_larger_values_become_the_nearest, .init = cr_redirect_stderr)
{
    GIVES(BATCHING_OPTIONS, TEXT, "max_batch_size: 1024 batch_timeout_micros: 5000000",
          "MAX_BATCH_SIZE=512 BATCH_TIMEOUT_US=1000000");
    GIVES(PROTO, TEXT,
          "gpu_options { per_process_gpu_memory_fraction: 1.5 } experimental { recv_buf_max_chunk: "
          "8 }",
          "CHUNK_BYTES=64 POOL_FRACTION=1");
    fflush(stderr);
    char said[KIB] = "";
    cr_assert_gt(fread(said, 1, sizeof said - 1, cr_get_redirected_stderr()), 0);
    cr_expect(strstr(said, "data:1: max_batch_size is beyond the range of VERBENA_MAX_BATCH_SIZE, "
                           "which is set to 512"),
              "%s", said);
    cr_expect(strstr(said, "VERBENA_POOL_FRACTION, which is set to 1\n"), "%s", said);
    EXPECT_REFUSAL("from 0 to 512", "VERBENA_MAX_BATCH_SIZE=1024");
}

/* Field 2 is the older task's elastic_config, and field 4 the newer one's. */
#define EITHER_TASK "\x12\x02\x10\x02\x22\x02\x10\x03"

Test(fields, a_binary_job_is_the_type_that_fits)
{
    GIVES(JOB, BINARY, "\x08\x04", "MIN_REPLICAS=5 MAX_REPLICAS=5 MAX_RESTARTS=0");
    GIVES(JOB, BINARY, "\x18\x04", "MAX_REPLICAS=4 MAX_RESTARTS=0");
    GIVES(JOB, BINARY, "\x0a\x02\x08\x04", "MIN_REPLICAS=5 MAX_REPLICAS=5 MAX_RESTARTS=0");
    GIVES(JOB, BINARY, "\x12\x04\x10\x01\x18\x04", "MIN_REPLICAS=1 MAX_REPLICAS=4 MAX_RESTARTS=0");
    REFUSED(JOB, BINARY, "\x12\x04\x10\x05\x18\x04", "min_replicas is 5, above max_replicas");
    REFUSED(JOB, BINARY, "\x0a\x02zk", "rdzv_backend is \"zk\"");
    REFUSED(JOB, BINARY,
            "\x0d"
            "1234",
            "none of the three job messages");
    REFUSED(JOB, BINARY, EITHER_TASK, "the two differ; set VERBENA_JOB_TYPE");
    environment_replace(
        ENVIRONMENT("VERBENA_JOB_TYPE=flyteidl.plugins.kubeflow.DistributedPyTorchTrainingTask"));
    vb_config *config = literal_config(LITERAL(JOB, BINARY, EITHER_TASK));
    expect_settings(config, "JOB_TYPE=kubeflow-task MIN_REPLICAS=3 MAX_RESTARTS=0");
    vb_config_destroy(config);
}

Test(fields, slips_get_a_warning, .init = cr_redirect_stderr)
{
    GIVES(JOB, TEXT, "workers: 0 worker: 4 image: 'x'", "");
    GIVES(PROTO, JSON,
          "{\"allowGrowth\": true, \"rpcOptions\": {}, \"graphOptions\": {\"timelineSteps\": 1}}",
          "");
    cr_expect_str_eq(
        logged_text(),
        "verbena: warning: data: worker is not a field, and is ignored; did you mean workers?\n"
        "verbena: warning: data: allowGrowth is not a field, and is ignored; did you mean "
        "gpu_options.allow_growth?\n"
        "verbena: warning: data: graph_options.timelineSteps is not a field, and is ignored; did "
        "you mean timeline_step?\n");
}

Test(layers, files_then_pod_then_environment_then_calls)
{
    const char *job = "VERBENA_JOB=" SAMPLES "task.json";
    environment_replace(ENVIRONMENT(job, "PET_NNODES=2:6", "PET_NPROC_PER_NODE=gpu",
                                    "VERBENA_MAX_REPLICAS=7", "VERBENA_NPROC_PER_NODE=5",
                                    "VERBENA_MAX_RESTARTS= ", "VERBENA_TIMEOUT_MS=1"));
    vb_config *config = literal_config(LITERAL(RUN_OPTIONS, TEXT, "timeout_in_ms: 2"));
    cr_assert_eq(vb_config_set(config, "VERBENA_NPROC_PER_NODE", "8"), VB_OK);
    expect_settings(config,
                    "MIN_REPLICAS=2 MAX_REPLICAS=7 NPROC_PER_NODE=8 MAX_RESTARTS=3 TIMEOUT_MS=2");
    vb_config_destroy(config);
    EXPECT_REFUSAL("VERBENA_MAX_REPLICAS comes from " SAMPLES
                   "task.pbtxt:5: elastic_config.max_replicas",
                   "VERBENA_JOB=" SAMPLES "task.pbtxt", "VERBENA_MIN_REPLICAS=5");
}

static struct settings in_pod(const char *const *entries)
{
    environment_replace(entries);
    struct settings settings;
    cr_assert_eq(settings_load_with_pod(NULL, machine_count_units, &settings, NULL), VB_OK, "%s",
                 vb_last_error());
    return settings;
}

Test(layers, a_pod_speaks_to_the_launcher_only)
{
    environment_replace(ENVIRONMENT("PET_RDZV_ENDPOINT=head", "PET_RDZV_ID=j", "PET_NNODES=3",
                                    "PET_MAX_RESTARTS=2", "PET_MASTER_ADDR=m",
                                    "PET_MASTER_PORT=5"));
    expect_settings(NULL, "MASTER_ADDR=m MASTER_PORT=5 RDZV_ENDPOINT=head:29400 JOB_ID=j "
                          "MIN_REPLICAS=3 MAX_REPLICAS=3 MAX_RESTARTS=2");
    cr_expect_str_eq(
        in_pod(ENVIRONMENT("PET_RDZV_ENDPOINT=::1", "PET_RDZV_BACKEND=etcd")).endpoints,
        "[::1]:2379");
    cr_expect_eq(in_pod(ENVIRONMENT("PET_NODE_RANK=2")).node_rank, 2);
    cr_expect_eq(in_pod(ENVIRONMENT("RANK=3")).node_rank, -1);
    cr_expect_eq(LOAD("PET_NNODES=3", "RANK=0", "WORLD_SIZE=1").max_ranks, 0);

    cpu_set_t one = {0};
    CPU_SET(sched_getcpu(), &one);
    cr_assert_eq(sched_setaffinity(0, sizeof one, &one), 0);
    cr_expect_eq(in_pod(ENVIRONMENT("PET_NPROC_PER_NODE=Auto")).nproc_per_node, 1);

    struct settings settings;
    environment_replace(ENVIRONMENT("PET_NNODES=1:x"));
    cr_expect_eq(settings_load_with_pod(NULL, machine_count_units, &settings, NULL),
                 VB_ERR_INVALID);
    cr_expect(strstr(vb_last_error(), "comes from PET_NNODES"), "%s", vb_last_error());
}

#define STORE "VERBENA_RDZV_ENDPOINT=h:1"

Test(bounds, make_a_job_elastic)
{
    struct settings job = LOAD("VERBENA_JOB=" SAMPLES "elastic.pb", STORE);
    cr_expect(job.elastic && job.rank == -1 && job.min_ranks == 2 && job.max_ranks == 8 &&
              job.world_size == 8);
    job = LOAD("VERBENA_MIN_REPLICAS=2", "WORLD_SIZE=4", "RANK=3", STORE);
    cr_expect(job.elastic && job.rank == 3 && job.min_ranks == 2 && job.max_ranks == 4);
    job = LOAD("VERBENA_MAX_REPLICAS=3", STORE);
    cr_expect(job.min_ranks == 3 && job.max_ranks == 3);
    job = LOAD("VERBENA_RDZV_BACKEND=etcd", "WORLD_SIZE=4", "VERBENA_ETCD_CACERT=ca", STORE);
    cr_expect(job.elastic && job.min_ranks == 4 && job.max_ranks == 4 && job.etcd_tls);
    job = LOAD("VERBENA_MAX_REPLICAS=1");
    cr_expect(!job.elastic && job.rank == 0 && job.world_size == 1);
    EXPECT_REFUSAL("MASTER_ADDR and MASTER_PORT are not set", "VERBENA_MAX_REPLICAS=2");
    EXPECT_REFUSAL("the job has no size", "VERBENA_RDZV_BACKEND=etcd", STORE);
    EXPECT_REFUSAL("at most 65536", "VERBENA_MAX_REPLICAS=65536", "VERBENA_NPROC_PER_NODE=2");
}

#define AGENT                                                                                      \
    "TORCHELASTIC_USE_AGENT_STORE=true", "RANK=1", "WORLD_SIZE=2", "MASTER_ADDR=h", "MASTER_PORT=1"

Test(bounds, only_check_the_size_under_an_agent)
{
    struct settings job = LOAD(AGENT, "TORCHELASTIC_RESTART_COUNT=3", "VERBENA_MAX_REPLICAS=4");
    cr_expect(job.agent_store && !job.elastic && job.agent_round == 3 && job.world_size == 2);
    cr_expect_not(LOAD(AGENT, STORE).agent_store);
    EXPECT_REFUSAL("WORLD_SIZE is 2, but the job's replicas allow 3", AGENT,
                   "VERBENA_MIN_REPLICAS=3");
}

#define CLUSTER "VERBENA_CONFIG=" SAMPLES "cluster.json"

Test(cluster, ranks_by_job_and_task)
{
    struct settings job = LOAD(CLUSTER, "VERBENA_TASK=/job:worker/replica:0/task:10/device:CPU:0",
                               "VERBENA_MAX_REPLICAS=9");
    cr_expect(job.rank == 2 && job.world_size == 3 && job.store_rank == 1 && !job.elastic);
    cr_expect_str_eq(job.endpoints, "[::1]:2002");
    cr_expect_eq(LOAD(CLUSTER, "VERBENA_TASK=Worker: 2").rank, 1);
    cr_expect_eq(LOAD(CLUSTER, "VERBENA_TASK=/job:chief").rank, 0);
    cr_expect_eq(LOAD(CLUSTER, "PMI_RANK=2", "PMI_SIZE=3").rank, 2);
    cr_expect_eq(LOAD(CLUSTER, "RANK=1", "MASTER_ADDR=other").store_rank, 0);
    EXPECT_REFUSAL("not which one this process is", CLUSTER);
    EXPECT_REFUSAL("such as /job:chief/task:0", CLUSTER, "VERBENA_TASK=worker:3");
    EXPECT_REFUSAL("but RANK is 0", CLUSTER, "VERBENA_TASK=worker:2", "RANK=0");
    EXPECT_REFUSAL("its cluster_def has 3 tasks", CLUSTER, "RANK=0", "WORLD_SIZE=4");
    EXPECT_REFUSAL("there is no cluster_def", "VERBENA_TASK=worker:0");
}

#define JOB_A(tasks) "cluster_def { job { name: 'a' tasks: [" tasks "] } } "

Test(cluster, is_checked)
{
    GIVES(PROTO, TEXT, JOB_A("{key: 1 value: 'y:2'}, {value: 'old:1'}, {value: 'x:1'}"),
          "WORLD_SIZE=2 MASTER_ADDR=x MASTER_PORT=1");
    REFUSED(PROTO, TEXT, JOB_A("{value: 'x'}"),
            "task 0 of a the address \"x\", but it must be host:port");
    REFUSED(PROTO, TEXT, JOB_A("{key: -1 value: 'x:1'}"), "numbered from 0");
    REFUSED(PROTO, TEXT, JOB_A("{value: 'x:1'}") JOB_A("{value: 'y:1'}"),
            "the second with the name \"a\"");
    REFUSED(PROTO, TEXT,
            JOB_A("{value: 'x:1'}") "experimental { collective_group_leader: '/job:b' }",
            "collective_group_leader is \"/job:b\"");
    REFUSED(PROTO, TEXT, "cluster_def { job { tasks { value: 'x:1' } } }", "needs a name");
}
