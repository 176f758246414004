#include <jansson.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/tools/puppets.h"

static struct shell job, shell;
static pid_t ranks[3];

static void start_job(const char *script)
{
    puppets_prepare();
    shell_start(&job, script, false);
    for (int rank = 0; rank < 3; rank++)
        ranks[rank] = puppets_await(&job, rank, 3, 0);
}

/* Asks about that process until the output has the text that many times. */
static void await_status(const char *command, pid_t pid, const char *text, int times)
{
    char script[256];
    snprintf(script, sizeof script, "%s %d", command, pid);
    for (int tries = 0; tries < 200; tries++, usleep(50000)) {
        shell_run(&shell, script, 0);
        if (shell_count(&shell, text) == times)
            return;
    }
    cr_assert_fail("not %d of \"%s\" in:\n%s", times, text, shell.output);
}

Test(status, names_the_rank_that_the_others_wait_for)
{
    start_job("exec verbena run -n 3 --job-id \"$(printf 'a\\033b')\" $PUPPET");
    kill(ranks[1], SIGWINCH);
    shell_await(&job, "idle", 1);
    /* One rank leads to the others. */
    await_status("verbena status --timeout 20", ranks[2], "votes?[2J??", 2);
    expect_output(&shell, "job a?b: generation 0, size 3, restarts 0, 0 waiting to join\n", 1);
    expect_output(&shell, " running ", 3);
    expect_output(&shell, "allreduce", 2);
    expect_output(&shell, ") in \"puppets\", for ", 2);
    expect_output(&shell, "waits for rank 1\n", 2);

    await_status("verbena status --timeout 20 --json", job.pid, "allreduce", 2);
    json_t *root = json_loads(shell.output, 0, NULL);
    int rank, pid, awaited;
    cr_assert_eq(json_unpack(root, "{s:[{s:[{s:i, s:i, s:[i!]}, {s:n}, {}!]}!]}", "jobs", "ranks",
                             "rank", &rank, "pid", &pid, "waits_for", &awaited, "operation"),
                 0, "%s", shell.output);
    cr_expect(rank == 0 && pid == ranks[0] && awaited == 1, "%s", shell.output);
    json_decref(root);
    puppets_finish(&job, ranks[1]);
}

Test(status, shows_a_stopped_rank_and_those_that_wait_to_join)
{
    start_job("export VERBENA_HEARTBEAT_TIMEOUT_MS=600000; for node in 1 2 3 4; do "
              "verbena run -n 1 --nnodes 3 --rdzv-endpoint 127.0.0.1:$PORT $PUPPET & done; wait");
    await_status("verbena status", job.pid, " joining ", 1);
    expect_output(&shell, "1 waiting to join", 1);

    kill(ranks[2], SIGSTOP);
    await_status("verbena status --timeout 0.5", job.pid, "waits for rank 2\n", 2);
    expect_output(&shell, " silent ", 1);
    cr_expect_gt(shell_count(&shell, "it is stopped, or cut off"), 0);
    await_status("verbena status --timeout 0.5", ranks[2], "waits for rank 2\n", 2);
    kill(-job.pid, SIGKILL);
    shell_finish(&job);
}

Test(status, learns_nothing_with_a_wrong_token)
{
    start_job("exec verbena run -n 3 $PUPPET");
    await_status("VERBENA_TOKEN=guess verbena status", job.pid, "VERBENA_TOKEN", 3);
    expect_output(&shell, " silent ", 3);
    expect_output(&shell, "guess", 0);
    puppets_finish(&job, ranks[0]);
}

/* In namespaces, where no other job is to be found. */
Test(status, finds_all_jobs_or_one_by_name)
{
    puppets_prepare();
    shell_run(
        &shell,
        "scripts/isolated sh -c 'verbena status; echo none: $?; "
        "for name in one 777777; do verbena run -n 2 --job-id $name $PUPPET >/dev/null & done; "
        "until [ $(verbena status 2>&1 | grep -c \" running  \") = 4 ]; do sleep 0.05; done; "
        "verbena status 777777; verbena status two; echo other: $?'",
        0);
    expect_output(&shell, "no rank of this user's on this host is running\nnone: 1", 1);
    expect_output(&shell, "job 777777: ", 1);
    expect_output(&shell, "job one", 0);
    expect_output(&shell, "process or job two\nother: 1", 1);
}

Test(status, reaches_a_rank_that_offers_loopback_from_another_host)
{
    puppets_prepare();
    shell_run(&shell, "tests/tools/status_hosts", 0);
    expect_output(&shell, "size 2", 2);
    expect_output(&shell, "silent", 0);
}
