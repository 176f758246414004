#include "coll/runner.h"

#include "coll/step_queue.h"
#include "coll/step_segment.h"
#include "coll/step_tasks.h"

/* On a NIC, receives are posted for a window on the wire, a window whose clear-to-send is on its
 * way, and a few steps that wait for the executor or run on it. */
#define NIC_WINDOWS_AHEAD 2
#define NIC_STEPS_BEYOND_WINDOWS 4

_Static_assert(STEP_BUFFERED_BYTES <= TRANSPORT_EAGER_BYTES, "the transports keep the steps' rule");

/* ---- Step statistics ---- */

static inline void note_posted(const struct runner *runner, struct step_message *message)
{
    if (unlikely(runner->timing) && runner->timing->transfers)
        message->posted = ticks_now();
}

static void record_message(struct runner *runner, const struct step_message *message, bool sends)
{
    recording_add_transfer(&runner->engine->recording, runner->group, runner->timing, message->peer,
                           message->request.bytes, sends, message->posted);
}

void runner_record_times(struct runner *runner, vb_work *work)
{
    runner->timing = timing_is_on(&work->timing) ? &work->timing : NULL;
    if (unlikely(runner->timing) && !work->timing.started)
        timing_start(&work->timing, runner->group->history.sequence);
}

/* ---- Retiring steps ---- */

static inline void recycle(struct runner *runner, struct active_step *step)
{
    if (unlikely(step->staged))
        step_tasks_free_scratch(runner, step);
    if (unlikely(step->segment))
        step_segment_release(step);
    list_remove(&step->node);
    list_prepend(&runner->spares, &step->node);
}

static inline bool retire_send_if_done(struct runner *runner, struct active_step *send)
{
    const struct step_message *message = &send->messages[0];
    if (!message->request.done)
        return false;
    if (unlikely(message->request.mismatched)) {
        diagnosis_mismatch(&runner->diagnosis, message->peer);
        return false;
    }
    if (unlikely(runner->timing)) {
        timing_resume(runner->timing, false);
        record_message(runner, message, true);
    }
    recycle(runner, send);
    return true;
}

/* Its tasks are done, so the peers can have their messages back. */
static inline void retire_executed(struct runner *runner, struct active_step *step)
{
    if (unlikely(runner->timing)) {
        for_each_bit (i, step->message_mask)
            record_message(runner, &step->messages[i], false);
        runner->timing->busy_until = ticks_now();
    }
    if (step->stores && step->count)
        store_choice_learn(step->stores, &step->task);
    for_each_bit (i, step->message_mask) {
        struct step_message *message = &step->messages[i];
        runner->posted_bytes -= message->request.bytes;
        message->channel->ops->release(message->channel, &message->request);
    }
    recycle(runner, step);
}

/* Tasks finish in any order, but a channel's receives must be released in theirs. */
static bool advance_executing(struct runner *runner)
{
    bool moved = false;
    list_for_each (step, &runner->executing, struct active_step, node) {
        if (step_tasks_continue(runner, step) && runner->executing.next == &step->node) {
            runner->executing_count--;
            retire_executed(runner, step);
            moved = true;
        }
    }
    return moved;
}

/* ---- Which slices are held ---- */

static inline bool step_touches(const struct active_step *step, const struct extent *extent)
{
    for (int i = 0; i < step->inputs; i++)
        if (extents_overlap(&step->from[i], extent))
            return true;
    return extents_overlap(&step->to, extent);
}

static inline bool may_write(struct runner *runner, const struct extent *extent)
{
    list_for_each (step, &runner->executing, struct active_step, node)
        if (step_touches(step, extent))
            return false;
    list_for_each (send, &runner->sending, struct active_step, node)
        if (!retire_send_if_done(runner, send) && extents_overlap(&send->from[0], extent))
            return false;
    return true;
}

static inline bool inputs_are_written(struct runner *runner, const struct active_step *step)
{
    list_for_each (earlier, &runner->executing, struct active_step, node)
        for (int i = 0; i < step->inputs; i++)
            if (extents_overlap(&earlier->to, &step->from[i]))
                return false;
    return true;
}

/* ---- Posting receives ---- */

/* Whether a message may land in the step's destination from now on. */
static bool destination_is_free(struct runner *runner, const struct active_step *step)
{
    for (struct list *node = runner->queued.next; node != &step->node; node = node->next)
        if (step_touches(step_at(node), &step->to))
            return false;
    return may_write(runner, &step->to);
}

static inline bool has_channel(struct runner *runner, struct step_message *message)
{
    if (unlikely(!message->channel))
        message->channel = runner_channel(runner, message->peer);
    return message->channel != NULL;
}

static inline bool may_land_in_place(const struct active_step *step)
{
    struct channel *channel = step->messages[0].channel;
    return step->kind == STEP_RECV && channel->writes_buffer &&
           step->to.bytes > STEP_BUFFERED_BYTES && !step->staged &&
           (likely(step->to.memory != MEMORY_DEVICE) ||
            channel_route(channel, step->to.at, step->to.bytes) == ROUTE_IN_PLACE);
}

static inline void widen_for_step(struct runner *runner, size_t step_bytes)
{
    size_t bytes =
        NIC_WINDOWS_AHEAD * runner->plan.window_bytes + NIC_STEPS_BEYOND_WINDOWS * step_bytes;
    runner->posted_bytes_max = MAX(runner->posted_bytes_max, bytes);
}

static inline bool post_receives(struct runner *runner)
{
    struct active_step *step = step_at(runner->unposted);
    for_each_bit (i, step->message_mask)
        if (!has_channel(runner, &step->messages[i]))
            return false;
    if (step->message_mask &&
        !step_segment_is_ready(runner, step, runner->queued.next == &step->node))
        return false;
    if (may_land_in_place(step)) {
        if (!destination_is_free(runner, step))
            return false;
        request_set_buffer(&step->messages[0].request, extent_ref(&step->to));
    }
    size_t posted_before = runner->posted_bytes;
    for_each_bit (i, step->message_mask) {
        struct step_message *message = &step->messages[i];
        runner->posted_bytes += message->request.bytes;
        note_posted(runner, message);
        message->channel->ops->receive(message->channel, &message->request);
    }
    if (runner->plan.window_bytes)
        widen_for_step(runner, runner->posted_bytes - posted_before);
    runner->unposted = step->node.next;
    return true;
}

static bool look_ahead(struct runner *runner)
{
    bool moved = false;
    while (runner->posted_bytes < runner->posted_bytes_max && engine_is_healthy(runner->engine) &&
           (runner->unposted != &runner->queued
                ? post_receives(runner)
                : runner->queued_count < runner->steps_ahead && step_queue_round(runner)))
        moved = true;
    return moved;
}

/* ---- Starting steps. The try_ functions give false if the step must wait. ---- */

static inline void dequeue(struct runner *runner, struct active_step *step, struct list *to)
{
    list_remove(&step->node);
    runner->queued_count--;
    list_append(to, &step->node);
}

static inline bool send_window_is_open(struct runner *runner, const struct active_step *step)
{
    while (!list_empty(&runner->sending) &&
           step->round - step_at(runner->sending.next)->round >= STEP_SEND_WINDOW)
        if (!retire_send_if_done(runner, step_at(runner->sending.next)))
            return false;
    return true;
}

/* Hands a send to its transport, unless its input is yet to be written, pinned or staged. */
static inline bool post_send(struct runner *runner, struct active_step *step)
{
    struct step_message *message = &step->messages[0];
    if (!inputs_are_written(runner, step) || !step_segment_is_ready(runner, step, true))
        return false;
    if (likely(!step->staged)) {
        request_set_buffer(&message->request, extent_ref(&step->from[0]));
    } else {
        if (!(step->started ? step_tasks_continue : step_tasks_start)(runner, step))
            return false;
        step->from[0] = (struct extent){0}; /* it goes from scratch, so the slice is free */
    }
    note_posted(runner, message);
    channel_send(&runner->engine->device_sends, message->channel, &message->request);
    if (unlikely(runner->timing))
        runner->timing->busy_until = ticks_now();
    return true;
}

static bool post_delayed_sends(struct runner *runner)
{
    bool moved = false;
    while (runner->delayed_send && engine_is_healthy(runner->engine) &&
           post_send(runner, runner->delayed_send)) {
        struct list *next = runner->delayed_send->node.next;
        runner->delayed_send = next == &runner->sending ? NULL : step_at(next);
        moved = true;
    }
    return moved;
}

/* A send that waits for the executor holds up only later sends, so that the executor gets the next
 * task meanwhile. */
static inline bool try_send(struct runner *runner, struct active_step *step)
{
    if (!send_window_is_open(runner, step) || !has_channel(runner, &step->messages[0]))
        return false;
    dequeue(runner, step, &runner->sending);
    if (unlikely(runner->delayed_send))
        return true;
    if (likely(post_send(runner, step)))
        retire_send_if_done(runner, step);
    else
        runner->delayed_send = step;
    return true;
}

static inline bool messages_have_arrived(struct runner *runner, const struct active_step *step)
{
    bool arrived = true;
    for_each_bit (i, step->message_mask) {
        const struct request *request = &step->messages[i].request;
        arrived &= request->done;
        if (request->done && unlikely(request->mismatched)) {
            diagnosis_mismatch(&runner->diagnosis, step->messages[i].peer);
            return false;
        }
    }
    return arrived;
}

static inline bool try_execute(struct runner *runner, struct active_step *step)
{
    if (runner->executing_count == runner->depth || !messages_have_arrived(runner, step) ||
        !inputs_are_written(runner, step) || !may_write(runner, &step->to))
        return false;
    dequeue(runner, step, &runner->executing);
    if (unlikely(runner->timing) && step->message_mask)
        timing_resume(runner->timing, true);
    if (step_tasks_start(runner, step) && !runner->executing_count)
        retire_executed(runner, step);
    else
        runner->executing_count++;
    return true;
}

static inline bool start_steps(struct runner *runner)
{
    bool moved = false;
    while (engine_is_healthy(runner->engine)) {
        if (list_empty(&runner->queued)) {
            if (!step_queue_round(runner))
                break;
            continue;
        }
        struct active_step *step = step_at(runner->queued.next);
        if (runner->unposted == &step->node) {
            if (!post_receives(runner))
                break;
            moved = true;
        }
        if (!(step->kind == STEP_SEND ? try_send(runner, step) : try_execute(runner, step)))
            break;
        moved = true;
    }
    return moved;
}

/* ---- The collective as a whole ---- */

/* Copies a list that is partly in place to its outputs. Gives whether that is done. */
static bool copy_list(struct runner *runner)
{
    const struct operation *operation = runner->operation;
    const struct buffer *in = &operation->in, *out = &operation->out;
    while (runner->list_copy.done && runner->buffers_to_copy) {
        size_t block = --runner->buffers_to_copy;
        if (in->counts[block] && in->list[block] != out->list[block])
            exec_submit_copy(runner->engine->executor, &runner->list_copy,
                             (struct memory_ref){out->list[block], operation->out_memory},
                             (struct memory_ref){in->list[block], operation->in_memory},
                             in->counts[block] * operation->element_size);
    }
    return runner->list_copy.done;
}

bool runner_advance(struct runner *runner)
{
    if (unlikely(runner->diagnosis.mismatched))
        return false;
    if (unlikely(runner->buffers_to_copy || !runner->list_copy.done) && !copy_list(runner))
        return false;
    bool moved = runner->executing_count && advance_executing(runner);
    if (unlikely(runner->delayed_send))
        moved |= post_delayed_sends(runner);
    moved |= start_steps(runner);
    list_for_each (send, &runner->sending, struct active_step, node)
        moved |= retire_send_if_done(runner, send);
    if (!list_empty(&runner->queued) || runner->next_round < runner->plan.rounds)
        return look_ahead(runner) | moved;
    if (!list_empty(&runner->sending) || runner->executing_count ||
        !engine_is_healthy(runner->engine) ||
        (unlikely(runner->registrations) && registrations_are_busy(runner->registrations)))
        return moved;
    runner_finish(runner);
    return true;
}

void runner_finish(struct runner *runner)
{
    if (runner->scratch.at && runner->scratch.at != runner->small_scratch)
        pool_scratch_free(runner->engine->pool, runner->scratch.at);
    runner->operation = NULL;
    runner->registrations = NULL;
}

int runner_awaited_peer(const struct runner *runner)
{
    if (!list_empty(&runner->queued)) {
        const struct active_step *step = step_at(runner->queued.next);
        for_each_bit (i, step->message_mask)
            if (!step->messages[i].request.done)
                return step->messages[i].peer;
    }
    return list_empty(&runner->sending) ? -1 : step_at(runner->sending.next)->messages[0].peer;
}
