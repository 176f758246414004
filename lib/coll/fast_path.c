#include "coll/fast_path.h"

#include <sched.h>
#include <string.h>

#include "session/communicator.h"

/* Polls for one message: a few microseconds' worth, or a few turns of the scheduler. */
#define POLLS_MAX 400
#define OVERSUBSCRIBED_POLLS_MAX 16

#define ALWAYS_INLINE __attribute__((always_inline)) inline

/* Where each place starts. */
typedef uintptr_t origins[PLACE_PEER];

static inline void *address_of(const origins starts, const struct slice *slice,
                               const struct operand *operand)
{
    return (void *)(starts[slice->place] + operand->offset);
}

static inline struct request *prepare(struct message *message, const struct operand *operand,
                                      void *buffer, uint64_t call_hash)
{
    message->request.buffer = buffer;
    message->request.bytes = operand->bytes;
    message->request.call_hash = call_hash;
    message->request.any_length = false;
    return &message->request;
}

static ALWAYS_INLINE bool send_now(vb_comm *comm, const struct cached_step *move,
                                   const origins starts, struct message *message,
                                   const struct timing *timing)
{
    struct channel *channel = move->to.channel;
    struct request *request =
        prepare(message, &move->to, address_of(starts, &move->step.from[0], &move->from[0]),
                comm->history.call_hash);
    channel->ops->send(channel, request);
    if (!request->done)
        engine_flush(&comm->session->engine);
    bool sent = request->done && !request->mismatched;
    if (timing && sent && unlikely(timing->transfers))
        recording_add_transfer(comm, timing, move->step.to.index, request->bytes, true,
                               timing->arrived);
    return sent;
}

static ALWAYS_INLINE bool await(struct session *session, const struct request *request)
{
    struct engine *engine = &session->engine;
    for (int polls = 0; !request->done; polls++) {
        if (polls == (engine->oversubscribed ? OVERSUBSCRIBED_POLLS_MAX : POLLS_MAX) ||
            !session->settings.spin_us || !session_sound(session))
            return false;
        engine_flush(engine);
        if (engine->oversubscribed && polls)
            sched_yield();
        engine_poll(engine);
    }
    return !request->mismatched;
}

static ALWAYS_INLINE bool combine_now(vb_comm *comm, struct cached_step *move, const origins starts,
                                      struct message *messages, struct timing *timing)
{
    struct reduction *reduction = &move->reduction;
    for (int i = 0; i < reduction->inputs; i++) {
        const struct operand *from = &move->from[i];
        if (from->channel)
            from->channel->ops->receive(from->channel,
                                        prepare(&messages[i], from, NULL, comm->history.call_hash));
        else
            reduction->in[i] = address_of(starts, &move->step.from[i], from);
    }
    reduction->out = address_of(starts, &move->step.to, &move->to);
    for_each_bit (i, move->message_mask) {
        if (unlikely(!await(comm->session, &messages[i].request)))
            return false;
        reduction->in[i] = messages[i].request.data;
    }
    if (timing && unlikely(timing->transfers))
        for_each_bit (i, move->message_mask)
            recording_add_transfer(comm, timing, move->step.from[i].index, move->from[i].bytes,
                                   false, timing->arrived);
    if (timing && move->message_mask)
        timing->arrived = ticks_now();

    if (move->to.bytes && move->step.kind == STEP_REDUCE)
        reduce_run(comm->session->kernels, reduction);
    else if (move->to.bytes)
        memcpy(reduction->out, reduction->in[0], move->to.bytes);
    for_each_bit (i, move->message_mask)
        move->from[i].channel->ops->release(move->from[i].channel, &messages[i].request);
    return true;
}

/* The move's messages are with the transports, in the task's requests. */
static void hand_over(vb_comm *comm, const struct operation *operation,
                      const struct cached_schedule *schedule, const struct cached_step *move,
                      struct task *task)
{
    struct run *run = &comm->run;
    collective_start(comm, operation);
    run->next_round = run->plan.rounds;
    if (move == schedule->moves + schedule->length)
        return;
    for (int i = 0; i < move->step.inputs; i++) {
        bool sends = move->step.kind == STEP_SEND;
        task->messages[i].peer = sends ? move->step.to.index : move->step.from[i].index;
        task->messages[i].channel = sends ? move->to.channel : move->from[i].channel;
    }
    run_queue_step(run, &move->step, task, true);
    while (++move < schedule->moves + schedule->length)
        run->sink.take(&run->sink, &move->step);
}

static inline bool is_eligible(const vb_comm *comm, const struct operation *operation)
{
    const struct engine *engine = &comm->session->engine;
    return operation->call.count * operation->element_size <= STEP_BUFFERED_BYTES &&
           likely(call_is_collective(&operation->call) && !operation->in.counts &&
                  !operation->out.counts && operation->call.op != VB_PREMUL_SUM &&
                  !engine->driven && list_empty(&engine->busy_groups) &&
                  !list_empty(&comm->run.spares) && session_sound(comm->session));
}

static ALWAYS_INLINE enum fast_path_outcome perform(vb_comm *comm, struct operation *operation,
                                                    struct timing *timing)
{
    struct cached_schedule *schedule = is_eligible(comm, operation)
                                           ? schedule_cache_find(comm, &comm->schedules, operation)
                                           : NULL;
    if (!schedule || !schedule->usable)
        return FAST_PATH_DECLINED;
    history_add(&comm->history, &schedule->call, operation->name);
    if (timing) {
        /* It has not queued, and a tick fewer is worth more than the time to find its schedule. */
        timing->started = timing->arrived = timing->busy_until = timing->called;
        timing->sequence = comm->history.sequence;
    }

    /* A spare task's requests, so that the engine can take them over. */
    struct task *task = container_of(comm->run.spares.next, struct task, node);
    const origins starts = {[PLACE_INPUT] = (uintptr_t)operation->in.base,
                            [PLACE_OUTPUT] = (uintptr_t)operation->out.base,
                            [PLACE_SCRATCH] = (uintptr_t)comm->run.small_scratch};
    struct cached_step *move = schedule->moves, *end = move + schedule->length;
    while (move < end && likely(move->step.kind == STEP_SEND
                                    ? send_now(comm, move, starts, task->messages, timing)
                                    : combine_now(comm, move, starts, task->messages, timing)))
        move++;
    engine_flush(&comm->session->engine);

    if (likely(move == end && session_sound(comm->session))) {
        comm->session->counters.operations++;
        if (timing)
            recording_add_operation(comm, operation, &schedule->call, timing, VB_OK);
        return FAST_PATH_FINISHED;
    }
    if (timing)
        timing->arrived = 0;
    operation->call = schedule->call;
    hand_over(comm, operation, schedule, move, task);
    return FAST_PATH_HANDED_OVER;
}

enum fast_path_outcome fast_path_run(vb_comm *comm, struct operation *operation)
{
    return perform(comm, operation, NULL);
}

enum fast_path_outcome fast_path_run_timed(vb_comm *comm, struct operation *operation,
                                           struct timing *timing)
{
    return perform(comm, operation, timing);
}
