/* PyTorch's handle on any number of flights. With none, it is complete from the start. */
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "flight.h"

namespace verbena
{

class Work final : public c10d::Work
{
  public:
    using Flights = std::vector<std::shared_ptr<Flight>>;

    Work(int rank, c10d::OpType type, std::vector<at::Tensor> results)
        : c10d::Work(rank, type), outputs(std::move(results))
    {
    }

    ~Work() override
    {
        if (future) /* whose tasks hold the flights */
            return;
        for (const auto &flight : flights)
            flight->when_ended([flight] { flight->land(); });
    }

    void add(std::shared_ptr<Flight> flight)
    {
        flights.push_back(std::move(flight));
    }

    bool isCompleted() override
    {
        if (!have_ended())
            return false;
        land(flights);
        auto promised = future_if_any();
        return !promised || promised->completed();
    }

    bool isSuccess() const override
    {
        return !exception();
    }

    std::exception_ptr exception() const override
    {
        return have_ended() ? land(flights) : nullptr;
    }

    int sourceRank() const override
    {
        REQUIRE(flights.size() == 1, "only a receive has a source");
        return flights[0]->source();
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
        auto deadline = timeout > kNoTimeout && timeout < std::chrono::years(100)
                            ? Clock::now() + timeout
                            : Clock::time_point::max();
        for (const auto &flight : flights)
            if (!flight->wait_until(deadline))
                throw_error(VB_ERR_TIMEOUT,
                            c10::str(c10d::opTypeToString(opType_), " timed out: it has not ended ",
                                     "after a wait of ", timeout.count(), " ms, and goes on"));
        std::exception_ptr error = land(flights);
        if (auto promised = future_if_any())
            promised->wait();
        if (error)
            std::rethrow_exception(error);
        return true;
    }

    void abort() override
    {
        for (const auto &flight : flights)
            flight->abort();
    }

    /* Made on demand, since completing it takes another thread. */
    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override
    {
        std::unique_lock lock(mutex_);
        if (future)
            return future;
        future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
        lock.unlock();

        auto promise = std::make_shared<Promise>(*this);
        for (const auto &flight : flights)
            flight->when_ended([promise] { promise->count_down(); });
        promise->count_down();
        return future;
    }

  private:
    struct Promise {
        explicit Promise(const Work &work)
            : future(work.future), flights(work.flights), outputs(work.outputs),
              awaited(flights.size() + 1), deaf(std::in_place)
        {
        }

        void count_down()
        {
            if (--awaited)
                return;
            deaf.reset();
            try {
                if (std::exception_ptr error = land(flights))
                    future->setError(error);
                else
                    future->markCompleted(c10::IValue(outputs));
            } catch (const std::exception &error) {
                TORCH_WARN("verbena: a future's callback failed: ", error.what());
            }
        }

        c10::intrusive_ptr<c10::ivalue::Future> future;
        Flights flights;
        std::vector<at::Tensor> outputs;
        std::atomic<size_t> awaited;
        std::optional<DeafWait> deaf;
    };

    /* Gives the first error. */
    static std::exception_ptr land(const Flights &ended)
    {
        std::exception_ptr first;
        for (const auto &flight : ended)
            if (std::exception_ptr error = flight->land(); !first)
                first = error;
        return first;
    }

    bool have_ended() const
    {
        for (const auto &flight : flights)
            if (!flight->has_ended())
                return false;
        return true;
    }

    c10::intrusive_ptr<c10::ivalue::Future> future_if_any()
    {
        std::lock_guard lock(mutex_);
        return future;
    }

    Flights flights;
    std::vector<at::Tensor> outputs;
    c10::intrusive_ptr<c10::ivalue::Future> future;
};

} // namespace verbena
