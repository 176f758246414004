/* What a task does with the data, once it may run. */
#include <string.h>

#include "session/communicator.h"

static struct session *session_of(struct run *run)
{
    return container_of(run, vb_comm, run)->session;
}

static bool borrow_scratch(struct run *run, size_t bytes, void **scratch)
{
    vb_status status = pool_scratch_alloc(session_of(run)->pool, bytes, scratch);
    if (status != VB_OK)
        session_fail(session_of(run), status);
    session_of(run)->counters.staged_bytes += bytes;
    return status == VB_OK;
}

static bool pack(struct run *run, const struct extent *extent, void **scratch)
{
    if (!borrow_scratch(run, extent->bytes, scratch))
        return false;
    view_pack(view_holds(&run->out, extent) ? &run->out : &run->in, session_of(run)->kernels,
              extent, *scratch);
    return true;
}

static inline void describe_reduction(const struct run *run, const struct task *task,
                                      struct reduction *reduction)
{
    run_describe_reduction(run, task->count, task->inputs, reduction);
    reduction->partial_mask = task->partial_mask;
    reduction->finish = task->finishes;
    reduction->stream = task->streams && !task->packs;
    if (unlikely(run->operation->narrows)) {
        /* Partial results are bf16 too, so every step rounds; but only the last divides. */
        reduction->dtype = VB_BF16;
        reduction->partial_mask = 0;
        reduction->finish = true;
        if (reduction->op == VB_AVG && !task->finishes)
            reduction->op = VB_SUM;
    }
}

static bool premultiply(struct run *run, struct task *task, const void *input, void **scaled)
{
    if (!borrow_scratch(run, task->messages[0].request.bytes, scaled))
        return false;
    struct reduction reduction = {.out = *scaled, .in = {input}};
    task->finishes = task->streams = false;
    describe_reduction(run, task, &reduction);
    reduce_run(session_of(run)->kernels, &reduction);
    return true;
}

bool task_prepare_send(struct run *run, struct task *task)
{
    if (task->count == 0)
        return true;
    if (task->packs && !pack(run, &task->from[0], &task->copy))
        return false;
    if (task->premultiplies) {
        void *packed = task->copy;
        if (!premultiply(run, task, packed ? packed : task->from[0].at, &task->copy))
            return false;
        pool_scratch_free(session_of(run)->pool, packed);
    }
    task->messages[0].request.buffer = task->copy;
    task->from[0] = (struct extent){0}; /* the slice is free again */
    return true;
}

static inline void apply(struct run *run, const struct task *task, struct reduction *reduction)
{
    const struct reduce_kernels *kernels = session_of(run)->kernels;
    if (task->kind == STEP_REDUCE) {
        describe_reduction(run, task, reduction);
        reduce_run(kernels, reduction);
    } else if (reduction->in[0] == reduction->out) {
        return; /* the message landed there */
    } else if (task->streams) {
        reduce_stream_copy(kernels, reduction->out, reduction->in[0], task->to.bytes);
    } else {
        memcpy(reduction->out, reduction->in[0], task->to.bytes);
    }
}

static void apply_packed(struct run *run, const struct task *task, struct reduction *reduction)
{
    void *packed[REDUCE_INPUTS_MAX + 1] = {0}, **packed_out = &packed[REDUCE_INPUTS_MAX];
    bool ready = true;
    for (int i = 0; i < task->inputs && ready; i++)
        if (extent_needs_packing(&task->from[i]) && (ready = pack(run, &task->from[i], &packed[i])))
            reduction->in[i] = packed[i];

    if (ready && !extent_needs_packing(&task->to)) {
        apply(run, task, reduction);
    } else if (ready && task->kind != STEP_REDUCE) {
        view_unpack(&run->out, session_of(run)->kernels, &task->to, reduction->in[0]);
    } else if (ready && borrow_scratch(run, task->to.bytes, packed_out)) {
        reduction->out = *packed_out;
        apply(run, task, reduction);
        view_unpack(&run->out, session_of(run)->kernels, &task->to, *packed_out);
    }
    for (size_t i = 0; i < COUNT_OF(packed); i++)
        pool_scratch_free(session_of(run)->pool, packed[i]);
}

void task_combine(struct run *run, struct task *task)
{
    if (task->count == 0)
        return;
    struct reduction reduction;
    reduction.out = task->to.at;
    int i = 0;
    do
        reduction.in[i] =
            task->message_mask & 1U << i ? task->messages[i].request.data : task->from[i].at;
    while (++i < task->inputs);
    if (task->packs)
        apply_packed(run, task, &reduction);
    else
        apply(run, task, &reduction);
}
