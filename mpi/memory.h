/* Pool memory, for MPI_Alloc_mem and for the layer's own copies. */
#pragma once

#include "layer.h"

void memory_start(vb_comm *world);
/* What is allocated stays valid, and can still be freed. */
void memory_stop(void);

/* NULL if the pool has no room. */
void *memory_from_pool(size_t bytes, const char *name);
/* False if the pool did not give it. */
bool memory_return_to_pool(void *memory);
