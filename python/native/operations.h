/* torch.distributed's operations, each as one or a few calls of the library. */
#pragma once

#include "call.h"
#include "local_reduction.h"
#include "monitored_barrier.h"
#include "shapes.h"
#include "sparse_allreduce.h"

namespace verbena
{

class Operations : public c10d::Backend
{
  protected:
    using Tensors = std::vector<at::Tensor>;
    using TensorLists = std::vector<Tensors>;
    using AnyWork = c10::intrusive_ptr<c10d::Work>;
    using OpType = c10d::OpType;

    /* Throws if the group cannot communicate now. */
    virtual std::shared_ptr<Communicator> live_communicator() = 0;

  public:
    using c10d::Backend::Backend;

    /* ---- Reductions ---- */

    AnyWork allreduce(Tensors &tensors, const c10d::AllreduceOptions &given) override
    {
        at::Tensor tensor = first_of_alike(tensors);
        if (tensor.is_sparse())
            return allreduce_sparse(tensors, given);
        auto comm = live_communicator();
        Call call(comm, OpType::ALLREDUCE, "verbena:all_reduce", tensors, tensors, given.timeout);
        vb_op op = Elements(tensor).reduction(given.reduceOp, call.opts);
        at::TensorList replicas;
        if (tensors.size() > 1) {
            tensor = reduce_locally(tensors, op);
            replicas = tensors;
        }
        Elements elements(tensor);
        void *data = call.buffers.add(tensor, Buffers::UPDATE, replicas);
        size_t count = elements.count(tensor);
        auto start = [&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
            return vb_allreduce(handle, data, data, count, elements.dtype(), op, opts, work);
        };
        bool blocks = !given.asyncOp && tensor.nbytes() <= blocking_bytes_max &&
                      !comm->group->has_pending_collectives();
        return blocks ? call.run(start) : call.start(start);
    }

    AnyWork allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &given) override
    {
        auto comm = live_communicator();
        const at::Tensor &tensor = first_of_alike(tensors);
        REQUIRE(tensor.is_sparse() && (tensor.is_cpu() || tensor.is_cuda()),
                "expected a sparse COO tensor on the CPU or a GPU");
        REQUIRE(given.reduceOp == c10d::ReduceOp::SUM,
                "unsupported reduction operation: sparse tensors take only ReduceOp.SUM");
        Call call(comm, OpType::_ALLREDUCE_SPARSE, "verbena:sparse_all_reduce", tensors, tensors,
                  given.timeout);
        auto operation = std::make_shared<SparseAllreduce>(comm->job, comm->group, comm->rank,
                                                           comm->size, tensors);
        operation->start(call.opts, first_sparse_tag + comm->sparse_calls, call.trace());
        comm->sparse_calls++;
        comm->finish_at_barrier(operation);
        return call.add(operation, tensor.is_cuda() ? Gpu(tensor.device()) : std::nullopt);
    }

    /* One operation for each run of tensors of one type. */
    AnyWork allreduce_coalesced(Tensors &tensors,
                                const c10d::AllreduceCoalescedOptions &given) override
    {
        auto comm = live_communicator();
        Call call(comm, OpType::ALLREDUCE_COALESCED, "verbena:all_reduce", tensors, tensors,
                  given.timeout);
        for (at::TensorList rest = tensors; !rest.empty();) {
            size_t length = 1;
            while (length < rest.size() && rest[length].dtype() == rest[0].dtype())
                length++;
            Elements elements(rest[0]);
            auto data = call.buffers.add_each(rest.slice(0, length), Buffers::UPDATE);
            auto counts = elements.counts(rest.slice(0, length));
            vb_op op = elements.reduction(given.reduceOp, call.opts);
            call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
                return vb_allreduce_list(handle, data.data(), data.data(), counts.data(), length,
                                         elements.dtype(), op, opts, work);
            });
            rest = rest.slice(length);
        }
        return call.work;
    }

    AnyWork reduce(Tensors &tensors, const c10d::ReduceOptions &given) override
    {
        auto comm = live_communicator();
        const at::Tensor &tensor = only(tensors);
        Call call(comm, OpType::REDUCE, "verbena:reduce", tensors, tensors, given.timeout);
        Elements elements(tensor);
        int root = checked_rank(given.rootRank, comm->size);
        void *data = call.buffers.add(tensor, root == comm->rank ? Buffers::UPDATE : Buffers::READ);
        vb_op op = elements.reduction(given.reduceOp, call.opts);
        return call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
            return vb_reduce(handle, data, root == comm->rank ? data : nullptr,
                             elements.count(tensor), elements.dtype(), op, root, opts, work);
        });
    }

    AnyWork reduce_scatter(Tensors &outputs, TensorLists &inputs,
                           const c10d::ReduceScatterOptions &given) override
    {
        auto comm = live_communicator();
        const at::Tensor &output = only(outputs);
        Call call(comm, OpType::REDUCE_SCATTER, "verbena:reduce_scatter", only(inputs), outputs,
                  given.timeout);
        Elements elements(output);
        auto ins = call.buffers.add_each(per_rank(only(inputs), comm->size), Buffers::READ);
        void *out = call.buffers.add(output, Buffers::WRITE);
        auto counts = elements.counts(inputs[0]);
        require_blocks(inputs[0][comm->rank], 1, output);
        vb_op op = elements.reduction(given.reduceOp, call.opts);
        return call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
            return vb_reduce_scatter_list(handle, ins.data(), out, counts.data(), elements.dtype(),
                                          op, opts, work);
        });
    }

    AnyWork _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                 const c10d::ReduceScatterOptions &given) override
    {
        return reduce_scatter_each(OpType::_REDUCE_SCATTER_BASE, {output}, {input}, given);
    }

    AnyWork reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::ReduceScatterOptions &given) override
    {
        return reduce_scatter_each(OpType::COALESCED, outputs, inputs, given);
    }

    /* ---- Moving data ---- */

    AnyWork broadcast(Tensors &tensors, const c10d::BroadcastOptions &given) override
    {
        auto comm = live_communicator();
        Elements elements(first_of_alike(tensors));
        REQUIRE(given.rootTensor >= 0 && given.rootTensor < std::ssize(tensors),
                "invalid root tensor: ", given.rootTensor, ", in a list of ", tensors.size());
        const at::Tensor &tensor = tensors[given.rootTensor];
        Call call(comm, OpType::BROADCAST, "verbena:broadcast", tensors, tensors, given.timeout);
        int root = checked_rank(given.rootRank, comm->size);
        Tensors others = tensors;
        others.erase(others.begin() + given.rootTensor);
        void *data =
            call.buffers.add(tensor, root == comm->rank ? Buffers::READ : Buffers::WRITE, others);
        return call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
            return vb_broadcast(handle, data, elements.count(tensor), elements.dtype(), root, opts,
                                work);
        });
    }

    /* With k inputs there are k equal lists, whose entry r * k + i gets rank r's inputs[i]. */
    AnyWork allgather(TensorLists &outputs, Tensors &inputs,
                      const c10d::AllgatherOptions &given) override
    {
        auto comm = live_communicator();
        Tensors all = gathered_lists(outputs, inputs, comm->size);
        Call call(comm, OpType::ALLGATHER, "verbena:all_gather", inputs, all, given.timeout);
        for (size_t i = 0; i < inputs.size(); i++)
            start_allgather(call, column(all, i, inputs.size()), inputs[i]);
        return call.work;
    }

    /* outputs[r][i] gets rank r's inputs[i]. */
    AnyWork allgather_coalesced(TensorLists &outputs, Tensors &inputs,
                                const c10d::AllgatherOptions &given) override
    {
        auto comm = live_communicator();
        Tensors all;
        for (const Tensors &of_rank : per_rank(outputs, comm->size)) {
            require_pairs(of_rank, inputs);
            all.insert(all.end(), of_rank.begin(), of_rank.end());
        }
        Call call(comm, OpType::ALLGATHER_COALESCED, "verbena:all_gather", inputs, all,
                  given.timeout);
        for (size_t i = 0; i < inputs.size(); i++)
            start_allgather(call, column(all, i, inputs.size()), inputs[i]);
        return call.work;
    }

    AnyWork _allgather_base(at::Tensor &output, at::Tensor &input,
                            const c10d::AllgatherOptions &given) override
    {
        return allgather_each(OpType::_ALLGATHER_BASE, {output}, {input}, given);
    }

    AnyWork allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                            const c10d::AllgatherOptions &given) override
    {
        return allgather_each(OpType::COALESCED, outputs, inputs, given);
    }

    AnyWork gather(TensorLists &outputs, Tensors &inputs, const c10d::GatherOptions &given) override
    {
        auto comm = live_communicator();
        const at::Tensor &input = only(inputs);
        int root = checked_rank(given.rootRank, comm->size);
        Tensors blocks = root == comm->rank ? root_blocks(outputs, comm->size, input) : Tensors();
        Call call(comm, OpType::GATHER, "verbena:gather", inputs, blocks, given.timeout);
        Elements elements(input);
        void *in = call.buffers.add(input, Buffers::READ);
        auto outs = call.buffers.add_each(blocks, Buffers::WRITE);
        std::vector<size_t> counts(comm->size, elements.count(input));
        return call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
            return vb_gather_list(handle, in, outs.data(), counts.data(), elements.dtype(), root,
                                  opts, work);
        });
    }

    AnyWork scatter(Tensors &outputs, TensorLists &inputs,
                    const c10d::ScatterOptions &given) override
    {
        auto comm = live_communicator();
        const at::Tensor &output = only(outputs);
        int root = checked_rank(given.rootRank, comm->size);
        Tensors blocks = root == comm->rank ? root_blocks(inputs, comm->size, output) : Tensors();
        Call call(comm, OpType::SCATTER, "verbena:scatter", blocks, outputs, given.timeout);
        Elements elements(output);
        auto ins = call.buffers.add_each(blocks, Buffers::READ);
        void *out = call.buffers.add(output, Buffers::WRITE);
        std::vector<size_t> counts(comm->size, elements.count(output));
        return call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
            return vb_scatter_list(handle, ins.data(), out, counts.data(), elements.dtype(), root,
                                   opts, work);
        });
    }

    /* Always the uneven form, since one rank may spell out the splits that another leaves out. */
    AnyWork alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_rows,
                          std::vector<int64_t> &input_rows,
                          const c10d::AllToAllOptions &given) override
    {
        auto comm = live_communicator();
        Elements elements(input);
        auto in_counts = split_counts(elements, input, input_rows, comm->size);
        auto out_counts = split_counts(elements, output, output_rows, comm->size);
        Call call(comm, OpType::ALLTOALL_BASE, "verbena:all_to_all", input, {output}, given.timeout,
                  in_counts == out_counts);
        void *in = call.buffers.add(input, Buffers::READ);
        void *out = call.buffers.add(output, Buffers::WRITE);
        return call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
            return vb_alltoallv(handle, in, in_counts.data(), out, out_counts.data(),
                                elements.dtype(), opts, work);
        });
    }

    AnyWork alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &given) override
    {
        auto comm = live_communicator();
        bool all_in_place = std::ranges::equal(inputs, outputs, &at::Tensor::is_same);
        Call call(comm, OpType::ALLTOALL, "verbena:all_to_all", inputs,
                  per_rank(outputs, comm->size), given.timeout, all_in_place);
        Elements elements(per_rank(inputs, comm->size)[0]);
        auto ins = call.buffers.add_each(inputs, Buffers::READ);
        auto outs = call.buffers.add_each(outputs, Buffers::WRITE);
        auto in_counts = elements.counts(inputs), out_counts = elements.counts(outputs);
        return call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
            return vb_alltoall_list(handle, ins.data(), in_counts.data(), outs.data(),
                                    out_counts.data(), elements.dtype(), opts, work);
        });
    }

    AnyWork send(Tensors &tensors, int peer, int tag) override
    {
        auto comm = live_communicator();
        const at::Tensor &tensor = only(tensors);
        Call call(comm, OpType::SEND, "verbena:send", tensors, tensors, c10d::kUnsetTimeout);
        Elements elements(tensor);
        void *data = call.buffers.add(tensor, Buffers::READ);
        return call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
            return vb_send(handle, data, elements.count(tensor), elements.dtype(), peer, tag, opts,
                           work);
        });
    }

    AnyWork recv(Tensors &tensors, int peer, int tag) override
    {
        return receive(OpType::RECV, "verbena:recv", tensors,
                       checked_rank(peer, live_communicator()->size), tag);
    }

    AnyWork recvAnysource(Tensors &tensors, int tag) override
    {
        return receive(OpType::RECVANYSOURCE, "verbena:recvAnySource", tensors, VB_ANY_SOURCE, tag);
    }

    /* One that names a GPU also stands for the work on its current stream, as NCCL's does. */
    AnyWork barrier(const c10d::BarrierOptions &given) override
    {
        auto comm = live_communicator();
        Gpu gpu = getBoundDeviceId();
        if (!given.device_ids.empty())
            gpu = c10::Device(at::kCUDA, static_cast<c10::DeviceIndex>(given.device_ids[0]));
        if (gpu && gpu->is_cuda() && c10::impl::hasDeviceGuardImpl(at::kCUDA))
            current_stream(*gpu).synchronize();
        Call call(comm, OpType::BARRIER, "verbena:barrier", {}, {}, given.timeout);
        for (const auto &operation : comm->left_for_barrier())
            call.add(operation, std::nullopt);
        return call.start(vb_barrier);
    }

    void monitoredBarrier(const c10d::BarrierOptions &given, bool wait_all_ranks) override
    {
        auto comm = live_communicator();
        MonitoredBarrier(*comm, monitoring_tag, [&](milliseconds timeout) {
            c10d::BarrierOptions timed = given;
            timed.timeout = timeout;
            barrier(timed)->wait();
        }).run(given.timeout, wait_all_ranks);
    }

    /* Operations start at once all the same, and the Work at the end stands for all of them. */
    void startCoalescing() override
    {
        live_communicator()->start_batch();
    }

    AnyWork endCoalescing() override
    {
        return live_communicator()->end_batch();
    }

  private:
    /* Up to here, waking the background thread would be a large part of an allreduce's time. */
    static constexpr size_t blocking_bytes_max = 256 << 10;

    /* PyTorch's own tags are ints. */
    static constexpr int64_t monitoring_tag = INT64_C(1) << 32,
                             first_sparse_tag = monitoring_tag + 1;

    AnyWork reduce_scatter_each(OpType type, const Tensors &outputs, const Tensors &inputs,
                                const c10d::ReduceScatterOptions &given)
    {
        auto comm = live_communicator();
        require_pairs(outputs, inputs);
        Call call(comm, type, "verbena:reduce_scatter", inputs, outputs, given.timeout);
        for (size_t i = 0; i < inputs.size(); i++) {
            Elements elements(outputs[i]);
            void *in = call.buffers.add(inputs[i], Buffers::READ);
            void *out = call.buffers.add(outputs[i], Buffers::WRITE);
            require_blocks(inputs[i], comm->size, outputs[i]);
            vb_op op = elements.reduction(given.reduceOp, call.opts);
            call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
                return vb_reduce_scatter(handle, in, out, elements.count(outputs[i]),
                                         elements.dtype(), op, opts, work);
            });
        }
        return call.work;
    }

    AnyWork allgather_each(OpType type, const Tensors &outputs, const Tensors &inputs,
                           const c10d::AllgatherOptions &given)
    {
        auto comm = live_communicator();
        require_pairs(outputs, inputs);
        Call call(comm, type, "verbena:all_gather", inputs, outputs, given.timeout);
        for (size_t i = 0; i < inputs.size(); i++) {
            Elements elements(inputs[i]);
            void *in = call.buffers.add(inputs[i], Buffers::READ);
            void *out = call.buffers.add(outputs[i], Buffers::WRITE);
            require_blocks(outputs[i], comm->size, inputs[i]);
            call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
                return vb_allgather(handle, in, out, elements.count(inputs[i]), elements.dtype(),
                                    opts, work);
            });
        }
        return call.work;
    }

    /* There is an output for each rank. Any further ones repeat those. */
    static void start_allgather(Call &call, at::TensorList outputs, const at::Tensor &input)
    {
        size_t ranks = call.communicator->size;
        Elements elements(input);
        void *in = call.buffers.add(input, Buffers::READ);
        std::vector<void *> outs(ranks);
        for (size_t i = 0; i < ranks; i++)
            outs[i] =
                call.buffers.add(outputs[i], Buffers::WRITE, column(outputs, i + ranks, ranks));
        auto counts = elements.counts(outputs);
        require_blocks(outputs[call.communicator->rank], 1, input);
        call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
            return vb_allgather_list(handle, in, outs.data(), counts.data(), elements.dtype(), opts,
                                     work);
        });
    }

    /* A shorter message leaves the rest of the tensor as it was. */
    AnyWork receive(OpType type, const char *title, const Tensors &tensors, int peer, int tag)
    {
        auto comm = live_communicator();
        const at::Tensor &tensor = only(tensors);
        Call call(comm, type, title, tensors, tensors, c10d::kUnsetTimeout);
        Elements elements(tensor);
        void *data = call.buffers.add(tensor, Buffers::UPDATE);
        return call.start([&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
            return vb_recv(handle, data, elements.count(tensor), elements.dtype(), peer, tag, opts,
                           work);
        });
    }
};

} // namespace verbena
