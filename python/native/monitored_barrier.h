/* A barrier whose failure has Gloo's words, from which callers read the ranks that never came.
 * For that, each rank first sends rank 0 an empty message. */
#pragma once

#include "work.h"

namespace verbena
{

/* `barrier` runs the barrier itself, and throws if that fails. */
inline void monitor_barrier(const std::shared_ptr<Group> &group, int rank, int size, int64_t tag,
                            milliseconds timeout, bool name_all, c10::function_ref<void()> barrier)
{
    /* With Gloo too, only rank 0 takes a timeout of 0 at its word. */
    if (timeout.count() == 0 && rank == 0 && size > 1 && !name_all)
        throw_error(VB_ERR_TIMEOUT, "Rank 0 timed out in monitoredBarrier after 0 ms.");

    vb_opts given = VB_OPTS_INIT;
    given.name = "monitored_barrier";
    given.timeout_ms = milliseconds(std::chrono::years(30)).count(); /* the barrier's ends them */
    auto roll_call = c10::make_intrusive<Work>(rank, c10d::OpType::BARRIER, at::TensorList().vec());
    auto start = [&](Request::Kind kind, auto call, int peer) {
        auto request = std::make_shared<Request>(
            group, kind, Buffers(), given, nullptr,
            [&](vb_comm *comm, const vb_opts *opts, vb_work **work) {
                return call(comm, nullptr, 0, VB_U8, peer, tag, opts, work);
            });
        roll_call->add(request);
        return request;
    };
    std::vector<std::shared_ptr<Request>> arrivals;
    try {
        for (int peer = 1; rank == 0 && peer < size; peer++)
            arrivals.push_back(start(Request::RECEIVE, vb_recv, peer));
        if (rank != 0)
            start(Request::SEND, vb_send, 0);
        barrier();
    } catch (const c10::DistBackendError &error) {
        std::vector<size_t> absent;
        for (size_t i = 0; i < arrivals.size() && (name_all || absent.empty()); i++)
            if (!arrivals[i]->has_ended() || arrivals[i]->finish())
                absent.push_back(i + 1);
        if (rank == 0 && absent.empty())
            throw;
        std::string summary =
            rank == 0
                ? c10::str("[Rank 0]: ", name_all ? "Ranks " : "Rank ", c10::Join(", ", absent),
                           " failed to pass monitoredBarrier in ", timeout.count(), " ms")
                : c10::str("Rank ", rank, " successfully reached monitoredBarrier, but ",
                           "received errors while waiting for the others");
        C10_THROW_ERROR(DistBackendError, c10::str(summary, ": ", error.what_without_backtrace()));
    }
    roll_call->wait(kNoTimeout);
}

} // namespace verbena
