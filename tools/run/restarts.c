#include "tools/run/restarts.h"

#include <inttypes.h>

#include "base/clock.h"
#include "tools/command.h"
#include "tools/run/children.h"
#include "tools/run/ending.h"

bool restarts_fill(struct keeper *keeper, struct slot *slot)
{
    int exit_code = slot_fill(slot, keeper->job);
    if (exit_code) {
        command_complain("%s", vb_last_error());
        ending_fail_job(keeper, exit_code);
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
    ending_start_countdown(keeper, &keeper->round.dismissal);
    /* A rank that failed after finalizing was replaced in case all would fail. They did not. */
    for_each_slot (slot, keeper)
        if (pages_share_generation(&slot->predecessor, &finisher->page) &&
            slot->predecessor.page->fate == FATE_FINISHED)
            keep_first_code(keeper, child_exit_code(slot->status));
}

void restarts_look_for_rendezvous(struct keeper *keeper)
{
    for_each_slot (slot, keeper)
        keeper->round.uses_rendezvous |= slot_taken(slot);
    if (!keeper->round.uses_rendezvous)
        return;
    meeting_end_round(&keeper->meeting, VERBENA__ROUND_END__KIND__RANKS_MEET, "");
    meeting_close(&keeper->meeting);
}

void restarts_start_all_anew(struct keeper *keeper, int restarts, int cause)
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
        restarts_fill(keeper, slot);
    } else {
        restarts_start_all_anew(keeper, slot->restarts, child_exit_code(slot->status));
        meeting_end_round(&keeper->meeting, VERBENA__ROUND_END__KIND__FAILURE,
                          "a rank has failed on another node");
    }
}

void restarts_give_up(struct keeper *keeper, int exit_code)
{
    /* With no limit set, vb_reform has none either, so the other nodes may well go on. */
    if (keeper->job->options.settings->max_restarts < 0)
        command_complain("this node gives up: it replaces no rank without --max-restarts");
    else
        command_complain("the job has no restart left: max_restarts is %" PRId64,
                         max_restarts(keeper));
    ending_fail_job(keeper, exit_code);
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

    restarts_look_for_rendezvous(keeper);
    /* A program that exits on any error has done so because it was made to leave. */
    if (slot->page.page && slot->page.page->notice >= NOTICE_LEAVE)
        keep_first_code(keeper, 128 + SIGTERM);
    if (slot_fate(slot) == FATE_LEFT) {
        keep_first_code(keeper, child_exit_code(status));
    } else if (!wants_restart(keeper, slot)) {
        ending_fail_job(keeper, child_exit_code(status));
    } else if (slot_fate(slot) == FATE_STOPPED || slot_next_restart(slot) > max_restarts(keeper)) {
        restarts_give_up(keeper, child_exit_code(status));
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
    ending_start_countdown(keeper, &keeper->round.ending);
    if (ending_awaits_change(&keeper->round))
        keeper->round.restarting = false;
    if (!keeper->round.restarting && !keeper->round.failed)
        meeting_end_round(&keeper->meeting, VERBENA__ROUND_END__KIND__FINISHED, "");
}

bool restarts_reap(struct keeper *keeper, idtype_t kind, pid_t pid)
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

void restarts_dismiss_surplus(const struct keeper *keeper, int number)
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
