#include "engine/recording.h"

void recording_set_place(struct recording *recording, struct rank_place place)
{
    recording->place = place;
    recording->moved = true;
}

void recording_catch_up(struct recording *recording)
{
    int64_t clock_offset = atomic_load_explicit(recording->clock_offset, memory_order_relaxed);
    if (likely(!recording->moved && recording->place.clock_offset == clock_offset))
        return;
    recording->moved = false;
    recording->place.clock_offset = clock_offset;
    recorder_set_place(recording->recorder, &recording->place);
}

static inline struct record *claim(struct recording *recording, enum record_kind kind,
                                   const struct timing *timing)
{
    uint64_t now = ticks_now();
    recording_catch_up(recording);
    struct record *record = record_queue_claim(&recording->recorder->records, false);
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
static inline size_t elements_moved(const struct group *group, const struct operation *operation)
{
    const struct call *call = &operation->call;
    switch (call->kind) {
    case COLLECTIVE_ALLTOALL:
        return elements_in(&operation->in, call);
    case COLLECTIVE_REDUCE_SCATTER:
    case COLLECTIVE_ALLGATHER:
    case COLLECTIVE_GATHER:
    case COLLECTIVE_SCATTER:
        return operation->counts ? sum(operation->counts, group->size) : group->size * call->count;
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
    record->on_device =
        (record->has_output ? operation->out_memory : operation->in_memory) == MEMORY_DEVICE;
    record->pools = recorder_pool_levels(recorder);

    struct pool_allocation chunk;
    struct pool_level level = record->on_device ? record->pools.device : record->pools.host;
    bool pooled = level.in_use && address && pool_describe(recorder->pool, address, &chunk);
    record->allocation = pooled ? chunk.id : 0;
    record->allocated_bytes = pooled ? chunk.allocated_bytes : 0;
}

static inline void describe_call(const struct group *group, const struct call *call,
                                 struct operation_record *record)
{
    record->type = call_kind_name(call);
    record->group = group->id;
    record->ranks = group->size;
    record->peer = call->peer;
    record->tag = call->tag;
    record->dtype = call->dtype;
    record->op = call->op;
    record->reduces = call_reduces(call);
    record->has_root = call_has_root(call);
    record->is_message = !call_is_collective(call);
}

void recording_add_operation(struct recording *recording, const struct group *group,
                             const struct operation *operation, const struct call *call,
                             const struct timing *timing, vb_status status)
{
    struct recorder *recorder = recording->recorder;
    struct record *slot = recorder_takes(recorder, THREAD_OPERATIONS)
                              ? claim(recording, RECORD_OPERATION, timing)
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
    record->bytes = elements_moved(group, operation) * operation->element_size;
    describe_call(group, call, record);
    describe_memory(recorder, operation, record);
    if (unlikely(timing->matched) && status == VB_OK) {
        record->peer = timing->source;
        record->bytes = timing->received_bytes;
        record->elements = timing->received_bytes / operation->element_size;
    }
    record->name[0] = '\0';
    if (operation->name)
        text_copy(record->name, sizeof record->name, operation->name);
    record->group_name[0] = '\0';
    if (group->name[0])
        text_copy(record->group_name, sizeof record->group_name, group->name);
    record_queue_publish(&recorder->records);
}

void recording_add_transfer(struct recording *recording, const struct group *group,
                            const struct timing *timing, int peer, size_t bytes, bool sends,
                            uint64_t posted)
{
    struct record *record =
        timing->transfers && peer != group->rank ? claim(recording, RECORD_TRANSFER, timing) : NULL;
    if (!record)
        return;
    int member = group->members[peer];
    record->transfer =
        (struct transfer_record){MAX(posted, timing->started), bytes, member,
                                 recording->transport_to(recording->routes, member), sends};
    record_queue_publish(&recording->recorder->records);
}
