/* Tensors in the pool. Each holds the pool, so it outlives the job. */
#pragma once

#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>

#include "job.h"
#include "streams.h"

namespace verbena
{

struct PoolChunk {
    std::shared_ptr<vb_pool> pool;
    Gpu gpu;
    void *address = nullptr;

    /* In a forked child the library refuses, which leaves the parent's memory alone. */
    static void release(void *context)
    {
        std::unique_ptr<PoolChunk> chunk(static_cast<PoolChunk *>(context));
        if (chunk->is_idle())
            vb_pool_free(chunk->pool.get(), chunk->address);
    }

    /* The pool knows no streams, so this waits for them all, as cudaFree does. */
    bool is_idle() const
    {
        try {
            if (gpu)
                c10::impl::VirtualGuardImpl(gpu->type()).synchronizeDevice(gpu->index());
            return true;
        } catch (const std::exception &) { /* the memory then goes with the pool */
            return false;
        }
    }
};

inline void *allocate_on_gpu(Group &group, c10::Device gpu, size_t bytes, const char *name)
{
    c10::DeviceGuard guard(gpu);
    /* A thread that has not yet used CUDA has no context, even if that GPU is its current one. */
    current_stream(gpu).query();
    void *address = nullptr;
    check(group.use(
        [&](vb_comm *comm) { return vb_alloc_device_named(comm, bytes, name, &address); }));
    return address;
}

/* One that is resized beyond its storage moves to ordinary memory. */
inline at::Tensor pool_tensor(Job &job, at::IntArrayRef sizes, at::TensorOptions options,
                              const char *name)
{
    REQUIRE(options.device().is_cpu() || options.device().is_cuda(),
            "the pool has CPU and CUDA memory, and none on ", options.device());
    at::detail::check_size_nonnegative(sizes);
    size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, options.dtype().itemsize());
    /* PyTorch starts CUDA if need be, and chooses the GPU if the device has no index. */
    at::Tensor tensor = at::empty({0}, options);

    auto chunk = std::make_unique<PoolChunk>();
    chunk->pool = job.share_pool();
    if (tensor.is_cuda()) {
        chunk->gpu = tensor.device();
        chunk->address = allocate_on_gpu(*job.world, tensor.device(), bytes, name);
    } else {
        check(vb_pool_alloc_named(chunk->pool.get(), bytes, name, &chunk->address));
    }

    void *address = chunk->address;
    tensor.storage().set_data_ptr_noswap(
        {address, chunk.release(), PoolChunk::release, tensor.device()});
    tensor.storage().set_nbytes(bytes);
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    return tensor;
}

/* Memory to communicate from, which only gains by being in the pool. That may be full, as when
 * PyTorch's cache holds all of a GPU's room. A full pool is not asked again, since it refuses only
 * after VERBENA_POOL_WAIT_MS, and FSDP2 would ask for each layer. */
inline at::Tensor buffer_tensor(Job &job, long count, at::TensorOptions options, const char *name)
{
    auto &was_full = options.device().is_cuda() ? job.gpu_pool_was_full : job.host_pool_was_full;
    try {
        if (!was_full)
            return pool_tensor(job, {count}, options, name);
    } catch (const c10::OutOfMemoryError &error) {
        was_full = true;
        TORCH_WARN(error.what_without_backtrace(), "; buffers now come from ordinary memory");
    }
    return at::empty({count}, options);
}

inline bool is_in_pool(const at::Tensor &tensor)
{
    return tensor.has_storage() && tensor.storage().data_ptr().get_deleter() == PoolChunk::release;
}

} // namespace verbena
