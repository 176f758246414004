#include "coll/fast_path.h"

#include <sched.h>

/* Polls for one message: a few microseconds' worth, or a few turns of the scheduler. */
#define POLLS_MAX 400
#define OVERSUBSCRIBED_POLLS_MAX 16

/* Where the input, the output and the scratch start. */
typedef uintptr_t place_starts[PLACE_PEER];

static inline void *address_of(const place_starts starts, const struct operand *operand)
{
    return (void *)(starts[operand->place] + operand->offset);
}

/* The requests are those of the runner's first spare step, so that it can take them over. */
static inline struct request *prepare(const struct runner *runner, struct active_step *spare,
                                      const struct operand *operand, void *buffer)
{
    struct request *request = (struct request *)((char *)spare + operand->request);
    request->buffer = buffer;
    request->bytes = operand->bytes;
    request->call_hash = runner->group->history.call_hash;
    request->memory = MEMORY_HOST;
    request->any_length = false;
    return request;
}

static ALWAYS_INLINE bool send_now(struct runner *runner, const struct cached_step *cached,
                                   const place_starts starts, struct active_step *spare,
                                   const struct timing *timing)
{
    struct channel *channel = cached->to.channel;
    struct request *request = prepare(runner, spare, &cached->to, address_of(starts, cached->from));
    channel->ops->send(channel, request);
    if (!request->done)
        engine_flush(runner->engine);
    bool sent = request->done && !request->mismatched;
    if (timing && sent && unlikely(timing->transfers))
        recording_add_transfer(&runner->engine->recording, runner->group, timing,
                               cached->step.to.index, request->bytes, true, timing->arrived);
    return sent;
}

static ALWAYS_INLINE bool await(struct engine *engine, const struct request *request)
{
    for (int polls = 0; !request->done; polls++) {
        if (polls == (engine->oversubscribed ? OVERSUBSCRIBED_POLLS_MAX : POLLS_MAX) ||
            !engine->settings->spin_us || !engine_is_healthy(engine))
            return false;
        engine_flush(engine);
        if (engine->oversubscribed && polls)
            sched_yield();
        engine_poll(engine);
    }
    return !request->mismatched;
}

static ALWAYS_INLINE bool execute_now(struct runner *runner, struct cached_step *cached,
                                      unsigned count, const place_starts starts,
                                      struct active_step *spare, struct timing *timing)
{
    struct engine *engine = runner->engine;
    struct reduction *reduction = &cached->reduction;
    const struct operand *from = cached->from;
    struct request *requests[REDUCE_INPUTS_MAX];
    for (unsigned i = 0; i < count; i++) {
        requests[i] = prepare(runner, spare, &from[i], NULL);
        from[i].channel->ops->receive(from[i].channel, requests[i]);
    }
    for (size_t i = count; i < (size_t)reduction->inputs; i++)
        reduction->in[from[i].input] = address_of(starts, &from[i]);
    reduction->out = address_of(starts, &cached->to);
    for (unsigned i = 0; i < count; i++) {
        if (unlikely(!await(engine, requests[i])))
            return false;
        reduction->in[from[i].input] = requests[i]->data.at;
    }
    if (timing && unlikely(timing->transfers))
        for (unsigned i = 0; i < count; i++)
            recording_add_transfer(&engine->recording, runner->group, timing,
                                   cached->step.from[from[i].input].index, from[i].bytes, false,
                                   timing->arrived);
    if (timing && count)
        timing->arrived = ticks_now();

    if (cached->kind == STEP_REDUCE) {
        exec_reduce_small(engine->executor, reduction);
    } else {
        exec_copy_small(reduction->out, reduction->in[0], cached->to.bytes);
        if (!count && step_copies_scratch(&cached->step))
            engine->counters->staged_bytes += cached->to.bytes;
    }
    for (unsigned i = 0; i < count; i++)
        from[i].channel->ops->release(from[i].channel, requests[i]);
    return true;
}

/* Most steps have one message, and get a copy of the code that has no loops over them. */
static ALWAYS_INLINE bool run_step(struct runner *runner, struct cached_step *cached,
                                   const place_starts starts, struct active_step *spare,
                                   struct timing *timing)
{
    if (cached->kind == STEP_SEND)
        return send_now(runner, cached, starts, spare, timing);
    return likely(cached->messages == 1)
               ? execute_now(runner, cached, 1, starts, spare, timing)
               : execute_now(runner, cached, cached->messages, starts, spare, timing);
}

/* The messages of the step at `next` are posted already. */
static void hand_over(struct runner *runner, const struct operation *operation,
                      const struct cached_step *next, const struct cached_step *end)
{
    runner_start(runner, operation);
    runner->next_round = runner->plan.rounds;
    if (next == end)
        return;
    runner_adopt_step(runner, &next->step);
    while (++next < end)
        runner->sink.take(&runner->sink, &next->step);
}

static inline bool is_plain(const struct operation *operation)
{
    return likely(call_is_collective(&operation->call) && !operation->in.counts &&
                  !operation->out.counts && operation->call.op != VB_PREMUL_SUM &&
                  !operation_uses_gpu(operation));
}

/* A block of over STEP_BUFFERED_BYTES qualifies if its sends are copies, which end at once, and no
 * message can lie on a GPU. Under those conditions, its steps depend only on its schedule's key.
 * The operation keeps what the pool said of its output, so that the runner need not ask again. */
static inline bool is_small(const struct runner *runner, struct operation *operation)
{
    size_t bytes = operation->call.count * operation->element_size;
    if (likely(bytes <= STEP_BUFFERED_BYTES))
        return true;
    if (bytes > CACHED_BYTES_MAX || runner->plan.layout->hosts > 1 || runner->group_has_gpu ||
        runner->engine->executor->gpu)
        return false;
    operation->output_is_shared = !runner_output_is_private(runner, operation);
    return !operation->output_is_shared;
}

/* The operation's schedule, or NULL if the fast path is closed to it now. */
static ALWAYS_INLINE struct cached_schedule *try_entering(struct collectives *collectives,
                                                          struct operation *operation)
{
    struct runner *runner = &collectives->runner;
    struct engine *engine = runner->engine;
    if (!is_plain(operation) || !is_small(runner, operation) ||
        unlikely(!list_empty(&engine->busy)))
        return NULL;
    /* If the background thread is listening for messages, this has it stand by. */
    engine->callers_poll = true;
    if (unlikely(engine->driven || list_empty(&runner->spares) || !engine_is_healthy(engine)))
        return NULL;
    return schedule_cache_find(&collectives->schedules, operation)
               ?: schedule_cache_build(&collectives->schedules, &collectives->planner, runner,
                                       operation);
}

static ALWAYS_INLINE enum fast_path_outcome run(struct collectives *collectives,
                                                struct operation *operation, struct timing *timing)
{
    struct runner *runner = &collectives->runner;
    struct engine *engine = runner->engine;
    struct cached_schedule *schedule = try_entering(collectives, operation);
    if (!schedule || !schedule->usable)
        return FAST_PATH_DECLINED;
    history_add(&runner->group->history, &schedule->call, operation->name);
    if (timing) {
        /* It has not queued, so it started when it was called. That saves a clock read. */
        timing->started = timing->arrived = timing->busy_until = timing->called;
        timing->sequence = runner->group->history.sequence;
    }

    struct active_step *spare = container_of(runner->spares.next, struct active_step, node);
    const place_starts starts = {[PLACE_INPUT] = (uintptr_t)operation->in.base,
                                 [PLACE_OUTPUT] = (uintptr_t)operation->out.base,
                                 [PLACE_SCRATCH] = (uintptr_t)runner->small_scratch};
    struct cached_step *next = schedule->steps, *end = schedule->end;
    while (next != end && likely(run_step(runner, next, starts, spare, timing)))
        next++;
    engine_flush(engine);

    if (likely(next == end && engine_is_healthy(engine))) {
        engine->counters->operations++;
        meter_add_fast(&engine->meter, timing);
        if (timing && timing->recorded)
            recording_add_operation(&engine->recording, runner->group, operation, &schedule->call,
                                    timing, VB_OK);
        return FAST_PATH_FINISHED;
    }
    if (timing)
        timing->arrived = 0;
    operation->call = schedule->call;
    hand_over(runner, operation, next, end);
    return FAST_PATH_HANDED_OVER;
}

enum fast_path_outcome fast_path_run(struct collectives *collectives, struct operation *operation)
{
    return run(collectives, operation, NULL);
}

enum fast_path_outcome fast_path_run_timed(struct collectives *collectives,
                                           struct operation *operation, struct timing *timing)
{
    return run(collectives, operation, timing);
}
