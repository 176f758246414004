/* Most steps are one task. A staged step is a series of them:
 *
 *     pack      each input that straddles buffers, or travels narrowed, goes to scratch
 *     compute   the copy or the reduction; for a send, the scaling of VB_PREMUL_SUM
 *     unpack    an output of that sort comes back from scratch
 */
#include "coll/step_tasks.h"

static inline struct memory_ref input_of(const struct active_step *step, int i)
{
    return step->message_mask & 1U << i ? step->messages[i].request.data
                                        : extent_ref(&step->from[i]);
}

static inline void describe_reduction(const struct runner *runner, const struct active_step *step,
                                      struct reduction *reduction)
{
    runner_describe_reduction(runner, step->count, step->inputs, reduction);
    reduction->partial_mask = step->partial_mask;
    reduction->finish = step->finishes;
    if (unlikely(runner->operation->narrows)) {
        /* Partial results are bf16 too, so every step rounds; but only the last divides. */
        reduction->dtype = VB_BF16;
        reduction->partial_mask = 0;
        reduction->finish = true;
        if (reduction->op == VB_AVG && !step->finishes)
            reduction->op = VB_SUM;
    }
}

/* The task has its inputs. */
static inline bool submit_compute(struct runner *runner, struct active_step *step,
                                  struct memory_ref output, size_t bytes)
{
    struct exec_task *task = &step->task;
    task->kind = step->kind == STEP_REDUCE || step->kind == STEP_SEND ? EXEC_REDUCE : EXEC_COPY;
    task->bytes = bytes;
    task->chained = task->timed = false;
    exec_set_output(task, output);
    task->operands.stream = step->non_temporal && !step->staged;
    if (task->kind == EXEC_REDUCE)
        describe_reduction(runner, step, &task->operands);
    else if (task->operands.in[0] == output.at) /* the message has landed there */
        return task->done = true;
    if (step->stores)
        store_choice_apply(step->stores, task);
    return exec_submit(runner->engine->executor, task);
}

/* ---- Staged steps. Each stage submits one task, or moves on to the next stage. ---- */

static bool borrow_scratch(struct runner *runner, size_t bytes, struct memory_ref *scratch)
{
    runner->engine->counters->staged_bytes += bytes;
    *scratch = engine_alloc_scratch_of(runner->engine, runner->memory, bytes);
    return scratch->at != NULL;
}

static void pack(struct runner *runner, struct active_step *step)
{
    struct staging *staging = &step->staging;
    const struct extent *extent = &step->from[staging->input];
    struct memory_ref *packed = &staging->inputs[staging->input];
    if (!extent_needs_packing(extent) || staging->bytes_done == extent->bytes) {
        staging->bytes_done = 0;
        if (++staging->input == step->inputs)
            staging->stage = STAGE_COMPUTE;
    } else if (packed->at || borrow_scratch(runner, extent->bytes, packed)) {
        struct view *view = view_holds(&runner->out, extent) ? &runner->out : &runner->in;
        view_pack_piece(view, extent, *packed, &staging->bytes_done, &step->task);
        exec_submit(runner->engine->executor, &step->task);
    }
}

static struct memory_ref scratch_or(struct memory_ref scratch, struct memory_ref otherwise)
{
    return scratch.at ? scratch : otherwise;
}

static struct memory_ref staged_input(const struct active_step *step, int i)
{
    return scratch_or(step->staging.inputs[i], input_of(step, i));
}

static void compute(struct runner *runner, struct active_step *step)
{
    struct staging *staging = &step->staging;
    bool sends = step->kind == STEP_SEND, unpacks = extent_needs_packing(&step->to);
    size_t bytes = sends ? step->messages[0].request.bytes : step->to.bytes;
    staging->stage = unpacks ? STAGE_UNPACK : STAGE_DONE;
    if (sends ? !step->premultiplies : unpacks && step->kind != STEP_REDUCE)
        return; /* packing or unpacking is the whole copy */
    if ((sends || unpacks) && !borrow_scratch(runner, bytes, &staging->output))
        return;
    for (int i = 0; i < step->inputs; i++)
        exec_set_input(&step->task, i, staged_input(step, i));
    submit_compute(runner, step, scratch_or(staging->output, extent_ref(&step->to)), bytes);
}

static void unpack(struct runner *runner, struct active_step *step)
{
    struct staging *staging = &step->staging;
    view_unpack_piece(&runner->out, &step->to, scratch_or(staging->output, staged_input(step, 0)),
                      &staging->bytes_done, &step->task);
    exec_submit(runner->engine->executor, &step->task);
    if (staging->bytes_done == step->to.bytes)
        staging->stage = STAGE_DONE;
}

bool step_tasks_continue(struct runner *runner, struct active_step *step)
{
    struct staging *staging = &step->staging;
    if (!step->staged)
        return step->task.done;
    while (step->task.done && engine_is_healthy(runner->engine)) {
        switch (staging->stage) {
        case STAGE_PACK:
            pack(runner, step);
            break;
        case STAGE_COMPUTE:
            compute(runner, step);
            break;
        case STAGE_UNPACK:
            unpack(runner, step);
            break;
        case STAGE_DONE:
            if (step->kind == STEP_SEND)
                request_set_buffer(&step->messages[0].request,
                                   scratch_or(staging->output, staging->inputs[0]));
            return true;
        }
    }
    return false;
}

bool step_tasks_start(struct runner *runner, struct active_step *step)
{
    if (unlikely(step->staged)) {
        step->staging = (struct staging){STAGE_PACK};
        step->started = step->task.done = true;
        return step_tasks_continue(runner, step);
    }
    if (step->count == 0)
        return step->task.done = true;
    for (int i = 0; i < step->inputs; i++)
        exec_set_input(&step->task, i, input_of(step, i));
    return submit_compute(runner, step, extent_ref(&step->to), step->to.bytes);
}

void step_tasks_free_scratch(struct runner *runner, struct active_step *step)
{
    for (int i = 0; i < step->inputs; i++)
        pool_scratch_free(runner->engine->pool, step->staging.inputs[i].at);
    pool_scratch_free(runner->engine->pool, step->staging.output.at);
}
