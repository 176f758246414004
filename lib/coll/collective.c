#include "coll/collective.h"

#include <string.h>

#include "session/communicator.h"

void collective_init(vb_comm *comm)
{
    const struct session *session = comm->session;
    const char *fabric = session->roster.members[comm->members[0]]->fabric;
    bool rdma = fabric[0];
    for (int rank = 0; rank < comm->size; rank++)
        rdma &= strcmp(session->roster.members[comm->members[rank]]->fabric, fabric) == 0;
    comm->choices.chooser = chooser_for(&session->tuning, &comm->layout, rdma);

    comm->run.plan = (struct plan){
        .layout = &comm->layout,
        .chunk_bytes =
            (size_t)session->settings.chunk_bytes ?: sched_default_chunk_bytes(&comm->layout),
        .deterministic = session->settings.deterministic,
        .rank = comm->rank,
    };
}

static size_t travelling_size(const struct operation *operation)
{
    return unlikely(operation->narrows) ? vb_dtype_size(VB_BF16) : operation->element_size;
}

static size_t partial_size(const struct operation *operation)
{
    const struct call *call = &operation->call;
    return operation->element_size == 2 && call_reduces(call)
               ? reduce_partial_size(call->dtype, call->op)
               : travelling_size(operation);
}

static inline void describe(const struct operation *operation, struct plan *plan)
{
    const struct call *call = &operation->call;
    bool uneven_alltoall = call->kind == COLLECTIVE_ALLTOALL && call->form == CALL_UNEVEN;
    plan->collective = call->kind;
    plan->root = call->peer;
    plan->count = call->count;
    plan->counts = uneven_alltoall             ? operation->in.counts
                   : call->form == CALL_UNEVEN ? operation->counts
                                               : NULL;
    plan->out_counts = uneven_alltoall ? operation->out.counts : NULL;
    plan->element_size = travelling_size(operation);
    plan->partial_size = partial_size(operation);
}

static bool covers(const vb_comm *comm, const struct operation *operation)
{
    struct plan plan = comm->run.plan;
    describe(operation, &plan);
    return sched_covers(operation->asked_algo, &plan);
}

void collective_resolve(vb_comm *comm, struct operation *operation)
{
    struct call *call = &operation->call;
    if (unlikely(comm->session->settings.bf16_wire))
        operation->narrows = comm->layout.hosts > 1 && call_reduces(call) &&
                             call->dtype == VB_F32 && call->op != VB_PREMUL_SUM;
    call->algo = operation->asked_algo;
    if (likely(call->algo == VB_ALGO_AUTO) || !covers(comm, operation)) {
        int size_class = size_class_of(call->count * travelling_size(operation));
        bool wide = partial_size(operation) != travelling_size(operation);
        uint8_t *chosen = &comm->choices.algo[call->kind][wide][size_class];
        if (unlikely(*chosen == VB_ALGO_AUTO))
            *chosen =
                chooser_pick(&comm->choices.chooser, &comm->run.plan, call->kind, wide, size_class);
        call->algo = *chosen;
    }
    uint64_t rest = (uint64_t)call->peer << 40 | (uint64_t)call->algo << 32 | call->op << 24 |
                    call->dtype << 16 | call->form << 8 | call->kind;
    call->digest = hash_mix(hash_mix(call->digest, call->count), rest);
}

void collective_start(vb_comm *comm, const struct operation *operation)
{
    describe(operation, &comm->run.plan);
    run_start(&comm->run, operation);
}

void collective_time(vb_comm *comm, vb_work *work)
{
    comm->run.timing = timing_is_on(&work->timing) ? &work->timing : NULL;
    if (unlikely(comm->run.timing) && !work->timing.started)
        timing_start(&work->timing, comm->history.sequence);
}

bool collective_advance(vb_comm *comm)
{
    vb_work *work = group_first_collective(comm);
    const struct operation *operation = work->operation;
    if (unlikely(operation->call.form == CALL_FUSIBLE))
        return fusion_advance(comm);
    bool moved = !comm->run.operation;
    if (moved) {
        history_add(&comm->history, &operation->call, operation->name);
        collective_time(comm, work);
        collective_start(comm, operation);
    }
    moved |= run_advance(&comm->run);
    if (comm->run.operation)
        return moved;
    if (timing_is_on(&work->timing)) {
        timing_settle(&work->timing);
        work->timing.scratch_bytes = comm->run.plan.scratch_bytes;
    }
    work_end(work, VB_OK);
    return moved;
}
