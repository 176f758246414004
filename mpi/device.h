/* Copies to and from device memory that Verbena has refused: on a rank's second GPU, in a context
 * from cuCtxCreate, or any at all in a build without CUDA. */
#pragma once

#include "layer.h"

/* Whether all of the range lies in one allocation on a GPU. */
bool device_holds(const void *start, size_t bytes);

/* These two give MPI's code. */

/* For the default streams in which the program may be using that memory. It fails during a capture
 * that this would spoil. */
int device_wait(void *address);
/* Between `packed`, on the host, and a range that a GPU holds. It first waits in that way. */
int device_copy(void *address, void *packed, size_t bytes, bool packs);
