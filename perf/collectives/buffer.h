/* A benchmark's buffer, in any of the kinds of memory that the library takes. */
#pragma once

#include "verbena.h"

enum memory_kind { MEMORY_POOL, MEMORY_MALLOC, MEMORY_REGISTERED };
extern const char *const memory_names[]; /* ends in NULL */

vb_status buffer_alloc(vb_comm *comm, enum memory_kind kind, size_t bytes, void **buffer);
/* Takes NULL too. */
vb_status buffer_free(vb_comm *comm, enum memory_kind kind, void *buffer);
