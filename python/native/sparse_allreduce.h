/* The allreduce of a sparse COO tensor.
 *
 * Each rank sums its own duplicate rows at the call. An allgather then tells every rank's number of
 * rows, each rank sends its rows to all others, and each sums them in rank order.
 *
 * The rows go as messages. A second collective would have to start before the caller's next one,
 * so the call would have to wait for the allgather, and could not be asynchronous. */
#pragma once

#include <ATen/SparseTensorImpl.h>
#include <c10/util/hash.h>

#include "pool.h"
#include "request.h"
#include "sparse_rows.h"

namespace verbena
{

class SparseAllreduce final : public Operation, public std::enable_shared_from_this<SparseAllreduce>
{
  public:
    SparseAllreduce(std::shared_ptr<Job> of_job, std::shared_ptr<Group> in_group, int own_rank,
                    int ranks, std::vector<at::Tensor> summed)
        : job(std::move(of_job)), group(std::move(in_group)), rank(own_rank),
          tensors(std::move(summed)), sizes(tensors[0].sizes().vec()),
          sparse_dim(tensors[0].sparse_dim()), dtype(tensors[0].scalar_type()),
          type(c10::toRealValueType(dtype)),
          width(c10::multiply_integers(at::IntArrayRef(sizes).slice(sparse_dim)) *
                (c10::isComplexType(dtype) ? 2 : 1)),
          headers(ranks), messages(ranks)
    {
        if (tensors[0].is_cuda())
            stream = current_stream(tensors[0].device());
        pack();
    }

    /* The tag is the same on every rank, and no other messages have it. */
    void start(const vb_opts &given, int64_t message_tag, std::shared_ptr<Trace> of_call)
    {
        timeout_ms = given.timeout_ms;
        tag = message_tag;
        allgather =
            std::make_shared<Request>(group, Request::COLLECTIVE, Buffers(), given, nullptr,
                                      [&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
                                          return vb_allgather(comm, &headers[rank], headers.data(),
                                                              sizeof(Header), VB_U8, opts, work);
                                      });
        group->pending++;
        trace = std::move(of_call);
        trace->hold();
        allgather->when_ended_out_of_turn([self = shared_from_this()] { self->exchange(); });
    }

    bool has_ended() override
    {
        std::lock_guard lock(mutex);
        return ended;
    }

    bool is_finished() override
    {
        return has_ended();
    }

    bool wait_until(Clock::time_point deadline) override
    {
        return allgather->wait_until(deadline) &&
               wait_in_slices(
                   [this](milliseconds slice) {
                       std::unique_lock lock(mutex);
                       return changed.wait_for(lock, slice, [this] { return ended; });
                   },
                   deadline);
    }

    void when_ended(std::function<void()> task) override
    {
        std::unique_lock lock(mutex);
        if (!ended) {
            tasks.push_back(Completions::get().prepare(std::move(task)));
            return;
        }
        lock.unlock();
        task();
    }

    std::exception_ptr finish() override
    {
        return error;
    }

    void abort() override
    {
        if (!has_ended())
            group->abort("a Work was aborted");
    }

  private:
    struct Header {
        int64_t rows;
        uint64_t form; /* a hash of what all ranks must agree on */
    };

    /* A message has its rows' keys, and then their values. */
    at::Tensor make_message(int64_t rows) const
    {
        auto bytes = static_cast<long>(rows * (sizeof(int64_t) + width * c10::elementSize(type)));
        return buffer_tensor(*job, bytes, at::kByte, "sparse all_reduce");
    }

    int64_t *keys_of(int sender) const
    {
        return static_cast<int64_t *>(messages[sender].data_ptr());
    }

    void *values_of(int sender) const
    {
        return keys_of(sender) + headers[sender].rows;
    }

    void pack()
    {
        at::AutoDispatchBelowADInplaceOrView untracked;
        SparseRows rows(type, width);
        std::vector<at::Tensor> values;
        for (const at::Tensor &tensor : tensors) {
            REQUIRE(tensor.sparse_dim() == sparse_dim, "a rank's tensors must be alike, but have ",
                    sparse_dim, " and ", tensor.sparse_dim(), " sparse dimensions");
            values.push_back(tensor._values().cpu().resolve_conj().resolve_neg().contiguous());
            std::vector<int64_t> keys = SparseRows::flatten(tensor._indices().cpu(), sizes);
            rows.add(keys.data(), values.back().const_data_ptr(), std::ssize(keys));
        }
        headers[rank] = {rows.count_keys(), c10::get_hash(sizes, sparse_dim, dtype)};
        messages[rank] = make_message(headers[rank].rows);
        rows.sum_into(keys_of(rank), values_of(rank));
    }

    void exchange()
    {
        attempt([&] {
            if (std::exception_ptr failure = allgather->finish())
                std::rethrow_exception(failure);
            for (const Header &header : headers)
                REQUIRE(header.form == headers[rank].form, "the sparse tensor of rank ",
                        &header - headers.data(), " differs in shape or dtype from that of rank ",
                        rank, ", which is ", at::IntArrayRef(sizes), " of ", dtype, " with ",
                        sparse_dim, " sparse dimensions");
        });
        if (!error) {
            attempt([&] { start_transfers(); });
            if (error) /* the peers have started theirs */
                group->abort("a sparse all_reduce failed");
        }
        awaited = transfers.size() + 1;
        for (const auto &transfer : std::vector(transfers))
            transfer->when_ended_out_of_turn([self = shared_from_this()] { self->count_down(); });
        count_down();
    }

    /* They count as collectives, since every rank is sure to start its own. */
    void start_transfers()
    {
        vb_opts given = VB_OPTS_INIT;
        given.name = "sparse all_reduce";
        given.timeout_ms = timeout_ms;
        auto transfer = [&](auto call, int peer, const at::Tensor &message) {
            transfers.push_back(std::make_shared<Request>(
                group, Request::COLLECTIVE, Buffers(), given, nullptr,
                [&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
                    return call(comm, message.data_ptr(), message.nbytes(), VB_U8, peer, tag, opts,
                                work);
                }));
        };
        int ranks = static_cast<int>(headers.size());
        for (int distance = 1; distance < ranks; distance++) {
            int from = (rank + ranks - distance) % ranks;
            messages[from] = make_message(headers[from].rows);
            transfer(vb_recv, from, messages[from]);
            transfer(vb_send, (rank + distance) % ranks, messages[rank]);
        }
    }

    void count_down()
    {
        if (--awaited)
            return;
        for (const auto &transfer : transfers)
            if (std::exception_ptr failure = transfer->finish(); !error)
                error = failure;
        if (!error)
            attempt([&] { sum(); });
        messages.clear();
        tensors.clear();
        trace->release(!error);

        std::lock_guard lock(mutex);
        ended = true;
        for (Completions::Task &task : std::exchange(tasks, {}))
            Completions::get().push(std::move(task));
        group->pending--;
        changed.notify_all();
    }

    void sum()
    {
        SparseRows rows(type, width);
        for (int sender = 0; sender < std::ssize(headers); sender++)
            rows.add(keys_of(sender), values_of(sender), headers[sender].rows);
        std::vector<int64_t> keys(rows.count_keys()), shape{std::ssize(keys)};
        shape.insert(shape.end(), sizes.begin() + sparse_dim, sizes.end());

        at::AutoDispatchBelowADInplaceOrView untracked;
        at::Tensor values = at::empty(shape, dtype);
        rows.sum_into(keys.data(), values.data_ptr());
        at::Tensor indices =
            SparseRows::unflatten(std::move(keys), at::IntArrayRef(sizes).slice(0, sparse_dim));

        /* The caching allocator ties new memory to the current stream. The copies block. */
        c10::OptionalStreamGuard guard(stream);
        for (const at::Tensor &tensor : tensors) {
            bool copy = &tensor != &tensors.back(); /* no two may share memory */
            auto moved = [&](const at::Tensor &part) {
                return part.to(tensor.device(), part.scalar_type(), false, copy);
            };
            write_result(tensor, moved(indices), moved(values));
        }
    }

    /* dist.all_reduce passes a real view of a complex tensor, and new rows do not show through a
     * view. */
    static void write_result(const at::Tensor &tensor, const at::Tensor &indices,
                             const at::Tensor &values)
    {
        replace_rows(tensor, indices, values);
        if (tensor.is_view() && tensor._base().is_complex() && !tensor.is_complex())
            replace_rows(tensor._base(), indices, at::view_as_complex(values));
    }

    static void replace_rows(const at::TensorBase &sparse, const at::Tensor &indices,
                             const at::Tensor &values)
    {
        auto *contents = static_cast<at::SparseTensorImpl *>(sparse.unsafeGetTensorImpl());
        contents->set_indices_and_values_unsafe(indices, values);
        contents->set_coalesced(true);
    }

    void attempt(c10::function_ref<void()> step)
    {
        try {
            step();
        } catch (const std::exception &) {
            error = std::current_exception();
        }
    }

    const std::shared_ptr<Job> job;
    const std::shared_ptr<Group> group;
    const int rank;
    std::vector<at::Tensor> tensors; /* all get the sum of all */
    const std::vector<int64_t> sizes;
    const int64_t sparse_dim;
    const at::ScalarType dtype;
    const at::ScalarType type; /* a complex number counts as two reals */
    const int64_t width;       /* of a row, in those */
    std::optional<c10::Stream> stream;
    int64_t timeout_ms = 0, tag = 0;
    std::shared_ptr<Trace> trace;

    std::vector<Header> headers;
    std::vector<at::Tensor> messages;
    std::shared_ptr<Request> allgather;
    std::vector<std::shared_ptr<Request>> transfers;
    std::atomic<size_t> awaited;
    std::exception_ptr error;

    std::mutex mutex; /* for all below */
    std::condition_variable changed;
    std::vector<Completions::Task> tasks;
    bool ended = false;
};

} // namespace verbena
