/* A rank that ends with an error must not wait for the others, who may be far from their end. */
#pragma once

#include <cstdlib>

#include "job.h"

namespace verbena
{

/* For Python's atexit, which is not told the status. So this waits only for the operations, which
 * may need the interpreter, and the jobs close in the C library's exit(). They close side by side,
 * since another rank may be waiting in any one of them. */
inline void close_at_exit(const std::vector<std::shared_ptr<Job>> &jobs)
{
    using Jobs = std::vector<std::shared_ptr<Job>>;
    for (const auto &job : jobs)
        job->drain();
    auto close = [](int status, void *context) {
        Jobs &ending = *static_cast<Jobs *>(context);
        if (status) /* no abort reaches one that is already waiting for the others */
            std::erase_if(ending, [](const auto &job) { return job->closed.load(); });
        for (const auto &job : ending) {
            if (status)
                job->world->abort(c10::str("it exited with status ", status).c_str());
            job->start_finalizing();
        }
        for (const auto &job : ending)
            while (!job->is_finalized_within(std::chrono::hours(1))) {
            }
    };
    on_exit(close, new Jobs(jobs));
}

/* For a destroy_process_group() in a `finally` that sys.exit(1) passes through. */
inline void abort_if_exiting(Job &job)
{
    std::string reason;
    {
        pybind11::gil_scoped_acquire gil;
        pybind11::tuple handled = pybind11::module_::import("sys").attr("exc_info")();
        if (!PyErr_GivenExceptionMatches(handled[0].ptr(), PyExc_SystemExit))
            return;
        pybind11::object code = handled[1].attr("code");
        if (code.is_none() || code.equal(pybind11::int_(0)))
            return;
        reason = "it called sys.exit(" + std::string(pybind11::repr(code)) + ")";
    }
    job.world->abort(reason.c_str());
}

} // namespace verbena
