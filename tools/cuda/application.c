#include "tools/cuda/application.h"

#include <dlfcn.h>
#include <stdlib.h>

#include "gpu/cuda/driver.h"

static int gpu_of_rank = -1;

static vb_status initialize(void *library)
{
    typeof(cuInit) *init = dlsym(library, "cuInit");
    CUresult result = init ? init(0) : CUDA_ERROR_NOT_FOUND;
    if (result == CUDA_ERROR_NO_DEVICE)
        return FAIL(VB_ERR_INVALID, "the NVIDIA driver finds no GPU%s",
                    getenv("CUDA_VISIBLE_DEVICES") ? "; check CUDA_VISIBLE_DEVICES" : "");
    if (result == CUDA_ERROR_STUB_LIBRARY)
        return FAIL(VB_ERR_INVALID, "libcuda.so.1 is the toolkit's stub, and no driver; take its "
                                    "folder out of LD_LIBRARY_PATH");
    /* Second, since a driver that has not started may find none of its calls. */
    vb_status bound = driver_bind();
    if (bound != VB_OK && result != CUDA_SUCCESS)
        return FAIL(VB_ERR_SYSTEM, "cuInit failed with CUDA error %d; see what nvidia-smi says",
                    result);
    return bound ?: driver_status("cuInit", result);
}

vb_status cuda_start(int *gpus)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return FAIL(VB_ERR_INVALID, "there is no NVIDIA driver (%s)", dlerror());
    TRY(initialize(library));
    typeof(cuDeviceGetCount) *count = dlsym(library, "cuDeviceGetCount");
    *gpus = 0;
    TRY(driver_status("cuDeviceGetCount", count ? count(gpus) : CUDA_ERROR_NOT_FOUND));
    return *gpus ? VB_OK : FAIL(VB_ERR_INVALID, "the NVIDIA driver finds no GPU");
}

vb_status cuda_start_for_rank(int64_t gpu)
{
    int gpus;
    TRY(cuda_start(&gpus));
    int ordinal = (int)(gpu % gpus);
    CUdevice device;
    CUcontext context;
    TRY(WITHIN(CUDA(cuDeviceGet, &device, ordinal)
                   ?: CUDA(cuDevicePrimaryCtxRetain, &context, device)
                   ?: CUDA(cuCtxPushCurrent, context),
               "GPU %d", ordinal));
    gpu_of_rank = ordinal;
    return VB_OK;
}

int cuda_gpu_of_rank(void)
{
    return gpu_of_rank;
}

vb_status cuda_alloc(size_t bytes, void **ptr)
{
    return CUDA(cuMemAlloc, (CUdeviceptr *)ptr, bytes);
}

vb_status cuda_free(void *ptr)
{
    return CUDA(cuMemFree, (CUdeviceptr)ptr);
}

vb_status cuda_copy(void *to, const void *from, size_t bytes)
{
    if (!bytes)
        return VB_OK;
    TRY(CUDA(cuMemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, NULL));
    return CUDA(cuStreamSynchronize, NULL);
}
