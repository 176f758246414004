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

    /* For the next operation of the same call. */
    Buffers successor() const
    {
        return Buffers(copies_outputs);
    }

    /* At the end, the replicas get what the operation has left in the tensor. */
    void *add(const at::Tensor &tensor, Use use, at::TensorList replicas = {})
    {
        accept(tensor, use);
        bool is_direct = tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg() &&
                         (use == READ || !copies_outputs);
        at::Tensor flat = is_direct ? tensor : make_copy(tensor, use);
        for (const at::Tensor &replica : replicas) {
            accept(replica, WRITE);
            copy_at_end(flat, replica);
        }
        /* By its storage, since the caller may give the tensor another. */
        storages.push_back(flat.storage());
        return use == READ ? const_cast<void *>(flat.const_data_ptr()) : flat.mutable_data_ptr();
    }

    std::vector<void *> add_each(at::TensorList tensors, Use use)
    {
        std::vector<void *> addresses;
        for (const at::Tensor &tensor : tensors)
            addresses.push_back(add(tensor, use));
        return addresses;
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

    at::Tensor make_copy(const at::Tensor &tensor, Use use)
    {
        at::AutoDispatchBelowADInplaceOrView untracked;
        at::Tensor copy = at::empty(tensor.sizes(), tensor.options());
        if (use != WRITE)
            copy.copy_(tensor);
        if (use == READ) /* a stream may have yet to read it */
            storages.push_back(tensor.storage());
        else
            copy_at_end(copy, tensor);
        return copy;
    }

    /* Through aliases, since the caller may give either tensor another storage. */
    void copy_at_end(const at::Tensor &from, const at::Tensor &to)
    {
        at::AutoDispatchBelowADInplaceOrView untracked;
        copies.emplace_back(to.alias(), from.alias());
    }

    bool copies_outputs;
    Gpu device;
    c10::SmallVector<c10::Storage, 2> storages;
    std::vector<std::pair<at::Tensor, at::Tensor>> copies;
};

} // namespace verbena
