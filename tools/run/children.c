#include "tools/run/children.h"

#include <dirent.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* A child keeps its id until it is reaped, so a signal to it cannot hit a stranger. */
static bool is_child(pid_t pid)
{
    siginfo_t info;
    return pid > 0 && waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

bool children_exist(void)
{
    siginfo_t info;
    return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

int children_signal(int number, pid_t spared_session)
{
    /* Not every kernel has /proc/self/task/ID/children. */
    DIR *processes = opendir("/proc");
    if (!processes)
        return 0;
    int reached = 0;
    for (struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (is_child(pid) && getsid(pid) != spared_session && kill(pid, 0) == 0)
            reached += kill(getpgid(pid) == pid ? -pid : pid, number) == 0;
    }
    closedir(processes);
    return reached;
}

void children_kill(pid_t spared_session)
{
    /* Each round's deaths hand over the next generation. */
    for (int dying; (dying = children_signal(SIGKILL, spared_session));)
        while (dying--)
            wait(NULL);
}

int child_wait_status(const siginfo_t *info)
{
    if (info->si_code == CLD_EXITED)
        return W_EXITCODE(info->si_status, 0);
    return W_EXITCODE(0, info->si_status) | (info->si_code == CLD_DUMPED ? WCOREFLAG : 0);
}

int child_exit_code(int status)
{
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

struct short_text child_fate(int status)
{
    struct short_text fate = {""};
    if (WIFSIGNALED(status))
        text_append(fate.text, sizeof fate.text, "was killed by signal %d (%s)%s", WTERMSIG(status),
                    strsignal(WTERMSIG(status)), WCOREDUMP(status) ? ", and dumped core" : "");
    else
        text_append(fate.text, sizeof fate.text, "exited with status %d", WEXITSTATUS(status));
    return fate;
}
