#include "tools/run/ending.h"

#include "base/clock.h"
#include "tools/command.h"
#include "tools/run/children.h"
#include "tools/run/notice.h"

/* As under nohup. The ranks have inherited that, so the signal asks nothing of them. */
static bool is_ignored(int number)
{
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

void ending_start_countdown(const struct keeper *keeper, struct countdown *countdown)
{
    if (countdown->deadline == NEVER)
        countdown->deadline = clock_after_ms(keeper->job->options.grace_ms);
}

int ending_count_down(const struct keeper *keeper, struct countdown *countdown)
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

void ending_fail_job(struct keeper *keeper, int exit_code)
{
    keep_first_code(keeper, exit_code);
    keeper->round.failed = true;
    ending_start_countdown(keeper, &keeper->round.ending);
    meeting_end_round(&keeper->meeting, VERBENA__ROUND_END__KIND__FAILED,
                      "the job has failed on another node");
}

bool ending_awaits_change(const struct round *round)
{
    return round->restarting && !round->restart_cause && !round->ending.terminated &&
           !round->saw_failure;
}

/* The job's other nodes go on without this one. */
static void note_interruption(struct keeper *keeper, int number)
{
    int64_t shutdown_ms = keeper->job->options.shutdown_ms;
    keeper->interruption = number;
    if (ending_awaits_change(&keeper->round) && keeper->round.running) {
        keeper->round.restarting = false;
        keeper->round.ending.deadline = NEVER;
    }
    meeting_end_round(&keeper->meeting, VERBENA__ROUND_END__KIND__CHANGE, "a node leaves the job");
    meeting_close(&keeper->meeting);
    if (shutdown_ms >= 0 && !keeper->round.ending.terminated)
        keeper->round.ending = (struct countdown){clock_after_ms(shutdown_ms), .terminated = true};
}

bool ending_deliver_withheld_signals(struct keeper *keeper)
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

void ending_relay(struct keeper *keeper, int number)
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

void ending_announce(const struct keeper *keeper, const char *signal_name)
{
    if (keeper->round.running)
        command_complain("sending %s to %d rank%s still running", signal_name,
                         keeper->round.running, keeper->round.running == 1 ? "" : "s");
    else
        command_complain("sending %s to processes that the ranks left behind", signal_name);
}

void ending_terminate(struct keeper *keeper)
{
    ending_announce(keeper, "SIGTERM");
    sigaddset(&keeper->round.sent, SIGTERM);
    children_signal(SIGTERM, NO_SESSION);
    children_signal(SIGCONT, NO_SESSION); /* a stopped process could not act on it */
}
