/* One call of PyTorch's, while its operations are being started. */
#pragma once

#include "communicator.h"
#include "overlap.h"

namespace verbena
{

class Call
{
  public:
    Call(std::shared_ptr<Communicator> on, c10d::OpType type, const char *named,
         at::TensorList given_inputs, std::vector<at::Tensor> outputs, milliseconds timeout,
         bool may_be_in_place = true)
        : communicator(std::move(on)),
          work(c10::make_intrusive<Work>(communicator->rank, type, std::move(outputs))),
          title(named), inputs(given_inputs), kind(type == c10d::OpType::SEND ? Request::SEND
                                                   : c10d::isP2POp(type)      ? Request::RECEIVE
                                                                              : Request::COLLECTIVE)
    {
        auto rank = may_be_in_place ? std::optional(communicator->rank) : std::nullopt;
        buffers = Buffers(overlap_beyond_in_place(inputs, work->output_tensors(), rank));
        opts.timeout_ms = (timeout.count() > 0 ? timeout : communicator->options->timeout).count();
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
    c10::intrusive_ptr<Work> start(Request::Start operation)
    {
        Gpu gpu = buffers.gpu();
        opts.stream = current_stream_handle(gpu);
        bool writes_back = buffers.has_copies();
        auto request = std::make_shared<Request>(communicator->group, kind,
                                                 std::exchange(buffers, buffers.successor()), opts,
                                                 trace(), operation);
        if (writes_back && kind == Request::COLLECTIVE)
            communicator->finish_at_barrier(request);
        return add(request, gpu);
    }

    /* Runs it to its end on this thread. PyTorch has released the GIL. */
    c10::intrusive_ptr<Work> run(Request::Start operation)
    {
        opts.stream = current_stream_handle(buffers.gpu());
        trace();
        UninterruptibleWait uninterruptible;
        communicator->group->check_status(communicator->group->use(
            [&](vb_comm *comm) { return operation(comm, &opts, nullptr); }));
        buffers.write_back();
        return add(nullptr, buffers.gpu());
    }

    /* Null stands for an operation that has ended. */
    c10::intrusive_ptr<Work> add(const std::shared_ptr<Operation> &operation, Gpu gpu)
    {
        for (Work *owner : {work.get(), communicator->batch()}) {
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
        uint64_t sequence = communicator->collectives += kind == Request::COLLECTIVE;
        work->describe(sequence, milliseconds(opts.timeout_ms));
        std::shared_ptr<FlightRecorder::Entry> entry;
        if (kind == Request::COLLECTIVE && FlightRecorder::get().is_on()) {
            entry =
                std::make_shared<FlightRecorder::Entry>(communicator->info, sequence, title, inputs,
                                                        work->output_tensors(), opts.timeout_ms);
            FlightRecorder::get().record(entry);
        }
        return traced = std::make_shared<Trace>(opts.name ?: title, inputs, std::move(entry));
    }

    const std::shared_ptr<Communicator> communicator;
    const c10::intrusive_ptr<Work> work;
    Buffers buffers;
    vb_opts opts = VB_OPTS_INIT;

  private:
    const char *const title;
    const at::TensorList inputs;
    const Request::Kind kind;
    const int earlier_exceptions = std::uncaught_exceptions();
    std::shared_ptr<Trace> traced;
};

} // namespace verbena
