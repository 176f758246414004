/* The program of every rank, together with what lib/session and lib/api do around the membership:
 *
 *     vb_init
 *     for (;;)
 *         if (compute, allreduce or vb_admit fails)
 *             vb_reform, and exit if that fails
 *
 * A step ends once all members of the generation have come to it and can reach each other. */
#include <string.h>

#include "base/message.h"
#include "tests/simulator/world.h"

#define COMPUTE_MAX (1500 * MILLISECOND)

static void on_phase_timer(struct timer *timer, int64_t now)
{
    container_of(timer, struct process, phase_timer)->is_due = true;
}

static void enter(struct process *process, enum phase phase, int64_t duration)
{
    if ((process->phase == REDUCING) != (phase == REDUCING))
        liveness_poll_note_wait(&process->membership.liveness_poll, phase == REDUCING, NULL);
    process->phase = phase;
    process->is_due = false;
    loop_set_timer(&process->loop, &process->phase_timer,
                   duration == NEVER ? NEVER : loop_now(&process->loop) + duration);
}

/* Each rank relays the numbers from 1 on to the next. */
static void on_relayed(void *owner, const Verbena__FromCoordinator *message)
{
    struct process *process = owner;
    uint64_t number;
    memcpy(&number, message->relay->data.data, sizeof number);
    if (number != ++process->relays_taken)
        fail_run("p%d gets a control message twice, or misses one", process->number);
}

static void compute(struct process *process)
{
    process->relays_sent++;
    control_relay(&process->control, (process->roster.rank + 1) % process->roster.size,
                  &process->relays_sent, sizeof process->relays_sent);
    enter(process, COMPUTING, 200 * MILLISECOND + draw_delay(COMPUTE_MAX));
}

static void ignore(void *owner)
{
}

static void exit_with(struct process *process, vb_status status, const char *problem)
{
    tell(process, "exits with %s: %s", vb_status_name(status), problem);
    promises_check_exit(process, status);
    process_exit(process);
}

void trainer_start(struct process *process)
{
    static const struct control_handler handler = {ignore, on_relayed};
    struct membership *membership = &process->membership;
    struct address own = host_address(process->host, 0);
    struct short_text address = address_host(&own), name = {""};
    text_append(name.text, sizeof name.text, "h%d, p%d", process->host->number, process->number);
    Verbena__MemberInfo info = VERBENA__MEMBER_INFO__INIT;
    info.host_name = name.text;
    info.address = address.text;
    info.pid = process->pid;
    info.host = process->host->number;
    info.transports = 1 << TRANSPORT_TCP;

    process->phase_timer.expired = on_phase_timer;
    control_init(&process->control, &process->loop, &process->roster, &process->settings, &handler,
                 process);
    *membership = (struct membership){.id = process->number + 1,
                                      .settings = &process->settings,
                                      .loop = &process->loop,
                                      .roster = &process->roster,
                                      .control = &process->control,
                                      .concluded = ignore};
    if (membership_init(membership) != VB_OK ||
        membership_introduce(membership, &(struct rendezvous_addresses){own, own},
                             message_copy(&info)) != VB_OK)
        fail_run("p%d cannot start: %s", process->number, vb_last_error());
    else
        membership_join(membership, worker_of(process));
}

/* ---- Changing generations ---- */

static void reform(struct process *process, bool after_failure)
{
    if (after_failure)
        tell(process, "re-forms: %s", process->control.cause);
    membership_reform(&process->membership, after_failure,
                      process->wants_to_leave && process->control.joined);
    enter(process, CHANGING, NEVER);
}

static void adopt(struct process *process)
{
    struct membership *membership = &process->membership;
    control_close(&process->control);
    vb_status status = membership_adopt(membership);
    if (status != VB_OK) {
        exit_with(process, status, vb_last_error());
        return;
    }
    control_join(&process->control);
    membership_open_generation(membership);
    process->round = process->relays_sent = process->relays_taken = 0;
    enter(process, PREPARING,
          process->defect == NEVER_READY ? 20 * SECOND : draw_delay(world.prepare_max));
}

static void finish_preparing(struct process *process)
{
    if (process->defect == DIES_WHILE_JOINING || process->defect == NEVER_READY) {
        process_kill(process);
        return;
    }
    control_ready(&process->control, process->defect == BAD_SETTING
                                         ? FAIL(VB_ERR_INVALID, "VERBENA_PROGRESS_CPU is 77")
                                         : VB_OK);
    enter(process, JOINING, NEVER);
}

static void finish_joining(struct process *process)
{
    const struct control *control = &process->control;
    if (control->joined)
        compute(process);
    else if (membership_may_retry(&process->membership, control->status))
        reform(process, true);
    else
        exit_with(process, control->status, control->cause);
}

/* ---- A step ---- */

static bool is_in_step_with(const struct process *one, const struct process *other)
{
    const Verbena__Generation *own = one->roster.generation, *theirs = other->roster.generation;
    return other->is_alive && !other->is_paused && other->phase == REDUCING &&
           other->control.state == CONTROL_RUNNING && other->round == one->round &&
           theirs->job == own->job && theirs->number == own->number;
}

static void try_step(struct process *process)
{
    const struct roster *roster = &process->roster;
    bool is_complete = true, changes = false;
    for (int rank = 0; rank < roster->size; rank++) {
        const struct process *peer = process_find(roster->members[rank]->id);
        if (!peer->is_alive && hosts_can_talk(process->host, peer->host) && one_in(2)) {
            control_report(&process->control, FAIL(VB_ERR_PEER, "the link to %s closed",
                                                   roster_name(roster, rank).text));
            return;
        }
        for (int other = 0; other < rank; other++)
            is_complete &=
                hosts_can_talk(peer->host, process_find(roster->members[other]->id)->host);
        is_complete &= is_in_step_with(process, peer);
        changes |=
            is_complete && (peer->wants_to_leave || membership_next_joiner(&peer->membership));
    }
    if (!is_complete)
        return;
    promises_check_step(roster->generation);
    for (int rank = 0; rank < roster->size; rank++) {
        struct process *peer = process_find(roster->members[rank]->id);
        peer->round++;
        if (changes) {
            control_leave(&peer->control);
            enter(peer, LEAVING, NEVER);
        } else {
            compute(peer);
        }
        process_wake(peer);
    }
    plan_note_step();
}

static void advance(struct process *process)
{
    const struct change *change = &process->membership.change;
    struct control *control = &process->control;
    switch (process->phase) {
    case CHANGING:
        if (change->outcome == VB_OK && process->membership.latest)
            adopt(process);
        else if (change->outcome != VB_OK && change->outcome != VB_PENDING)
            exit_with(process, change->outcome, change->problem);
        break;
    case PREPARING:
        if (process->is_due)
            finish_preparing(process);
        break;
    case JOINING:
        if (control->state != CONTROL_JOINING && control->state != CONTROL_FAILING)
            finish_joining(process);
        break;
    case COMPUTING:
        if (process->is_due)
            enter(process, REDUCING, world.settings.timeout_ms * MILLISECOND);
        break;
    case REDUCING:
        if (process->is_due)
            control_report(control, FAIL(VB_ERR_TIMEOUT, "the allreduce timed out"));
        if (control->state == CONTROL_RUNNING)
            try_step(process);
        if (control->state >= CONTROL_FAILING)
            enter(process, FAILING, NEVER);
        break;
    case LEAVING:
    case FAILING:
        if (control->state == CONTROL_LEFT) {
            error_set("the job's members changed");
            control_dissolve(control);
            reform(process, false);
        } else if (control->state == CONTROL_FAILED) {
            reform(process, true);
        }
        break;
    }
}

void trainer_run(struct process *process)
{
    enum phase before;
    do {
        before = process->phase;
        advance(process);
    } while (process->is_alive && process->phase != before);
}
