/*     launcher --- keeper -+- rank 0 --- its children
 *                          +- rank 1 ...
 *
 * The launcher stays in the caller's process group, and only passes signals on. The keeper starts
 * and watches the ranks, in a session of its own. So a signal from the terminal, or to the whole
 * group, reaches a rank once, by this path; and when either of the two is killed, the other is left
 * to end the job. Both adopt orphans, so that not even a daemon escapes. */
#include "tools/run/launch.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/command.h"
#include "tools/run/children.h"
#include "tools/run/keeper.h"

/* Stops this process as Ctrl-Z would have, and returns when it is continued. */
static void suspend(void)
{
    sigset_t stop;
    sigemptyset(&stop);
    sigaddset(&stop, SIGTSTP);
    raise(SIGTSTP);
    sigprocmask(SIG_UNBLOCK, &stop, NULL);
    sigprocmask(SIG_BLOCK, &stop, NULL);
}

/* Returns the keeper's wait status. */
static int relay_signals(pid_t keeper, const sigset_t *signals)
{
    int status;
    while (waitpid(keeper, &status, WNOHANG) == 0) {
        int number = sigwaitinfo(signals, NULL);
        if (number > 0 && number != SIGCHLD)
            kill(keeper, number);
        if (number == SIGTSTP) {
            suspend();
            kill(keeper, SIGCONT);
        }
    }
    return status;
}

static int await_keeper(pid_t keeper, const sigset_t *signals)
{
    if (keeper < 0) {
        command_complain("cannot start the ranks: %m");
        return EXIT_FAILURE;
    }
    int status = relay_signals(keeper, signals);
    if (WIFSIGNALED(status)) {
        /* Children in this session are not the job's: they came with the process, through exec. */
        children_kill(getsid(0));
        command_complain("the process that watched the ranks %s", child_fate(status).text);
    }
    return child_exit_code(status);
}

int launch_ranks(int ranks, char *const argv[], const struct launch_options *options)
{
    static const struct settings fixed = {.max_restarts = -1};
    struct job job = {
        .ranks = ranks,
        .argv = argv,
        .options = options ? *options : LAUNCH_OPTIONS_DEFAULT,
        .launcher = getpid(),
    };
    if (!job.options.settings)
        job.options.settings = &fixed;
    sigset_t signals = keeper_signals();
    sigprocmask(SIG_BLOCK, &signals, &job.signal_mask);
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, exit statuses would be lost */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    fflush(NULL);

    pid_t keeper = fork();
    if (keeper == 0)
        _exit(keeper_main(&job));
    int code = await_keeper(keeper, &signals);

    prctl(PR_SET_CHILD_SUBREAPER, 0);
    sigprocmask(SIG_SETMASK, &job.signal_mask, NULL);
    return code;
}
