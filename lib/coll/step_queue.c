#include "coll/step_queue.h"

#include "coll/step_segment.h"

static inline void locate(struct runner *runner, struct active_step *active,
                          const struct slice *slice, struct extent *extent)
{
    size_t bytes = runner_slice_bytes(runner, slice, active->count);
    if (slice->place == PLACE_SCRATCH) {
        uintptr_t at = (uintptr_t)runner->scratch.at + slice->offset;
        *extent = (struct extent){(char *)at, at, bytes, runner->scratch.kind};
    } else {
        *extent =
            view_locate(slice->place == PLACE_INPUT ? &runner->in : &runner->out, slice, bytes);
        active->staged |= extent_needs_packing(extent);
    }
}

/* Whether the step writes lines that it does not read, and that peers on this host read next. */
static inline bool writes_for_local_peers(const struct runner *runner, const struct step *step)
{
    const struct plan *plan = &runner->plan;
    return plan->layout->hosts == 1 && !step->last_use && step->to.form != FORM_PARTIAL &&
           runner->memory == MEMORY_HOST &&
           (step->to.place == PLACE_SCRATCH || !(plan->in_place || plan->private_output));
}

/* Takes the first spare, and fills in all but its messages. */
static inline struct active_step *activate(struct runner *runner, const struct step *step)
{
    struct active_step *active = step_at(runner->spares.next);
    list_remove(&active->node);
    active->kind = step->kind;
    active->count = step->count;
    active->round = runner->next_round;
    active->inputs = step->inputs;
    active->message_mask = active->partial_mask = 0;
    active->staged = active->started = false;
    active->stores = NULL;
    for (int i = 0; i < step->inputs; i++) {
        active->partial_mask |= (unsigned)runner_is_partial(runner, &step->from[i]) << i;
        if (step->from[i].place == PLACE_PEER) {
            active->message_mask |= 1U << i;
            active->from[i] = (struct extent){0};
        } else {
            locate(runner, active, &step->from[i], &active->from[i]);
        }
    }
    if (step->kind == STEP_SEND) {
        active->to = (struct extent){0};
        active->finishes = active->non_temporal = false;
        active->premultiplies =
            runner->premultiplies && step->from[0].form == FORM_RAW && step->count;
        active->staged |= active->premultiplies;
        return active;
    }
    locate(runner, active, &step->to, &active->to);
    active->finishes = step->to.form == FORM_FINAL;
    active->non_temporal = runner->outgrows_cache && step->last_use;
    if (writes_for_local_peers(runner, step) && step->kind != STEP_RECV && !active->staged)
        active->stores = step->kind == STEP_COPY ? &runner->copy_stores : &runner->reduce_stores;
    if (step_copies_scratch(step))
        runner->engine->counters->staged_bytes += active->to.bytes;
    return active;
}

/* Asking for the channel this early lets the links of a whole round be made at once. */
static inline void prepare_message(struct runner *runner, const struct step *step,
                                   const struct slice *peer, struct step_message *message)
{
    struct request *request = &message->request;
    message->peer = peer->index;
    message->channel = runner_channel(runner, peer->index);
    request->buffer = NULL;
    request->bytes = runner_slice_bytes(runner, peer, step->count);
    request->call_hash = runner->group->history.call_hash + step->check;
    request->memory = runner->memory;
    request->any_length = request->done = false;
}

bool step_queue_add_spare(struct runner *runner)
{
    struct active_step *fresh = heap_calloc(1, sizeof *fresh);
    if (!fresh) {
        engine_fail(runner->engine, VB_ERR_NOMEM);
        return false;
    }
    list_append(&runner->spares, &fresh->node);
    runner->steps_made++;
    return true;
}

void step_queue_take(struct step_sink *sink, const struct step *step)
{
    struct runner *runner = container_of(sink, struct runner, sink);
    if (unlikely(list_empty(&runner->spares)) && !step_queue_add_spare(runner))
        return;
    struct active_step *active = activate(runner, step);
    list_append(&runner->queued, &active->node);
    runner->queued_count++;
    if (runner->unposted == &runner->queued)
        runner->unposted = &active->node;
    if (step->kind == STEP_SEND)
        prepare_message(runner, step, &step->to, &active->messages[0]);
    for_each_bit (i, active->message_mask)
        prepare_message(runner, step, &step->from[i], &active->messages[i]);
    if (unlikely(runner->registrations))
        step_segment_claim(runner, active);
}

void runner_adopt_step(struct runner *runner, const struct step *step)
{
    struct active_step *active = activate(runner, step);
    for (int i = 0; i < step->inputs; i++) {
        const struct slice *peer = step->kind == STEP_SEND ? &step->to : &step->from[i];
        if (peer->place != PLACE_PEER)
            continue;
        active->messages[i].peer = peer->index;
        active->messages[i].channel = runner->channels[peer->index];
    }
    for_each_bit (i, active->message_mask)
        runner->posted_bytes += active->messages[i].request.bytes;
    list_append(step->kind == STEP_SEND ? &runner->sending : &runner->queued, &active->node);
    runner->queued_count += step->kind != STEP_SEND;
}
