/* What the ranks of an elastic job are told. */
#include <stdlib.h>

#include "tests/tools/puppets.h"

/* Puts the variable JSON in the file $f. */
#define WITH_FILE "f=$(mktemp --suffix .json); trap 'rm $f' EXIT; echo \"$JSON\" >$f; "
#define SHOW_PLACE                                                                                 \
    " sh -c 'echo $LOCAL_RANK/$LOCAL_WORLD_SIZE ${RANK--}/${WORLD_SIZE--} "                        \
    "${MASTER_ADDR--}:${MASTER_PORT--}' | sort"
#define SHOW_JOB                                                                                   \
    " sh -c '[ $LOCAL_RANK != 0 ] || echo $VERBENA_RDZV_BACKEND $VERBENA_RDZV_ENDPOINT "           \
    "$VERBENA_JOB_ID $VERBENA_MIN_REPLICAS:$VERBENA_MAX_REPLICAS $VERBENA_NPROC_PER_NODE "         \
    "$VERBENA_MAX_RESTARTS'"
#define ELASTIC_POD                                                                                \
    "PET_RDZV_BACKEND=c10d PET_RDZV_ID=pods PET_NNODES=1:2 PET_NPROC_PER_NODE=2 "                  \
    "PET_MAX_RESTARTS=3 "
#define MASTER_POD "PET_NNODES=2 PET_NPROC_PER_NODE=2 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 "

static struct shell shell;

TestSuite(job, .init = puppets_prepare);

Test(job, flags_beat_variables_and_variables_beat_the_file)
{
    setenv("JSON",
           "{\"rdzvBackend\": \"static\", \"minReplicas\": 2, \"maxReplicas\": 3, "
           "\"nprocPerNode\": 2, \"maxRestarts\": 4}",
           1);
    shell_run(&shell,
              WITH_FILE
              "export VERBENA_RDZV_ENDPOINT=127.0.0.1:1 VERBENA_JOB_ID=a; "
              "verbena run --job $f" SHOW_JOB "; "
              "export VERBENA_MAX_REPLICAS=5 PET_MAX_RESTARTS=6; "
              "verbena run --job $f" SHOW_JOB "; "
              "verbena run --job $f -n 1 --nnodes ' 1 : 7' --max_restarts 0 --rdzv-backend ETCD "
              "--rdzv-endpoint [::1]:2 --job-id 'b;$c'" SHOW_JOB,
              0);
    cr_expect_str_eq(shell.output, "static 127.0.0.1:1 a 2:3 2 4\nstatic 127.0.0.1:1 a 2:5 2 6\n"
                                   "etcd [::1]:2 b;$c 1:7 1 0\n");
}

Test(job, a_task_template_counts_its_master_and_a_file_of_something_else_is_refused)
{
    setenv("JSON", "{\"type\": \"pytorch\", \"custom\": {\"workers\": 2}}", 1);
    shell_run(&shell,
              WITH_FILE
              "verbena run --job $f --rdzv-endpoint 127.0.0.1:$PORT printenv VERBENA_MIN_REPLICAS",
              0);
    cr_expect_str_eq(shell.output, "3\n");
    setenv("JSON", "{\"kind\": \"Pod\"}", 1);
    shell_run(&shell, WITH_FILE "verbena run --job $f true", 2);
    expect_output(&shell, "has no field of a job", 1);
}

Test(job, runs_with_values_that_only_tensorflow_takes)
{
    shell_run(&shell,
              "d=$(mktemp -d); trap 'rm -r $d' EXIT; "
              "echo 'max_batch_size: 1024 batch_timeout_micros: 5000000' >$d/b.pbtxt; "
              "echo 'gpu_options { per_process_gpu_memory_fraction: 1.5 }' >$d/c.pbtxt; "
              "VERBENA_BATCHING_OPTIONS=$d/b.pbtxt VERBENA_CONFIG=$d/c.pbtxt "
              "verbena perf allreduce --np 2 -b 8 -e 8 -n 1 -w 0",
              0);
    const char *fields[] = {"max_batch_size", "batch_timeout_micros",
                            "per_process_gpu_memory_fraction"};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        cr_expect_gt(shell_count(&shell, fields[i]), 0, "no warning of %s in:\n%s", fields[i],
                     shell.output);
}

Test(job, one_node_gets_loopback_and_a_token_of_its_own)
{
    setenv("JSON", "{\"nprocPerNode\": 2}", 1);
    shell_run(
        &shell,
        WITH_FILE
        "for size in '-n 2' \"--job $f\"; do verbena run $size printenv VERBENA_TOKEN; done | "
        "grep -x '[0-9a-f]\\{64\\}' | uniq -c; VERBENA_TOKEN=mine "
        "verbena run --job $f sh -c 'echo $VERBENA_TOKEN $VERBENA_RDZV_ENDPOINT'",
        0);
    expect_output(&shell, " 2 ", 2);
    expect_output(&shell, "mine 127.0.0.1:", 2);
}

Test(job, that_one_node_can_run_needs_no_endpoint_but_says_so)
{
    shell_run(&shell, "verbena run -n 2 --nnodes 1:4 2>&1" SHOW_PLACE, 0);
    expect_output(&shell, "on this node alone", 1);
    expect_output(&shell, "/2 127.0.0.1:", 2);
    shell_run(&shell, "verbena run -n 2 --nnodes 1:4 --node-rank 1 true", 2);
}

Test(job, an_elastic_pod_gives_its_ranks_no_rank)
{
    shell_run(&shell,
              "export " ELASTIC_POD "PET_RDZV_ENDPOINT=127.0.0.1:1; verbena run" SHOW_JOB
              "; verbena run" SHOW_PLACE,
              0);
    cr_expect_str_eq(shell.output, "c10d 127.0.0.1:1 pods 1:2 2 3\n0/2 -/- -:-\n1/2 -/- -:-\n");
}

Test(job, with_torchruns_defaults_they_get_the_places_of_the_pods_that_came)
{
    shell_run(&shell,
              "export " ELASTIC_POD "PET_RDZV_ENDPOINT=127.0.0.1:$PORT VERBENA_LAST_CALL_MS=0; "
              "(verbena run --no-python" SHOW_JOB "; verbena run --no-python" SHOW_PLACE
              ") | sed 's/1:[0-9]\\{4,\\}/1:P/'",
              0);
    cr_expect_str_eq(shell.output,
                     "c10d 127.0.0.1:P pods 1:2 2 3\n0/2 0/2 127.0.0.1:P\n1/2 1/2 127.0.0.1:P\n");
}

Test(job, an_elastic_job_that_is_not_torchruns_starts_at_once_with_no_ranks)
{
    shell_run(&shell, "verbena run -n 2 --nnodes 2:3 --rdzv-endpoint 127.0.0.1:$PORT" SHOW_PLACE,
              0);
    cr_expect_str_eq(shell.output, "0/2 -/- -:-\n1/2 -/- -:-\n");
}

Test(job, beside_a_master_the_pods_rank_and_size_count_nodes)
{
    shell_run(&shell,
              "export " MASTER_POD "MASTER_PORT=1 RANK=1; PET_NODE_RANK=1 verbena run" SHOW_PLACE
              "; unset PET_NNODES; verbena run" SHOW_PLACE,
              0);
    expect_output(&shell, "0/2 2/4 127.0.0.1:1\n1/2 3/4 127.0.0.1:1\n", 2);
}

static void expect_group_of_four(const char *script)
{
    shell_start(&shell, script, false);
    puppets_await_all(&shell, 4, 0);
    puppets_finish(&shell, puppets_await(&shell, 0, 4, 0));
    expect_output(&shell, "finished", 4);
    expect_output(&shell, "not a setting", 0);
}

Test(job, elastic_pods_form_one_group)
{
    expect_group_of_four("export " ELASTIC_POD "PET_RDZV_ENDPOINT=127.0.0.1:$PORT; "
                         "verbena run $PUPPET & verbena run $PUPPET && wait $!");
}

Test(job, a_master_and_a_worker_form_one_group_in_their_order)
{
    expect_group_of_four("export " MASTER_POD "MASTER_PORT=$PORT; "
                         "pod() { RANK=$1 PET_NODE_RANK=$1 verbena run sh -c "
                         "'echo \"RANK $RANK is $$\"; exec $PUPPET'; }; pod 1 & pod 0 && wait $!");
    cr_expect_eq(puppets_await(&shell, 0, 4, 0), shell_number_after(&shell, "RANK 0 is "));
    cr_expect_eq(puppets_await(&shell, 3, 4, 0), shell_number_after(&shell, "RANK 3 is "));
}
