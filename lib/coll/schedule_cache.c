#include "coll/schedule_cache.h"

#include <stdlib.h>

#include "base/heap.h"
#include "session/communicator.h"

#define MOVES_MAX 32

struct lesson {
    struct step_sink sink;
    vb_comm *comm;
    struct routine *routine;
    bool complete; /* no link or memory was missing */
};

static struct operand learn_operand(struct lesson *lesson, const struct slice *slice, size_t count)
{
    const struct run *run = &lesson->comm->run;
    struct operand operand = {.bytes = run_slice_bytes(run, slice, count), .offset = slice->offset};
    if (slice->place == PLACE_PEER) {
        operand.channel = group_channel(lesson->comm, slice->index, LANE_COLLECTIVES);
        lesson->complete &= operand.channel != NULL;
    } else if (slice->place != PLACE_SCRATCH) {
        operand.offset = (slice->index * run->plan.count + slice->offset) * run->plan.element_size;
    }
    return operand;
}

static bool make_room(struct routine *routine)
{
    if (routine->length < routine->capacity)
        return true;
    size_t capacity = MAX(2, 2 * routine->capacity);
    struct move *moves = heap_resize(routine->moves, capacity, sizeof *moves);
    if (moves) {
        routine->moves = moves;
        routine->capacity = capacity;
    }
    return moves != NULL;
}

static void learn_step(struct step_sink *sink, const struct step *step)
{
    struct lesson *lesson = container_of(sink, struct lesson, sink);
    struct routine *routine = lesson->routine;
    routine->usable &= routine->length < MOVES_MAX;
    if (!routine->usable || !(lesson->complete &= make_room(routine)))
        return;

    struct move *move = &routine->moves[routine->length++];
    *move = (struct move){.to = learn_operand(lesson, &step->to, step->count),
                          .reduction.finish = step->to.form == FORM_FINAL,
                          .step = *step};
    run_describe_reduction(&lesson->comm->run, step->count, step->inputs, &move->reduction);
    for (int i = 0; i < MIN(step->inputs, REDUCE_INPUTS_MAX); i++) {
        move->from[i] = learn_operand(lesson, &step->from[i], step->count);
        move->message_mask |= (unsigned)(step->from[i].place == PLACE_PEER) << i;
        move->reduction.partial_mask |= (unsigned)(step->from[i].form == FORM_PARTIAL) << i;
    }
}

struct routine *routine_learn(vb_comm *comm, const struct operation *operation, uint64_t key)
{
    struct routines *routines = &comm->routines;
    struct routine *routine = &routines->known[routines->next];
    struct run *run = &comm->run;
    struct operation resolved = *operation;
    collective_resolve(comm, &resolved);
    collective_start(comm, &resolved);

    routine->call = resolved.call;
    routine->usable = !resolved.narrows && run->plan.scratch_bytes <= RUN_SMALL_SCRATCH;
    routine->length = 0;
    struct lesson lesson = {{learn_step}, comm, routine, true};
    for (size_t round = 0; routine->usable && round < run->plan.rounds; round++)
        run->plan.yield_round(&run->plan, round, &lesson.sink);
    run_finish(run);

    bool learnt = lesson.complete && session_sound(comm->session);
    routines->keys[routines->next] = learnt ? key : 0;
    routines->next = (routines->next + learnt) % ROUTINES;
    return learnt ? routine : NULL;
}

void routines_free(struct routines *routines)
{
    for (int i = 0; i < ROUTINES; i++)
        free(routines->known[i].moves);
}
