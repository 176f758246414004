/* torch.distributed's operations, each as one or a few calls of the library. */
#pragma once

#include <map>
#include <numeric>
#include <set>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "exit.h"
#include "monitored_barrier.h"
#include "pool.h"
#include "shapes.h"
#include "sparse_allreduce.h"
#include "version.h"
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
        destroyed = !job;
        init();
    }

    /* Ends the old job, if there is one, and joins a new one: from a uuid, a rank and a size. */
    using Join = std::function<std::shared_ptr<Job>(int64_t, int, int, milliseconds)>;

    static c10::intrusive_ptr<Backend> reconfigurable(int rank, int size, milliseconds timeout,
                                                      bool gpu_buckets, std::string handle,
                                                      Join join)
    {
        auto made =
            c10::make_intrusive<Backend>(nullptr, nullptr, rank, size, timeout, gpu_buckets);
        made->handle = std::move(handle);
        made->join = std::move(join);
        return made;
    }

    /* ---- Reductions ---- */

    AnyWork allreduce(Tensors &tensors, const c10d::AllreduceOptions &given) override
    {
        const at::Tensor &tensor = only(tensors);
        if (tensor.is_sparse())
            return allreduce_sparse(tensors, given);
        Call call(*this, OpType::ALLREDUCE, "verbena:all_reduce", tensors, tensors, given.timeout);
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

    AnyWork allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &given) override
    {
        const at::Tensor &tensor = only(tensors);
        REQUIRE(tensor.is_sparse() && (tensor.is_cpu() || tensor.is_cuda()),
                "expected a sparse COO tensor on the CPU or a GPU");
        REQUIRE(given.reduceOp == c10d::ReduceOp::SUM,
                "unsupported reduction operation: sparse tensors take only ReduceOp.SUM");
        Call call(*this, OpType::_ALLREDUCE_SPARSE, "verbena:sparse_all_reduce", tensors, tensors,
                  given.timeout);
        auto operation = std::make_shared<SparseAllreduce>(job, group, rank_, size_, tensor);
        operation->start(call.opts, first_sparse_tag + sparse_calls, call.trace());
        sparse_calls++;
        remember_sparse(operation);
        return call.add(operation, tensor.is_cuda() ? Gpu(tensor.device()) : std::nullopt);
    }

    /* One operation for each run of tensors of one type. */
    AnyWork allreduce_coalesced(Tensors &tensors,
                                const c10d::AllreduceCoalescedOptions &given) override
    {
        Call call(*this, OpType::ALLREDUCE_COALESCED, "verbena:all_reduce", tensors, tensors,
                  given.timeout);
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
        Call call(*this, OpType::REDUCE, "verbena:reduce", tensors, tensors, given.timeout);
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
        Call call(*this, OpType::REDUCE_SCATTER, "verbena:reduce_scatter", only(inputs), outputs,
                  given.timeout);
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
        Call call(*this, OpType::BROADCAST, "verbena:broadcast", tensors, tensors, given.timeout);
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
        Call call(*this, OpType::ALLGATHER, "verbena:all_gather", inputs,
                  per_rank(only(outputs), size_), given.timeout);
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
        Call call(*this, OpType::ALLGATHER_COALESCED, "verbena:all_gather", inputs, std::move(all),
                  given.timeout);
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
        Call call(*this, OpType::GATHER, "verbena:gather", inputs, blocks, given.timeout);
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
        Tensors blocks = root == rank_ ? root_blocks(inputs, size_, output) : Tensors();
        Call call(*this, OpType::SCATTER, "verbena:scatter", blocks, outputs, given.timeout);
        Elements elements(output);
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
        Call call(*this, OpType::ALLTOALL_BASE, "verbena:all_to_all", input, {output},
                  given.timeout);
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
        Call call(*this, OpType::ALLTOALL, "verbena:all_to_all", inputs, per_rank(outputs, size_),
                  given.timeout);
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
        Call call(*this, OpType::SEND, "verbena:send", tensors, tensors, c10d::kUnsetTimeout);
        Elements elements(tensor);
        void *data = call.buffers.add(tensor, Buffers::READ);
        return call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_send(comm, data, elements.count(tensor), elements.dtype(), peer, tag, opts,
                           work);
        });
    }

    AnyWork recv(Tensors &tensors, int peer, int tag) override
    {
        return receive(OpType::RECV, "verbena:recv", tensors, checked_rank(peer, size_), tag);
    }

    AnyWork recvAnysource(Tensors &tensors, int tag) override
    {
        return receive(OpType::RECVANYSOURCE, "verbena:recvAnySource", tensors, VB_ANY_SOURCE, tag);
    }

    /* One that names a GPU also stands for the work on its current stream, as NCCL's does. */
    AnyWork barrier(const c10d::BarrierOptions &given) override
    {
        Gpu gpu = getBoundDeviceId();
        if (!given.device_ids.empty())
            gpu = c10::Device(at::kCUDA, static_cast<c10::DeviceIndex>(given.device_ids[0]));
        if (gpu && gpu->is_cuda() && c10::impl::hasDeviceGuardImpl(at::kCUDA))
            current_stream(*gpu).synchronize();
        Call call(*this, OpType::BARRIER, "verbena:barrier", {}, {}, given.timeout);
        for (const auto &operation : pending_sparse())
            call.add(operation, std::nullopt);
        return call.start(vb_barrier);
    }

    void monitoredBarrier(const c10d::BarrierOptions &given, bool wait_all_ranks) override
    {
        require_members();
        monitor_barrier(group, rank_, size_, monitoring_tag,
                        given.timeout.count() < 0 ? options->timeout : given.timeout,
                        wait_all_ranks, [&] { barrier(given)->wait(); });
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

    /* As PyTorch's tools show the group. Before its first operation. */
    void describe(const std::string &name, const std::string &description,
                  const std::vector<int> &global_ranks)
    {
        setGroupUid(name);
        setGroupDesc(description);
        info->global_ranks = global_ranks;
    }

    c10::intrusive_ptr<Options> getBackendOptions() OVERRIDE_FROM_2_9
    {
        return options;
    }

    void setTimeout(milliseconds timeout) OVERRIDE_FROM_2_9
    {
        REQUIRE(timeout.count() > 0, "the timeout must be at least 1 ms");
        options->timeout = timeout;
    }

    /* The flight recorder always has the durations. */
    void enableCollectivesTiming() override
    {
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
        require_members();
        return buffer_tensor(*job, count, wanted, "DDP bucket or FSDP buffer");
    }

#if PYTORCH_AT_LEAST(2, 9)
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
        require_members();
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
            std::vector<int> global_ranks = ranks;
            for (int &member : global_ranks)
                member = info->global_ranks.at(member);
            last_split->describe(given->group_name, "", global_ranks);
        }
        return last_split;
    }
#endif

#ifdef C10D_BACKEND_HAS_RECONFIGURE
    bool supportsReconfigure() const override
    {
        return static_cast<bool>(join);
    }

    c10d::ReconfigureHandle get_reconfigure_handle() const override
    {
        REQUIRE(join, "pass enable_reconfigure=True to init_process_group");
        return handle;
    }

    AnyWork reconfigure(const c10d::ReconfigureOptions &given) override
    {
        auto as_list = [](const auto &all) { return std::vector(all.begin(), all.end()); };
        std::vector<std::string> handles = std::visit(as_list, given.handles);
        if (!std::holds_alternative<std::vector<std::string>>(given.handles))
            std::ranges::sort(handles);
        auto own = std::ranges::find(handles, get_reconfigure_handle());
        REQUIRE(own != handles.end(), "the handles must include this rank's");
        REQUIRE(std::set(handles.begin(), handles.end()).size() == handles.size(),
                "the handles must all differ");

        int rank = static_cast<int>(own - handles.begin()), size = static_cast<int>(handles.size());
        destroyed = true;
        job = nullptr;
        job = join(given.uuid, rank, size, given.timeout.value_or(options->timeout));
        group = job->open_group(*job->world, {}, 0);
        rank_ = rank;
        size_ = size;
        info->global_ranks.resize(size);
        std::iota(info->global_ranks.begin(), info->global_ranks.end(), 0);
        splits.clear();
        collectives = sparse_calls = 0;
        destroyed = false;
        return barrier({});
    }
#endif

    void abort() override
    {
        if (!destroyed)
            job->world->abort("its process group was aborted");
    }

    void shutdown() override
    {
        if (destroyed.exchange(true))
            return;
        if (job->has_one_user()) /* until then, the program may have more to do */
            abort_if_exiting(*job);
        job->close_group(group);
    }

  private:
    /* Up to here, waking the background thread would be a large part of an allreduce's time. */
    static constexpr size_t blocking_bytes_max = 256 << 10;

    /* PyTorch's own tags are ints. */
    static constexpr int64_t monitoring_tag = INT64_C(1) << 32,
                             first_sparse_tag = monitoring_tag + 1;

    /* One call of PyTorch's, while its operations are being started. */
    struct Call {
        Call(Backend &of_backend, OpType type, const char *named, at::TensorList given_inputs,
             Tensors outputs, milliseconds timeout)
            : backend(of_backend), title(named), inputs(given_inputs),
              work(c10::make_intrusive<Work>(backend.rank_, type, std::move(outputs))),
              kind(type == OpType::SEND  ? Request::SEND
                   : c10d::isP2POp(type) ? Request::RECEIVE
                                         : Request::COLLECTIVE)
        {
            backend.require_members();
            opts.timeout_ms = (timeout.count() > 0 ? timeout : backend.options->timeout).count();
#if PYTORCH_AT_LEAST(2, 12)
            if (const std::string &name = c10d::get_comm_profiling_name(); !name.empty())
                opts.name = name.c_str();
#endif
        }

        Call(const Call &) = delete;
        Call &operator=(const Call &) = delete;

        ~Call()
        {
            if (traced)
                traced->release(std::uncaught_exceptions() == earlier_exceptions);
        }

        /* Starts an operation on the buffers that were added since the last. */
        AnyWork start(Request::Start operation)
        {
            Gpu gpu = buffers.gpu();
            opts.stream = current_stream_handle(gpu);
            return add(std::make_shared<Request>(backend.group, kind, std::exchange(buffers, {}),
                                                 opts, trace(), operation),
                       gpu);
        }

        /* Runs it to its end on this thread. PyTorch has released the GIL. */
        AnyWork run(Request::Start operation)
        {
            opts.stream = current_stream_handle(buffers.gpu());
            trace();
            UninterruptibleWait uninterruptible;
            check(backend.group->record_status(backend.group->use(
                [&](vb_comm *comm) { return operation(comm, &opts, nullptr); })));
            buffers.write_back();
            return add(nullptr, buffers.gpu());
        }

        /* Null stands for an operation that has ended. */
        AnyWork add(const std::shared_ptr<Operation> &operation, Gpu gpu)
        {
            for (Work *owner : {work.get(), backend.batch.get()}) {
                if (owner && operation)
                    owner->add(operation);
                if (owner && gpu)
                    owner->use_gpu(*gpu);
            }
            return work;
        }

        /* It starts with the first operation, so a call with a bad argument does not count. */
        const std::shared_ptr<Trace> &trace()
        {
            if (traced)
                return traced;
            backend.take_name();
            uint64_t sequence = backend.collectives += kind == Request::COLLECTIVE;
            work->set_sequence_number(sequence);
            std::shared_ptr<FlightRecorder::Entry> entry;
            if (kind == Request::COLLECTIVE && FlightRecorder::get().is_on()) {
                entry = std::make_shared<FlightRecorder::Entry>(
                    backend.info, sequence, title, inputs, work->output_tensors(), opts.timeout_ms);
                FlightRecorder::get().record(entry);
            }
            return traced = std::make_shared<Trace>(opts.name ?: title, inputs, std::move(entry));
        }

        Backend &backend;
        const char *title;
        at::TensorList inputs;
        const int earlier_exceptions = std::uncaught_exceptions();
        std::shared_ptr<Trace> traced;
        c10::intrusive_ptr<Work> work;
        Request::Kind kind;
        Buffers buffers;
        vb_opts opts = VB_OPTS_INIT;
    };

    void require_members() const
    {
        REQUIRE(job, "the process group has no members: call _reconfigure");
        REQUIRE(!destroyed, "the process group has been destroyed");
    }

    /* A barrier ends after all earlier collectives. But a sparse one's rows go as messages, which
     * the library's barrier may overtake. */
    void remember_sparse(const std::shared_ptr<Operation> &operation)
    {
        std::lock_guard lock(sparse_mutex);
        std::erase_if(sparse_operations, [](const auto &earlier) { return earlier.expired(); });
        sparse_operations.push_back(operation);
    }

    Work::Requests pending_sparse()
    {
        std::unique_lock lock(sparse_mutex);
        auto all = sparse_operations;
        lock.unlock();
        Work::Requests pending;
        for (const auto &earlier : all)
            if (auto operation = earlier.lock(); operation && !operation->has_ended())
                pending.push_back(operation);
        return pending;
    }

    /* PyTorch names a backend only after making it, and tells nobody. */
    void take_name()
    {
        std::call_once(named, [this] {
            info->name = getGroupUid();
            info->description = getGroupDesc();
            if (!getGroupDesc().empty() && getGroupDesc() != "undefined")
                check(group->use([this](vb_comm *comm) {
                    return vb_set_group_name(comm, getGroupDesc().c_str());
                }));
        });
    }

    AnyWork reduce_scatter_each(OpType type, const Tensors &outputs, const Tensors &inputs,
                                const c10d::ReduceScatterOptions &given)
    {
        require_pairs(outputs, inputs);
        Call call(*this, type, "verbena:reduce_scatter", inputs, outputs, given.timeout);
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
        Call call(*this, type, "verbena:all_gather", inputs, outputs, given.timeout);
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
    AnyWork receive(OpType type, const char *title, const Tensors &tensors, int peer, int tag)
    {
        const at::Tensor &tensor = only(tensors);
        Call call(*this, type, title, tensors, tensors, c10d::kUnsetTimeout);
        Elements elements(tensor);
        void *data = call.buffers.add(tensor, Buffers::UPDATE);
        return call.start([&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
            return vb_recv(comm, data, elements.count(tensor), elements.dtype(), peer, tag, opts,
                           work);
        });
    }

    std::shared_ptr<Job> job; /* null until a reconfigurable one has been configured */
    std::shared_ptr<Group> group;
    std::string handle;
    Join join;
    const c10::intrusive_ptr<OwnOptions> options;
    const bool gpu_buckets;
    std::map<std::vector<int>, uint64_t> splits; /* how often each list of ranks was split off */
    c10::intrusive_ptr<Backend> last_split;
    c10::intrusive_ptr<Work> batch;
    const std::shared_ptr<FlightRecorder::GroupInfo> info =
        std::make_shared<FlightRecorder::GroupInfo>();
    std::once_flag named;
    std::atomic<uint64_t> collectives = 0;
    std::atomic<int64_t> sparse_calls = 0;
    std::mutex sparse_mutex;
    std::vector<std::weak_ptr<Operation>> sparse_operations;
    std::atomic<bool> destroyed = false;
};

} // namespace verbena
