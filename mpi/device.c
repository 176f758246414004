#include "device.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>

#include "errors.h"

/* Numbers of the driver's ABI, as cuda.h has them. */
enum { CONTEXT = 1, MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, RANGE_START_ADDR = 11, RANGE_SIZE = 12 };
enum { MEMORYTYPE_DEVICE = 2 };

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

bool device_holds(const void *start, size_t bytes)
{
    struct allocation allocation;
    return find_allocation(start, &allocation) &&
           bytes <= allocation.bytes - ((const char *)start - allocation.start);
}

/* A copy from pageable memory may return before its bytes have reached the GPU. */
static int copy_in_context(void *context, void *to, const void *from, size_t bytes)
{
    int result = CUDA(cuCtxPushCurrent_v2, (void *), context);
    if (result)
        return result;
    result = CUDA(cuMemcpy, (void *, const void *, size_t), to, from, bytes)
                 ?: CUDA(cuStreamSynchronize, (void *), NULL);
    CUDA(cuCtxPopCurrent_v2, (void **), &context);
    return result;
}

static int copy_in_primary_context(int ordinal, void *to, const void *from, size_t bytes)
{
    int device;
    void *context;
    int result = CUDA(cuDeviceGet, (int *, int), &device, ordinal)
                     ?: CUDA(cuDevicePrimaryCtxRetain, (void **, int), &context, device);
    if (result)
        return result;
    result = copy_in_context(context, to, from, bytes);
    CUDA(cuDevicePrimaryCtxRelease_v2, (int), device);
    return result;
}

int device_copy(void *address, void *packed, size_t bytes, bool packs)
{
    void *to = packs ? packed : address;
    const void *from = packs ? address : packed;
    struct allocation allocation;
    find_allocation(address, &allocation);
    int result = allocation.context ? copy_in_context(allocation.context, to, from, bytes)
                                    : copy_in_primary_context(allocation.ordinal, to, from, bytes);
    if (!result)
        return MPI_SUCCESS;
    char text[120];
    snprintf(text, sizeof text, "copying %zu bytes %s GPU %d failed with CUDA error %d", bytes,
             packs ? "from" : "to", allocation.ordinal, result);
    return error_make(MPI_ERR_OTHER, text);
}
