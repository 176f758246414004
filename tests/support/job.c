/* The test's side of a job: starts the ranks, watches them, and reports.
 *
 * A rank execs the test program again, because a Criterion test has threads, and ThreadSanitizer
 * checks nothing in a bare fork of such a process. */
#include "tests/support/job.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/board.h"
#include "tests/support/port.h"

#define VARIABLES_MAX 512
#define GRACE_MS 300 /* after a rank fails, for the others to say what they saw */

static const struct {
    const char *name, *transports;
} networks[] = {
    {"shm", NULL},
    {"tcp", "tcp"},
    {"tcp over IPv6", "tcp"},
    {"shm and tcp", "shm,tcp"},
    {"verbs", "verbs"},
    {"shm and verbs", NULL},
};

struct process {
    pid_t pid; /* 0 if another node starts it */
    int stdout_fd, stderr_fd;
    bool ended;
    int code, status; /* as waitid gives them */
};

struct run {
    const struct job *job;
    struct board *board;
    int board_fd;
    char address[32];
    struct process processes[JOB_RANKS_MAX];
};

struct environment {
    char *variables[VARIABLES_MAX];
    int count;
};

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Replaces an earlier variable of the same name. */
__attribute__((format(printf, 2, 3))) static void put(struct environment *environment,
                                                      const char *format, ...)
{
    char *variable;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&variable, format, arguments);
    va_end(arguments);
    if (length < 0 || environment->count == VARIABLES_MAX - 1)
        abort();

    int index = 0;
    while (index < environment->count &&
           strncmp(environment->variables[index], variable, strcspn(variable, "=") + 1) != 0)
        index++;
    free(environment->variables[index]);
    environment->variables[index] = variable;
    environment->count += index == environment->count;
}

/* Neither Criterion's sandbox nor the user's own settings and launcher may reach a rank. */
static bool is_inherited(const char *variable)
{
    static const char *const hidden[] = {"BXFI_", "VERBENA_", "NCCL_",  "SLURM_",
                                         "OMPI_", "PMI",      "LOCAL_", "TORCHELASTIC_"};
    for (size_t i = 0; i < COUNT_OF(hidden); i++)
        if (starts_with(variable, hidden[i]))
            return starts_with(variable, "VERBENA_DEBUG=");
    return true;
}

static void put_settings(struct environment *environment, const char *settings, int rank)
{
    while (*(settings += strspn(settings, " "))) {
        char *setting;
        long only = strtol(settings, &setting, 10);
        bool for_all = setting == settings;
        setting += !for_all;
        int length = (int)strcspn(setting, " ");
        if (for_all || only == rank)
            put(environment, "%.*s", length, setting);
        settings = setting + length;
    }
}

static void describe_rank(const struct run *run, int rank, struct environment *environment)
{
    const struct board *board = run->board;
    for (char **variable = environ; *variable; variable++)
        if (is_inherited(*variable))
            put(environment, "%s", *variable);

    /* hwloc's plugins and Criterion take longer to load than most ranks take to run. */
    put(environment, "HWLOC_PLUGINS_PATH=/dev/null");
    const char *libraries = getenv("LD_LIBRARY_PATH");
    put(environment, "LD_LIBRARY_PATH=$ORIGIN/for-ranks%s%s", libraries ? ":" : "",
        libraries ? libraries : "");

    put(environment, BOARD_VARIABLE "=%d %d", run->board_fd, rank);
    put(environment, "RANK=%d", rank);
    put(environment, "WORLD_SIZE=%d", board->size);
    put(environment, "MASTER_ADDR=%s", run->address);
    put(environment, "MASTER_PORT=%d", board->port);
    /* Long enough for a loaded machine, and short enough to explain a hang before the deadline. */
    put(environment, "VERBENA_TIMEOUT_MS=60000");
    put(environment, "VERBENA_HEARTBEAT_TIMEOUT_MS=60000");

    const char *transports = networks[__builtin_ctz(board->network)].transports;
    if (transports)
        put(environment, "VERBENA_TRANSPORT=%s", transports);
    if (board->network & (ON_SHM_AND_TCP | ON_SHM_AND_VERBS) && !run->job->nodes)
        put(environment, "VERBENA_HOST_ID=%c", host_of(run->job, rank));
    if (run->job->settings)
        put_settings(environment, run->job->settings, rank);
}

static void start_rank(struct run *run, int rank)
{
    struct process *process = &run->processes[rank];
    struct environment environment = {0};
    describe_rank(run, rank, &environment);
    process->stdout_fd = memfd_create("stdout", MFD_CLOEXEC);
    process->stderr_fd = memfd_create("stderr", MFD_CLOEXEC);

    process->pid = fork();
    if (process->pid == 0) {
        /* In a group of its own, so that its children can be ended with it. */
        setpgid(0, 0);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(process->stdout_fd, STDOUT_FILENO);
        dup2(process->stderr_fd, STDERR_FILENO);
        execve("/proc/self/exe", (char *[]){"rank", NULL}, environment.variables);
        _exit(127);
    }
    cr_assert(process->pid > 0, "cannot fork rank %d", rank);
    setpgid(process->pid, process->pid);
    run->board->ranks[rank].pid = process->pid;
    for (int i = 0; i < environment.count; i++)
        free(environment.variables[i]);
}

static int reserve_port(struct run *run)
{
    text_copy(run->address, sizeof run->address,
              run->board->network == ON_TCP6 ? "::1" : "127.0.0.1");
    int fd = port_hold(run->address);
    struct address bound = socket_own_address(fd);
    run->board->port = address_port(&bound);
    return fd;
}

/* Nodes have their network to themselves. Each works out the same port, below the ephemeral ones,
 * and another for each run, so that a node that is ahead cannot join the last one. */
static void agree_on_port(struct run *run)
{
    static unsigned runs;
    unsigned hash = runs++;
    for (const char *letter = criterion_current_test->name; *letter; letter++)
        hash = hash * 31 + (unsigned char)*letter;
    run->board->port = (int)(10000 + hash % 20011);
    snprintf(run->address, sizeof run->address, "192.0.2.%d", run->job->nodes[0] - '0' + 1);
}

static bool has_failed(const struct run *run, int rank)
{
    const struct process *process = &run->processes[rank];
    if (!process->ended)
        return false;
    if (process->code == CLD_EXITED)
        return process->status != 0 || lseek(process->stdout_fd, 0, SEEK_END) > 0;
    return process->status != SIGKILL || !run->board->ranks[rank].doomed;
}

/* Leaves the ranks that end unreaped, so that their process groups' ids stay ours. */
static bool await_ranks(struct run *run)
{
    int64_t deadline = now_ms() + 1000 * (run->job->deadline_s ? run->job->deadline_s : 120);
    bool failed = false;
    sigset_t child_signal;
    sigemptyset(&child_signal);
    sigaddset(&child_signal, SIGCHLD);
    pthread_sigmask(SIG_BLOCK, &child_signal, NULL);

    int running;
    do {
        sigtimedwait(&child_signal, NULL, &(struct timespec){.tv_nsec = 20000000});
        running = 0;
        for (int rank = 0; rank < run->board->size; rank++) {
            struct process *process = &run->processes[rank];
            if (!process->pid || process->ended)
                continue;
            siginfo_t info = {0};
            waitid(P_PID, process->pid, &info, WEXITED | WNOHANG | WNOWAIT);
            run->board->ranks[rank].absent = process->ended = info.si_pid != 0;
            process->code = info.si_code;
            process->status = info.si_status;
            running += !process->ended;
            if (!failed && has_failed(run, rank)) {
                failed = true;
                deadline = now_ms() + GRACE_MS;
            }
        }
    } while (running && now_ms() < deadline);

    pthread_sigmask(SIG_UNBLOCK, &child_signal, NULL);
    return !failed && !running;
}

static void copy_output(FILE *report, const char *title, int fd)
{
    char text[8192];
    ssize_t length = pread(fd, text, sizeof text, 0);
    if (length > 0)
        fprintf(report, "%s%.*s", title, (int)length, text);
}

static void report_rank(const struct run *run, int rank, FILE *report)
{
    const struct process *process = &run->processes[rank];
    const struct board_rank *entry = &run->board->ranks[rank];
    fprintf(report, "-- rank %d ", rank);
    if (!process->ended)
        fprintf(report, "was still running");
    else if (process->code == CLD_EXITED)
        fprintf(report, "exited with %d", process->status);
    else
        fprintf(report, "died of SIG%s", sigabbrev_np(process->status));
    if (entry->site && (!process->ended || process->code != CLD_EXITED))
        fprintf(report, ", at or after %s %s", (const char *)address_of(entry->site),
                entry->context);
    fputc('\n', report);
    copy_output(report, "", process->stderr_fd);
    copy_output(report, "on stdout, which must stay empty: ", process->stdout_fd);
}

/* In one write, so that tests that run side by side do not mix their reports. */
static void report_run(const struct run *run)
{
    char *text;
    size_t length;
    FILE *report = open_memstream(&text, &length);
    fprintf(report, "== %s::%s\n", criterion_current_suite->name, criterion_current_test->name);
    for (int rank = 0; rank < run->board->size; rank++)
        if (run->processes[rank].pid)
            report_rank(run, rank, report);
    fclose(report);
    fputs(text, stderr);
    free(text);
}

static void end_ranks(struct run *run)
{
    for (int rank = 0; rank < run->board->size; rank++) {
        struct process *process = &run->processes[rank];
        if (!process->pid)
            continue;
        kill(-process->pid, SIGKILL);
        waitpid(process->pid, NULL, 0);
        close(process->stdout_fd);
        close(process->stderr_fd);
    }
}

static void run_once(const struct job *job, enum network network, int size)
{
    const char *node = getenv("NODE");
    cr_assert(size <= JOB_RANKS_MAX);
    cr_assert(!job->nodes || node, "this test spans nodes: start it with its folder's run script");

    struct run run = {.job = job, .board_fd = memfd_create("board", 0)};
    cr_assert(ftruncate(run.board_fd, sizeof *run.board) == 0);
    run.board = mmap(NULL, sizeof *run.board, PROT_READ | PROT_WRITE, MAP_SHARED, run.board_fd, 0);
    cr_assert(run.board != MAP_FAILED);
    run.board->job = place_of(job);
    run.board->network = network;
    run.board->size = size;

    int reservation = -1;
    if (job->nodes)
        agree_on_port(&run);
    else
        reservation = reserve_port(&run);
    for (int rank = 0; rank < size; rank++) {
        if (job->nodes && node && job->nodes[rank] != *node)
            run.board->ranks[rank].absent = true;
        else
            start_rank(&run, rank);
    }

    bool passed = await_ranks(&run);
    if (!passed)
        report_run(&run);
    end_ranks(&run);
    if (reservation >= 0)
        close(reservation);
    munmap(run.board, sizeof *run.board);
    close(run.board_fd);
    cr_assert(passed, "failed with %d ranks on %s", size, networks[__builtin_ctz(network)].name);
}

void job_run(const struct job *job)
{
    unsigned chosen = job->networks ? job->networks : ON_SHM;
    for (unsigned network = 1; network <= chosen; network <<= 1) {
        if (!(chosen & network))
            continue;
        for (int size = job->ranks; size == job->ranks || size <= job->up_to; size++)
            run_once(job, network, size);
    }
}
