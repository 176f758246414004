/* When the faults come, and how the job must recover from them. A run is *gentle* or *rough*.
 *
 * In a gentle run, each fault waits until the job has recovered from the last. A fault then says
 * whom it may cost, and whether it may cost a restart, and all else must survive it. In a rough
 * run, faults of any strength overlap, and the job must only stay safe, and go on afterwards if it
 * can. */
#include <string.h>

#include "tests/simulator/world.h"

#define RECOVERY_PATIENCE (120 * SECOND)
#define STEPS_TO_RECOVER 3
#define STEPS_TO_SETTLE 200

static struct {
    int steps;
    int64_t ambush; /* the next fault comes after this many more messages, if that is sooner */
    bool awaits_recovery, must_go_on;
    uint64_t job;        /* that must go on */
    int unsettled_steps; /* since the last fault ended */
    struct timer next, deadline;
} plan;

static void inject(struct timer *timer, int64_t now)
{
    world.faults_left--;
    timers_cancel(&world.timers, &plan.deadline);
    plan.awaits_recovery = false;
    faults_inject();
    plan.ambush = world.is_rough && world.faults_left && one_in(2) ? 1 + draw(80) : 0;
    if (world.is_rough && world.faults_left)
        after(plan.ambush ? 20 * SECOND : draw_delay(20 * SECOND), timer);
    plan_await_recovery();
}

/* Messages come in bursts, during a vote or a join. So this hits moments that a clock would miss.
 */
void plan_note_message(void)
{
    if (plan.ambush && !--plan.ambush)
        after(0, &plan.next);
    faults_note_message();
}

static void set_deadline(void)
{
    plan.must_go_on = promises_job_must_go_on();
    plan.job = plan.must_go_on ? promises_newest_generation()->job : 0;
    after(plan.must_go_on ? RECOVERY_PATIENCE + 3 * world.prepare_max : RECOVERY_PATIENCE / 4,
          &plan.deadline);
}

void plan_await_recovery(void)
{
    if (world.open_faults || (world.is_rough && world.faults_left))
        return;
    plan.awaits_recovery = true;
    plan.steps = plan.unsettled_steps = 0;
    set_deadline();
}

/* Every process that is to be a member is one, and no bad newcomer is left. */
static bool is_settled(void)
{
    int members = 0, waiting = 0;
    for (struct slot *slot = world.slots; slot < world.slots + world.slot_count; slot++) {
        const struct process *process = slot->process;
        bool is_in = process && promises_is_member(process);
        if (is_in ? process->wants_to_leave
                  : process && (process->has_run || process->membership.latest))
            return false;
        members += is_in;
        waiting += !is_in && (process || slot->is_replaced);
    }
    return !waiting || members == world.settings.max_ranks;
}

/* A bad newcomer, or a rank of a group that has been replaced, may wait out its join timeout. */
static bool has_stranded_process(void)
{
    uint64_t job = promises_newest_generation()->job;
    for_each_living(process)
    {
        const Verbena__Generation *latest = process->membership.latest;
        if (process->is_bad || (latest && latest->job != job))
            return true;
    }
    return false;
}

void plan_note_step(void)
{
    if (!plan.awaits_recovery)
        return;
    plan.must_go_on = false;
    if (!is_settled()) {
        plan.steps = 0;
        if (!has_stranded_process() && ++plan.unsettled_steps == STEPS_TO_SETTLE)
            fail_run("the job goes on, but does not take in a process that waits, or let one go");
    }
    if (++plan.steps < STEPS_TO_RECOVER)
        return;
    plan.awaits_recovery = false;
    timers_cancel(&world.timers, &plan.deadline);
    for_each_living(process) process->may_be_lost = !promises_is_member(process) && process->is_bad;
    if (world.faults_left)
        after(draw_delay(2 * SECOND), &plan.next);
    else if (world.outcome == UNDER_WAY)
        world.outcome = PASSED;
}

/* The job may have become able to go on since the faults ended, as when a replacement has brought
 * its predecessor's vote. It then gets its full time, and so does one that has not settled yet. */
static void on_deadline(struct timer *timer, int64_t now)
{
    const Verbena__Generation *newest = promises_newest_generation();
    bool is_starting = !newest && now < RECOVERY_PATIENCE / 4 + 2 * world.prepare_max;
    if (!newest && !is_starting && !world.is_rough)
        fail_run("the job does not start");
    else if (!is_starting && !promises_job_must_go_on())
        world.outcome = PASSED;
    else if (newest && plan.must_go_on && plan.job == newest->job)
        fail_run(
            "lost job: the faults are over and the survivors have a quorum, but they do not go on");
    else
        set_deadline();
}

void plan_start(void)
{
    memset(&plan, 0, sizeof plan);
    plan.next.expired = inject;
    plan.deadline.expired = on_deadline;
    world.is_rough = one_in(2);
    world.newcomers_firewall = draw(3);
    world.is_inbound = one_in(4);
    world.faults_left = 1 + (int)draw(world.is_rough ? 14 : 8);
    faults_start();
    tell(NULL, "%d %s faults", world.faults_left, world.is_rough ? "rough" : "gentle");
    if (one_in(8))
        world.resets_until = 3 * SECOND; /* while the ranks meet */
    if (world.is_rough)
        after(1 + draw(8 * SECOND), &plan.next);
    else
        plan_await_recovery();
}
