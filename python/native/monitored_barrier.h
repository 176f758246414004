/* A barrier whose failure has Gloo's words, from which callers read the ranks that never came.
 *
 * Each rank sends rank 0 an empty message, and enters the barrier once rank 0 has answered. Only
 * rank 0 applies the timeout. So the others neither give up while it is late, nor end the job
 * before it knows who is absent. */
#pragma once

#include "communicator.h"

namespace verbena
{

class MonitoredBarrier
{
  public:
    /* It runs the barrier itself with that timeout, and throws if that fails. */
    using Barrier = std::function<void(milliseconds)>;

    MonitoredBarrier(const Communicator &on, int64_t message_tag, Barrier plain)
        : comm(on), tag(message_tag), barrier(std::move(plain))
    {
    }

    /* A negative timeout stands for the group's. So does 0 with `name_all`, as in Gloo. */
    void run(milliseconds timeout, bool name_all)
    {
        if (comm.rank == 0 && timeout.count() == 0 && comm.size > 1 && !name_all)
            throw_error(VB_ERR_TIMEOUT, "Rank 0 timed out in monitoredBarrier after 0 ms.");
        if (timeout.count() <= 0)
            timeout = comm.options->timeout;
        /* Rank 0 may be as late as for any operation, and must then be the first to give up. */
        patience = comm.options->timeout + timeout + std::chrono::seconds(1);
        if (comm.rank == 0)
            lead(timeout, name_all);
        else
            follow();
    }

  private:
    /* Long enough for the library to ask the absent ranks what they are doing. */
    static constexpr milliseconds diagnosis_time{200};

    void follow()
    {
        try {
            start(Request::SEND, vb_send, 0);
            start(Request::RECEIVE, vb_recv, 0);
            messages->wait(kNoTimeout);
            barrier(patience);
        } catch (const c10::DistBackendError &error) {
            fail(c10::str("Rank ", comm.rank,
                          " successfully reached monitoredBarrier, but received ",
                          "errors while waiting for send/recv from rank 0"),
                 error.what_without_backtrace());
        }
    }

    /* If the job fails before the deadline, a rank that has yet to come is not at fault. Then the
     * error is the library's, which names the one that is. */
    void lead(milliseconds timeout, bool name_all)
    {
        std::vector<int> absent = answer_arrivals(deadline_after(timeout));
        if (absent.empty()) {
            barrier(timeout);
            messages->wait(kNoTimeout);
            return;
        }
        absent.resize(name_all ? absent.size() : 1);
        std::string summary =
            c10::str("[Rank 0]: ", name_all ? "Ranks " : "Rank ", c10::Join(", ", absent),
                     " failed to pass monitoredBarrier in ", timeout.count(), " ms");
        try {
            barrier(diagnosis_time);
        } catch (const c10::DistBackendError &error) {
            fail(summary, error.what_without_backtrace());
        }
        comm.group->abort(summary.c_str());
        fail(summary, "the absent ranks called barrier() instead");
    }

    /* Gives the ranks that had not come by the deadline. */
    std::vector<int> answer_arrivals(Clock::time_point deadline)
    {
        std::vector<std::shared_ptr<Request>> arrivals(comm.size);
        for (int peer = 1; peer < comm.size; peer++)
            arrivals[peer] = start(Request::RECEIVE, vb_recv, peer);
        std::vector<int> present, absent;
        for (int peer = 1; peer < comm.size; peer++) {
            bool ended = arrivals[peer]->wait_until(deadline);
            std::exception_ptr error = ended ? arrivals[peer]->finish() : nullptr;
            if (error && comm.group->failed) /* otherwise that rank has destroyed the group */
                std::rethrow_exception(error);
            (ended && !error ? present : absent).push_back(peer);
        }
        for (int peer : present)
            start(Request::SEND, vb_send, peer);
        return absent;
    }

    template <typename Transfer>
    std::shared_ptr<Request> start(Request::Kind kind, Transfer transfer, int peer)
    {
        vb_opts given = VB_OPTS_INIT;
        given.name = "monitored_barrier";
        given.timeout_ms = patience.count();
        auto request = std::make_shared<Request>(
            comm.group, kind, Buffers(), given, nullptr,
            [&](vb_comm *handle, const vb_opts *opts, vb_work **work) {
                return transfer(handle, nullptr, 0, VB_U8, peer, tag, opts, work);
            });
        messages->add(request);
        return request;
    }

    [[noreturn]] static void fail(const std::string &summary, const char *cause)
    {
        C10_THROW_ERROR(DistBackendError, c10::str(summary, ": ", cause));
    }

    const Communicator &comm;
    const int64_t tag;
    const Barrier barrier;
    milliseconds patience{};
    const c10::intrusive_ptr<Work> messages =
        c10::make_intrusive<Work>(comm.rank, c10d::OpType::BARRIER, at::TensorList().vec());
};

} // namespace verbena
