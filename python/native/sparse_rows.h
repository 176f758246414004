/* Sums of sparse COO tensors, on the host.
 *
 * A tensor is a list of rows, one for each index, and a row's key is its flattened index. To add
 * tensors, list all their rows by key and sum each run. Rows of one key keep their order, so every
 * rank gets the same bits. */
#pragma once

#include <algorithm>
#include <cstring>

#include <ATen/ATen.h>
#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>

namespace verbena
{

class SparseRows
{
  public:
    /* The type is a real one. */
    SparseRows(at::ScalarType of_type, int64_t row_elements)
        : type(of_type), width(row_elements), row_bytes(width * c10::elementSize(type))
    {
    }

    /* The memory must stay until sum_into(). */
    void add(const int64_t *keys, const void *values, int64_t count)
    {
        auto earlier = std::ssize(rows);
        for (int64_t i = 0; i < count; i++)
            rows.push_back({keys[i], static_cast<const char *>(values) + i * row_bytes});
        auto by_key = [](const Row &one, const Row &other) { return one.key < other.key; };
        if (!std::is_sorted(keys, keys + count))
            std::stable_sort(rows.begin() + earlier, rows.end(), by_key);
        std::inplace_merge(rows.begin(), rows.begin() + earlier, rows.end(), by_key);
    }

    int64_t count_keys() const
    {
        int64_t count = 0;
        for (size_t i = 0; i < rows.size(); i++)
            count += !i || rows[i].key != rows[i - 1].key;
        return count;
    }

    /* Writes count_keys() of each. */
    void sum_into(int64_t *keys, void *values) const
    {
        AT_DISPATCH_ALL_TYPES_AND3(at::kHalf, at::kBFloat16, at::kBool, type, "sparse all_reduce",
                                   [&] { sum_runs(keys, static_cast<scalar_t *>(values)); });
    }

    /* Of `indices`, with a column for each row, in a tensor of those sizes. */
    static std::vector<int64_t> flatten(const at::Tensor &indices, at::IntArrayRef sizes)
    {
        std::vector<int64_t> keys(indices.size(1));
        auto index = indices.accessor<int64_t, 2>();
        for (int64_t dimension = 0; dimension < indices.size(0); dimension++)
            for (int64_t i = 0; i < std::ssize(keys); i++)
                keys[i] = keys[i] * sizes[dimension] + index[dimension][i];
        return keys;
    }

    static at::Tensor unflatten(std::vector<int64_t> keys, at::IntArrayRef sparse_sizes)
    {
        at::Tensor indices = at::empty({std::ssize(sparse_sizes), std::ssize(keys)}, at::kLong);
        auto index = indices.accessor<int64_t, 2>();
        for (int64_t dimension = indices.size(0); dimension--;) {
            for (int64_t i = 0; i < std::ssize(keys); i++) {
                index[dimension][i] = dimension ? keys[i] % sparse_sizes[dimension] : keys[i];
                if (dimension)
                    keys[i] /= sparse_sizes[dimension];
            }
        }
        return indices;
    }

  private:
    struct Row {
        int64_t key;
        const char *values;
    };

    /* Half types accumulate in fp32. */
    template <typename Element> void sum_runs(int64_t *keys, Element *out) const
    {
        using Sum = at::opmath_type<Element>;
        auto sums = std::make_unique<Sum[]>(width);
        for (size_t first = 0, end = 0; first < rows.size(); first = end, out += width) {
            while (end < rows.size() && rows[end].key == rows[first].key)
                end++;
            *keys++ = rows[first].key;
            if (end - first == 1) {
                std::copy_n(rows[first].values, row_bytes, reinterpret_cast<char *>(out));
                continue;
            }
            std::copy_n(reinterpret_cast<const Element *>(rows[first].values), width, sums.get());
            for (size_t next = first + 1; next < end; next++)
                accumulate(sums.get(), reinterpret_cast<const Element *>(rows[next].values), width);
            std::copy_n(sums.get(), width, out);
        }
    }

    template <typename Sum, typename Element>
    static void accumulate(Sum *sums, const Element *row, int64_t count)
    {
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            sums[i] += static_cast<Sum>(row[i]);
    }

    const at::ScalarType type;
    const int64_t width;
    const size_t row_bytes;
    std::vector<Row> rows;
};

} // namespace verbena
