/* torch.distributed's operations, each as one or a few calls of the library. */
#pragma once

#include <map>
#include <mutex>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/headeronly/version.h>

#include "pool.h"
#include "shapes.h"
#include "work.h"

namespace verbena
{

class Backend final : public c10d::Backend
{
    using Tensors = std::vector<at::Tensor>;
    using TensorLists = std::vector<Tensors>;
    using AnyWork = c10::intrusive_ptr<c10d::Work>;
    using OpType = c10d::OpType;

  public:
    /* A type of our own, since split_group needs options that Python can copy. */
    struct OwnOptions : Options {
        using Options::Options;

        /* From 2.14, this overrides a method, without which a split would share them. */
        c10::intrusive_ptr<Options> clone() const
        {
            return c10::make_intrusive<OwnOptions>(*this);
        }
    };

    Backend(std::shared_ptr<Job> of_job, std::shared_ptr<Group> of_group, int rank, int size,
            milliseconds timeout, bool pool_serves_gpu)
        : c10d::Backend(rank, size), job(std::move(of_job)), group(std::move(of_group)),
          options(c10::make_intrusive<OwnOptions>("verbena", timeout)), gpu_buckets(pool_serves_gpu)
    {
        init();
    }

    /* ---- Reductions ---- */

    AnyWork allreduce(Tensors &tensors, const c10d::AllreduceOptions &given) override
    {
        const at::Tensor &tensor = only(tensors);
        Call call(*this, OpType::ALLREDUCE, tensors, given.timeout);
        Elements elements(tensor);
        void *data = call.buffers.add(tensor, Buffers::UPDATE);
        size_t count = elements.count(tensor);
        vb_op op = elements.reduction(given.reduceOp, call.opts);
        auto start = [&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_allreduce(comm, data, data, count, elements.dtype(), op, opts, work);
        };
        return given.asyncOp || tensor.nbytes() > blocking_bytes_max ? call.start(start)
                                                                     : call.run(start);
    }

    /* One operation for each run of tensors of one type. */
    AnyWork allreduce_coalesced(Tensors &tensors,
                                const c10d::AllreduceCoalescedOptions &given) override
    {
        Call call(*this, OpType::ALLREDUCE_COALESCED, tensors, given.timeout);
        for (at::TensorList rest = tensors; !rest.empty();) {
            size_t length = 1;
            while (length < rest.size() && rest[length].dtype() == rest[0].dtype())
                length++;
            Elements elements(rest[0]);
            auto data = call.buffers.add_each(rest.slice(0, length), Buffers::UPDATE);
            auto counts = elements.counts(rest.slice(0, length));
            vb_op op = elements.reduction(given.reduceOp, call.opts);
            call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
                return vb_allreduce_list(comm, data.data(), data.data(), counts.data(), length,
                                         elements.dtype(), op, opts, work);
            });
            rest = rest.slice(length);
        }
        return call.work;
    }

    AnyWork reduce(Tensors &tensors, const c10d::ReduceOptions &given) override
    {
        const at::Tensor &tensor = only(tensors);
        Call call(*this, OpType::REDUCE, tensors, given.timeout);
        Elements elements(tensor);
        int root = checked_rank(given.rootRank, size_);
        void *data = call.buffers.add(tensor, root == rank_ ? Buffers::UPDATE : Buffers::READ);
        vb_op op = elements.reduction(given.reduceOp, call.opts);
        return call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_reduce(comm, data, root == rank_ ? data : nullptr, elements.count(tensor),
                             elements.dtype(), op, root, opts, work);
        });
    }

    AnyWork reduce_scatter(Tensors &outputs, TensorLists &inputs,
                           const c10d::ReduceScatterOptions &given) override
    {
        const at::Tensor &output = only(outputs);
        Call call(*this, OpType::REDUCE_SCATTER, outputs, given.timeout);
        Elements elements(output);
        auto ins = call.buffers.add_each(per_rank(only(inputs), size_), Buffers::READ);
        void *out = call.buffers.add(output, Buffers::WRITE);
        auto counts = elements.counts(inputs[0]);
        require_blocks(inputs[0][rank_], 1, output);
        vb_op op = elements.reduction(given.reduceOp, call.opts);
        return call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_reduce_scatter_list(comm, ins.data(), out, counts.data(), elements.dtype(),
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
        const at::Tensor &tensor = only(tensors);
        Call call(*this, OpType::BROADCAST, tensors, given.timeout);
        Elements elements(tensor);
        int root = checked_rank(given.rootRank, size_);
        void *data = call.buffers.add(tensor, root == rank_ ? Buffers::READ : Buffers::WRITE);
        return call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_broadcast(comm, data, elements.count(tensor), elements.dtype(), root, opts,
                                work);
        });
    }

    AnyWork allgather(TensorLists &outputs, Tensors &inputs,
                      const c10d::AllgatherOptions &given) override
    {
        Call call(*this, OpType::ALLGATHER, per_rank(only(outputs), size_), given.timeout);
        return start_allgather(call, outputs[0], only(inputs));
    }

    /* outputs[r][i] gets rank r's inputs[i]. */
    AnyWork allgather_coalesced(TensorLists &outputs, Tensors &inputs,
                                const c10d::AllgatherOptions &given) override
    {
        Tensors all;
        for (const Tensors &of_rank : per_rank(outputs, size_)) {
            require_pairs(of_rank, inputs);
            all.insert(all.end(), of_rank.begin(), of_rank.end());
        }
        Call call(*this, OpType::ALLGATHER_COALESCED, std::move(all), given.timeout);
        for (size_t i = 0; i < inputs.size(); i++) {
            Tensors column;
            for (const Tensors &of_rank : outputs)
                column.push_back(of_rank[i]);
            start_allgather(call, column, inputs[i]);
        }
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
        const at::Tensor &input = only(inputs);
        int root = checked_rank(given.rootRank, size_);
        Tensors blocks = root == rank_ ? root_blocks(outputs, size_, input) : Tensors();
        Call call(*this, OpType::GATHER, blocks, given.timeout);
        Elements elements(input);
        void *in = call.buffers.add(input, Buffers::READ);
        auto outs = call.buffers.add_each(blocks, Buffers::WRITE);
        std::vector<size_t> counts(size_, elements.count(input));
        return call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_gather_list(comm, in, outs.data(), counts.data(), elements.dtype(), root,
                                  opts, work);
        });
    }

    AnyWork scatter(Tensors &outputs, TensorLists &inputs,
                    const c10d::ScatterOptions &given) override
    {
        const at::Tensor &output = only(outputs);
        int root = checked_rank(given.rootRank, size_);
        Call call(*this, OpType::SCATTER, outputs, given.timeout);
        Elements elements(output);
        Tensors blocks = root == rank_ ? root_blocks(inputs, size_, output) : Tensors();
        auto ins = call.buffers.add_each(blocks, Buffers::READ);
        void *out = call.buffers.add(output, Buffers::WRITE);
        std::vector<size_t> counts(size_, elements.count(output));
        return call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_scatter_list(comm, ins.data(), out, counts.data(), elements.dtype(), root,
                                   opts, work);
        });
    }

    /* Always the uneven form, since one rank may spell out the splits that another leaves out. */
    AnyWork alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_rows,
                          std::vector<int64_t> &input_rows,
                          const c10d::AllToAllOptions &given) override
    {
        Call call(*this, OpType::ALLTOALL_BASE, {output}, given.timeout);
        Elements elements(input);
        void *in = call.buffers.add(input, Buffers::READ);
        void *out = call.buffers.add(output, Buffers::WRITE);
        auto in_counts = split_counts(elements, input, input_rows, size_);
        auto out_counts = split_counts(elements, output, output_rows, size_);
        return call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_alltoallv(comm, in, in_counts.data(), out, out_counts.data(),
                                elements.dtype(), opts, work);
        });
    }

    AnyWork alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &given) override
    {
        Call call(*this, OpType::ALLTOALL, per_rank(outputs, size_), given.timeout);
        Elements elements(per_rank(inputs, size_)[0]);
        auto ins = call.buffers.add_each(inputs, Buffers::READ);
        auto outs = call.buffers.add_each(outputs, Buffers::WRITE);
        auto in_counts = elements.counts(inputs), out_counts = elements.counts(outputs);
        return call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_alltoall_list(comm, ins.data(), in_counts.data(), outs.data(),
                                    out_counts.data(), elements.dtype(), opts, work);
        });
    }

    AnyWork send(Tensors &tensors, int peer, int tag) override
    {
        const at::Tensor &tensor = only(tensors);
        Call call(*this, OpType::SEND, tensors, c10d::kUnsetTimeout);
        Elements elements(tensor);
        void *data = call.buffers.add(tensor, Buffers::READ);
        return call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_send(comm, data, elements.count(tensor), elements.dtype(), peer, tag, opts,
                           work);
        });
    }

    AnyWork recv(Tensors &tensors, int peer, int tag) override
    {
        return receive(OpType::RECV, tensors, checked_rank(peer, size_), tag);
    }

    AnyWork recvAnysource(Tensors &tensors, int tag) override
    {
        return receive(OpType::RECVANYSOURCE, tensors, VB_ANY_SOURCE, tag);
    }

    /* One that names a GPU also stands for the work on its current stream, as NCCL's does. */
    AnyWork barrier(const c10d::BarrierOptions &given) override
    {
        Gpu gpu = getBoundDeviceId();
        if (!given.device_ids.empty())
            gpu = c10::Device(at::kCUDA, static_cast<c10::DeviceIndex>(given.device_ids[0]));
        if (gpu && gpu->is_cuda() && c10::impl::hasDeviceGuardImpl(at::kCUDA))
            current_stream(*gpu).synchronize();
        return Call(*this, OpType::BARRIER, {}, given.timeout).start(vb_barrier);
    }

    /* Any barrier that times out names all the ranks that have not come. */
    void monitoredBarrier(const c10d::BarrierOptions &given, bool /* wait_all_ranks */) override
    {
        barrier(given)->wait();
    }

    /* Operations start at once all the same, and the Work at the end stands for all of them. */
    void startCoalescing() override
    {
        REQUIRE(!batch, "coalescing has already started");
        batch = c10::make_intrusive<Work>(rank_, OpType::COALESCED, Tensors());
    }

    AnyWork endCoalescing() override
    {
        REQUIRE(batch, "coalescing has not started");
        return std::exchange(batch, {});
    }

    /* ---- The group itself ---- */

    const std::string getBackendName() const override
    {
        return options->backend;
    }

    c10::intrusive_ptr<Options> getBackendOptions() override
    {
        return options;
    }

    void setTimeout(milliseconds timeout) override
    {
        options->timeout = timeout;
    }

    void setSequenceNumberForGroup() override
    {
        collectives = 0;
    }

    uint64_t getSequenceNumberForGroup() override
    {
        return collectives;
    }

    /* The CPU has no index. */
    bool supportsTensorAlloc(c10::DeviceIndex device) override
    {
        return device == -1 || gpu_buckets;
    }

    at::Tensor allocateTensor(long count, at::TensorOptions wanted) override
    {
        try {
            return pool_tensor(*job, {count}, wanted, "DDP bucket");
        } catch (const c10::OutOfMemoryError &) {
            if (!wanted.device().is_cuda())
                throw;
            return at::empty({count}, wanted); /* PyTorch's cache may hold all the GPU's room */
        }
    }

    /* Once init_process_group has a device_id, a device mesh makes its groups only in this way. */
    bool supportsSplitting() const override
    {
        return true;
    }

    /* PyTorch asks once for each type of device, and keeps one answer. */
    c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store> & /* store */,
                                            const std::vector<int> &ranks,
                                            const c10::intrusive_ptr<Options> &given) override
    {
        auto own = std::ranges::find(ranks, rank_);
        if (own == ranks.end())
            return nullptr;
        if (!last_split || last_split->destroyed ||
            last_split->options->group_name != given->group_name) {
            /* _groups.py counts its tags up from 1. */
            uint64_t tag = UINT64_MAX - splits[ranks]++;
            last_split = c10::make_intrusive<Backend>(job, job->open_group(*group, ranks, tag),
                                                      own - ranks.begin(), ranks.size(),
                                                      given->timeout, gpu_buckets);
            last_split->options->group_name = given->group_name;
        }
        return last_split;
    }

    void abort() override
    {
        if (!destroyed)
            job->world->abort("its process group was aborted");
    }

    void shutdown() override
    {
        if (!destroyed.exchange(true))
            job->close_group(group);
    }

  private:
    /* Up to here, waking the background thread would be a large part of an allreduce's time. */
    static constexpr size_t blocking_bytes_max = 256 << 10;

    /* One call of PyTorch's, while its operations are being started. */
    struct Call {
        Call(Backend &of_backend, OpType type, Tensors outputs, milliseconds timeout)
            : backend(of_backend),
              work(c10::make_intrusive<Work>(backend.rank_, type, std::move(outputs))),
              kind(type == OpType::SEND  ? Request::SEND
                   : c10d::isP2POp(type) ? Request::RECEIVE
                                         : Request::COLLECTIVE)
        {
            REQUIRE(!backend.destroyed, "the process group has been destroyed");
            std::call_once(backend.named, [&] { backend.pass_on_description(); });
            backend.collectives += kind == Request::COLLECTIVE;
            opts.timeout_ms = (timeout.count() > 0 ? timeout : backend.options->timeout).count();
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 12
            if (const std::string &name = c10d::get_comm_profiling_name(); !name.empty())
                opts.name = name.c_str();
#endif
        }

        /* Starts an operation on the buffers that were added since the last. */
        AnyWork start(Request::Start operation)
        {
            follow_current_stream();
            auto request = std::make_shared<Request>(backend.group, kind,
                                                     std::exchange(buffers, {}), opts, operation);
            work->add(request);
            if (backend.batch)
                backend.batch->add(request);
            return work;
        }

        /* Runs it to its end on this thread. PyTorch has released the GIL. */
        AnyWork run(Request::Start operation)
        {
            follow_current_stream();
            UninterruptibleWait uninterruptible;
            check(backend.group->record_status(backend.group->use(
                [&](vb_comm *comm) { return operation(comm, &opts, nullptr); })));
            buffers.write_back();
            return work;
        }

        void follow_current_stream()
        {
            Gpu gpu = buffers.gpu();
            opts.stream = current_stream_handle(gpu);
            if (gpu)
                work->use_gpu(*gpu);
            if (gpu && backend.batch)
                backend.batch->use_gpu(*gpu);
        }

        Backend &backend;
        c10::intrusive_ptr<Work> work;
        Request::Kind kind;
        Buffers buffers;
        vb_opts opts = VB_OPTS_INIT;
    };

    AnyWork reduce_scatter_each(OpType type, const Tensors &outputs, const Tensors &inputs,
                                const c10d::ReduceScatterOptions &given)
    {
        require_pairs(outputs, inputs);
        Call call(*this, type, outputs, given.timeout);
        for (size_t i = 0; i < inputs.size(); i++) {
            Elements elements(outputs[i]);
            void *in = call.buffers.add(inputs[i], Buffers::READ);
            void *out = call.buffers.add(outputs[i], Buffers::WRITE);
            require_blocks(inputs[i], size_, outputs[i]);
            vb_op op = elements.reduction(given.reduceOp, call.opts);
            call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
                return vb_reduce_scatter(comm, in, out, elements.count(outputs[i]),
                                         elements.dtype(), op, opts, work);
            });
        }
        return call.work;
    }

    AnyWork allgather_each(OpType type, const Tensors &outputs, const Tensors &inputs,
                           const c10d::AllgatherOptions &given)
    {
        require_pairs(outputs, inputs);
        Call call(*this, type, outputs, given.timeout);
        for (size_t i = 0; i < inputs.size(); i++) {
            Elements elements(inputs[i]);
            void *in = call.buffers.add(inputs[i], Buffers::READ);
            void *out = call.buffers.add(outputs[i], Buffers::WRITE);
            require_blocks(outputs[i], size_, inputs[i]);
            call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
                return vb_allgather(comm, in, out, elements.count(inputs[i]), elements.dtype(),
                                    opts, work);
            });
        }
        return call.work;
    }

    AnyWork start_allgather(Call &call, const Tensors &outputs, const at::Tensor &input)
    {
        Elements elements(input);
        void *in = call.buffers.add(input, Buffers::READ);
        auto outs = call.buffers.add_each(outputs, Buffers::WRITE);
        auto counts = elements.counts(outputs);
        require_blocks(outputs[rank_], 1, input);
        return call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_allgather_list(comm, in, outs.data(), counts.data(), elements.dtype(), opts,
                                     work);
        });
    }

    /* A shorter message leaves the rest of the tensor as it was. */
    AnyWork receive(OpType type, const Tensors &tensors, int peer, int tag)
    {
        const at::Tensor &tensor = only(tensors);
        Call call(*this, type, tensors, c10d::kUnsetTimeout);
        Elements elements(tensor);
        void *data = call.buffers.add(tensor, Buffers::UPDATE);
        return call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_recv(comm, data, elements.count(tensor), elements.dtype(), peer, tag, opts,
                           work);
        });
    }

    /* PyTorch sets it only after it has made the backend. */
    void pass_on_description()
    {
        if (getGroupDesc() != "undefined")
            group->use(
                [&](vb_comm *comm) { return vb_set_group_name(comm, getGroupDesc().c_str()); });
    }

    const std::shared_ptr<Job> job;
    const std::shared_ptr<Group> group;
    const c10::intrusive_ptr<OwnOptions> options;
    const bool gpu_buckets;
    std::map<std::vector<int>, uint64_t> splits; /* how often each list of ranks was split off */
    c10::intrusive_ptr<Backend> last_split;
    c10::intrusive_ptr<Work> batch;
    std::atomic<uint64_t> collectives = 0;
    std::atomic<bool> destroyed = false;
    std::once_flag named;
};

} // namespace verbena
