#include "tools/run/keeper.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/heap.h"
#include "tools/command.h"
#include "tools/run/children.h"
#include "tools/run/slot.h"
#include "topo/topo.h"

#define SIGNAL_LAUNCHER_DIED SIGRTMIN

#define for_each_slot(each, keeper)                                                                \
    for (struct slot *each = (keeper)->slots; /* NOLINT: declares a name */                        \
         (each) < (keeper)->slots + (keeper)->job->ranks; (each)++)

/* A grace period, SIGTERM, another grace period, SIGKILL. */
struct countdown {
    int64_t deadline; /* NEVER unless it runs */
    bool terminated;
};

struct keeper {
    const struct job *job;
    struct slot *slots;
    int running;
    int exit_code;
    sigset_t sent; /* to the ranks: to die of one of these is no news */

    bool failed;                 /* beyond any restart */
    bool interrupted;            /* it has passed on a request to end */
    bool uses_rendezvous;        /* a process of this node has taken its page */
    const struct slot *finisher; /* the first whose process saw the job finish, and exited with 0 */
    const struct slot *culprit;  /* for whose failure all ranks are being ended, to start anew */

    struct countdown ending;    /* for every process */
    struct countdown dismissal; /* for those that a finished job has no use for */
};

sigset_t keeper_signals(void)
{
    static const int numbers[] = {SIGCHLD, SIGINT,  SIGTERM, SIGHUP,
                                  SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP};
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        sigaddset(&signals, numbers[i]);
    return signals;
}

/* As under nohup. The ranks have inherited that, so the signal asks nothing of them. */
static bool is_ignored(int number)
{
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

static void relay(struct keeper *keeper, int number)
{
    /* A request to stop goes to a rank's whole process group, as a terminal's would. The user
     * signals would kill helpers, such as data loaders, that expect none. */
    bool whole_group = number != SIGUSR1 && number != SIGUSR2;
    keeper->interrupted |=
        whole_group && number != SIGTSTP && number != SIGCONT && !is_ignored(number);
    sigaddset(&keeper->sent, number);
    for_each_slot (slot, keeper)
        if (slot->pid)
            kill(whole_group ? -slot->pid : slot->pid, number);
}

static void start_countdown(const struct keeper *keeper, struct countdown *countdown)
{
    if (countdown->deadline == NEVER)
        countdown->deadline = clock_after_ms(keeper->job->options.grace_ms);
}

/* The signal that is due now, or 0. */
static int count_down(const struct keeper *keeper, struct countdown *countdown)
{
    if (clock_now() < countdown->deadline)
        return 0;
    countdown->deadline = NEVER;
    if (countdown->terminated)
        return SIGKILL;
    countdown->terminated = true;
    start_countdown(keeper, countdown);
    return SIGTERM;
}

static void keep_first_code(struct keeper *keeper, int exit_code)
{
    if (!keeper->exit_code)
        keeper->exit_code = exit_code;
}

static void fail_job(struct keeper *keeper, int exit_code)
{
    keep_first_code(keeper, exit_code);
    keeper->failed = true;
    start_countdown(keeper, &keeper->ending);
}

static bool fill(struct keeper *keeper, struct slot *slot)
{
    int exit_code = slot_fill(slot, keeper->job);
    if (exit_code) {
        command_complain("%s", vb_last_error());
        fail_job(keeper, exit_code);
    }
    keeper->running += !exit_code;
    return !exit_code;
}

/* Whether its process still waits, or was dropped, though the job has finished. */
static bool is_surplus(const struct keeper *keeper, const struct slot *slot)
{
    enum member_fate fate = slot_fate(slot);
    return fate == FATE_UNNEEDED ||
           (keeper->finisher && fate != FATE_FINISHED && fate != FATE_LEFT &&
            !pages_share_generation(&slot->page, &keeper->finisher->page));
}

static void note_finish(struct keeper *keeper, const struct slot *finisher)
{
    keeper->finisher = finisher;
    start_countdown(keeper, &keeper->dismissal);
    /* A rank that failed after finalizing was replaced in case all would fail. They did not. */
    for_each_slot (slot, keeper)
        if (pages_share_generation(&slot->predecessor, &finisher->page) &&
            slot->predecessor.page->fate == FATE_FINISHED)
            keep_first_code(keeper, child_exit_code(slot->status));
}

static void restart(struct keeper *keeper, struct slot *slot)
{
    for_each_slot (other, keeper)
        keeper->uses_rendezvous |= slot_taken(other);
    slot->restarts = slot_next_restart(slot);
    command_complain("%s: restart %d of %" PRId64,
                     keeper->uses_rendezvous ? "replacing it" : "starting all ranks anew",
                     slot->restarts, keeper->job->options.settings->max_restarts);
    if (keeper->uses_rendezvous) {
        fill(keeper, slot);
    } else {
        keeper->culprit = slot;
        keeper->ending.deadline = clock_now();
    }
}

/* Whether a failure of its process calls for a restart, if one is left. */
static bool wants_restart(const struct keeper *keeper, const struct slot *slot)
{
    return keeper->job->options.settings->elastic && !keeper->failed && !keeper->interrupted &&
           !keeper->finisher && slot_fate(slot) != FATE_LEFT;
}

static void note_failure(struct keeper *keeper, struct slot *slot, pid_t pid)
{
    /* Later ranks mostly fail because of the first, and say so; but a signal leaves no word. */
    int status = slot->status;
    if (WIFSIGNALED(status) ? !sigismember(&keeper->sent, WTERMSIG(status))
                            : !keeper->failed && !keeper->culprit)
        command_complain("%s (pid %d) %s", slot_name(slot).text, pid, child_fate(status).text);
    if (keeper->culprit)
        return;

    int64_t max_restarts = MAX(keeper->job->options.settings->max_restarts, 0);
    if (slot_fate(slot) == FATE_LEFT) {
        keep_first_code(keeper, child_exit_code(status));
    } else if (!wants_restart(keeper, slot)) {
        fail_job(keeper, child_exit_code(status));
    } else if (slot_fate(slot) == FATE_STOPPED || slot_next_restart(slot) > max_restarts) {
        command_complain("the job has no restart left: max_restarts is %" PRId64, max_restarts);
        fail_job(keeper, child_exit_code(status));
    } else {
        kill(-pid, SIGKILL); /* its helpers, which may hold what the next process needs */
        restart(keeper, slot);
    }
}

static void note_end(struct keeper *keeper, struct slot *slot, int status)
{
    pid_t pid = slot->pid;
    slot->pid = 0;
    keeper->running--;
    if (!is_surplus(keeper, slot)) {
        slot->status = status;
        if (status)
            note_failure(keeper, slot, pid);
        else if (slot_fate(slot) == FATE_FINISHED && !keeper->finisher)
            note_finish(keeper, slot);
    }
    if (!keeper->running)
        start_countdown(keeper, &keeper->ending);
}

/* Takes one child that has ended, if there is one. It is reaped last, so that until then its id
 * cannot name a stranger's process group. */
static bool reap(struct keeper *keeper, idtype_t kind, pid_t pid)
{
    siginfo_t info = {0};
    if (waitid(kind, pid, &info, WEXITED | WNOHANG | WNOWAIT) || !info.si_pid)
        return false;
    for_each_slot (slot, keeper)
        if (slot->pid == info.si_pid)
            note_end(keeper, slot, child_wait_status(&info));
    waitpid(info.si_pid, NULL, 0);
    return true;
}

static void announce(const struct keeper *keeper, const char *signal_name)
{
    if (keeper->running)
        command_complain("sending %s to %d rank%s still running", signal_name, keeper->running,
                         keeper->running == 1 ? "" : "s");
    else
        command_complain("sending %s to processes that the ranks left behind", signal_name);
}

static void terminate(struct keeper *keeper)
{
    announce(keeper, "SIGTERM");
    sigaddset(&keeper->sent, SIGTERM);
    children_signal(SIGTERM, NO_SESSION);
    children_signal(SIGCONT, NO_SESSION); /* a stopped process could not act on it */
}

static void dismiss(const struct keeper *keeper, int number)
{
    for_each_slot (slot, keeper) {
        if (!slot->pid || !is_surplus(keeper, slot))
            continue;
        command_complain("the job has finished without pid %d: sending it %s", slot->pid,
                         number == SIGTERM ? "SIGTERM" : "SIGKILL");
        kill(-slot->pid, number);
        kill(-slot->pid, SIGCONT);
    }
}

/* Returns when no child is left, or when those that are must be killed. */
static void watch(struct keeper *keeper, const sigset_t *signals)
{
    while (children_exist()) {
        int number = count_down(keeper, &keeper->dismissal);
        if (number)
            dismiss(keeper, number);
        number = count_down(keeper, &keeper->ending);
        if (number == SIGTERM)
            terminate(keeper);
        if (number == SIGKILL) {
            announce(keeper, "SIGKILL");
            return;
        }

        siginfo_t info;
        int64_t deadline = MIN(keeper->ending.deadline, keeper->dismissal.deadline);
        struct timespec patience = clock_timespec(clock_ms_until(deadline) * MILLISECOND);
        number = sigtimedwait(signals, &info, &patience);
        if (getppid() != keeper->job->launcher) {
            keeper->interrupted = true;
            return;
        }
        if (number == SIGCHLD) {
            /* The one that raised the signal ended before any other that is ready. */
            reap(keeper, P_PID, info.si_pid);
            while (reap(keeper, P_ALL, 0))
                continue;
        } else if (number > 0 && number != SIGNAL_LAUNCHER_DIED) {
            relay(keeper, number);
        }
    }
}

/* From the start of all ranks to the end of their last process. Returns whether to go again. */
static bool run_round(struct keeper *keeper, const sigset_t *signals)
{
    int restarts = keeper->culprit ? keeper->culprit->restarts : 0;
    *keeper = (struct keeper){
        .job = keeper->job, .slots = keeper->slots, .ending = {NEVER}, .dismissal = {NEVER}};
    sigemptyset(&keeper->sent);
    for_each_slot (slot, keeper) {
        slot->local_rank = (int)(slot - keeper->slots);
        slot->restarts = restarts;
        if (!fill(keeper, slot))
            break;
    }
    if (!keeper->failed)
        watch(keeper, signals);
    children_kill(NO_SESSION);
    if (keeper->culprit && keeper->interrupted)
        keep_first_code(keeper, child_exit_code(keeper->culprit->status));
    return keeper->culprit && !keeper->interrupted;
}

int keeper_main(struct job *job)
{
    sigset_t signals;
    sigfillset(&signals);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    signals = keeper_signals();
    sigaddset(&signals, SIGCONT);
    sigaddset(&signals, SIGNAL_LAUNCHER_DIED);

    setsid();
    prctl(PR_SET_NAME, KEEPER_NAME); /* so that it outlives a kill of all "verbena" by name */
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, SIGNAL_LAUNCHER_DIED);
    if (getppid() != job->launcher)
        return EXIT_FAILURE;

    struct keeper keeper = {.job = job, .slots = heap_calloc(job->ranks, sizeof(struct slot))};
    if (keeper.slots && spawn_prepare(job) == VB_OK) {
        while (run_round(&keeper, &signals))
            continue;
        for_each_slot (slot, &keeper)
            slot_release(slot);
    } else {
        command_complain("%s", vb_last_error());
        keeper.exit_code = EXIT_FAILURE;
    }
    topo_destroy(job->cores);
    free(keeper.slots);
    return keeper.exit_code;
}
