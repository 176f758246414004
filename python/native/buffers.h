/* An operation's tensors as flat memory, which stays alive for as long as this does. */
#pragma once

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include "shapes.h"
#include "streams.h"

namespace verbena
{

/* A tensor whose elements do not lie in order travels as a copy. That includes dense ones such as
 * a transpose, since another rank's strides may differ, and lazily conjugated or negated ones. So
 * do all outputs of a call whose tensors overlap, and they are written back in order.
 *
 * On a GPU, that copy is queued on the caller's stream, which the library waits for. The library's
 * own streams are done with the memory when the operation ends. So holding the memory until then
 * is all that the caching allocator needs, and no stream is recorded on it. */
class Buffers
{
  public:
    enum Use : uint8_t { READ, WRITE, UPDATE };

    explicit Buffers(bool outputs_overlap = false) : copies_outputs(outputs_overlap)
    {
    }

    void *add(const at::Tensor &tensor, Use use)
    {
        accept(tensor, use);
        if (tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
            (use == READ || !copies_outputs))
            return hold(tensor, use);

        at::AutoDispatchBelowADInplaceOrView untracked;
        at::Tensor copy = at::empty(tensor.sizes(), tensor.options());
        if (use != WRITE)
            copy.copy_(tensor);
        if (use == READ) /* a stream may have yet to read it */
            storages.push_back(tensor.storage());
        else /* an alias, since the caller may give the tensor another storage */
            copies.emplace_back(tensor.alias(), copy);
        return hold(copy, use);
    }

    std::vector<void *> add_each(at::TensorList tensors, Use use)
    {
        std::vector<void *> addresses;
        for (const at::Tensor &tensor : tensors)
            addresses.push_back(add(tensor, use));
        return addresses;
    }

    /* The tensor gets the source's values at the end. A source that travels as a copy must have
     * been added before. */
    void add_replica(const at::Tensor &tensor, const at::Tensor &source)
    {
        accept(tensor, WRITE);
        at::AutoDispatchBelowADInplaceOrView untracked;
        copies.emplace_back(tensor.alias(), source.alias());
    }

    bool has_copies() const
    {
        return !copies.empty();
    }

    Gpu gpu() const
    {
        return device;
    }

    /* Afterwards any stream may use the outputs, as it may those that the library wrote itself. */
    void write_back()
    {
        if (copies.empty())
            return;
        SideStream stream(device);
        at::AutoDispatchBelowADInplaceOrView untracked;
        for (auto &[tensor, copy] : copies)
            tensor.copy_(copy);
        stream.synchronize();
    }

  private:
    void accept(const at::Tensor &tensor, Use use)
    {
        REQUIRE(tensor.is_cpu() || tensor.is_cuda(),
                "this backend takes CPU and CUDA tensors, and got one on ", tensor.device());
        require_dense(tensor);
        if (tensor.is_cuda()) {
            REQUIRE(!device || device == tensor.device(),
                    "a rank uses one GPU, but got tensors on ", *device, " and ", tensor.device());
            device = tensor.device();
        }
        REQUIRE(use == READ || at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
                "an output's elements share memory, as after expand(): clone() it first");
    }

    /* By its storage, since the caller may give the tensor another. */
    void *hold(const at::Tensor &tensor, Use use)
    {
        storages.push_back(tensor.storage());
        return use == READ ? const_cast<void *>(tensor.const_data_ptr())
                           : tensor.mutable_data_ptr();
    }

    bool copies_outputs;
    Gpu device;
    c10::SmallVector<c10::Storage, 2> storages;
    std::vector<std::pair<at::Tensor, at::Tensor>> copies;
};

} // namespace verbena
