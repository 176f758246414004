#include "coll/fusion.h"

#include <stdlib.h>

#define FUSION_BYTES_MAX (64 * KIB) /* of one operation */
/* Past this, a batch gains nothing more, and its first operation only ends later. */
#define BATCH_BYTES_MAX MIB

static const struct settings *settings_of(const struct fusion *fusion)
{
    return fusion->runner->engine->settings;
}

/* The timer only wakes the driver, whose next pass sees that the time is up. */
static void on_hold_timer(struct timer *timer, int64_t now)
{
}

vb_status fusion_init(struct fusion *fusion, struct planner *planner, struct runner *runner)
{
    *fusion = (struct fusion){planner, runner, .hold_timer.expired = on_hold_timer};
    size_t most = settings_of(fusion)->max_batch_size;
    if (most < 2)
        return VB_OK;
    fusion->ins = heap_calloc(most, sizeof *fusion->ins);
    fusion->outs = heap_calloc(most, sizeof *fusion->outs);
    fusion->counts = heap_calloc(most, sizeof *fusion->counts);
    return fusion->ins && fusion->outs && fusion->counts ? VB_OK : VB_ERR_NOMEM;
}

void fusion_free(struct fusion *fusion)
{
    free(fusion->ins);
    free(fusion->outs);
    free(fusion->counts);
}

void fusion_mark(const struct fusion *fusion, struct operation *operation)
{
    struct call *call = &operation->call;
    if (fusion->ins && call->kind == COLLECTIVE_ALLREDUCE && call->op != VB_PREMUL_SUM &&
        !operation->in.counts && call->count * operation->element_size <= FUSION_BYTES_MAX) {
        call->form = CALL_FUSIBLE;
        call->digest = operation->asked_algo; /* from which the batch's algorithm follows */
    }
}

static void set_queued(struct fusion *fusion, size_t queued)
{
    const struct settings *settings = settings_of(fusion);
    size_t limit = settings->max_enqueued_batches * settings->max_batch_size;
    fusion->queued = queued;
    fusion->full = limit && queued >= limit;
}

bool fusion_note_queued(struct fusion *fusion, const struct operation *operation)
{
    if (operation->call.form != CALL_FUSIBLE)
        return fusion->holding;
    set_queued(fusion, fusion->queued + 1);
    return fusion->holding && fusion->queued >= (size_t)settings_of(fusion)->max_batch_size;
}

static void stop_holding(struct fusion *fusion)
{
    fusion->holding = false;
    timers_cancel(&fusion->runner->engine->timers, &fusion->hold_timer);
}

void fusion_abandon(struct fusion *fusion)
{
    stop_holding(fusion);
    set_queued(fusion, 0);
}

/* ---- Proposing ---- */

static struct range bounds_of(const void *buffer, size_t bytes)
{
    return range_of((uintptr_t)buffer, bytes);
}

static struct range widen(struct range bounds, struct range by)
{
    return (struct range){MIN(bounds.start, by.start), MAX(bounds.end, by.end)};
}

/* Collectives take effect in order, so one that shares a written buffer must run later. */
static bool depends_on_batch(const struct fusion *fusion, struct range in, struct range out,
                             size_t element_size)
{
    for (int i = 0; i < fusion->batch; i++) {
        struct range read = bounds_of(fusion->ins[i], fusion->counts[i] * element_size);
        struct range written = bounds_of(fusion->outs[i], fusion->counts[i] * element_size);
        if (ranges_overlap(written, in) || ranges_overlap(written, out) ||
            ranges_overlap(read, out))
            return true;
    }
    return false;
}

/* Lists the operations that could form the batch. Whether one that is queued later could join. */
static bool propose(struct fusion *fusion, const struct operation *first)
{
    struct group *group = fusion->runner->group;
    struct range all_ins = {UINTPTR_MAX, 0}, all_outs = all_ins; /* to spare most of the search */
    size_t total = 0;
    fusion->batch = 0;
    list_for_each (work, &group->collectives, vb_work, node) {
        const struct operation *next = work->operation;
        size_t bytes = next->call.count * next->element_size;
        struct range in = bounds_of(next->in.base, bytes), out = bounds_of(next->out.base, bytes);
        if (next->call.form != CALL_FUSIBLE || next->call.dtype != first->call.dtype ||
            next->call.op != first->call.op || next->asked_algo != first->asked_algo ||
            next->in_memory != first->in_memory || next->out_memory != first->out_memory ||
            (total += bytes) > BATCH_BYTES_MAX)
            return false;
        if (!work_is_ready(work))
            return true;
        if ((ranges_overlap(all_outs, in) || ranges_overlap(all_outs, out) ||
             ranges_overlap(all_ins, out)) &&
            depends_on_batch(fusion, in, out, next->element_size))
            return false;
        all_ins = widen(all_ins, in);
        all_outs = widen(all_outs, out);
        fusion->ins[fusion->batch] = next->in.base;
        fusion->outs[fusion->batch] = next->out.base;
        fusion->counts[fusion->batch] = next->call.count;
        if (++fusion->batch == settings_of(fusion)->max_batch_size)
            return false;
    }
    return true;
}

/* Whether to wait for more operations. A caller that waits will queue nothing more. */
static bool hold(struct fusion *fusion)
{
    struct engine *engine = fusion->runner->engine;
    int64_t now = clock_now();
    if (!fusion->holding) {
        fusion->holding = true;
        timers_set(&engine->timers, &fusion->hold_timer,
                   now + settings_of(fusion)->batch_timeout_us * MICROSECOND);
    }
    return now < fusion->hold_timer.due && !engine->callers;
}

/* ---- Running ---- */

static void start_agreeing(struct fusion *fusion, const struct operation *first)
{
    struct group *group = fusion->runner->group;
    fusion->operation = operation_agree_on(&fusion->batch, sizeof fusion->batch, VB_I32, VB_MIN);
    fusion->state = FUSION_AGREEING;
    stop_holding(fusion);
    history_add(&group->history, &first->call, first->name);
    runner_record_times(fusion->runner, group_first_collective(group));
    planner_resolve(fusion->planner, &fusion->operation);
    runner_start(fusion->runner, &fusion->operation);
}

/* The wait for the peers came while the ranks agreed, so only the first operation shows it. */
static void time_batch(struct fusion *fusion)
{
    struct group *group = fusion->runner->group;
    uint64_t now = ticks_now(), sequence = group->history.sequence - fusion->batch;
    list_for_each (work, &group->collectives, vb_work, node) {
        struct timing *timing = &work->timing;
        if (sequence++ == group->history.sequence)
            break;
        if (!timing_is_on(timing))
            continue;
        timing->started = timing->started ?: now;
        timing->arrived = now;
        timing->sequence = sequence;
        timing->batch = fusion->batch;
        timing->algo = fusion->operation.call.algo;
        timing->scratch_bytes = fusion->runner->plan.scratch_bytes;
    }
}

static void start_batch(struct fusion *fusion, const struct operation *first)
{
    struct group *group = fusion->runner->group;
    fusion->operation = (struct operation){
        .call = {.kind = COLLECTIVE_ALLREDUCE, .dtype = first->call.dtype, .op = first->call.op},
        .in = {.list = fusion->ins, .counts = fusion->counts, .blocks = fusion->batch},
        .out = {.list = fusion->outs, .counts = fusion->counts, .blocks = fusion->batch},
        .in_memory = first->in_memory,
        .out_memory = first->out_memory,
        .asked_algo = first->asked_algo,
        .element_size = first->element_size,
    };
    int taken = 0;
    bool timed = false;
    list_for_each (work, &group->collectives, vb_work, node) {
        if (taken++ == fusion->batch)
            break;
        if (work->operation != first)
            history_add(&group->history, &work->operation->call, work->operation->name);
        fusion->operation.call.count += work->operation->call.count;
        timed |= timing_is_on(&work->timing);
    }
    fusion->state = FUSION_RUNNING;
    fusion->runner->engine->counters->batches++;
    planner_resolve(fusion->planner, &fusion->operation);
    runner_start(fusion->runner, &fusion->operation);
    if (timed)
        time_batch(fusion);
}

bool fusion_advance(struct fusion *fusion)
{
    struct runner *runner = fusion->runner;
    const struct operation *first = group_first_collective(runner->group)->operation;
    bool moved = fusion->state == FUSION_IDLE;
    if (moved && propose(fusion, first) && hold(fusion))
        return false;
    if (moved)
        start_agreeing(fusion, first);

    moved |= runner_advance(runner);
    if (runner->operation)
        return moved;
    if (fusion->state == FUSION_AGREEING) {
        start_batch(fusion, first);
    } else {
        for (int i = 0; i < fusion->batch; i++)
            work_end(group_first_collective(runner->group));
        set_queued(fusion, fusion->queued - fusion->batch);
        fusion->state = FUSION_IDLE;
    }
    return true;
}
