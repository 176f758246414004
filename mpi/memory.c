#include "memory.h"

#include <stdatomic.h>

static vb_pool *_Atomic pool;
/* The running layer, and each allocation. */
static atomic_size_t holders;

static void release_pool(void)
{
    if (--holders == 0)
        vb_pool_release(atomic_exchange(&pool, NULL));
}

void memory_start(vb_comm *world)
{
    vb_pool *acquired = NULL;
    vb_pool_acquire(world, &acquired);
    pool = acquired;
    holders = 1;
}

void memory_stop(void)
{
    release_pool();
}

void *memory_from_pool(size_t bytes, const char *name)
{
    void *memory;
    if (!layer.world || !bytes || vb_pool_alloc_named(pool, bytes, name, &memory) != VB_OK)
        return NULL;
    holders++;
    return memory;
}

bool memory_return_to_pool(void *memory)
{
    if (!pool || !memory || vb_pool_free(pool, memory) != VB_OK)
        return false;
    release_pool();
    return true;
}

/* A hint may ask for an alignment or a kind of memory that only MPI knows how to give. */
static bool has_hints(MPI_Info info)
{
    int keys;
    return info != MPI_INFO_NULL && (PMPI_Info_get_nkeys(info, &keys) != MPI_SUCCESS || keys);
}

int MPI_Alloc_mem(MPI_Aint size, MPI_Info info, void *baseptr)
{
    void *memory =
        size > 0 && baseptr && !has_hints(info) ? memory_from_pool(size, "MPI_Alloc_mem") : NULL;
    if (!memory)
        return PMPI_Alloc_mem(size, info, baseptr);
    *(void **)baseptr = memory;
    return MPI_SUCCESS;
}

int MPI_Free_mem(void *base)
{
    return memory_return_to_pool(base) ? MPI_SUCCESS : PMPI_Free_mem(base);
}
