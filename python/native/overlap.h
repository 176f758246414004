/* Finds calls whose tensors share memory in a way that the library refuses and Gloo takes, as in
 * all_gather([tensor] * ranks, tensor). Their outputs travel as copies. */
#pragma once

#include <algorithm>

#include <ATen/ATen.h>

namespace verbena
{

/* The memory of one tensor of a list. */
struct Extent {
    uintptr_t start, end;
    size_t index, list_size;

    /* Tensors that are left out travel as copies anyway, or are refused. */
    static c10::SmallVector<Extent, 8> of_each(at::TensorList tensors)
    {
        c10::SmallVector<Extent, 8> extents;
        for (size_t i = 0; i < tensors.size(); i++) {
            const at::Tensor &tensor = tensors[i];
            if (tensor.layout() != at::kStrided || tensor.is_nested() || !tensor.is_contiguous() ||
                !tensor.numel())
                continue;
            auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
            extents.push_back({start, start + tensor.nbytes(), i, tensors.size()});
        }
        return extents;
    }

    /* Whether it is all of the other side's tensor in the same place, or that rank's part of the
     * other side: its entry of a longer list, or its block of a larger tensor. */
    bool is_own_part_of(const Extent &whole, size_t rank) const
    {
        size_t bytes = end - start;
        return whole.index == index + (whole.list_size > list_size ? rank * list_size : 0) &&
               start == whole.start + (whole.end - whole.start > bytes ? rank * bytes : 0) &&
               list_size <= whole.list_size && end <= whole.end;
    }
};

/* With no rank, no overlap counts as in place. */
inline bool overlap_beyond_in_place(at::TensorList inputs, at::TensorList outputs,
                                    std::optional<size_t> rank)
{
    auto written = Extent::of_each(outputs);
    std::ranges::sort(written, {}, &Extent::start);
    auto meet = [](const Extent &one, const Extent &next) { return one.end > next.start; };
    if (std::ranges::adjacent_find(written, meet) != written.end())
        return true;
    for (const Extent &input : Extent::of_each(inputs)) {
        auto *output = std::ranges::upper_bound(written, input.start, {}, &Extent::end);
        for (; output != written.end() && output->start < input.end; ++output)
            if (!rank ||
                !(input.is_own_part_of(*output, *rank) || output->is_own_part_of(input, *rank)))
                return true;
    }
    return false;
}

} // namespace verbena
