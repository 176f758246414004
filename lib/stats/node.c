#include "stats/node.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/names.h"
#include "base/printable.h"
#include "stats/format.h"

const char *const stats_thread_names[THREAD_COUNT] = {
    [THREAD_OPERATIONS] = "operations",
    [THREAD_TRANSFERS] = "transfers",
    [THREAD_COUNTERS] = "counters",
    [THREAD_ALLOCATIONS] = "allocations",
};

static const Tensorflow__DataType data_types[DTYPE_COUNT] = {
    [VB_I8] = TENSORFLOW__DATA_TYPE__DT_INT8,       [VB_U8] = TENSORFLOW__DATA_TYPE__DT_UINT8,
    [VB_I16] = TENSORFLOW__DATA_TYPE__DT_INT16,     [VB_I32] = TENSORFLOW__DATA_TYPE__DT_INT32,
    [VB_U32] = TENSORFLOW__DATA_TYPE__DT_UINT32,    [VB_I64] = TENSORFLOW__DATA_TYPE__DT_INT64,
    [VB_U64] = TENSORFLOW__DATA_TYPE__DT_UINT64,    [VB_F16] = TENSORFLOW__DATA_TYPE__DT_HALF,
    [VB_BF16] = TENSORFLOW__DATA_TYPE__DT_BFLOAT16, [VB_F32] = TENSORFLOW__DATA_TYPE__DT_FLOAT,
    [VB_F64] = TENSORFLOW__DATA_TYPE__DT_DOUBLE,    [VB_BOOL] = TENSORFLOW__DATA_TYPE__DT_BOOL,
};

/* A node in the making. Its label is "name = type(attribute=value, ...)". */
struct draft {
    Tensorflow__NodeExecStats node;
    char name[RECORD_NAME_MAX + 24];
    size_t length;
    char label[NODE_ATTRIBUTES_MAX + 256];
};

PRINTF_LIKE(2) static void add_to_label(struct draft *draft, const char *format, ...)
{
    size_t room = sizeof draft->label - draft->length;
    va_list arguments;
    va_start(arguments, format);
    size_t wanted = vsnprintf(draft->label + draft->length, room, format, arguments);
    va_end(arguments);
    draft->length += MIN(wanted, room - 1);
}

static void start_draft(struct draft *draft, enum stats_thread thread, const char *name,
                        const char *type, uint64_t serial, struct step_mark step)
{
    tensorflow__node_exec_stats__init(&draft->node);
    draft->node.thread_id = thread;
    draft->node.node_name = draft->name;
    draft->node.timeline_label = draft->label;
    draft->length = 0;
    snprintf(draft->name, sizeof draft->name, "%s_%" PRIu64, name, serial);
    if (step.marked)
        add_to_label(draft, "%s = %s(step=%" PRIu64 ", ", draft->name, type, step.number);
    else
        add_to_label(draft, "%s = %s(", draft->name, type);
}

/* Ticks from different cores may be a little out of order; the times never are. */
static void set_times(struct draft *draft, const struct tick_scale *scale, uint64_t called,
                      uint64_t started, uint64_t arrived, uint64_t ended)
{
    int64_t scheduled = tick_scale_time(scale, called);
    int64_t start = MAX(scheduled, tick_scale_time(scale, started));
    int64_t end = MAX(start, tick_scale_time(scale, ended));
    int64_t arrival = MIN(end, MAX(start, tick_scale_time(scale, arrived)));

    Tensorflow__NodeExecStats *node = &draft->node;
    node->scheduled_nanos = scheduled;
    node->all_start_nanos = start;
    node->op_start_rel_nanos = arrival - start;
    node->op_end_rel_nanos = node->all_end_rel_nanos = end - start;
    node->scheduled_micros = scheduled / MICROSECOND;
    node->all_start_micros = start / MICROSECOND;
    node->op_start_rel_micros = arrival / MICROSECOND - node->all_start_micros;
    node->op_end_rel_micros = node->all_end_rel_micros = end / MICROSECOND - node->all_start_micros;
}

static size_t pack(struct draft *draft, uint8_t *packed)
{
    Tensorflow__NodeExecStats *node = &draft->node;
    Tensorflow__DeviceStepStats device = TENSORFLOW__DEVICE_STEP_STATS__INIT;
    device.n_node_stats = 1;
    device.node_stats = &node;
    return tensorflow__device_step_stats__pack(&device, packed);
}

static void set_level(Tensorflow__AllocatorMemoryUsed *pool, char *name, struct pool_level level)
{
    pool->allocator_name = name;
    pool->allocator_bytes_in_use = level.in_use;
    pool->peak_bytes = MAX(level.peak, level.in_use);
}

/* `own` is the pool of the node's own memory. The host's always comes first, where older readers
 * look for it, and the device's follows once it has been used. */
static size_t pack_with_pools(struct draft *draft, Tensorflow__AllocatorMemoryUsed *own,
                              bool on_device, struct pool_levels levels, uint8_t *packed)
{
    Tensorflow__AllocatorMemoryUsed other = TENSORFLOW__ALLOCATOR_MEMORY_USED__INIT;
    Tensorflow__AllocatorMemoryUsed *pools[] = {on_device ? &other : own, on_device ? own : &other};
    set_level(pools[0], STATS_POOL_ALLOCATOR, levels.host);
    set_level(pools[1], STATS_DEVICE_POOL_ALLOCATOR, levels.device);
    draft->node.n_memory = pools[1]->peak_bytes ? 2 : 1;
    draft->node.memory = pools;
    size_t bytes = pack(draft, packed);
    draft->node.memory = NULL;
    return bytes;
}

/* ---- Operations ---- */

static void label_group_name(struct draft *draft, const char *name)
{
    add_to_label(draft, ", group_name=");
    while (*name) {
        size_t plain = strcspn(name, STATS_ESCAPED_CHARACTERS);
        add_to_label(draft, "%.*s", (int)plain, name);
        name += plain;
        if (*name)
            add_to_label(draft, "%%%02X", *name++);
    }
}

static void label_operation(struct draft *draft, const struct operation_record *operation)
{
    add_to_label(draft, "group=%016" PRIx64 ", ranks=%d, bytes=%" PRIu64, operation->group,
                 operation->ranks, operation->bytes);
    if (operation->group_name[0])
        label_group_name(draft, operation->group_name);
    if (operation->is_message)
        add_to_label(draft, ", peer=%d, tag=%" PRId64, operation->peer, operation->tag);
    else
        add_to_label(draft, ", sequence=%" PRIu64 ", algorithm=%s", operation->sequence,
                     algo_names[operation->algo]);
    if (operation->reduces)
        add_to_label(draft, ", op=%s", op_names[operation->op]);
    if (operation->has_root)
        add_to_label(draft, ", root=%d", operation->peer);
    if (operation->batch)
        add_to_label(draft, ", batch=%" PRIu32, operation->batch);
    if (operation->on_device)
        add_to_label(draft, ", memory=device");
    if (operation->status != VB_OK)
        add_to_label(draft, ", failed=%s", vb_status_name(operation->status));
    add_to_label(draft, ")");
}

static char *allocator_of(const struct operation_record *operation)
{
    if (operation->on_device)
        return operation->allocation ? STATS_DEVICE_POOL_ALLOCATOR : STATS_OTHER_DEVICE_ALLOCATOR;
    return operation->allocation ? STATS_POOL_ALLOCATOR : STATS_OTHER_ALLOCATOR;
}

static size_t pack_with_tensor(struct draft *draft, const struct operation_record *operation,
                               uint8_t *packed)
{
    Tensorflow__AllocationDescription allocation = TENSORFLOW__ALLOCATION_DESCRIPTION__INIT;
    allocation.requested_bytes = operation->elements * vb_dtype_size(operation->dtype);
    allocation.allocated_bytes = operation->allocated_bytes;
    allocation.allocator_name = allocator_of(operation);
    allocation.allocation_id = operation->allocation;
    allocation.ptr = operation->address;

    Tensorflow__TensorShapeProto__Dim dim = TENSORFLOW__TENSOR_SHAPE_PROTO__DIM__INIT;
    Tensorflow__TensorShapeProto shape = TENSORFLOW__TENSOR_SHAPE_PROTO__INIT;
    dim.size = operation->elements;
    shape.n_dim = 1;
    shape.dim = (Tensorflow__TensorShapeProto__Dim *[]){&dim};

    Tensorflow__TensorDescription tensor = TENSORFLOW__TENSOR_DESCRIPTION__INIT;
    Tensorflow__NodeOutput output = TENSORFLOW__NODE_OUTPUT__INIT;
    tensor.dtype = data_types[operation->dtype];
    tensor.shape = &shape;
    tensor.allocation_description = &allocation;
    output.tensor_description = &tensor;

    Tensorflow__MemoryStats scratch = TENSORFLOW__MEMORY_STATS__INIT;
    Tensorflow__AllocatorMemoryUsed pool = TENSORFLOW__ALLOCATOR_MEMORY_USED__INIT;
    scratch.temp_memory_size = operation->scratch_bytes;
    pool.total_bytes = pool.live_bytes = operation->allocated_bytes;

    Tensorflow__NodeExecStats *node = &draft->node;
    node->n_output = operation->has_output;
    node->output = (Tensorflow__NodeOutput *[]){&output};
    node->n_referenced_tensor = !operation->has_output && operation->elements;
    node->referenced_tensor = (Tensorflow__AllocationDescription *[]){&allocation};
    node->memory_stats = &scratch;
    return pack_with_pools(draft, &pool, operation->on_device, operation->pools, packed);
}

static size_t pack_operation(const struct record *record, const struct tick_scale *scale,
                             uint64_t serial, uint8_t *packed)
{
    const struct operation_record *operation = &record->operation;
    char name[RECORD_NAME_MAX] = "";
    if (operation->name[0])
        printable_copy(name, sizeof name, operation->name);

    struct draft draft;
    start_draft(&draft, THREAD_OPERATIONS, name[0] ? name : operation->type, operation->type,
                serial, record->step);
    label_operation(&draft, operation);
    set_times(&draft, scale, operation->called, operation->started, operation->arrived,
              record->ticks);
    return pack_with_tensor(&draft, operation, packed);
}

/* ---- The other nodes ---- */

static size_t pack_transfer(const struct record *record, const struct tick_scale *scale,
                            uint64_t serial, uint8_t *packed)
{
    const struct transfer_record *transfer = &record->transfer;
    const char *type = transfer->sends ? "transfer_out" : "transfer_in";
    struct draft draft;
    start_draft(&draft, THREAD_TRANSFERS, type, type, serial, record->step);
    add_to_label(&draft, "peer=%d, transport=%s, bytes=%" PRIu64 ")", transfer->peer,
                 transport_names[transfer->transport], transfer->bytes);
    set_times(&draft, scale, transfer->posted, transfer->posted, transfer->posted, record->ticks);
    return pack(&draft, packed);
}

static size_t pack_allocation(const struct record *record, const struct tick_scale *scale,
                              uint64_t serial, uint8_t *packed)
{
    const struct allocation_record *allocation = &record->allocation;
    const char *type = allocation->bytes < 0 ? "free" : "alloc";
    struct draft draft;
    start_draft(&draft, THREAD_ALLOCATIONS, type, type, serial, record->step);
    add_to_label(&draft, "bytes=%" PRId64 "%s)", imaxabs(allocation->bytes),
                 allocation->on_device ? ", memory=device" : "");
    set_times(&draft, scale, record->ticks, record->ticks, record->ticks, record->ticks);

    Tensorflow__AllocationRecord change = TENSORFLOW__ALLOCATION_RECORD__INIT;
    Tensorflow__AllocatorMemoryUsed pool = TENSORFLOW__ALLOCATOR_MEMORY_USED__INIT;
    change.alloc_micros = draft.node.all_start_micros;
    change.alloc_bytes = allocation->bytes;
    pool.total_bytes = pool.live_bytes = MAX(allocation->bytes, 0);
    pool.n_allocation_records = 1;
    pool.allocation_records = (Tensorflow__AllocationRecord *[]){&change};
    return pack_with_pools(&draft, &pool, allocation->on_device, allocation->pools, packed);
}

size_t node_pack(const struct record *record, const struct tick_scale *scale, uint64_t serial,
                 uint8_t packed[NODE_BYTES_MAX])
{
    if (record->kind == RECORD_OPERATION)
        return pack_operation(record, scale, serial, packed);
    if (record->kind == RECORD_TRANSFER)
        return pack_transfer(record, scale, serial, packed);
    return pack_allocation(record, scale, serial, packed);
}

size_t node_pack_counters(const struct record *begin, const struct record *end,
                          const char *attributes, const struct tick_scale *scale, uint64_t serial,
                          uint8_t packed[NODE_BYTES_MAX])
{
    struct draft draft;
    start_draft(&draft, THREAD_COUNTERS, "counters", "counters", serial, end->step);
    add_to_label(&draft, "%s)", attributes);
    set_times(&draft, scale, begin->ticks, begin->ticks, begin->ticks, end->ticks);
    return pack(&draft, packed);
}
