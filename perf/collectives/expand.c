#include "perf/collectives/expand.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "config/settings.h"
#include "config/span.h"
#include "tools/command.h"
#include "tools/run/children.h"

static int launch_here(const struct perf_test *test, int ranks, int argc, char **argv)
{
    char *words[argc + 1];
    memcpy(words, argv, argc * sizeof *words);
    words[argc] = "--expanded";
    return perf_launch(test, ranks, argc + 1, words);
}

static void set_number(const char *variable, int64_t value)
{
    char text[32];
    snprintf(text, sizeof text, "%" PRId64, value);
    setenv(variable, text, 1);
}

/* The launcher's other variables still say where the store is. */
static void become_rank(const struct settings *settings, int index, int count)
{
    int64_t task;
    set_number("RANK", settings->rank * count + index);
    set_number("WORLD_SIZE", settings->world_size * count);
    /* Under Slurm, the first node's task 0 runs the store. */
    if (span_to_integer(span_of_variable("SLURM_LOCALID"), 0, WORLD_SIZE_MAX, &task))
        set_number("SLURM_LOCALID", task * count + index);
    /* `verbena run` has a page for only one rank. */
    unsetenv("VERBENA_VITALS");
    unsetenv("VERBENA_PREDECESSOR");
}

/* An error outweighs a missed threshold. */
static int await_ranks(const pid_t *pids, int count)
{
    int outcome = EXIT_SUCCESS;
    for (int i = 0, status; i < count; i++) {
        int code = waitpid(pids[i], &status, 0) > 0 ? child_exit_code(status) : EXIT_FAILURE;
        if (code && (!outcome || outcome == EXIT_TOO_SLOW))
            outcome = code;
    }
    return outcome;
}

/* Gives the index of a new rank in that rank, and -1 in the parent once they have all ended. */
static int fork_ranks(const struct settings *settings, int count, int *exit_status)
{
    pid_t pids[count], parent = getpid();
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, exit statuses would be lost */
    fflush(NULL);
    for (int index = 0; index < count; index++) {
        if ((pids[index] = fork()) < 0) {
            command_complain("cannot start the ranks: %m");
            *exit_status = EXIT_FAILURE; /* those that have started die with this process */
            return -1;
        }
        if (pids[index] == 0) {
            if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
                _exit(EXIT_FAILURE);
            become_rank(settings, index, count);
            return index;
        }
    }
    *exit_status = await_ranks(pids, count);
    return -1;
}

static int64_t choose_gpu(const struct sweep_options *options, int64_t local_rank)
{
    return options->first_gpu < 0
               ? local_rank
               : options->first_gpu + local_rank % sweep_ranks_per_process(options);
}

bool expand_into_ranks(const struct perf_test *test, const struct sweep_options *options, int argc,
                       char **argv, int64_t *gpu, int *exit_status)
{
    int count = sweep_ranks_per_process(options);
    int64_t local_rank = command_local_rank();
    if (options->processes) {
        *exit_status = launch_here(test, options->processes * count, argc, argv);
        return false;
    }
    *gpu = choose_gpu(options, local_rank);
    if (count == 1 || options->expanded)
        return true;

    struct settings settings;
    vb_status status = settings_load(NULL, &settings);
    if (status == VB_OK && settings.elastic)
        status = FAIL(VB_ERR_INVALID, "-g and -t need a job of a fixed size, and this one is "
                                      "elastic; have its launcher start all the ranks");
    if (status != VB_OK || settings.world_size == 1) {
        *exit_status =
            status == VB_OK ? launch_here(test, count, argc, argv) : command_conclude(status);
        return false;
    }
    int index = fork_ranks(&settings, count, exit_status);
    *gpu = choose_gpu(options, local_rank * count + index);
    return index >= 0;
}
