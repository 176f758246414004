/* Sets a runner up for its group, and for each collective: the plan, the scratch, and how far it
 * looks ahead. */
#include <stdlib.h>

#include "coll/planner.h"
#include "coll/runner.h"
#include "coll/step_queue.h"

/* How far receives are posted ahead. Those that are reduced land in scratch, which this bounds. */
#define STEPS_AHEAD 24
#define BYTES_AHEAD (2 * MIB)
#define GPU_CHUNKS_AHEAD 8
#define NIC_STEPS_AHEAD 64
#define NIC_DEPTH_MAX 16

/* ---- For a collective ---- */

/* Algorithms know only in place or not. So where a list is partly in place, its other inputs are
 * first copied to their outputs. */
static bool list_is_partly_in_place(const struct operation *operation)
{
    const struct buffer *in = &operation->in, *out = &operation->out;
    for (size_t block = 0; block < in->blocks; block++)
        if (in->counts[block] && in->list[block] == out->list[block])
            return true;
    return false;
}

bool runner_output_is_private(const struct runner *runner, const struct operation *operation)
{
    const struct buffer *out = &operation->out;
    struct pool_span span;
    return runner->plan.layout->hosts < runner->group->size && out->blocks &&
           !pool_find_region(runner->engine->pool, out->list ? out->list[0] : out->base, 1, &span);
}

static struct memory_ref find_scratch(struct runner *runner)
{
    if (runner->plan.scratch_bytes > RUNNER_SMALL_SCRATCH || runner->memory != MEMORY_HOST)
        return engine_alloc_scratch_of(runner->engine, runner->memory, runner->plan.scratch_bytes);
    if (!runner->small_scratch)
        runner->small_scratch = engine_alloc_scratch(runner->engine, RUNNER_SMALL_SCRATCH);
    return (struct memory_ref){runner->small_scratch};
}

/* Small collectives are always cut for the CPU, since a peer may run one from a cached schedule. */
static inline void choose_chunks(struct runner *runner, bool is_large)
{
    struct plan *plan = &runner->plan;
    plan->for_gpus = unlikely(runner->group_has_gpu) && is_large;
    plan->chunk_bytes = runner->cpu_chunk_bytes;
    plan->window_bytes = is_large && !plan->for_gpus ? runner->cpu_window_bytes : 0;
    runner->steps_ahead = plan->window_bytes ? NIC_STEPS_AHEAD : STEPS_AHEAD;
    runner->posted_bytes_max = BYTES_AHEAD;
    if (!plan->for_gpus)
        return;
    if (!runner->engine->settings->chunk_bytes)
        plan->chunk_bytes = gpu_chunk_bytes(plan->layout->hosts == 1);
    runner->posted_bytes_max = MAX(GPU_CHUNKS_AHEAD * plan->chunk_bytes, BYTES_AHEAD);
}

/* Steps retire in order, so a receive that has landed in place stays until the tasks before it are
 * done. A round may have one for each peer, and those must not keep the next tasks from workers. */
static inline size_t steps_executing_max(const struct plan *plan, const struct executor *executor)
{
    if (!plan->window_bytes || executor->depth == 1)
        return executor->depth;
    return MAX(executor->depth, MIN((size_t)plan->layout->size, NIC_DEPTH_MAX));
}

void runner_start(struct runner *runner, const struct operation *operation)
{
    const struct call *call = &operation->call;
    struct plan *plan = &runner->plan;
    size_t block_bytes = call->count * operation->element_size;
    bool is_list = call->kind == COLLECTIVE_ALLREDUCE && operation->in.list && operation->out.list;
    bool copies = unlikely(is_list) && list_is_partly_in_place(operation);
    bool uses_gpu = operation_uses_gpu(operation);
    const struct executor *executor = runner->engine->executor;

    plan_describe_call(plan, operation);
    runner->operation = operation;
    runner->registrations = operation->registrations;
    runner->premultiplies = call->op == VB_PREMUL_SUM;
    runner->memory = uses_gpu ? MEMORY_DEVICE : MEMORY_HOST;
    choose_chunks(runner, block_bytes > STEP_BUFFERED_BYTES || call->form == CALL_UNEVEN);
    runner->depth = steps_executing_max(plan, uses_gpu ? executor->gpu : executor);
    runner->next_round = 0;
    runner->outgrows_cache = plan->private_output = plan->buffers_output = false;
    runner->buffers_to_copy = copies ? operation->in.blocks : 0;
    plan->in_place = is_list ? copies : operation->in_place;
    view_open(&runner->in, operation, copies ? &operation->out : &operation->in);
    view_open(&runner->out, operation, &operation->out);
    if (block_bytes > STEP_BUFFERED_BYTES) {
        size_t blocks = is_list ? 2 : operation->in.blocks + operation->out.blocks;
        /* An output that is read first is in the cache anyway. */
        bool overwrites_input =
            plan->in_place && (call_reduces(call) || call->kind == COLLECTIVE_ALLTOALL);
        plan->private_output =
            !operation->output_is_shared && runner_output_is_private(runner, operation);
        plan->buffers_output =
            plan->private_output && plan->layout->hosts == 1 && !uses_gpu && !operation->out.list;
        runner->outgrows_cache = !overwrites_input && block_bytes * blocks > runner->cache_bytes;
    }

    sched_prepare(call->algo, plan);
    runner->scratch = plan->scratch_bytes ? find_scratch(runner) : (struct memory_ref){0};
}

/* ---- For a group ---- */

static int awaited_peer(const void *runner)
{
    return runner_awaited_peer(runner);
}

vb_status runner_init(struct runner *runner, struct engine *engine, struct group *group,
                      const struct plan *base, size_t cache_bytes)
{
    runner->engine = engine;
    runner->group = group;
    runner->plan = *base;
    runner->cache_bytes = cache_bytes;
    runner->cpu_chunk_bytes = base->chunk_bytes;
    runner->cpu_window_bytes = base->window_bytes;
    runner->steps_ahead = STEPS_AHEAD;
    runner->group_has_gpu = base->layout->has_gpu;
    runner->sink.take = step_queue_take;
    runner->unposted = &runner->queued;
    runner->list_copy.done = true;
    list_init(&runner->queued);
    list_init(&runner->sending);
    list_init(&runner->executing);
    list_init(&runner->spares);
    diagnosis_init(&runner->diagnosis, engine, group, awaited_peer, runner);
    runner->channels = heap_calloc(group->size, sizeof(struct channel *));
    runner->in.starts = heap_calloc(group->size, sizeof(size_t));
    runner->out.starts = heap_calloc(group->size, sizeof(size_t));
    return runner->channels && runner->in.starts && runner->out.starts ? VB_OK : VB_ERR_NOMEM;
}

void runner_close_channels(struct runner *runner)
{
    const struct group *group = runner->group;
    for (int rank = 0; rank < group->size; rank++) {
        struct link *link = links_peek(runner->engine->links, group->members[rank]);
        if (link)
            link->transport->ops->channel_close(link, group->id);
    }
    engine_flush(runner->engine);
}

static void free_steps(struct list *steps)
{
    list_for_each (step, steps, struct active_step, node)
        free(step);
}

/* Scratch that a failed collective holds goes with its generation. */
void runner_free(struct runner *runner)
{
    free_steps(&runner->queued);
    free_steps(&runner->sending);
    free_steps(&runner->executing);
    free_steps(&runner->spares);
    pool_scratch_free(runner->engine->pool, runner->small_scratch);
    free(runner->channels);
    free(runner->in.starts);
    free(runner->out.starts);
}
