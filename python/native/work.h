/* PyTorch's handle on any number of requests. With none, it is complete from the start.
 *
 * It completes only when its outputs are complete on the GPU too, so no stream has to wait. */
#pragma once

#include <future>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "request.h"
#include "version.h"

namespace verbena
{

class Work final : public c10d::Work
{
  public:
    using Requests = std::vector<std::shared_ptr<Operation>>;

    Work(int rank, c10d::OpType type, std::vector<at::Tensor> results)
        : c10d::Work(rank, type), outputs(std::move(results))
    {
    }

    /* One request's output may be another's input, so none is finished until all have ended. */
    ~Work() override
    {
        if (future || requests.empty()) /* a future's tasks hold the requests */
            return;
        auto dropped = std::make_shared<Requests>(requests);
        auto awaited = std::make_shared<std::atomic<size_t>>(requests.size());
        for (const auto &request : requests)
            request->when_ended([dropped, awaited] {
                if (--*awaited == 0)
                    finish(*dropped);
            });
    }

    void add(std::shared_ptr<Operation> request)
    {
        requests.push_back(std::move(request));
    }

    const std::vector<at::Tensor> &output_tensors() const
    {
        return outputs;
    }

    void describe(uint64_t sequence_number, milliseconds timeout)
    {
        sequence = sequence_number;
        operation_timeout = timeout;
    }

    uint64_t getSequencenumber() const override
    {
        return sequence;
    }

    /* Before the first getFuture(). */
    void use_gpu(c10::Device device)
    {
        gpu = device;
    }

    bool isCompleted() override
    {
        if (!have_ended())
            return false;
        finish(requests);
        auto promised = future_to_await();
        return !promised || promised->completed();
    }

    bool isSuccess() const override
    {
        return !exception();
    }

    std::exception_ptr exception() const override
    {
        return have_ended() ? finish(requests) : nullptr;
    }

    int sourceRank() const override
    {
        auto *request = requests.size() == 1 ? dynamic_cast<Request *>(requests[0].get()) : nullptr;
        REQUIRE(request, "only a receive has a source");
        return request->source();
    }

    std::vector<at::Tensor> result() override
    {
        REQUIRE(isCompleted(), "the Work has no result yet: wait() for it first");
        if (std::exception_ptr error = exception())
            std::rethrow_exception(error);
        return outputs;
    }

    bool wait(milliseconds timeout) override
    {
        auto deadline = deadline_after(timeout);
        if (timeout <= kNoTimeout)
            expect_end();
        for (const auto &request : requests)
            if (!request->wait_until(deadline))
                throw_timeout(timeout);
        std::exception_ptr error = finish(requests);
        if (!wait_for_callbacks(timeout > kNoTimeout ? deadline
                                                     : deadline_after(operation_timeout))) {
            TORCH_WARN("verbena: wait() has timed out waiting for hooks, and returns before they "
                       "have run");
        }
        synchronize(); /* which takes it out of the functional collectives' registry */
        if (error)
            std::rethrow_exception(error);
        return true;
    }

    /* From 2.14, this overrides a method. */
    milliseconds getTimeout() const
    {
        return operation_timeout;
    }

#if PYTORCH_AT_LEAST(2, 9)
    /* PyTorch's own would spin a kernel until the end, and the library may wait for that kernel. */
    void blockCurrentStream() override
    {
        wait(kNoTimeout);
    }
#endif

    void abort() override
    {
        for (const auto &request : requests)
            request->abort();
    }

    /* Made on demand, since completing it takes another thread. A future that knows its GPU gives
     * each callback a stream, and makes the streams of those who wait for the callback follow it.
     */
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override
    {
        std::unique_lock lock(mutex_);
        if (future)
            return future;
        future = c10::make_intrusive<c10::ivalue::Future>(
            c10::ListType::ofTensors(), gpu ? std::vector{*gpu} : std::vector<c10::Device>());
        auto promise = std::make_shared<Promise>(*this);
        callbacks_ran = promise->callbacks_ran.get_future();
        lock.unlock();

        for (const auto &request : requests)
            request->when_ended([promise] { promise->count_down(); });
        promise->count_down();
        expect_end();
        return future;
    }

  private:
    struct Promise {
        explicit Promise(const Work &work)
            : future(work.future), requests(work.requests), outputs(work.outputs), gpu(work.gpu),
              awaited(requests.size() + 1), uninterruptible(std::in_place)
        {
        }

        void count_down()
        {
            if (--awaited)
                return;
            uninterruptible.reset();
            std::exception_ptr error = finish(requests);
            std::optional<SideStream> stream;
            try {
                stream.emplace(gpu);
            } catch (const std::exception &) { /* the GPU has failed, and waits must still end */
                error = error ? error : std::current_exception();
            }
            try {
                if (error)
                    future->setError(error);
                else
                    future->markCompleted(c10::IValue(outputs));
            } catch (const std::exception &failure) {
                TORCH_WARN("verbena: a future's callback failed: ", failure.what());
            }
            callbacks_ran.set_value();
        }

        c10::intrusive_ptr<c10::ivalue::Future> future;
        Requests requests;
        std::vector<at::Tensor> outputs;
        Gpu gpu;
        std::atomic<size_t> awaited;
        std::optional<UninterruptibleWait> uninterruptible;
        std::promise<void> callbacks_ran;
    };

    /* Gives the first error. */
    static std::exception_ptr finish(const Requests &ended)
    {
        std::exception_ptr first;
        for (const auto &request : ended)
            if (std::exception_ptr error = request->finish(); !first)
                first = error;
        return first;
    }

    void expect_end()
    {
        for (const auto &request : requests)
            request->expect_end();
    }

    bool have_ended() const
    {
        for (const auto &request : requests)
            if (!request->has_ended())
                return false;
        return true;
    }

    /* A Work is complete only with its future. But that may not get its turn during a hook. */
    c10::intrusive_ptr<c10::ivalue::Future> future_to_await()
    {
        std::lock_guard lock(mutex_);
        return Completions::in_hook() ? nullptr : future;
    }

    /* As in Gloo, a wait ends only after the future's callbacks. One of them may need a lock that
     * the waiting thread holds, hence the deadline. */
    bool wait_for_callbacks(Clock::time_point deadline)
    {
        return !future_to_await() ||
               wait_in_slices(
                   [this](milliseconds slice) {
                       return callbacks_ran.wait_for(slice) == std::future_status::ready;
                   },
                   deadline);
    }

    /* Gloo has different words for a message and for a collective. */
    [[noreturn]] void throw_timeout(milliseconds timeout) const
    {
        throw_error(VB_ERR_TIMEOUT,
                    c10::str(c10d::isP2POp(opType_) ? "" : "Operation timed out! ",
                             timed_out(std::to_string(timeout.count()),
                                       opType_ == c10d::OpType::SEND ? "send" : "recv"),
                             c10d::opTypeToString(opType_), " timed out in wait(), and goes on"));
    }

    Requests requests;
    std::vector<at::Tensor> outputs;
    Gpu gpu;
    uint64_t sequence = 0;
    milliseconds operation_timeout = kNoTimeout;
    c10::intrusive_ptr<c10::ivalue::Future> future;
    std::shared_future<void> callbacks_ran; /* set along with it */
};

} // namespace verbena
