/* The public calls that reach the pool through a group. */
#include "api/device_buffers.h"
#include "session/session.h"

vb_status vb_alloc(vb_comm *comm, size_t bytes, void **ptr)
{
    TRY(WITHIN(handle_check(comm), "vb_alloc"));
    return WITHIN(vb_pool_alloc(comm->engine->pool, bytes, ptr), "vb_alloc");
}

vb_status vb_alloc_named(vb_comm *comm, size_t bytes, const char *name, void **ptr)
{
    TRY(WITHIN(handle_check(comm), "vb_alloc_named"));
    return WITHIN(vb_pool_alloc_named(comm->engine->pool, bytes, name, ptr), "vb_alloc_named");
}

static vb_status alloc_device(vb_comm *comm, size_t bytes, const char *name, void **ptr)
{
    int ordinal;
    TRY(handle_check(comm));
    TRY(gpu_current_device(&ordinal));
    TRY(WITHIN(session_gpu_use(&comm->session->gpu, ordinal), "the new buffer"));
    return vb_pool_alloc_named(pool_part(comm->engine->pool, MEMORY_DEVICE), bytes, name, ptr);
}

vb_status vb_alloc_device(vb_comm *comm, size_t bytes, void **ptr)
{
    return WITHIN(alloc_device(comm, bytes, NULL, ptr), "vb_alloc_device");
}

vb_status vb_alloc_device_named(vb_comm *comm, size_t bytes, const char *name, void **ptr)
{
    return WITHIN(alloc_device(comm, bytes, name, ptr), "vb_alloc_device_named");
}

vb_status vb_free(vb_comm *comm, void *ptr)
{
    TRY(WITHIN(handle_check(comm), "vb_free"));
    return WITHIN(vb_pool_free(comm->engine->pool, ptr), "vb_free");
}

vb_status vb_register(vb_comm *comm, void *ptr, size_t bytes)
{
    TRY(WITHIN(handle_check(comm), "vb_register"));
    return WITHIN(driver_is_loaded(&comm->session->cuda_driver)
                      ? device_buffers_register(comm, ptr, bytes)
                      : pool_register(comm->engine->pool, ptr, bytes),
                  "vb_register");
}

vb_status vb_deregister(vb_comm *comm, void *ptr)
{
    TRY(WITHIN(handle_check(comm), "vb_deregister"));
    return WITHIN(pool_deregister(comm->engine->pool, ptr), "vb_deregister");
}

static vb_status get_dump(vb_comm *comm, enum memory_kind memory, void **data, size_t *bytes)
{
    TRY(handle_check(comm));
    if (!data || !bytes)
        return FAIL(VB_ERR_INVALID, "%s is NULL", data ? "bytes" : "data");
    vb_pool *part = pool_part(comm->engine->pool, memory);
    return part ? dump_encode(part, data, bytes)
                : FAIL(VB_ERR_INVALID, "this rank has not used a GPU, so it has no device pool");
}

vb_status vb_get_memory_dump(vb_comm *comm, void **data, size_t *bytes)
{
    return WITHIN(get_dump(comm, MEMORY_HOST, data, bytes), "vb_get_memory_dump");
}

vb_status vb_get_device_memory_dump(vb_comm *comm, void **data, size_t *bytes)
{
    return WITHIN(get_dump(comm, MEMORY_DEVICE, data, bytes), "vb_get_device_memory_dump");
}

vb_status vb_dump_memory(vb_comm *comm, const char *path)
{
    TRY(WITHIN(handle_check(comm), "vb_dump_memory"));
    vb_pool *pool = comm->engine->pool;
    if (path)
        return WITHIN(dump_write(pool, comm->session->memory.dumps.member, path), "vb_dump_memory");
    return WITHIN(dump_on_request(&comm->session->memory.dumps, pool), "vb_dump_memory");
}

vb_status vb_pool_acquire(vb_comm *comm, vb_pool **pool)
{
    TRY(WITHIN(handle_check(comm), "vb_pool_acquire"));
    if (!pool)
        return FAIL(VB_ERR_INVALID, "vb_pool_acquire: pool is NULL");
    pool_retain(comm->engine->pool);
    *pool = comm->engine->pool;
    return VB_OK;
}
