#include "engine/recording.h"

#include "session/communicator.h"
#include "session/routes.h"
#include "stats/recorder.h"

vb_status recording_open(struct session *session)
{
    char port_folder[PATH_MAX] = "";
    struct transport *device = session->transports[TRANSPORT_VERBS];
    if (device)
        device->ops->counters_folders(device, port_folder, sizeof port_folder);
    return recorder_create(&session->settings, session->member_id, session->pool, port_folder,
                           &session->recorder);
}

__attribute__((noinline)) static void move(struct session *session)
{
    struct standing place = {session->links.job, session->links.generation, session->roster.rank,
                             session->roster.size, session->control.clock_offset};
    recorder_move(session->recorder, &place);
}

/* Before each record, so that no change of members or of the clock has to tell the recorder. */
static inline void note_place(struct session *session)
{
    const struct standing *known = &session->recorder->place;
    if (unlikely(known->generation != session->links.generation ||
                 known->ranks != session->roster.size ||
                 known->clock_offset != session->control.clock_offset))
        move(session);
}

void recording_close(struct session *session)
{
    struct recorder *recorder = session->recorder;
    if (!recorder)
        return;
    if (recorder->threads && (session->control.joined || recorder->place.ranks)) {
        note_place(session);
        recorder_end_run(recorder, &session->counters);
    }
    recorder_destroy(recorder);
    session->recorder = NULL;
}

/* ---- Records ---- */

static inline struct record *claim(struct session *session, enum record_kind kind,
                                   const struct timing *timing)
{
    uint64_t now = ticks_now();
    note_place(session);
    struct record *record = record_queue_claim(&session->recorder->records, false);
    if (likely(record)) {
        record->kind = kind;
        record->ticks = now;
        record->step = timing->step;
    }
    return record;
}

static size_t sum(const size_t *counts, size_t blocks)
{
    size_t total = 0;
    while (blocks--)
        total += counts[blocks];
    return total;
}

static inline size_t elements_in(const struct buffer *buffer, const struct call *call)
{
    return unlikely(buffer->counts) ? sum(buffer->counts, buffer->blocks)
                                    : buffer->blocks * call->count;
}

/* As `verbena perf` counts: where some rank has a block for each rank, all of those. */
static inline size_t elements_moved(const vb_comm *comm, const struct operation *operation)
{
    const struct call *call = &operation->call;
    switch (call->kind) {
    case COLLECTIVE_ALLTOALL:
        return elements_in(&operation->in, call);
    case COLLECTIVE_REDUCE_SCATTER:
    case COLLECTIVE_ALLGATHER:
    case COLLECTIVE_GATHER:
    case COLLECTIVE_SCATTER:
        return operation->counts ? sum(operation->counts, comm->size) : comm->size * call->count;
    default:
        return call->count;
    }
}

static inline void describe_memory(struct recorder *recorder, const struct operation *operation,
                                   struct operation_record *record)
{
    const struct buffer *tensor = operation->out.blocks ? &operation->out : &operation->in;
    const void *address = unlikely(tensor->list && tensor->blocks) ? tensor->list[0] : tensor->base;
    record->has_output = operation->out.blocks;
    record->address = (uintptr_t)address;
    record->elements = elements_in(tensor, &operation->call);
    record->pool_in_use = atomic_load_explicit(&recorder->pool_in_use, memory_order_relaxed);
    record->pool_peak = atomic_load_explicit(&recorder->pool_peak, memory_order_relaxed);

    struct pool_allocation chunk;
    bool pooled = record->pool_in_use && address && pool_describe(recorder->pool, address, &chunk);
    record->allocation = pooled ? chunk.id : 0;
    record->allocated_bytes = pooled ? chunk.allocated_bytes : 0;
}

static inline void describe_call(const vb_comm *comm, const struct call *call,
                                 struct operation_record *record)
{
    record->type = call_kind_name(call);
    record->group = comm->id;
    record->ranks = comm->size;
    record->peer = call->peer;
    record->tag = call->tag;
    record->dtype = call->dtype;
    record->op = call->op;
    record->reduces = call_reduces(call);
    record->has_root = call_has_root(call);
    record->is_message = !call_is_collective(call);
}

void recording_add_operation(vb_comm *comm, const struct operation *operation,
                             const struct call *call, const struct timing *timing, vb_status status)
{
    struct recorder *recorder = comm->session->recorder;
    struct record *slot = recorder_takes(recorder, THREAD_OPERATIONS)
                              ? claim(comm->session, RECORD_OPERATION, timing)
                              : NULL;
    if (unlikely(!slot))
        return;
    struct operation_record *record = &slot->operation;
    record->called = timing->called;
    record->started = timing->started ? timing->started : slot->ticks;
    record->arrived = timing->arrived && status == VB_OK ? timing->arrived : slot->ticks;
    record->sequence = timing->sequence;
    record->batch = timing->batch;
    record->algo = timing->batch ? timing->algo : call->algo;
    record->scratch_bytes = timing->scratch_bytes;
    record->status = status;
    record->bytes = elements_moved(comm, operation) * operation->element_size;
    describe_call(comm, call, record);
    describe_memory(recorder, operation, record);
    if (unlikely(timing->matched) && status == VB_OK) {
        record->peer = timing->source;
        record->bytes = timing->received_bytes;
        record->elements = timing->received_bytes / operation->element_size;
    }
    record->name[0] = '\0';
    if (operation->name)
        text_copy(record->name, sizeof record->name, operation->name);
    record_queue_publish(&recorder->records);
}

void recording_add_transfer(vb_comm *comm, const struct timing *timing, int peer, size_t bytes,
                            bool sends, uint64_t posted)
{
    struct session *session = comm->session;
    struct record *record =
        timing->transfers && peer != comm->rank ? claim(session, RECORD_TRANSFER, timing) : NULL;
    if (!record)
        return;
    int member = comm->members[peer];
    record->transfer = (struct transfer_record){MAX(posted, timing->started), bytes, member,
                                                routes_transport(session, member), sends};
    record_queue_publish(&session->recorder->records);
}

/* ---- The public side ---- */

static vb_status mark_step(vb_comm *comm, const uint64_t *beginning)
{
    TRY(group_check(comm));
    struct session *session = comm->session;
    struct recorder *recorder = session->recorder;
    lock_acquire(&session->lock);
    if (recorder->threads)
        note_place(session);
    /* The NIC's counters are read as the beginning is encoded. */
    bool drains = beginning ? recorder_takes(recorder, THREAD_COUNTERS) : recorder->active;
    vb_status status = beginning ? recorder_begin_step(recorder, *beginning, &session->counters)
                                 : recorder_end_step(recorder, &session->counters);
    lock_release(&session->lock);
    TRY(status);

    pool_set_step(session->pool, beginning ? *beginning : 0);
    if (drains)
        recorder_drain(recorder);
    return VB_OK;
}

vb_status vb_step_begin(vb_comm *comm, uint64_t step)
{
    return WITHIN(mark_step(comm, &step), "vb_step_begin");
}

vb_status vb_step_end(vb_comm *comm)
{
    return WITHIN(mark_step(comm, NULL), "vb_step_end");
}

static vb_status get_step(vb_comm *comm, vb_stats_message message, void **data, size_t *bytes)
{
    TRY(group_check(comm));
    if (message != VB_STATS_STEP_STATS && message != VB_STATS_RUN_METADATA)
        return FAIL(VB_ERR_INVALID,
                    "message %d is neither VB_STATS_STEP_STATS nor VB_STATS_RUN_METADATA", message);
    if (!data || !bytes)
        return FAIL(VB_ERR_INVALID, "%s is NULL", data ? "bytes" : "data");
    return recorder_last_step(comm->session->recorder, message, data, bytes);
}

vb_status vb_get_step_stats(vb_comm *comm, vb_stats_message message, void **data, size_t *bytes)
{
    return WITHIN(get_step(comm, message, data, bytes), "vb_get_step_stats");
}
