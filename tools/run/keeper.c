#include "tools/run/keeper.h"

#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/heap.h"
#include "bootstrap/addresses.h"
#include "tools/command.h"
#include "tools/run/children.h"
#include "tools/run/ending.h"
#include "tools/run/environment.h"
#include "tools/run/nodes.h"
#include "tools/run/restarts.h"
#include "topo/topo.h"

#define SIGNAL_LAUNCHER_DIED SIGRTMIN
#define LOG_FOLLOW_MS 50
#define NOTICE_LOOK_MS 10
#define HANG_CHECK_INTERVAL (250 * MILLISECOND)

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
            nodes_follow_meeting(keeper);
        /* The one that raised the signal ended before any other that is ready. */
        restarts_reap(keeper, P_PID, (pid_t)info.ssi_pid);
        while (restarts_reap(keeper, P_ALL, 0))
            continue;
    } else if ((int)info.ssi_signo != SIGNAL_LAUNCHER_DIED) {
        ending_relay(keeper, (int)info.ssi_signo);
    }
}

/* Returns when no child is left, or when those that are must be killed. */
static void watch(struct keeper *keeper)
{
    struct round *round = &keeper->round;
    while (children_exist() && !keeper->orphaned) {
        if (keeper->meeting.state == MEETING_ENDED)
            nodes_follow_meeting(keeper);
        int number = ending_count_down(keeper, &round->dismissal);
        if (number)
            restarts_dismiss_surplus(keeper, number);
        /* Ranks that are leaving get their time, even if others have failed. */
        bool withholds = ending_deliver_withheld_signals(keeper);
        number = withholds ? 0 : ending_count_down(keeper, &round->ending);
        if (number == SIGTERM)
            ending_terminate(keeper);
        if (number == SIGKILL) {
            ending_announce(keeper, "SIGKILL");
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
    if (keeper->meeting.loop && !nodes_await_place(keeper, restart_cause))
        return false;
    if (nodes_open_store(keeper) != VB_OK) {
        command_complain("%s", vb_last_error());
        ending_fail_job(keeper, EXIT_FAILURE);
        return false;
    }
    for_each_slot (slot, keeper) {
        slot->local_rank = (int)(slot - keeper->slots);
        slot->restarts = keeper->restarts;
        if (!restarts_fill(keeper, slot))
            break;
    }
    if (!round->failed)
        watch(keeper);
    children_kill(NO_SESSION);
    for_each_slot (slot, keeper)
        slot->pid = 0;
    nodes_close_store(keeper);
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
