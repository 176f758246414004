/* torchrun's command lines. tests/launchers/torchrun.py compares with the real one. */
#include <signal.h>
#include <stdlib.h>

#include "base/util.h"
#include "tests/tools/puppets.h"

#define IN_FOLDER "d=$(mktemp -d); trap 'rm -r $d' EXIT; cd $d; "
#define SHOW_PLACE " sh -c 'echo $RANK/$WORLD_SIZE $MASTER_ADDR:$MASTER_PORT'"
/* `node` runs a launcher, and prints its status. */
#define DEFINE_NODE(options)                                                                       \
    "node() { verbena run --rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:$PORT --grace 0.1 "        \
    "--rdzv_conf last_call_timeout=0.1 " options " \"$@\"; echo \"launcher: $?\"; }; "
/* Announces itself as a puppet does, and ends well on SIGUSR1. */
#define ORDINARY                                                                                   \
    " sh -c 'trap \"kill \\$!; exit 0\" USR1; sleep 60 & echo \"rank $RANK of $WORLD_SIZE, "       \
    "restarts $TORCHELASTIC_RESTART_COUNT: pid $$ at $MASTER_ADDR:$MASTER_PORT\"; wait'"
#define ELASTIC_NODE                                                                               \
    "exec verbena run --nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:$PORT "           \
    "--rdzv-conf last_call_timeout=0.1 --grace 0.1 "

static struct shell shell, other;

TestSuite(torchrun, .init = puppets_prepare);

Test(torchrun, runs_scripts_and_modules_with_python)
{
    shell_run(&shell,
              IN_FOLDER
              "echo 'import sys; print(__name__, sys.stdout.write_through, *sys.argv[1:])' >a.py; "
              "verbena run a.py --lr_max '${local_rank}'; verbena run -m a -m; cp a.py b; "
              "verbena run --run_path b c; PET_MODULE=1 verbena run a d; "
              "PYTHON_EXEC=echo verbena run a.py; printf '#!/bin/sh\\necho own' >e.py; "
              "chmod +x e.py; verbena run --standalone ./e.py",
              0);
    cr_expect_str_eq(shell.output, "__main__ True --lr_max 0\n__main__ True -m\n__main__ True c\n"
                                   "__main__ True d\n-u a.py\nown\n");
    shell_run(&shell, IN_FOLDER ": >a.py; verbena run --no_python ./a.py", 126);
    shell_run(&shell, "verbena run --no-python -m a", 2);
}

Test(torchrun, its_defaults_are_only_for_its_own_command_lines)
{
    unsetenv("OMP_NUM_THREADS");
    shell_run(&shell,
              "show() { verbena run \"$@\" sh -c '[ $RANK != 0 ] || echo ${OMP_NUM_THREADS--}'; }; "
              "show -n 2; show --no-python; show --nproc 2 --standalone; "
              "OMP_NUM_THREADS=4 show -n 2 --no-python; "
              "echo typed | verbena run -n 2 --no-python sh -c '[ $RANK = 0 ] || cat'; "
              "(nproc; verbena run -n 2 --no-python env -u OMP_NUM_THREADS nproc) | uniq | wc -l",
              0);
    cr_expect_str_eq(shell.output, "-\n-\n1\n4\ntyped\n1\n");
}

Test(torchrun, a_script_that_runs_by_itself_gets_them_only_with_a_flag)
{
    unsetenv("OMP_NUM_THREADS");
    shell_run(&shell,
              IN_FOLDER
              "printf '#!/bin/sh\\n[ $RANK != 0 ] || "
              "echo ${OMP_NUM_THREADS--} ${TORCHELASTIC_USE_AGENT_STORE--}' >a.py; chmod +x a.py; "
              "verbena run -n 2 ./a.py; PATH=$PATH:$d verbena run --nproc_per_node 2 a.py; "
              "PYTHON_EXEC=false PET_MONITOR_INTERVAL=5 PET_STANDALONE=1 verbena run -n 2 ./a.py; "
              "verbena run -n 2 --standalone ./a.py",
              0);
    cr_expect_str_eq(shell.output, "- -\n- -\n- -\n1 True\n");
}

Test(torchrun, c10d_alone_does_not_make_a_launcher_wait)
{
    shell_run(&shell,
              "show() { verbena run -n 1 --rdzv-endpoint 127.0.0.1:$PORT \"$@\"" SHOW_PLACE
              " | sed s/$PORT/PORT/; }; export VERBENA_JOIN_TIMEOUT_MS=500; "
              "show --nnodes 2 --node-rank 1 --rdzv-backend c10d; "
              "PET_RDZV_BACKEND=c10d show --nnodes 2:3",
              0);
    cr_expect_str_eq(shell.output, "1/2 127.0.0.1:PORT\n/ :\n");
}

Test(torchrun, one_node_needs_no_port)
{
    shell_run(&shell,
              "show() { verbena run \"$@\"" SHOW_PLACE "; }; "
              "show --standalone --nnodes=1 --rdzv-backend etcd --rdzv-endpoint 127.0.0.2:1; "
              "PET_STANDALONE=1 RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.2 MASTER_PORT=1 show; "
              "show -n 1 --rdzv_backend=c10d --rdzv_endpoint=localhost:0; "
              "PET_RDZV_ENDPOINT=localhost:0 show -n 1; show --no-python --rdzv-backend c10d; "
              "show --master_port=0",
              0);
    expect_output(&shell, "0/1 127.0.0.1:", 6);
    expect_output(&shell, ":1\n", 0);
    shell_run(&shell, "verbena run --standalone --nnodes 2 true", 2);
}

Test(torchrun, an_empty_endpoint_does_not_let_each_node_run_alone)
{
    shell_run(&shell, "verbena run --nnodes 1:4 --rdzv-endpoint '' true", 2);
    expect_output(&shell, "no endpoint at which they meet", 1);
    shell_run(&shell, "verbena run --nnodes 1 --rdzv-endpoint '' true", 0);
}

Test(torchrun, a_master_is_where_the_flags_say)
{
    setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1", 1); /* so that nothing listens there */
    shell_run(&shell,
              "show() { verbena run \"$@\"" SHOW_PLACE "; }; show --master_port 1234; "
              "show --nnodes 2 --master_addr 127.0.0.2; "
              "show --nnodes 2 --node_rank 1 --master-addr [::1] --master-port 5; "
              "show --nnodes 2 --node_rank 1 --no-python; "
              "show --rdzv-endpoint localhost; "
              "verbena run --rdzv-endpoint localhost --rdzv-backend etcd printenv "
              "VERBENA_RDZV_ENDPOINT",
              0);
    cr_expect_str_eq(shell.output, "0/1 127.0.0.1:1234\n0/2 127.0.0.2:29500\n1/2 ::1:5\n"
                                   "1/2 127.0.0.1:29500\n0/1 localhost:29400\nlocalhost:2379\n");
}

Test(torchrun, rendezvous_options_are_in_force_or_get_a_warning)
{
    shell_run(&shell,
              "export PET_RDZV_CONF='join_timeout=3600, timeout=5,read_timeout=9'; "
              "verbena run -n 1 printenv VERBENA_JOIN_TIMEOUT_MS; unset PET_RDZV_CONF; "
              "VERBENA_LAST_CALL_MS=1 verbena run --rdzv_conf last_call_timeout=0.5,is_host=True "
              "printenv VERBENA_LAST_CALL_MS VERBENA_RDZV_IS_HOST",
              0);
    cr_expect_str_eq(strchrnul(shell.output, ' '),
                     " verbena: warning: PET_RDZV_CONF: read_timeout has no effect "
                     "here, and is ignored\n3600000\n500\nTrue\n");
    shell_run(&shell, "verbena run --rdzv-conf join_timeout=soon true", 2);
    expect_output(&shell, "join_timeout is \"soon\", but must be a positive number of seconds", 1);
    shell_run(&shell, "PET_TEE=4 verbena run true", 2);
    expect_output(&shell, "PET_TEE: \"4\" is not", 1);
}

Test(torchrun, counts_gpus_through_the_driver)
{
    shell_run(&shell,
              IN_FOLDER
              "echo 'int cuInit(unsigned f) { return 0; } int atoi(char *); "
              "char *getenv(char *); int cuDeviceGetCount(int *n) "
              "{ *n = atoi(getenv(\"GPUS\")); return 0; }' | "
              "cc -w -shared -fPIC -x c - -o libcuda.so.1; export LD_LIBRARY_PATH=$d; "
              "GPUS=3 verbena run -n gpu printenv WORLD_SIZE; "
              "GPUS=5 PET_NPROC_PER_NODE=auto verbena run --no-python printenv WORLD_SIZE; "
              "GPUS=5 PET_NPROC_PER_NODE=auto taskset -c 0 verbena run printenv WORLD_SIZE; "
              "GPUS=0 verbena run --nproc_per_node=gpu true",
              2);
    expect_output(&shell, "3\n3\n3\n5\n5\n5\n5\n5\n1\nverbena:", 1);
    expect_output(&shell, "shows no GPU", 1);
}

Test(torchrun, a_virtual_local_rank_sees_one_gpu)
{
    shell_run(&shell,
              "export CUDA_VISIBLE_DEVICES='4, 6'; verbena run -n 2 --virtual_local_rank sh -c "
              "'echo $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES' | sort; "
              "verbena run -n 3 --virtual_local_rank echo started",
              1);
    expect_output(&shell, "0 0 4\n1 0 6\nverbena: --virtual-local-rank needs a GPU for each", 1);
    expect_output(&shell, "started", 0);
}

Test(torchrun, output_goes_to_files_and_the_console_as_asked)
{
    shell_run(&shell,
              IN_FOLDER
              "verbena run -n 3 --log_dir logs --rdzv_id j -r 0:2 -t 1:3,2:1 --role w "
              "--local_ranks_filter 0,1 --duplicate_stdout_filters 'x,t,,' sh -c "
              "'echo out,$RANK; printf err$RANK >&2; : >$TORCHELASTIC_ERROR_FILE' 2>&1 | sort; "
              "cd logs/j_*/attempt_0; grep -r . | sort; ls */error.json",
              0);
    cr_expect_str_eq(shell.output,
                     "[w1]:err1\n[w1]:out,1\nout,0\n0/stderr.log:err0\n1/stderr.log:err1\n"
                     "1/stdout.log:out,1\n2/stdout.log:out,2\nfiltered_stdout.log:[w1]:out,1\n"
                     "0/error.json\n1/error.json\n2/error.json\n");
}

Test(torchrun, an_empty_tmpdir_is_none)
{
    shell_run(&shell,
              "TMPDIR= verbena run -r 3 sh -c 'rm -r ${TORCHELASTIC_ERROR_FILE%/attempt_0/*}'", 0);
    expect_output(&shell, "are in /tmp/torchelastic_", 1);
}

Test(torchrun, tee_shows_lines_while_the_rank_runs_and_the_timeout_ends_it)
{
    setenv("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "<${rank}> ", 1);
    shell_start(&shell,
                IN_FOLDER "TMPDIR=$d verbena run --tee 3 --shutdown_timeout 0.1 sh -c "
                          "'trap \"\" TERM; echo keeper $PPID; sleep 60'",
                false);
    shell_await(&shell, "<0> keeper ", 1);
    kill((pid_t)shell_number_after(&shell, "keeper "), SIGTERM);
    shell_finish(&shell);
    cr_expect_eq(shell.status, 128 + SIGKILL);
}

Test(torchrun, tee_into_a_stalled_pipe_holds_nothing_up)
{
    shell_run(&shell,
              IN_FOLDER
              "mkfifo pipe; exec 3<>pipe; timeout -s KILL 20 verbena run --tee 1 "
              "--log-dir . --max-restarts 1 --shutdown-timeout 0.1 sh -c 'seq 50000; "
              "sleep 0.3; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || exit 1; "
              "trap \"\" TERM; kill $PPID; sleep 60' >pipe 2>&1; "
              "echo $? $(cat */attempt_*/0/stdout.log | wc -l); ls -d */attempt_* | wc -l",
              0);
    cr_expect_str_eq(shell.output, "137 100000\n2\n");
}

Test(torchrun, tee_gives_a_late_reader_everything)
{
    shell_run(&shell,
              IN_FOLDER "(seq 30000; printf '%0200000d\\n' 0; seq 9) >lines; "
                        "verbena run --tee 1 --log-dir . sh -c 'cat lines; sleep 0.3' | "
                        "(sleep 0.5; sed 's/^.default0.://') | cmp - lines",
              0);
}

Test(torchrun, verbenas_ranks_meet_in_the_launchers_store_or_take_its_port)
{
    const char *scripts[] = {
        "verbena run -n 2 --no-python $PUPPET",
        "verbena run -n 2 --max-restarts 1 --master-port $PORT $PUPPET",
        "node() { verbena run --nnodes 2 --master-port $PORT \"$@\" $PUPPET; }; "
        "node & node --node-rank 1 && wait $!",
        "node() { verbena run --nnodes 2 --master-port $PORT \"$@\"; }; "
        "node sh -c 'sleep 0.5; exec $PUPPET' & node --node-rank 1 $PUPPET && wait $!",
        "node() { verbena run --nnodes 2 --master-port $PORT \"$@\" $PUPPET; }; "
        "node --node-rank 1 & sleep 0.5; node && wait $!"};
    for (size_t i = 0; i < COUNT_OF(scripts); i++) {
        shell_start(&shell, scripts[i], false);
        puppets_finish(&shell, puppets_await(&shell, 1, 2, 0));
        expect_output(&shell, "finished", 2);
    }
}

Test(torchrun, a_rank_of_another_job_does_not_close_the_store)
{
    shell_start(&shell, "exec verbena run --max-restarts 1 --master-port $PORT" ORDINARY, false);
    pid_t rank = puppets_await(&shell, 0, 1, 0);
    shell_run(&other,
              "VERBENA_LAST_CALL_MS=0 VERBENA_JOIN_TIMEOUT_MS=500 timeout 5 verbena run "
              "--nnodes 1:2 --rdzv-endpoint 127.0.0.1:$PORT $PUPPET",
              3);
    shell_run(&other, "bash -c ': </dev/tcp/127.0.0.1/$PORT'", 0);
    puppets_finish(&shell, rank);
}

Test(torchrun, a_master_port_that_is_taken_is_an_error)
{
    shell_run(&shell,
              "verbena run --master-port $PORT verbena run --master-port $PORT echo started", 1);
    expect_output(&shell, "choose another --master-port", 1);
    expect_output(&shell, "started", 0);
}

Test(torchrun, a_second_node_without_a_rank_is_told_of_it)
{
    shell_run(&shell, "node='verbena run --nnodes 2 --master-port '$PORT; $node $node echo started",
              0);
    expect_output(&shell, "check that no other node has --node-rank 0", 1);
}

/* ---- Launchers that meet ---- */

Test(torchrun, nodes_get_ranks_and_one_master)
{
    shell_run(&shell,
              DEFINE_NODE("--nnodes=2") "show() { node \"$@\" sh -c 'echo $GROUP_RANK $RANK/"
                                        "$WORLD_SIZE $MASTER_ADDR:$MASTER_PORT'; }; "
                                        "(show -n 1 --node-rank 7 & show -n 2; wait) | sort | "
                                        "awk -F: '{ print $1; ports[$2] } END "
                                        "{ for (each in ports) count++; print count }'",
              0);
    cr_expect_str_eq(shell.output, "0 0/3 127.0.0.1\n0 1/3 127.0.0.1\n1 2/3 127.0.0.1\n"
                                   "launcher\nlauncher\n2\n");
}

Test(torchrun, a_failure_restarts_all_nodes_until_no_restart_is_left)
{
    shell_start(&shell,
                DEFINE_NODE("--nnodes=2 -n 2 --max_restarts=2" ORDINARY) "node & node; wait",
                false);
    for (int restarts = 0; restarts < 3; restarts++) {
        puppets_await_all(&shell, 4, restarts);
        kill(puppets_await(&shell, restarts % 2 * 3, 4, restarts), SIGKILL);
    }
    shell_finish(&shell);
    expect_output(&shell, "starting all ranks anew", 4);
    expect_output(&shell, "launcher: 137", 1);
    expect_output(&shell, "launcher: 1\n", 1);
}

Test(torchrun, a_node_that_comes_or_leaves_costs_no_restart)
{
    shell_start(&shell, ELASTIC_NODE ORDINARY, false);
    puppets_await(&shell, 0, 1, 0);
    shell_start(&other, ELASTIC_NODE ORDINARY, false);
    puppets_await(&shell, 0, 2, 0);
    puppets_await(&other, 1, 2, 0);
    kill(shell.pid, SIGTERM);
    shell_finish(&shell);
    puppets_finish(&other, puppets_await(&other, 0, 1, 0));
}

Test(torchrun, a_lost_node_costs_one)
{
    shell_start(&shell, ELASTIC_NODE "--max-restarts 1" ORDINARY, false);
    puppets_await(&shell, 0, 1, 0);
    shell_start(&other, ELASTIC_NODE "--max-restarts 1" ORDINARY, false);
    puppets_await(&other, 1, 2, 0);
    kill(other.pid, SIGKILL);
    shell_finish(&other);
    puppets_finish(&shell, puppets_await(&shell, 0, 1, 1));
}

Test(torchrun, a_node_that_does_not_fit_fails_alone)
{
    shell_start(&shell, ELASTIC_NODE ORDINARY, false);
    pid_t rank = puppets_await(&shell, 0, 1, 0);
    shell_run(&other, ELASTIC_NODE "--rdzv-id another true", 1);
    expect_output(&other, "give each job a port of its own", 1);
    shell_run(&other, ELASTIC_NODE "--nnodes 2 true", 1);
    expect_output(&other, "--nnodes is 2:2 on this node, but 1:2", 1);
    shell_run(&other, "export VERBENA_TOKEN=guess; " ELASTIC_NODE "true", 1);
    expect_output(&other, "VERBENA_TOKEN", 1);
    puppets_finish(&shell, rank);
}

/* A script that finds no RANK would train alone. */
Test(torchrun, ranks_of_another_job_at_the_endpoint_start_nothing)
{
    shell_start(&shell, ELASTIC_NODE "$PUPPET", false);
    pid_t rank = puppets_await(&shell, 0, 1, 0);
    shell_run(&other, ELASTIC_NODE "--rdzv-id another echo started", 1);
    expect_output(&other, "give each job a port of its own", 1);
    expect_output(&other, "started", 0);
    shell_run(&other, ELASTIC_NODE "--nnodes 1:3 echo started", 1);
    expect_output(&other, "--nnodes is 1:3 on this node, but 1:2", 1);
    expect_output(&other, "started", 0);
    puppets_finish(&shell, rank);
}

Test(torchrun, a_rank_of_another_job_does_not_end_the_meeting)
{
    shell_start(&shell, ELASTIC_NODE ORDINARY, false);
    puppets_await(&shell, 0, 1, 0);
    shell_run(&other,
              "verbena run --nnodes 1:2 --rdzv-id another --rdzv-endpoint 127.0.0.1:$PORT $PUPPET",
              3);
    expect_output(&other, "give each job a port of its own", 1);
    shell_run(&other, "verbena run --nnodes 1:3 --rdzv-endpoint 127.0.0.1:$PORT $PUPPET", 3);
    expect_output(&other, "--nnodes is 1:3 on this node, but 1:2", 1);
    shell_start(&other, ELASTIC_NODE ORDINARY, false);
    pid_t rank = puppets_await(&shell, 0, 2, 0);
    puppets_finish(&other, puppets_await(&other, 1, 2, 0));
    puppets_finish(&shell, rank);
}

Test(torchrun, a_node_gives_up_waiting_for_the_others)
{
    shell_run(&shell, ELASTIC_NODE "--nnodes 2 --rdzv-conf join_timeout=0.3 echo started", 1);
    expect_output(&shell, "got no place in the job within 300 ms", 1);
    expect_output(&shell, "started", 0);
}

Test(torchrun, ranks_of_an_elastic_group_take_the_endpoint_over)
{
    shell_start(&shell, ELASTIC_NODE "$PUPPET", false);
    pid_t first = puppets_await(&shell, 0, 1, 0);
    shell_start(&other, ELASTIC_NODE "$PUPPET", false);
    puppets_await(&other, 1, 2, 0);
    cr_expect_eq(puppets_await(&shell, 0, 2, 0), first);
    puppets_finish(&shell, first);
    shell_finish(&other);
    cr_expect_eq(other.status, 0, "%s", other.output);
    expect_output(&other, "start with no RANK", 1);
}
