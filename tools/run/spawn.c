#include "tools/run/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "tools/command.h"
#include "tools/run/environment.h"
#include "tools/run/template.h"
#include "topo/topo.h"

#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

/* What a child that cannot become a rank writes to its parent. It fits one atomic write. */
struct refusal {
    int exit_code;
    char reason[ERROR_TEXT_MAX];
};

vb_status spawn_prepare(struct job *job)
{
    getrlimit(RLIMIT_NOFILE, &job->descriptors);
    command_raise_descriptor_limit();
    TRY(environment_export_job(job));
    TRY(logs_open(&job->logs, &job->options.logs, environment_job_name()));
    if (job->logs.folder && !job->options.logs.folder)
        command_complain("the ranks' logs are in %s", job->logs.folder);
    if (!job->options.unbound)
        TRY(topo_load_cpus(&job->cores));
    if (job->cores && topo_summarize(job->cores).own_cores < job->ranks) {
        topo_destroy(job->cores);
        job->cores = NULL;
    }
    return VB_OK;
}

/* In the child's own copy of the arguments. */
static vb_status fill_arguments(char **argv, int rank)
{
    struct short_text digits = {""};
    text_append(digits.text, sizeof digits.text, "%d", rank);
    const struct template_value values[] = {{"local_rank", digits.text}, {NULL}};
    for (char **word = argv + 1; *word; word++)
        if (!(*word = template_fill(*word, values)))
            return FAIL(VB_ERR_NOMEM, "cannot start rank %d: %m", rank);
    return VB_OK;
}

static vb_status prepare_rank(const struct job *job, int rank, const struct rank_log *log)
{
    struct topo *cores = job->cores;
    if (job->options.like_torchrun)
        TRY(fill_arguments((char **)job->argv, rank));
    else if (rank > 0 && !freopen("/dev/null", "r", stdin))
        return FAIL(VB_ERR_SYSTEM, "cannot open /dev/null: %m");
    for (int stream = 0; stream < STREAMS; stream++)
        if (log->fds[stream] >= 0 && dup2(log->fds[stream], STDOUT_FILENO + stream) < 0)
            return FAIL(VB_ERR_SYSTEM, "cannot redirect rank %d: %m", rank);
    if (!cores)
        return VB_OK;
    topo_take_share(cores, rank, job->ranks);
    if (topo_bind(cores) != VB_OK)
        return FAIL(VB_ERR_SYSTEM, "rank %d %s; try --no-bind", rank, vb_last_error());
    return VB_OK;
}

/* Returns only on failure, with an exit status. */
static int become_rank(const struct job *job, int rank, const struct rank_log *log, pid_t parent)
{
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        return FAIL(EXIT_FAILURE, "the job ended before rank %d started", rank);
    if (prepare_rank(job, rank, log) != VB_OK)
        return EXIT_FAILURE;
    setrlimit(RLIMIT_NOFILE, &job->descriptors);
    sigprocmask(SIG_SETMASK, &job->signal_mask, NULL);
    const char *program = job->argv[0];
    execvp(program, job->argv);
    if (errno != ENOENT)
        return FAIL(EXIT_CANNOT_RUN, "cannot run %s: %m", program);
    if (!strchr(program, '/') && access(program, F_OK) == 0)
        return FAIL(EXIT_NOT_FOUND,
                    "cannot run %s: it is not in PATH; write ./%s for the one in this folder",
                    program, program);
    return FAIL(EXIT_NOT_FOUND, "cannot run %s: %s", program, strerror(ENOENT));
}

int spawn_rank(const struct job *job, int rank, const struct rank_log *log, pid_t *pid)
{
    int report[2];
    if (pipe2(report, O_CLOEXEC))
        return FAIL(EXIT_FAILURE, "cannot start rank %d: %m", rank);
    struct refusal refusal = {0};
    pid_t parent = getpid(), child = fork();
    if (child == 0) {
        refusal.exit_code = become_rank(job, rank, log, parent);
        text_copy(refusal.reason, sizeof refusal.reason, vb_last_error());
        _exit(write(report[1], &refusal, sizeof refusal) < 0 ? EXIT_FAILURE : refusal.exit_code);
    }
    close(report[1]);
    if (child < 0)
        refusal.exit_code = FAIL(EXIT_FAILURE, "cannot start rank %d: %m", rank);
    else if (read(report[0], &refusal, sizeof refusal) > 0) /* exec closes it unwritten */
        error_set("%s", refusal.reason);
    else
        *pid = child;
    close(report[0]);
    return refusal.exit_code;
}
