#include "perf/collectives/buffer.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/text.h"

const char *const memory_names[] = {"pool", "malloc", "registered", NULL};

vb_status buffer_alloc(vb_comm *comm, enum memory_kind kind, size_t bytes, void **buffer)
{
    if (kind == MEMORY_POOL)
        return vb_alloc(comm, bytes, buffer);
    void *memory = malloc(bytes);
    if (!memory)
        return FAIL(VB_ERR_NOMEM, "cannot allocate %s", text_bytes(bytes).text);
    vb_status status = kind == MEMORY_REGISTERED ? vb_register(comm, memory, bytes) : VB_OK;
    if (status == VB_OK)
        *buffer = memory;
    else
        free(memory);
    return status;
}

vb_status buffer_free(vb_comm *comm, enum memory_kind kind, void *buffer)
{
    if (kind == MEMORY_POOL)
        return vb_free(comm, buffer);
    if (kind == MEMORY_REGISTERED && buffer)
        TRY(vb_deregister(comm, buffer));
    free(buffer);
    return VB_OK;
}
