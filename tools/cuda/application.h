/* What a CUDA application does for itself, and the library never does: it loads and starts the
 * driver, and makes a context current. The command is not linked to the driver, so it runs on a
 * host that has none. In a build without CUDA, cuda_start fails and says so. */
#pragma once

#include "base/util.h"
#include "verbena.h"

/* VB_ERR_INVALID if the host has no driver or no GPU, and otherwise a count of at least 1. */
vb_status cuda_start(int *gpus);
/* Starts the driver, and gives this thread the primary context of one GPU for the rest of the
 * process: that of this number, modulo the count. It comes before vb_init. */
vb_status cuda_start_for_rank(int64_t gpu);
/* That GPU, or -1. */
int cuda_gpu_of_rank(void);

/* These need that context. */
vb_status cuda_alloc(size_t bytes, void **ptr);
vb_status cuda_free(void *ptr);
/* Between memory of any kind. It has finished when it returns. */
vb_status cuda_copy(void *to, const void *from, size_t bytes);
