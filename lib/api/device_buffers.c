#include "api/device_buffers.h"

#include "gpu/pointer.h"

static vb_status check_device(struct session_gpu *own, const struct gpu_pointer *pointer)
{
    if (pointer->managed && own->gpu) /* any device can use it */
        return VB_OK;
    TRY(session_gpu_use(own, pointer->ordinal));
    if (pointer->context && pointer->context != gpu_info(own->gpu)->context)
        return FAIL(VB_ERR_INVALID, "it belongs to a context from cuCtxCreate; use the device's "
                                    "primary context, as the CUDA runtime does");
    return VB_OK;
}

/* To the driver, a whole region of the pool is one allocation. */
static vb_status check_bounds(vb_pool *pool, const void *start, size_t bytes,
                              struct gpu_pointer pointer)
{
    struct pool_allocation allocation;
    struct pool_span span;
    bool pooled = pool_describe(pool, start, &allocation);
    if (pooled) {
        pointer.start = (uintptr_t)allocation.base;
        pointer.bytes = allocation.allocated_bytes;
    } else if (pool_find(pool, start, 1, &span) && span.origin == SPAN_REGION) {
        return FAIL(VB_ERR_INVALID, "it is memory of the device pool that is not allocated");
    }
    size_t room = pointer.start + pointer.bytes - (uintptr_t)start;
    if (bytes > room)
        return FAIL(VB_ERR_INVALID,
                    "its %zu bytes run %zu past the end of its allocation on the GPU", bytes,
                    bytes - room);
    if (pointer.context || pooled)
        return VB_OK;
    /* For memory from cuMemCreate, that was the range of addresses reserved. */
    TRY(gpu_pointer_query((const char *)start + bytes - 1, &pointer));
    return pointer.on_device
               ? VB_OK
               : FAIL(VB_ERR_INVALID, "its %zu bytes run past the end of what is mapped on the GPU",
                      bytes);
}

/* A registration outlives its memory, so a NIC would go on using the old pages. */
static vb_status check_registrations(vb_pool *pool, const char *start, size_t bytes)
{
    struct pool_span range;
    for (const char *end = start + bytes;
         start < end && pool_first_registered(pool, start, end - start, &range);
         start = range.base + range.bytes) {
        struct gpu_pointer now;
        TRY(gpu_pointer_query(range.base, &now));
        if (now.on_device != (range.memory == MEMORY_DEVICE) ||
            (range.buffer_id && range.buffer_id != now.buffer_id))
            return FAIL(
                VB_ERR_INVALID,
                "the %zu bytes registered at %p were freed, and the address now holds other "
                "memory; call vb_deregister before freeing memory",
                range.bytes, (void *)range.base);
    }
    return VB_OK;
}

static vb_status check_range(vb_comm *comm, const void *start, size_t bytes, enum memory_kind *kind)
{
    struct gpu_pointer pointer;
    TRY(gpu_pointer_query(start, &pointer));
    *kind = pointer.on_device ? MEMORY_DEVICE : MEMORY_HOST;
    if (pointer.on_device || comm->session->gpu.gpu)
        TRY(check_registrations(comm->engine->pool, start, bytes));
    if (!pointer.on_device)
        return VB_OK;
    TRY(check_bounds(comm->engine->pool, start, bytes, pointer));
    return check_device(&comm->session->gpu, &pointer);
}

static vb_status check_list(vb_comm *comm, const struct buffer *buffer, size_t element_size,
                            const char *what, enum memory_kind *kind)
{
    bool is_first = true;
    for (size_t block = 0; block < buffer->blocks; block++) {
        enum memory_kind earlier = *kind;
        if (!buffer->counts[block])
            continue;
        TRY(WITHIN(
            check_range(comm, buffer->list[block], buffer->counts[block] * element_size, kind),
            "buffer %zu of the %s", block, what));
        if (!is_first && *kind != earlier)
            return FAIL(VB_ERR_INVALID,
                        "buffer %zu of the %s is in %s memory, and those before it are not; a list "
                        "must be all on the host or all on the GPU",
                        block, what, *kind == MEMORY_DEVICE ? "GPU" : "host");
        is_first = false;
    }
    return VB_OK;
}

static vb_status check_buffer(vb_comm *comm, const struct operation *operation,
                              const struct buffer *buffer, const char *what, enum memory_kind *kind)
{
    if (buffer->list)
        return check_list(comm, buffer, operation->element_size, what, kind);
    size_t bytes = operation_buffer_bytes(operation, buffer);
    return bytes ? WITHIN(check_range(comm, buffer->base, bytes, kind), "the %s", what) : VB_OK;
}

static vb_status check_and_record(vb_comm *comm, struct operation *operation, const vb_opts *opts)
{
    TRY(check_buffer(comm, operation, &operation->in, "input", &operation->in_memory));
    TRY(check_buffer(comm, operation, &operation->out, "output", &operation->out_memory));
    if (!operation_uses_gpu(operation))
        return VB_OK;
    bool has_stream = opts && opts->size >= offsetof(vb_opts, stream) + sizeof opts->stream;
    return gpu_record_callers(comm->session->gpu.gpu, has_stream ? opts->stream : NULL,
                              &operation->ready);
}

/* A driver that fails would fail the call again, so the peers must not wait for a second try. */
vb_status device_buffers_check(vb_comm *comm, struct operation *operation, const vb_opts *opts)
{
    vb_status status = check_and_record(comm, operation, opts);
    if (status == VB_ERR_SYSTEM) {
        struct kept_error cause = keep_error();
        lock_acquire(&comm->engine->lock);
        if (comm->communicator)
            engine_fail(comm->engine, status);
        lock_release(&comm->engine->lock);
        restore_error(&cause);
    }
    return status;
}

/* Managed memory moves, and a range over several mappings, as PyTorch's expandable segments have,
 * can lose any of them. One id vouches for neither. */
static vb_status register_on_device(vb_comm *comm, char *start, size_t bytes,
                                    const struct gpu_pointer *first)
{
    struct gpu_pointer last;
    TRY(check_bounds(comm->engine->pool, start, bytes, *first));
    TRY(gpu_pointer_query(start + bytes - 1, &last));
    if (!last.on_device)
        return FAIL(VB_ERR_INVALID, "part of the range is not mapped");
    TRY(check_device(&comm->session->gpu, first));
    bool is_fixed = !first->managed && first->buffer_id == last.buffer_id;
    return pool_register_device(comm->engine->pool, start, bytes, is_fixed ? first->buffer_id : 0);
}

vb_status device_buffers_register(vb_comm *comm, void *ptr, size_t bytes)
{
    struct gpu_pointer pointer = {0};
    if (ptr && bytes)
        TRY(gpu_pointer_query(ptr, &pointer));
    return pointer.on_device ? WITHIN(register_on_device(comm, ptr, bytes, &pointer),
                                      "cannot register %zu bytes at %p", bytes, ptr)
                             : pool_register(comm->engine->pool, ptr, bytes);
}
