/* Checks that a call's tensors fit each other and the group. */
#pragma once

#include "elements.h"

namespace verbena
{

/* PyTorch's lists once had an entry for each of a rank's GPUs. */
template <typename Entry> const Entry &only(const std::vector<Entry> &list)
{
    REQUIRE(list.size() == 1, "expected one tensor or list, and got ", list.size());
    return list[0];
}

inline void require_dense(const at::Tensor &tensor)
{
    REQUIRE(tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized(),
            "this operation takes dense tensors, not sparse, nested or quantized ones; "
            "all_reduce also takes sparse COO tensors");
}

/* The first of a rank's tensors, in the operations where Gloo takes several. */
inline const at::Tensor &first_of_alike(at::TensorList tensors)
{
    REQUIRE(!tensors.empty(), "the list of tensors is empty");
    const at::Tensor &first = tensors[0];
    for (const at::Tensor &other : tensors.slice(1))
        REQUIRE(other.options().type_equal(first.options()) && other.device() == first.device() &&
                    other.sizes() == first.sizes(),
                "a rank's tensors must be alike, but one is a ", first.toString(), first.sizes(),
                " on ", first.device(), " and another a ", other.toString(), other.sizes(), " on ",
                other.device());
    return first;
}

template <typename List> List &per_rank(List &list, int ranks)
{
    REQUIRE(list.size() == static_cast<size_t>(ranks), "a list has ", list.size(),
            " entries, and needs one for each of the ", ranks, " ranks");
    return list;
}

inline int checked_rank(int64_t rank, int ranks)
{
    REQUIRE(rank >= 0 && rank < ranks, rank, " is not a rank of this group of ", ranks);
    return static_cast<int>(rank);
}

inline void require_pairs(at::TensorList outputs, at::TensorList inputs)
{
    REQUIRE(outputs.size() == inputs.size(), "there are ", inputs.size(), " inputs, but ",
            outputs.size(), " outputs");
}

inline void require_blocks(const at::Tensor &whole, int blocks, const at::Tensor &block)
{
    Elements elements(block);
    REQUIRE(elements.count(whole) == blocks * elements.count(block), "a tensor of shape ",
            whole.sizes(), " must have ", blocks, " times the elements of the one of shape ",
            block.sizes());
}

/* The root's list in a gather or a scatter. */
inline const std::vector<at::Tensor> &root_blocks(const std::vector<std::vector<at::Tensor>> &lists,
                                                  int ranks, const at::Tensor &block)
{
    for (const at::Tensor &tensor : per_rank(only(lists), ranks))
        require_blocks(tensor, 1, block);
    return lists[0];
}

/* An allgather's lists, one after another. Only with one input may their tensors differ in size. */
inline std::vector<at::Tensor> gathered_lists(const std::vector<std::vector<at::Tensor>> &lists,
                                              at::TensorList inputs, int ranks)
{
    const at::Tensor &input = first_of_alike(inputs);
    REQUIRE(lists.size() == inputs.size(), "there are ", inputs.size(), " inputs, but ",
            lists.size(), " lists of outputs");
    if (inputs.size() == 1)
        return per_rank(lists[0], ranks);
    std::vector<at::Tensor> all;
    for (const auto &list : lists) {
        REQUIRE(list.size() == ranks * inputs.size(), "a list has ", list.size(),
                " entries, and needs ", inputs.size(), " for each of the ", ranks, " ranks");
        all.insert(all.end(), list.begin(), list.end());
    }
    require_blocks(first_of_alike(all), 1, input);
    return all;
}

/* Of tensors that form rows of that width. */
inline std::vector<at::Tensor> column(at::TensorList tensors, size_t index, size_t width)
{
    std::vector<at::Tensor> found;
    for (; index < tensors.size(); index += width)
        found.push_back(tensors[index]);
    return found;
}

/* Each rank's share of a tensor that is split into those numbers of rows, or evenly with none. */
inline std::vector<size_t> split_counts(const Elements &elements, const at::Tensor &tensor,
                                        std::vector<int64_t> rows, int ranks)
{
    REQUIRE(tensor.dim() > 0, "a tensor with no dimensions cannot be split");
    int64_t height = tensor.size(0), left = height;
    if (rows.empty())
        rows.assign(ranks, height / ranks);
    size_t width = height ? elements.count(tensor) / height : 0;
    std::vector<size_t> counts;
    for (int64_t share : per_rank(rows, ranks)) {
        if (share < 0 || share > left)
            break;
        left -= share;
        counts.push_back(share * width);
    }
    REQUIRE(counts.size() == rows.size() && !left, "the splits ", at::IntArrayRef(rows),
            " do not divide up a tensor of ", height, " rows");
    return counts;
}

} // namespace verbena
