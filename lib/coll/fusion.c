#include "coll/fusion.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/heap.h"
#include "session/communicator.h"

#define FUSION_BYTES_MAX (64 * KIB) /* of one operation */
/* Past this, a batch gains nothing more, and its first operation only ends later. */
#define BATCH_BYTES_MAX MIB

vb_status fusion_create(vb_comm *comm)
{
    struct fusion *fusion = &comm->fusion;
    size_t most = comm->session->settings.max_batch_size;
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

void fusion_mark(const vb_comm *comm, struct operation *operation)
{
    struct call *call = &operation->call;
    if (comm->fusion.ins && call->kind == COLLECTIVE_ALLREDUCE && call->op != VB_PREMUL_SUM &&
        !operation->in.counts && call->count * operation->element_size <= FUSION_BYTES_MAX) {
        call->form = CALL_FUSIBLE;
        call->digest = operation->asked_algo; /* from which the batch's algorithm follows */
    }
}

void fusion_count(vb_comm *comm, int change)
{
    const struct settings *settings = &comm->session->settings;
    size_t limit = settings->max_enqueued_batches * settings->max_batch_size;
    comm->fusion.queued += change;
    comm->fusion.full = limit && comm->fusion.queued >= limit;
}

bool fusion_should_close(const vb_comm *comm, const struct operation *operation)
{
    return comm->fusion.holding &&
           (operation->call.form != CALL_FUSIBLE ||
            comm->fusion.queued >= (size_t)comm->session->settings.max_batch_size);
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
static bool propose(vb_comm *comm, const struct operation *first)
{
    struct fusion *fusion = &comm->fusion;
    struct range all_ins = {UINTPTR_MAX, 0}, all_outs = all_ins; /* to spare most of the search */
    size_t total = 0;
    fusion->batch = 0;
    list_for_each (work, &comm->collectives, vb_work, node) {
        const struct operation *next = work->operation;
        size_t bytes = next->call.count * next->element_size;
        struct range in = bounds_of(next->in.base, bytes), out = bounds_of(next->out.base, bytes);
        if (next->call.form != CALL_FUSIBLE || next->call.dtype != first->call.dtype ||
            next->call.op != first->call.op || next->asked_algo != first->asked_algo ||
            (total += bytes) > BATCH_BYTES_MAX)
            return false;
        if ((ranges_overlap(all_outs, in) || ranges_overlap(all_outs, out) ||
             ranges_overlap(all_ins, out)) &&
            depends_on_batch(fusion, in, out, next->element_size))
            return false;
        all_ins = widen(all_ins, in);
        all_outs = widen(all_outs, out);
        fusion->ins[fusion->batch] = next->in.base;
        fusion->outs[fusion->batch] = next->out.base;
        fusion->counts[fusion->batch] = next->call.count;
        if (++fusion->batch == comm->session->settings.max_batch_size)
            return false;
    }
    return true;
}

/* A caller that waits will queue nothing more. */
static bool hold(vb_comm *comm)
{
    struct fusion *fusion = &comm->fusion;
    struct engine *engine = &comm->session->engine;
    int64_t now = clock_now();
    if (!fusion->holding)
        fusion->hold_until = now + comm->session->settings.batch_timeout_us * MICROSECOND;
    fusion->holding = now < fusion->hold_until && !engine->callers;
    if (fusion->holding)
        engine->next_alarm = MIN(engine->next_alarm, fusion->hold_until);
    return fusion->holding;
}

/* ---- Running ---- */

static void start_vote(vb_comm *comm, const struct operation *first)
{
    struct fusion *fusion = &comm->fusion;
    struct buffer ballot = {.base = (char *)&fusion->batch, .blocks = 1};
    fusion->operation = (struct operation){
        .call = {.kind = COLLECTIVE_ALLREDUCE, .count = 1, .dtype = VB_I32, .op = VB_MIN},
        .in = ballot,
        .out = ballot,
        .in_place = true,
        .element_size = sizeof fusion->batch,
    };
    fusion->state = FUSION_VOTING;
    fusion->holding = false;
    history_add(&comm->history, &first->call, first->name);
    collective_time(comm, group_first_collective(comm));
    collective_resolve(comm, &fusion->operation);
    collective_start(comm, &fusion->operation);
}

/* The wait for the peers was the vote's, so only the first operation shows it. */
static void time_batch(vb_comm *comm)
{
    const struct fusion *fusion = &comm->fusion;
    uint64_t now = ticks_now(), sequence = comm->history.sequence - fusion->batch;
    list_for_each (work, &comm->collectives, vb_work, node) {
        struct timing *timing = &work->timing;
        if (sequence++ == comm->history.sequence)
            break;
        if (!timing_is_on(timing))
            continue;
        timing->started = timing->started ?: now;
        timing->arrived = now;
        timing->sequence = sequence;
        timing->batch = fusion->batch;
        timing->algo = fusion->operation.call.algo;
        timing->scratch_bytes = comm->run.plan.scratch_bytes;
    }
}

static void start_batch(vb_comm *comm, const struct operation *first)
{
    struct fusion *fusion = &comm->fusion;
    fusion->operation = (struct operation){
        .call = {.kind = COLLECTIVE_ALLREDUCE, .dtype = first->call.dtype, .op = first->call.op},
        .in = {.list = fusion->ins, .counts = fusion->counts, .blocks = fusion->batch},
        .out = {.list = fusion->outs, .counts = fusion->counts, .blocks = fusion->batch},
        .asked_algo = first->asked_algo,
        .element_size = first->element_size,
    };
    int taken = 0;
    bool timed = false;
    list_for_each (work, &comm->collectives, vb_work, node) {
        if (taken++ == fusion->batch)
            break;
        if (work->operation != first)
            history_add(&comm->history, &work->operation->call, work->operation->name);
        fusion->operation.call.count += work->operation->call.count;
        timed |= timing_is_on(&work->timing);
    }
    fusion->state = FUSION_RUNNING;
    comm->session->counters.batches++;
    collective_resolve(comm, &fusion->operation);
    collective_start(comm, &fusion->operation);
    if (timed)
        time_batch(comm);
}

bool fusion_advance(vb_comm *comm)
{
    struct fusion *fusion = &comm->fusion;
    const struct operation *first = group_first_collective(comm)->operation;
    bool moved = fusion->state == FUSION_IDLE;
    if (moved && propose(comm, first) && hold(comm))
        return false;
    if (moved)
        start_vote(comm, first);

    moved |= run_advance(&comm->run);
    if (comm->run.operation)
        return moved;
    if (fusion->state == FUSION_VOTING) {
        start_batch(comm, first);
    } else {
        for (int i = 0; i < fusion->batch; i++)
            work_end(group_first_collective(comm), VB_OK);
        fusion->state = FUSION_IDLE;
    }
    return true;
}
