/* An operation's tensors as flat memory, which stays alive for as long as this does. */
#pragma once

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>

#include "errors.h"

namespace verbena
{

/* A tensor whose elements do not lie in order travels as a copy. That includes dense ones such as
 * a transpose, since another rank's strides may differ, and lazily conjugated or negated ones. */
class Buffers
{
  public:
    enum Use : uint8_t { READ, WRITE, UPDATE };

    void *add(const at::Tensor &tensor, Use use)
    {
        REQUIRE(tensor.is_cpu(), "this backend takes CPU tensors, and got one on ", tensor.device(),
                ". For CUDA tensors too, use init_process_group(\"cpu:verbena,cuda:nccl\")");
        REQUIRE(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
                "this backend takes dense tensors, not sparse, nested or quantized ones");
        if (tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg())
            return hold(tensor, use);

        REQUIRE(use == READ || at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
                "an output's elements share memory, as after expand(): clone() it first");
        at::AutoDispatchBelowADInplaceOrView untracked;
        at::Tensor copy = at::empty(tensor.sizes(), tensor.options());
        if (use != WRITE)
            copy.copy_(tensor);
        if (use != READ) /* an alias, since the caller may give the tensor another storage */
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

    void write_back()
    {
        for (auto &[tensor, copy] : copies) {
            at::AutoDispatchBelowADInplaceOrView untracked;
            tensor.copy_(copy);
        }
    }

  private:
    /* By its storage, since the caller may give the tensor another. */
    void *hold(const at::Tensor &tensor, Use use)
    {
        storages.push_back(tensor.storage());
        return use == READ ? const_cast<void *>(tensor.const_data_ptr())
                           : tensor.mutable_data_ptr();
    }

    c10::SmallVector<c10::Storage, 2> storages;
    std::vector<std::pair<at::Tensor, at::Tensor>> copies;
};

} // namespace verbena
