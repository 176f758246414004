/* Copies to and from device memory that Verbena has refused: on a rank's second GPU, in a context
 * from cuCtxCreate, or any at all in a build without CUDA. */
#pragma once

#include "layer.h"

/* Whether all of the range lies in one allocation on a GPU. */
bool device_holds(const void *start, size_t bytes);

/* Between `packed`, on the host, and a range that a GPU holds. It waits for the default stream
 * of the range's context. Gives MPI's code. */
int device_copy(void *address, void *packed, size_t bytes, bool packs);
