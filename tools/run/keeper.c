#include "tools/run/keeper.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/heap.h"
#include "bootstrap/addresses.h"
#include "tools/command.h"
#include "tools/run/agent_store.h"
#include "tools/run/children.h"
#include "tools/run/environment.h"
#include "tools/run/meeting.h"
#include "tools/run/notice.h"
#include "topo/topo.h"

#define SIGNAL_LAUNCHER_DIED SIGRTMIN
#define LOG_FOLLOW_MS 50
#define STORE_LINGER_MS 300000 /* as torchrun waits for the other nodes */
#define NOTICE_LOOK_MS 10
#define HANG_CHECK_INTERVAL (250 * MILLISECOND)

#define for_each_slot(each, keeper)                                                                \
    for (struct slot *each = (keeper)->slots; /* NOLINT: declares a name */                        \
         (each) < (keeper)->slots + (keeper)->job->ranks; (each)++)

/* A grace period, SIGTERM, another grace period, SIGKILL. */
struct countdown {
    int64_t deadline; /* NEVER unless it runs */
    bool terminated;
};

/* From the start of all ranks to the end of their last process. */
struct round {
    int running;
    sigset_t sent; /* to the ranks: to die of one of these is no news */

    bool saw_failure;            /* of any rank */
    bool failed;                 /* beyond any restart */
    bool restarting;             /* all ranks are being ended, to start anew */
    int restart_cause;           /* the exit code for which they are */
    bool uses_rendezvous;        /* a process of this node has taken its page */
    const struct slot *finisher; /* the first whose process saw the job finish, and exited with 0 */
    bool finished_elsewhere;     /* all ranks of another node have ended well */

    struct countdown ending;    /* for every process */
    struct countdown dismissal; /* for those that a finished job has no use for */
};

struct keeper {
    struct job *job;
    struct slot *slots;
    struct loop loop;
    struct watch signals;
    struct meeting meeting;    /* open only while the launchers choose the places */
    struct agent_store *store; /* on node 0; each round has a fresh one */
    struct round round;
    struct timer hang_timer;
    bool suspended; /* as by Ctrl-Z */
    int restarts;   /* the job's count, with which the next round starts */
    int exit_code;
    int interruption; /* the first request to end that it has passed on, or 0 */
    bool orphaned;    /* the launcher has died */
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

/* ---- Ending ---- */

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
    const struct launch_options *options = &keeper->job->options;
    countdown->terminated = true;
    countdown->deadline =
        clock_after_ms(options->shutdown_ms < 0 ? options->grace_ms : options->shutdown_ms);
    return SIGTERM;
}

static int64_t max_restarts(const struct keeper *keeper)
{
    return MAX(keeper->job->options.settings->max_restarts, 0);
}

static void keep_first_code(struct keeper *keeper, int exit_code)
{
    if (!keeper->exit_code)
        keeper->exit_code = exit_code;
}

static void fail_job(struct keeper *keeper, int exit_code)
{
    keep_first_code(keeper, exit_code);
    keeper->round.failed = true;
    start_countdown(keeper, &keeper->round.ending);
    meeting_end_round(&keeper->meeting, VERBENA__ROUND_END__KIND__FAILED,
                      "the job has failed on another node");
}

/* Whether its ranks are to start anew only because a node comes or goes, and still run unharmed. */
static bool awaits_change(const struct round *round)
{
    return round->restarting && !round->restart_cause && !round->ending.terminated &&
           !round->saw_failure;
}

/* The job's other nodes go on without this one. */
static void note_interruption(struct keeper *keeper, int number)
{
    int64_t shutdown_ms = keeper->job->options.shutdown_ms;
    keeper->interruption = number;
    if (awaits_change(&keeper->round) && keeper->round.running) {
        keeper->round.restarting = false;
        keeper->round.ending.deadline = NEVER;
    }
    meeting_end_round(&keeper->meeting, VERBENA__ROUND_END__KIND__CHANGE, "a node leaves the job");
    meeting_close(&keeper->meeting);
    if (shutdown_ms >= 0 && !keeper->round.ending.terminated)
        keeper->round.ending = (struct countdown){clock_after_ms(shutdown_ms), .terminated = true};
}

/* Returns whether any is still withheld. */
static bool deliver_withheld_signals(struct keeper *keeper)
{
    bool any = false;
    for_each_slot (slot, keeper) {
        if (!slot->pid || !slot->sigterm_due)
            continue;
        if (!notice_has_run_out(slot)) {
            any = true;
            continue;
        }
        kill(-slot->pid, SIGTERM);
        /* It has had no time yet to act on the signal. */
        int64_t soonest = clock_after_ms(keeper->job->options.grace_ms);
        keeper->round.ending.deadline = MAX(keeper->round.ending.deadline, soonest);
    }
    return any;
}

static void relay(struct keeper *keeper, int number)
{
    /* A request to stop goes to a rank's whole process group, as a terminal's would. The user
     * signals would kill helpers, such as data loaders, that expect none. */
    bool whole_group = number != SIGUSR1 && number != SIGUSR2;
    if (whole_group && number != SIGTSTP && number != SIGCONT && !is_ignored(number) &&
        !keeper->interruption)
        note_interruption(keeper, number);
    if (number == SIGTSTP || number == SIGCONT)
        keeper->suspended = number == SIGTSTP;
    sigaddset(&keeper->round.sent, number);
    for_each_slot (slot, keeper)
        if (slot->pid && (number != SIGTERM || is_ignored(number) ||
                          !notice_give(slot, keeper->slots, keeper->job)))
            kill(whole_group ? -slot->pid : slot->pid, number);
}

/* ---- Ranks that end ---- */

static bool fill(struct keeper *keeper, struct slot *slot)
{
    int exit_code = slot_fill(slot, keeper->job);
    if (exit_code) {
        command_complain("%s", vb_last_error());
        fail_job(keeper, exit_code);
    }
    keeper->round.running += !exit_code;
    return !exit_code;
}

/* Whether its process still waits, or was dropped, though the job has finished. */
static bool is_surplus(const struct keeper *keeper, const struct slot *slot)
{
    enum member_fate fate = slot_fate(slot);
    return fate == FATE_UNNEEDED ||
           (keeper->round.finisher && fate != FATE_FINISHED && fate != FATE_LEFT &&
            !pages_share_generation(&slot->page, &keeper->round.finisher->page));
}

static void note_finish(struct keeper *keeper, const struct slot *finisher)
{
    keeper->round.finisher = finisher;
    start_countdown(keeper, &keeper->round.dismissal);
    /* A rank that failed after finalizing was replaced in case all would fail. They did not. */
    for_each_slot (slot, keeper)
        if (pages_share_generation(&slot->predecessor, &finisher->page) &&
            slot->predecessor.page->fate == FATE_FINISHED)
            keep_first_code(keeper, child_exit_code(slot->status));
}

/* Ranks that form an elastic group replace each other one by one, and need no meeting. */
static void look_for_rendezvous(struct keeper *keeper)
{
    for_each_slot (slot, keeper)
        keeper->round.uses_rendezvous |= slot_taken(slot);
    if (!keeper->round.uses_rendezvous)
        return;
    meeting_end_round(&keeper->meeting, VERBENA__ROUND_END__KIND__RANKS_MEET, "");
    meeting_close(&keeper->meeting);
}

static void restart_all(struct keeper *keeper, int restarts, int cause)
{
    keeper->restarts = restarts;
    keeper->round.restarting = true;
    keeper->round.restart_cause = cause;
    keeper->round.ending.deadline = clock_now();
}

static void restart(struct keeper *keeper, struct slot *slot)
{
    slot->restarts = slot_next_restart(slot);
    command_complain("%s: restart %d of %" PRId64,
                     keeper->round.uses_rendezvous ? "replacing it" : "starting all ranks anew",
                     slot->restarts, keeper->job->options.settings->max_restarts);
    if (keeper->round.uses_rendezvous) {
        fill(keeper, slot);
    } else {
        restart_all(keeper, slot->restarts, child_exit_code(slot->status));
        meeting_end_round(&keeper->meeting, VERBENA__ROUND_END__KIND__FAILURE,
                          "a rank has failed on another node");
    }
}

static void fail_for_restarts(struct keeper *keeper, int exit_code)
{
    command_complain("the job has no restart left: max_restarts is %" PRId64, max_restarts(keeper));
    fail_job(keeper, exit_code);
}

/* Whether a failure of its process calls for a restart, if one is left. */
static bool wants_restart(const struct keeper *keeper, const struct slot *slot)
{
    return keeper->job->options.settings->elastic && !keeper->round.failed &&
           !keeper->interruption && !keeper->round.finisher && !keeper->round.finished_elsewhere &&
           slot_fate(slot) != FATE_LEFT;
}

static void note_failure(struct keeper *keeper, struct slot *slot, pid_t pid)
{
    /* Later ranks mostly fail because of the first, and say so; but a signal leaves no word. */
    int status = slot->status;
    keeper->round.saw_failure = true;
    if (WIFSIGNALED(status) ? !sigismember(&keeper->round.sent, WTERMSIG(status))
                            : !keeper->round.failed && !keeper->round.restarting)
        command_complain("%s (pid %d) %s", slot_name(slot).text, pid, child_fate(status).text);
    if (keeper->round.restarting)
        return;

    look_for_rendezvous(keeper);
    /* A program that exits on any error has done so because it was made to leave. */
    if (slot->page.page && slot->page.page->notice >= NOTICE_LEAVE)
        keep_first_code(keeper, 128 + SIGTERM);
    if (slot_fate(slot) == FATE_LEFT) {
        keep_first_code(keeper, child_exit_code(status));
    } else if (!wants_restart(keeper, slot)) {
        fail_job(keeper, child_exit_code(status));
    } else if (slot_fate(slot) == FATE_STOPPED || slot_next_restart(slot) > max_restarts(keeper)) {
        fail_for_restarts(keeper, child_exit_code(status));
    } else {
        kill(-pid, SIGKILL); /* its helpers, which may hold what the next process needs */
        restart(keeper, slot);
    }
}

static void note_end(struct keeper *keeper, struct slot *slot, int status)
{
    pid_t pid = slot->pid;
    slot->pid = 0;
    keeper->round.running--;
    rank_log_follow(&slot->log, &keeper->job->logs);
    if (!is_surplus(keeper, slot)) {
        slot->status = status;
        if (status)
            note_failure(keeper, slot, pid);
        else if (slot_fate(slot) == FATE_FINISHED && !keeper->round.finisher)
            note_finish(keeper, slot);
    }
    if (keeper->round.running)
        return;
    start_countdown(keeper, &keeper->round.ending);
    if (awaits_change(&keeper->round))
        keeper->round.restarting = false;
    if (!keeper->round.restarting && !keeper->round.failed)
        meeting_end_round(&keeper->meeting, VERBENA__ROUND_END__KIND__FINISHED, "");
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
    if (keeper->round.running)
        command_complain("sending %s to %d rank%s still running", signal_name,
                         keeper->round.running, keeper->round.running == 1 ? "" : "s");
    else
        command_complain("sending %s to processes that the ranks left behind", signal_name);
}

static void terminate(struct keeper *keeper)
{
    announce(keeper, "SIGTERM");
    sigaddset(&keeper->round.sent, SIGTERM);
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

/* ---- Ranks that hang ---- */

static void check_for_hang(struct keeper *keeper, struct slot *slot, int64_t elapsed)
{
    struct witness witnesses[WATCHDOG_CALLS_MAX];
    int count = slot_list_witnesses(slot, keeper->slots, keeper->job->ranks, witnesses);
    struct watchdog_context context = {&keeper->loop, keeper->job->token, witnesses, count};
    if (!watchdog_check(&slot->watchdog, slot->page.page, elapsed, &context))
        return;
    command_complain("%s (pid %d) has hung, and the other ranks have given it up: killing it",
                     slot_name(slot).text, slot->pid);
    watchdog_reset(&slot->watchdog);
    kill(-slot->pid, SIGKILL);
}

/* Each call counts for one interval, however late it is: the keeper may have been paused too. */
static void on_hang_timer(struct timer *timer, int64_t now)
{
    struct keeper *keeper = container_of(timer, struct keeper, hang_timer);
    for_each_slot (slot, keeper) {
        if (slot->pid && slot_taken(slot) && !keeper->suspended && !keeper->interruption)
            check_for_hang(keeper, slot, HANG_CHECK_INTERVAL);
        else
            watchdog_reset(&slot->watchdog);
    }
    loop_set_timer(&keeper->loop, timer, now + HANG_CHECK_INTERVAL);
}

/* ---- Other nodes ---- */

/* After the meeting has ended this node's round. */
static void follow_meeting(struct keeper *keeper)
{
    struct meeting *meeting = &keeper->meeting;
    struct round *round = &keeper->round;
    look_for_rendezvous(keeper);
    if (meeting->state != MEETING_ENDED || round->restarting || round->failed)
        return;
    meeting->state = MEETING_NONE;
    if (meeting->reason[0])
        command_complain("%s", meeting->reason);
    switch (meeting->end) {
    case VERBENA__ROUND_END__KIND__FAILURE:
        if (keeper->restarts >= max_restarts(keeper)) {
            fail_for_restarts(keeper, EXIT_FAILURE);
            break;
        }
        restart_all(keeper, keeper->restarts + 1, EXIT_FAILURE);
        command_complain("starting all ranks anew: restart %d of %" PRId64, keeper->restarts,
                         max_restarts(keeper));
        break;
    case VERBENA__ROUND_END__KIND__CHANGE:
        /* Not at once: if the whole job is told to end, this node hears of it soon. */
        round->restarting = true;
        start_countdown(keeper, &round->ending);
        command_complain("starting all ranks anew, which counts as no restart");
        break;
    case VERBENA__ROUND_END__KIND__FAILED:
        meeting_close(meeting);
        fail_job(keeper, EXIT_FAILURE);
        break;
    case VERBENA__ROUND_END__KIND__FINISHED:
        round->finished_elsewhere = true;
        meeting_close(meeting);
        break;
    default:
        meeting_close(meeting);
    }
}

/* Returns whether the ranks are to start. */
static bool await_place(struct keeper *keeper, int restart_cause)
{
    struct meeting *meeting = &keeper->meeting;
    meeting_arrive(meeting, keeper->restarts);
    while (meeting->state == MEETING_WAITING && !keeper->orphaned)
        loop_run(&keeper->loop, NEVER, NULL);
    if (keeper->interruption || keeper->orphaned) {
        keep_first_code(keeper, 128 + keeper->interruption);
        return false;
    }
    if (meeting->state == MEETING_PLACED) {
        keeper->job->place = meeting->place;
        keeper->restarts = meeting->restarts;
        return true;
    }
    if (meeting->end == VERBENA__ROUND_END__KIND__RANKS_MEET) {
        if (!keeper->job->place.nodes)
            command_complain(
                "an elastic Verbena group has the endpoint, so this node's ranks start "
                "with no RANK; if that is another job, give each a port of its own");
        return true;
    }
    bool failed = meeting->end != VERBENA__ROUND_END__KIND__FINISHED;
    command_complain("%s", failed ? meeting->reason : "the job has finished without this node");
    keep_first_code(keeper, restart_cause ?: failed);
    return false;
}

/* ---- PyTorch's store ---- */

/* Only this node's own ranks show that the job needs the port. Other nodes' ranks call again. */
static bool ranks_need_port(void *owner)
{
    struct keeper *keeper = owner;
    for_each_slot (slot, keeper)
        if (slot_taken(slot))
            return !keeper->job->options.meets;
    return false;
}

static vb_status open_store(struct keeper *keeper)
{
    const struct job *job = keeper->job;
    if (!job->options.serves_store || !job->place.master.port || job->place.node_rank)
        return VB_OK;
    /* On loopback or on all interfaces, as if the master were the job's endpoint. */
    struct settings as_endpoint = *job->options.settings;
    if (!job->options.meets)
        endpoint_format(&job->place.master, as_endpoint.endpoints, sizeof as_endpoint.endpoints);
    struct address address = addresses_for_server(&as_endpoint);
    address_set_port(&address, job->place.master.port);
    vb_status status =
        agent_store_open(&keeper->loop, &address, ranks_need_port, keeper, &keeper->store);
    /* Any of Verbena's ranks on the endpoint's host may take its port, an earlier node's too. */
    if (status != VB_OK && errno == EADDRINUSE && !job->options.meets && job->place.nodes > 1) {
        command_complain("going on without PyTorch's store: %s; unless a rank of this job has that "
                         "port, choose another --master-port",
                         vb_last_error());
        return VB_OK;
    }
    return WITHIN(status, "cannot start PyTorch's store; choose another --master-port");
}

/* Other nodes' ranks may still need it after this node's have ended well. */
static void close_store(struct keeper *keeper)
{
    int64_t deadline = clock_after_ms(STORE_LINGER_MS);
    while (agent_store_has_clients(keeper->store) && !keeper->exit_code &&
           !keeper->round.restarting && !keeper->interruption && !keeper->orphaned &&
           clock_now() < deadline)
        loop_run(&keeper->loop, deadline, NULL);
    agent_store_close(&keeper->store);
}

/* ---- Watching ---- */

static void on_signal(struct watch *watch, uint32_t events)
{
    struct keeper *keeper = container_of(watch, struct keeper, signals);
    struct signalfd_siginfo info;
    if (read(watch->fd, &info, sizeof info) != sizeof info)
        return;
    keeper->orphaned = getppid() != keeper->job->launcher;
    if (keeper->orphaned)
        return;
    if (info.ssi_signo == SIGCHLD) {
        /* A rank may have failed because of what another node has just told. */
        if (keeper->meeting.state == MEETING_ENDED)
            follow_meeting(keeper);
        /* The one that raised the signal ended before any other that is ready. */
        reap(keeper, P_PID, (pid_t)info.ssi_pid);
        while (reap(keeper, P_ALL, 0))
            continue;
    } else if ((int)info.ssi_signo != SIGNAL_LAUNCHER_DIED) {
        relay(keeper, (int)info.ssi_signo);
    }
}

/* Returns when no child is left, or when those that are must be killed. */
static void watch(struct keeper *keeper)
{
    struct round *round = &keeper->round;
    while (children_exist() && !keeper->orphaned) {
        if (keeper->meeting.state == MEETING_ENDED)
            follow_meeting(keeper);
        int number = count_down(keeper, &round->dismissal);
        if (number)
            dismiss(keeper, number);
        /* Ranks that are leaving get their time, even if others have failed. */
        bool withholds = deliver_withheld_signals(keeper);
        number = withholds ? 0 : count_down(keeper, &round->ending);
        if (number == SIGTERM)
            terminate(keeper);
        if (number == SIGKILL) {
            announce(keeper, "SIGKILL");
            if (round->running && !round->restarting)
                keep_first_code(keeper, 128 + SIGKILL);
            return;
        }
        int64_t deadline = MIN(withholds ? clock_after_ms(NOTICE_LOOK_MS) : round->ending.deadline,
                               round->dismissal.deadline);
        if (keeper->job->options.logs.tee)
            deadline = MIN(deadline, clock_after_ms(LOG_FOLLOW_MS));
        loop_run(&keeper->loop, deadline, NULL);
        for_each_slot (slot, keeper)
            rank_log_follow(&slot->log, &keeper->job->logs);
    }
}

/* Returns whether to go again. */
static bool run_round(struct keeper *keeper)
{
    struct round *round = &keeper->round;
    int restart_cause = round->restart_cause;
    *round = (struct round){.ending = {NEVER}, .dismissal = {NEVER}};
    sigemptyset(&round->sent);
    if (keeper->meeting.loop && !await_place(keeper, restart_cause))
        return false;
    if (open_store(keeper) != VB_OK) {
        command_complain("%s", vb_last_error());
        fail_job(keeper, EXIT_FAILURE);
        return false;
    }
    for_each_slot (slot, keeper) {
        slot->local_rank = (int)(slot - keeper->slots);
        slot->restarts = keeper->restarts;
        if (!fill(keeper, slot))
            break;
    }
    if (!round->failed)
        watch(keeper);
    children_kill(NO_SESSION);
    for_each_slot (slot, keeper)
        slot->pid = 0;
    close_store(keeper);
    if (round->restarting && keeper->interruption)
        keep_first_code(keeper, round->restart_cause ?: 128 + keeper->interruption);
    return round->restarting && !keeper->interruption && !keeper->orphaned;
}

static vb_status prepare(struct keeper *keeper, const sigset_t *signals)
{
    struct job *job = keeper->job;
    TRY(loop_open(&keeper->loop));
    keeper->signals = (struct watch){signalfd(-1, signals, SFD_CLOEXEC | SFD_NONBLOCK), on_signal};
    if (keeper->signals.fd < 0)
        return FAIL(VB_ERR_SYSTEM, "cannot watch for signals: %m");
    TRY(loop_add(&keeper->loop, &keeper->signals, EPOLLIN));
    TRY(spawn_prepare(job));
    /* With no limit on restarts, the launcher replaces nothing, and a kill would fail the node. */
    keeper->hang_timer.expired = on_hang_timer;
    if (job->options.settings->elastic && job->options.settings->max_restarts >= 0)
        loop_set_timer(&keeper->loop, &keeper->hang_timer, 0);
    if (!job->options.meets)
        return VB_OK;
    int master_port;
    TRY(environment_reserve_open_port(job->options.settings, &master_port));
    meeting_open(&keeper->meeting, job->options.settings, &keeper->loop, master_port);
    return VB_OK;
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
    if (keeper.slots && prepare(&keeper, &signals) == VB_OK) {
        while (run_round(&keeper))
            continue;
        for_each_slot (slot, &keeper)
            slot_release(slot, job);
    } else {
        command_complain("%s", vb_last_error());
        keeper.exit_code = EXIT_FAILURE;
    }
    meeting_close(&keeper.meeting);
    logs_close(&job->logs);
    topo_destroy(job->cores);
    free(keeper.slots);
    return keeper.exit_code;
}
