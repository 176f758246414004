#include "coll/schedule_cache.h"

#include <stdlib.h>

#include "base/heap.h"
#include "session/communicator.h"

#define MOVES_MAX 32

struct builder {
    struct step_sink sink;
    vb_comm *comm;
    struct cached_schedule *schedule;
    bool complete; /* no link or memory was missing */
};

static struct operand learn_operand(struct builder *builder, const struct slice *slice,
                                    size_t count)
{
    const struct run *run = &builder->comm->run;
    struct operand operand = {.bytes = run_slice_bytes(run, slice, count), .offset = slice->offset};
    if (slice->place == PLACE_PEER) {
        operand.channel = group_channel(builder->comm, slice->index, LANE_COLLECTIVES);
        builder->complete &= operand.channel != NULL;
    } else if (slice->place != PLACE_SCRATCH) {
        operand.offset = (slice->index * run->plan.count + slice->offset) * run->plan.element_size;
    }
    return operand;
}

static bool make_room(struct cached_schedule *schedule)
{
    if (schedule->length < schedule->capacity)
        return true;
    size_t capacity = MAX(2, 2 * schedule->capacity);
    struct cached_step *moves = heap_resize(schedule->moves, capacity, sizeof *moves);
    if (moves) {
        schedule->moves = moves;
        schedule->capacity = capacity;
    }
    return moves != NULL;
}

static void learn_step(struct step_sink *sink, const struct step *step)
{
    struct builder *builder = container_of(sink, struct builder, sink);
    struct cached_schedule *schedule = builder->schedule;
    schedule->usable &= schedule->length < MOVES_MAX;
    if (!schedule->usable || !(builder->complete &= make_room(schedule)))
        return;

    struct cached_step *move = &schedule->moves[schedule->length++];
    *move = (struct cached_step){.to = learn_operand(builder, &step->to, step->count),
                                 .reduction.finish = step->to.form == FORM_FINAL,
                                 .step = *step};
    run_describe_reduction(&builder->comm->run, step->count, step->inputs, &move->reduction);
    for (int i = 0; i < MIN(step->inputs, REDUCE_INPUTS_MAX); i++) {
        move->from[i] = learn_operand(builder, &step->from[i], step->count);
        move->message_mask |= (unsigned)(step->from[i].place == PLACE_PEER) << i;
        move->reduction.partial_mask |= (unsigned)(step->from[i].form == FORM_PARTIAL) << i;
    }
}

struct cached_schedule *schedule_cache_build(vb_comm *comm, const struct operation *operation,
                                             uint64_t key)
{
    struct schedule_cache *schedules = &comm->schedules;
    struct cached_schedule *schedule = &schedules->known[schedules->next];
    struct run *run = &comm->run;
    struct operation resolved = *operation;
    collective_resolve(comm, &resolved);
    collective_start(comm, &resolved);

    schedule->call = resolved.call;
    schedule->usable = !resolved.narrows && run->plan.scratch_bytes <= RUN_SMALL_SCRATCH;
    schedule->length = 0;
    struct builder builder = {{learn_step}, comm, schedule, true};
    for (size_t round = 0; schedule->usable && round < run->plan.rounds; round++)
        run->plan.yield_round(&run->plan, round, &builder.sink);
    run_finish(run);

    bool learnt = builder.complete && session_sound(comm->session);
    schedules->keys[schedules->next] = learnt ? key : 0;
    schedules->next = (schedules->next + learnt) % CACHED_SCHEDULES;
    return learnt ? schedule : NULL;
}

void schedule_cache_free(struct schedule_cache *schedules)
{
    for (int i = 0; i < CACHED_SCHEDULES; i++)
        free(schedules->known[i].moves);
}
