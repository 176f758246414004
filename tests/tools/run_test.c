/* A `sleep 60` that was left behind would hold the output open, and fail shell_finish. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/socket.h"
#include "tests/tools/shell.h"
#include "topo/topo.h"

#define WITH_DESCENDANTS "sleep 60 & (setsid sh -c \"sleep 60 & echo ready; wait\" &); wait"
/* Prints a line for each signal. The sleep ignores those that go to the whole group. */
#define COUNT_SIGNALS                                                                              \
    "trap \"\" HUP INT QUIT; sleep 60 & "                                                          \
    "trap \"echo caught\" HUP INT QUIT USR1 USR2; echo ready; until wait; do :; done"

static struct shell shell;

Test(run, gives_each_rank_its_place_over_an_inherited_one)
{
    shell_run(
        &shell,
        "RANK=9 LOCAL_RANK=9 MASTER_ADDR=outer VERBENA_RDZV_ENDPOINT=outer:1 verbena run -n 3 "
        "sh -c 'echo $RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $MASTER_ADDR "
        "${VERBENA_RDZV_ENDPOINT-unset}' | sort",
        0);
    cr_expect_str_eq(shell.output, "0 0 3 3 127.0.0.1 unset\n1 1 3 3 127.0.0.1 unset\n"
                                   "2 2 3 3 127.0.0.1 unset\n");
}

Test(run, a_job_id_is_shared_by_its_ranks_and_by_no_other_job)
{
    shell_run(&shell,
              "for job in a b; do verbena run -n 1 --job-id outer "
              "verbena run -n 2 printenv VERBENA_JOB_ID; done | uniq -c",
              0);
    expect_output(&shell, " 2 run-", 2);
}

Test(run, keeps_the_name_that_a_variable_or_a_config_file_gives)
{
    shell_run(&shell,
              "f=$(mktemp --suffix .pbtxt); trap 'rm $f' EXIT; export VERBENA_CONFIG=$f; "
              "echo 'experimental { session_metadata { name: \"filed\" } }' >$f; "
              "verbena run -n 1 printenv VERBENA_JOB_ID; "
              "VERBENA_JOB_ID=typed verbena run -n 1 printenv VERBENA_JOB_ID",
              0);
    cr_expect_str_eq(shell.output, "filed\ntyped\n");
}

Test(run, leaves_the_programs_arguments_alone)
{
    shell_run(&shell, "verbena run -np ' 1 ' printf '[%s]' -n 'a b' '' --help", 0);
    cr_expect_str_eq(shell.output, "[-n][a b][][--help]");
}

Test(run, holds_the_port_so_that_only_a_store_can_listen_there)
{
    shell_start(&shell, "exec verbena run -n 1 sh -c 'echo port $MASTER_PORT; exec sleep 60'",
                false);
    shell_await(&shell, "\n", 1);
    struct address address;
    cr_assert_eq(address_parse("127.0.0.1", (int)shell_number_after(&shell, "port "), &address),
                 VB_OK);
    int other = socket(AF_INET, SOCK_STREAM, 0), store = -1;
    cr_expect(bind(other, &address.any, address.length) == -1 && errno == EADDRINUSE);
    cr_expect_eq(socket_listen(&address, &store), VB_OK, "%s", vb_last_error());
    close(other);
    fd_close(&store);
    kill(shell.pid, SIGTERM);
    shell_finish(&shell);
}

static void expect_cpus(const char *options, int ranks, bool bound)
{
    char text[2048];
    snprintf(
        text, sizeof text,
        "verbena run %s -n %d sh -c 'echo rank $RANK $(grep Cpus_allowed_list /proc/$$/status)'",
        options, ranks);
    shell_run(&shell, text, 0);
    for (int rank = 0; rank < ranks; rank++) {
        struct topo *topo;
        cr_assert_eq(topo_load_cpus(&topo), VB_OK);
        if (bound)
            topo_take_share(topo, rank, ranks);
        snprintf(text, sizeof text, "rank %d Cpus_allowed_list: %s\n", rank,
                 topo_summarize(topo).own_cpus);
        expect_output(&shell, text, 1);
        topo_destroy(topo);
    }
}

Test(run, binds_ranks_while_each_can_have_a_core)
{
    /* A few CPUs, so that a large host does not start hundreds of ranks. */
    struct topo *topo;
    cr_assert_eq(topo_load_cpus(&topo), VB_OK);
    topo_take_share(topo, 0, (int)divide_up(topo_summarize(topo).own_cores, 4));
    cr_assert_eq(topo_bind(topo), VB_OK);
    int cores = topo_summarize(topo).own_cores;
    topo_destroy(topo);
    expect_cpus("", cores, true);
    expect_cpus("", cores + 1, false);
    expect_cpus("--no-bind", cores, false);
}

Test(run, only_rank_0_reads_the_input)
{
    shell_run(&shell, "echo text | verbena run -n 3 sh -c '[ $RANK = 0 ] || cat'", 0);
    cr_expect_str_empty(shell.output);
    shell_run(&shell, "echo text | verbena run -n 3 sh -c '[ $RANK != 0 ] || cat'", 0);
    cr_expect_str_eq(shell.output, "text\n");
}

Test(run, reports_once_a_program_that_cannot_start)
{
    shell_run(&shell, "verbena run -n 4 /no/such/program", 127);
    cr_expect_str_eq(shell.output,
                     "verbena: cannot run /no/such/program: No such file or directory\n");
    shell_run(&shell, "verbena run -n 4 /dev/null", 126);
    cr_expect_str_eq(shell.output, "verbena: cannot run /dev/null: Permission denied\n");
    shell_run(&shell, "cd /dev && verbena run -n 4 null", 127);
    cr_expect_str_eq(shell.output, "verbena: cannot run null: it is not in PATH; write ./null for "
                                   "the one in this folder\n");
}

Test(run, the_first_failure_decides_and_the_others_may_finish)
{
    shell_start(&shell,
                "exec verbena run -n 2 --grace 60 sh -c "
                "'[ $RANK = 1 ] && exit 7; read line; echo my own error; exit 3'",
                true);
    shell_await(&shell, "exited with status 7", 1);
    cr_assert_eq(write(shell.terminal, "\n", 1), 1);
    shell_finish(&shell);
    cr_expect_eq(shell.status, 7);
    expect_output(&shell, "verbena: rank 1 (pid ", 1);
    expect_output(&shell, "my own error", 1);
    expect_output(&shell, "SIGTERM", 0);
}

Test(run, a_killed_rank_gives_128_plus_its_signal)
{
    shell_run(&shell, "verbena run -n 3 --grace 0.1 sh -c '[ $RANK = 2 ] && kill -9 $$; sleep 60'",
              128 + SIGKILL);
    expect_output(&shell, "verbena: rank ", 1);
    expect_output(&shell, "verbena: rank 2 ", 1);
    expect_output(&shell, "killed by signal 9 (Killed)", 1);
    expect_output(&shell, "SIGTERM to 2 ranks", 1);
}

Test(run, a_rank_that_ignores_sigterm_is_killed)
{
    shell_run(
        &shell,
        "trap '' TERM; verbena run -n 2 --grace 0.1 sh -c '[ $RANK = 1 ] && exit 5; sleep 60'", 5);
    expect_output(&shell, "SIGKILL to 1 rank ", 1);
}

Test(run, a_rank_that_ends_well_does_not_hurry_the_others)
{
    shell_run(&shell, "verbena run -n 2 --grace 0 sh -c '[ $RANK = 0 ] || sleep 0.3'", 0);
    cr_expect_str_empty(shell.output);
}

Test(run, ends_what_the_ranks_leave_behind)
{
    shell_run(&shell, "verbena run -n 2 --grace 0.1 sh -c 'sleep 60 & setsid sleep 60 &'", 0);
    expect_output(&shell, "SIGTERM to processes that the ranks left behind", 1);
}

Test(run, nothing_outlives_a_killed_launcher_or_its_group)
{
    for (int sign = -1; sign <= 1; sign += 2) {
        shell_start(&shell, "exec verbena run -n 2 sh -c '" WITH_DESCENDANTS "'", false);
        shell_await(&shell, "ready", 2);
        kill(sign * shell.pid, SIGKILL);
        shell_finish(&shell);
        cr_expect_eq(shell.status, -SIGKILL);
    }
}

Test(run, nothing_outlives_a_killed_keeper)
{
    shell_start(&shell, "exec verbena run -n 2 sh -c 'echo keeper $PPID; " WITH_DESCENDANTS "'",
                false);
    shell_await(&shell, "ready", 2);
    kill((pid_t)shell_number_after(&shell, "keeper "), SIGKILL);
    shell_finish(&shell);
    cr_expect_eq(shell.status, 128 + SIGKILL);
}

Test(run, relays_each_signal_once)
{
    static const int numbers[] = {SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2};
    shell_start(&shell, "exec verbena run -n 2 sh -c 'trap \"exit 0\" TERM; " COUNT_SIGNALS "'",
                false);
    shell_await(&shell, "ready", 2);
    for (int i = 0; i < (int)COUNT_OF(numbers); i++) {
        kill(i % 2 ? -shell.pid : shell.pid, numbers[i]);
        shell_await(&shell, "caught", 2 * (i + 1));
    }
    kill(shell.pid, SIGTERM);
    shell_finish(&shell);
    expect_output(&shell, "caught", 10);
    cr_expect_eq(shell.status, 0);
}

Test(run, ctrl_c_arrives_once_and_rank_0_reads_the_terminal)
{
    shell_start(&shell,
                "exec verbena run -n 2 sh -c 'read line; echo \"<$line>\"; " COUNT_SIGNALS "'",
                true);
    cr_assert_eq(write(shell.terminal, "typed\n", 6), 6);
    shell_await(&shell, "ready", 2);
    cr_assert_eq(write(shell.terminal, "\003", 1), 1);
    shell_await(&shell, "caught", 2);
    kill(shell.pid, SIGTERM);
    shell_finish(&shell);
    expect_output(&shell, "<typed>", 1);
    expect_output(&shell, "caught", 2);
    expect_output(&shell, "verbena:", 0);
    cr_expect_eq(shell.status, 128 + SIGTERM);
}

static void await_state(long pid, char state)
{
    char script[256];
    snprintf(script, sizeof script,
             "for try in $(seq 500); do grep -q '^State:.%c' /proc/%ld/status && exit; sleep 0.05; "
             "done; exit 1",
             state, pid);
    struct shell watcher;
    shell_run(&watcher, script, 0);
}

Test(run, stops_and_continues_with_its_ranks)
{
    shell_start(&shell, "exec verbena run -n 1 sh -c 'echo pid $$; exec sleep 60'", false);
    shell_await(&shell, "\n", 1);
    kill(shell.pid, SIGTSTP);
    await_state(shell_number_after(&shell, "pid "), 'T');
    await_state(shell.pid, 'T');
    kill(shell.pid, SIGCONT);
    await_state(shell_number_after(&shell, "pid "), 'S');
    kill(shell.pid, SIGINT);
    shell_finish(&shell);
    cr_expect_eq(shell.status, 128 + SIGINT);
}
