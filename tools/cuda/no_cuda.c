/* Takes the place of application.c where the build finds no CUDA toolkit. */
#include "gpu/gpu.h"
#include "tools/cuda/application.h"

/* The library's own refusal says how to get GPU support. */
static vb_status refuse(void)
{
    return gpu_current_device(&(int){0});
}

vb_status cuda_start(int *gpus)
{
    return refuse();
}

vb_status cuda_start_for_rank(int64_t gpu)
{
    return refuse();
}

int cuda_gpu_of_rank(void)
{
    return -1;
}

vb_status cuda_alloc(size_t bytes, void **ptr)
{
    return refuse();
}

vb_status cuda_free(void *ptr)
{
    return refuse();
}

vb_status cuda_copy(void *to, const void *from, size_t bytes)
{
    return refuse();
}
