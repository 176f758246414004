#include "device.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>

#include "errors.h"

/* Numbers of the driver's ABI, as cuda.h has them. */
enum { CONTEXT = 1, MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, RANGE_START_ADDR = 11, RANGE_SIZE = 12 };
enum { MEMORYTYPE_DEVICE = 2 };
enum { CAPTURE_MODE_RELAXED = 2, ERROR_STREAM_CAPTURE_IMPLICIT = 906 };

/* It stays loaded, as it does for Verbena. */
static void *_Atomic driver;

/* Gives the driver's code. */
#define CUDA(name, parameters, ...) ((int(*) parameters)dlsym(driver, #name))(__VA_ARGS__)

struct allocation {
    unsigned type;
    int ordinal;
    void *context; /* NULL for memory from cuMemCreate, and from a stream's pool */
    char *start;
    size_t bytes;
};

/* False for host memory. */
static bool find_allocation(const void *address, struct allocation *found)
{
    *found = (struct allocation){0};
    int attributes[] = {MEMORY_TYPE, DEVICE_ORDINAL, CONTEXT, RANGE_START_ADDR, RANGE_SIZE};
    void *values[] = {&found->type, &found->ordinal, &found->context, &found->start, &found->bytes};
    if (!driver)
        driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return driver &&
           CUDA(cuPointerGetAttributes, (unsigned, int *, void **, const void *),
                sizeof values / sizeof *values, attributes, values, address) == 0 &&
           found->type == MEMORYTYPE_DEVICE;
}

/* For memory from cuMemCreate, the range is that of the addresses reserved, mapped or not. */
bool device_holds(const void *start, size_t bytes)
{
    struct allocation allocation;
    return find_allocation(start, &allocation) &&
           bytes <= allocation.bytes - ((const char *)start - allocation.start) &&
           find_allocation((const char *)start + bytes - 1, &allocation);
}

/* It asks first, since the wait itself would spoil the capture of a blocking stream. */
static int wait_for_default_stream(void)
{
    int capture;
    return CUDA(cuStreamIsCapturing, (void *, int *), NULL, &capture)
               ?: CUDA(cuStreamSynchronize, (void *), NULL);
}

/* A copy from pageable memory may return before its bytes have reached the GPU. */
static int copy_in_context(void *context, void *to, const void *from, size_t bytes)
{
    int result = CUDA(cuCtxPushCurrent_v2, (void *), context);
    if (result)
        return result;
    result = wait_for_default_stream();
    if (!result && bytes)
        result = CUDA(cuMemcpy, (void *, const void *, size_t), to, from, bytes)
                     ?: wait_for_default_stream();
    CUDA(cuCtxPopCurrent_v2, (void **), &context);
    return result;
}

static int copy_in_primary_context(int device, void *to, const void *from, size_t bytes)
{
    void *context;
    int result = CUDA(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
    if (result)
        return result;
    result = copy_in_context(context, to, from, bytes);
    CUDA(cuDevicePrimaryCtxRelease_v2, (int), device);
    return result;
}

/* NULL unless this thread's context is on that device. */
static void *current_context_on(int device)
{
    void *context;
    int current;
    int result = CUDA(cuCtxGetCurrent, (void **), &context);
    if (result || !context || CUDA(cuCtxGetDevice, (int *), &current))
        return NULL;
    return current == device ? context : NULL;
}

/* Each context has its own default stream. The program may have used the memory in that of the
 * memory's context, or in that of the current one. */
static int copy_after_default_streams(const struct allocation *allocation, void *to,
                                      const void *from, size_t bytes)
{
    int device, result = CUDA(cuDeviceGet, (int *, int), &device, allocation->ordinal);
    if (result)
        return result;
    void *current = current_context_on(device), *context = allocation->context ?: current;
    if (!context)
        return copy_in_primary_context(device, to, from, bytes);
    if (current && current != context)
        result = wait_for_default_stream();
    return result ?: copy_in_context(context, to, from, bytes);
}

int device_copy(void *address, void *packed, size_t bytes, bool packs)
{
    struct allocation allocation;
    find_allocation(address, &allocation);
    /* In any other mode, a wait would spoil every capture that is under way. */
    int mode = CAPTURE_MODE_RELAXED;
    int result = CUDA(cuThreadExchangeStreamCaptureMode, (int *), &mode);
    if (!result) {
        result = copy_after_default_streams(&allocation, packs ? packed : address,
                                            packs ? address : packed, bytes);
        CUDA(cuThreadExchangeStreamCaptureMode, (int *), &mode);
    }
    if (!result)
        return MPI_SUCCESS;
    if (result == ERROR_STREAM_CAPTURE_IMPLICIT)
        return error_make(MPI_ERR_ARG, "a stream is being captured, and a collective cannot be "
                                       "part of a CUDA graph; call it outside the capture");
    char text[120];
    snprintf(text, sizeof text, "a copy between the host and GPU %d failed with CUDA error %d",
             allocation.ordinal, result);
    return error_make(MPI_ERR_OTHER, text);
}

int device_wait(void *address)
{
    return device_copy(address, NULL, 0, true);
}
