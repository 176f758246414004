/* Which failures the launcher makes good, and how it counts them. */
#include <signal.h>
#include <stdio.h>

#include "tests/tools/puppets.h"

/* The shell function `node` runs a launcher, and prints its status. */
#define DEFINE_NODE(options)                                                                       \
    "node() { verbena run --rdzv-endpoint 127.0.0.1:$PORT --grace 0.1 " options "; "               \
    "echo \"launcher: $?\"; }; "

static struct shell shell;

TestSuite(restart, .init = puppets_prepare);

Test(restart, replaces_a_dead_rank_and_ends_what_it_left)
{
    shell_start(&shell,
                "verbena run -n 3 --max-restarts 2 sh -c "
                "'[ $RANK$TORCHELASTIC_RESTART_COUNT = 00 ] && sleep 60 & exec $PUPPET'",
                false);
    puppets_await_all(&shell, 3, 0);
    pid_t survivor = puppets_await(&shell, 2, 3, 0);
    for (int restarts = 0; restarts < 2; restarts++) {
        kill(puppets_await(&shell, 0, 3, restarts), SIGKILL);
        puppets_await_all(&shell, 3, restarts + 1);
    }
    cr_expect_eq(puppets_await(&shell, 0, 3, 2), survivor);
    puppets_finish(&shell, survivor);
    expect_output(&shell, "replacing it: restart 1 of 2", 1);
    expect_output(&shell, "replacing it: restart 2 of 2", 1);
    expect_output(&shell, "started", 5);
    expect_output(&shell, "left behind", 0);
}

Test(restart, a_range_of_ranks_goes_on_with_fewer_until_the_dead_are_replaced)
{
    shell_start(&shell,
                "verbena run -n 2:4 sh -c '[ $VERBENA_PREDECESSOR ] && echo \"late: $$\" && "
                "kill -STOP $$; exec $PUPPET'",
                false);
    puppets_await_all(&shell, 4, 0);
    pid_t survivor = puppets_await(&shell, 1, 4, 0);
    kill(puppets_await(&shell, 0, 4, 0), SIGKILL);
    cr_expect_eq(puppets_await(&shell, 0, 3, 1), survivor);
    shell_await(&shell, "late: ", 1);
    static struct shell waker;
    char script[128];
    snprintf(script, sizeof script,
             "p=%ld; until grep -q '^State:.T' /proc/$p/status; do sleep 0.01; done; kill -CONT $p",
             shell_number_after(&shell, "late: "));
    shell_run(&waker, script, 0);
    puppets_await_all(&shell, 4, 1);
    puppets_finish(&shell, survivor);
    expect_output(&shell, "replacing it: restart 1 of 3", 1);
}

/* If it gave up, it would use up the restarts, and the launcher would then end the survivor. Only
 * the replacement has the short timeout, which leaves it time to reach the server. */
Test(restart, a_replacement_waits_for_as_long_as_the_job_runs)
{
    shell_start(&shell,
                "verbena run -n 1:2 --max-restarts 1 --grace 0.1 sh -c '[ $VERBENA_PREDECESSOR ] "
                "&& export VERBENA_JOIN_TIMEOUT_MS=2000 && { sleep 3 && echo overdue & }; "
                "exec $PUPPET never-admits'",
                false);
    kill(puppets_await(&shell, 1, 2, 0), SIGKILL);
    pid_t survivor = puppets_await(&shell, 0, 1, 1);
    shell_await(&shell, "overdue", 1);
    puppets_finish(&shell, survivor);
    expect_output(&shell, "VERBENA_JOIN_TIMEOUT_MS", 0);
    expect_output(&shell, "started", 3);
}

Test(restart, without_max_restarts_a_failure_ends_only_its_node)
{
    shell_start(&shell, DEFINE_NODE("-n 1 --nnodes 1:2 $PUPPET") "node & node; wait", false);
    kill(puppets_await(&shell, 1, 2, 0), SIGKILL);
    puppets_finish(&shell, puppets_await(&shell, 0, 1, 1));
    expect_output(&shell, "this node gives up: it replaces no rank without --max-restarts", 1);
    expect_output(&shell, "launcher: 137", 1);
    expect_output(&shell, "launcher: 0", 1);
}

/* The rank fails on USR1, which follows the hangup along the same path. */
Test(restart, goes_on_after_a_hangup_under_nohup)
{
    shell_start(
        &shell,
        "exec nohup verbena run -n 1 --max-restarts 1 --grace 0.1 sh -c "
        "'[ $TORCHELASTIC_RESTART_COUNT = 1 ] || { echo ready; exec sleep 60; }' </dev/null",
        false);
    shell_await(&shell, "ready", 1);
    kill(shell.pid, SIGHUP);
    kill(shell.pid, SIGUSR1);
    shell_finish(&shell);
    expect_output(&shell, "restart 1 of 1", 1);
    cr_expect_eq(shell.status, 0);
}

Test(restart, a_program_that_exits_on_errors_is_restarted_whole_as_one_restart)
{
    shell_start(&shell,
                DEFINE_NODE("-n 2 --nnodes 2 --max-restarts 2 $PUPPET exit") "node & node; wait",
                false);
    for (int restarts = 0; restarts < 2; restarts++) {
        puppets_await_all(&shell, 4, restarts);
        kill(puppets_await(&shell, 3 * restarts, 4, restarts), SIGKILL);
    }
    puppets_await_all(&shell, 4, 2);
    puppets_finish(&shell, puppets_await(&shell, 0, 4, 2));
    expect_output(&shell, "restart 1 of 2", 4);
    expect_output(&shell, "restart 2 of 2", 4);
    expect_output(&shell, "launcher: 0", 2);
}

Test(restart, three_failures_on_three_nodes_stop_a_job_with_two_restarts)
{
    shell_start(&shell,
                DEFINE_NODE("-n 1 --nnodes 3 --max-restarts 2 $PUPPET") "node & node & node; wait",
                false);
    /* Newcomers come last, so each rank 0 is on another node. */
    for (int restarts = 0; restarts < 3; restarts++) {
        puppets_await_all(&shell, 3, restarts);
        kill(puppets_await(&shell, 0, 3, restarts), SIGKILL);
    }
    shell_finish(&shell);
    expect_output(&shell, "replacing it", 2);
    expect_output(&shell, "the job has no restart left: max_restarts is 2", 3);
    expect_output(&shell, "launcher: 137", 1);
    expect_output(&shell, "launcher: 3", 2);
}

/* As a restarted pod does, the new launcher knows nothing of the old one. */
Test(restart, the_stores_host_comes_back_and_joins_though_it_could_run_alone)
{
    static const char node[] =
        "exec verbena run -n 1 --nnodes 1:3 --rdzv-endpoint 127.0.0.1:$PORT $PUPPET";
    static struct shell others;
    setenv("VERBENA_LAST_CALL_MS", "0", 1);
    shell_start(&shell, node, false);
    puppets_await(&shell, 0, 1, 0);
    shell_start(&others, DEFINE_NODE("-n 1 --nnodes 1:3 $PUPPET") "node & node; wait", false);
    puppets_await(&others, 1, 3, 0);
    puppets_await(&others, 2, 3, 0);
    kill(shell.pid, SIGKILL);
    shell_finish(&shell);

    shell_start(&shell, node, false);
    puppets_finish(&shell, puppets_await(&shell, 2, 3, 1));
    expect_output(&shell, " of 1,", 0);
    shell_finish(&others);
    expect_output(&others, "launcher: 0", 2);
}

Test(restart, a_rank_that_leaves_is_not_replaced)
{
    shell_start(&shell,
                DEFINE_NODE("-n 1 --nnodes 1:2 --max-restarts 1 $PUPPET") "node & node; wait",
                false);
    kill(puppets_await(&shell, 1, 2, 0), SIGUSR2);
    shell_await(&shell, "launcher: 0", 1);
    puppets_finish(&shell, puppets_await(&shell, 0, 2, 0));
    expect_output(&shell, "started", 2);
    expect_output(&shell, "launcher: 0", 2);
}

Test(restart, a_finished_job_dismisses_a_stuck_replacement_but_waits_for_its_own_ranks)
{
    shell_start(&shell,
                DEFINE_NODE("-n 2 --nnodes 1:2 --max-restarts 1 sh -c "
                            "'[ $VERBENA_PREDECESSOR ] && kill -STOP $$; $PUPPET || exit; "
                            "sleep 0.$((LOCAL_RANK * 4)); echo saved'") "node & node; wait",
                false);
    puppets_await_all(&shell, 4, 0);
    kill(puppets_await(&shell, 3, 4, 0), SIGKILL);
    shell_await(&shell, "replacing it", 1);
    puppets_finish(&shell, puppets_await(&shell, 0, 3, 1));
    expect_output(&shell, "saved", 3);
    cr_expect_gt(shell_count(&shell, "the job has finished without pid"), 0, "%s", shell.output);
    expect_output(&shell, "launcher: 0", 2);
}

/* Whichever of the two exits first. */
Test(restart, a_failure_after_a_job_that_others_finished_is_the_jobs)
{
    for (int slow = 0; slow < 2; slow++) {
        setenv("SLOW", slow ? "1" : "0", 1);
        shell_start(&shell,
                    "verbena run -n 2 --max-restarts 1 --grace 0.1 sh -c '$PUPPET; "
                    "[ $RANK = $SLOW ] && sleep 0.3; exit $((RANK * 7))'",
                    false);
        kill(puppets_await(&shell, 0, 2, 0), SIGUSR1);
        shell_finish(&shell);
        cr_expect_eq(shell.status, 7, "%s", shell.output);
    }
}

Test(restart, nothing_is_restarted_after_a_request_to_end)
{
    shell_start(&shell, "exec verbena run -n 2 --max-restarts 5 $PUPPET", false);
    puppets_await_all(&shell, 2, 0);
    kill(shell.pid, SIGTERM);
    shell_finish(&shell);
    cr_expect_eq(shell.status, 128 + SIGTERM);
    expect_output(&shell, "started", 2);
}

Test(restart, ranks_that_use_no_rendezvous_server_start_anew_together)
{
    shell_run(
        &shell,
        "VERBENA_MAX_RESTARTS=2 verbena run -n 3 sh -c 'case $TORCHELASTIC_RESTART_COUNT$RANK in "
        "2?) echo done;; 00|11) exit 4;; ?2) ;; *) exec sleep 60;; esac'",
        0);
    expect_output(&shell, "starting all ranks anew", 2);
    expect_output(&shell, "done", 3);

    shell_run(&shell, "verbena run -n 2 --max-restarts 1 sh -c 'exit 4'", 4);
    expect_output(&shell, "starting all ranks anew: restart 1 of 1", 1);
    expect_output(&shell, "no restart left: max_restarts is 1", 1);
}

Test(restart, a_program_that_cannot_run_is_tried_once)
{
    shell_run(&shell, "verbena run -n 2 --max-restarts 5 /no/such/program", 127);
    expect_output(&shell, "verbena:", 1);
}
