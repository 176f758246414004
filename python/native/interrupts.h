/* Waiting so that other Python threads run, and Ctrl-C is handled. */
#pragma once

#include <atomic>
#include <chrono>
#include <csignal>
#include <optional>
#include <unistd.h>

#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>

namespace verbena
{

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

/* With 0 there is none, nor with a time that the clock could not add. */
inline Clock::time_point deadline_after(milliseconds timeout)
{
    bool has_one = timeout.count() > 0 && timeout < std::chrono::years(100);
    return has_one ? Clock::now() + timeout : Clock::time_point::max();
}

/* Stands for a wait that cannot be cut into slices: the library's blocking call, or PyTorch's wait
 * for a future. If SIGINT comes during one, a mark goes down a pipe to _interrupts.py, which ends
 * the wait by aborting the job, unless it has moved on by then. */
class UninterruptibleWait
{
  public:
    UninterruptibleWait()
    {
        listen();
        waits++;
    }

    UninterruptibleWait(const UninterruptibleWait &) = delete;
    UninterruptibleWait &operator=(const UninterruptibleWait &) = delete;

    ~UninterruptibleWait()
    {
        ended++;
        waits--;
    }

    static void report_to(int descriptor)
    {
        pipe = descriptor;
    }

    static bool none_ended_since(uint64_t mark)
    {
        return ended == mark;
    }

    static void forget_parent()
    {
        pipe = -1;
        waits = interruptible_waits = 0;
    }

    /* The main thread's calls of wait_in_slices. While it is in one, Ctrl-C needs no abort. */
    static inline std::atomic<int> interruptible_waits;

  private:
    using Handler = void (*)(int);

    static void on_interrupt(int number)
    {
        int saved = errno;
        uint64_t mark = ended;
        if (waits > 0 && interruptible_waits == 0)
            std::ignore = write(pipe, &mark, sizeof mark);
        errno = saved;
        python_handler.load()(number);
    }

    /* Each signal.signal() puts Python's handler back, so look every time. A handler that comes
     * later is left alone, since it may itself call on_interrupt. */
    static void listen()
    {
        struct sigaction action;
        sigaction(SIGINT, nullptr, &action);
        Handler found = action.sa_handler, first = nullptr;
        if (found == on_interrupt || found == SIG_DFL || found == SIG_IGN ||
            action.sa_flags & SA_SIGINFO)
            return;
        if (python_handler.compare_exchange_strong(first, found) || first == found) {
            action.sa_handler = on_interrupt;
            sigaction(SIGINT, &action, nullptr);
        }
    }

    static inline std::atomic<Handler> python_handler;
    static inline std::atomic<int> pipe = -1, waits;
    static inline std::atomic<uint64_t> ended;
};

/* Calls `ends_within` without the GIL until it gives true, and runs Python's signal handlers in
 * between, which may throw. False if the deadline comes first. */
inline bool wait_in_slices(c10::function_ref<bool(milliseconds)> ends_within,
                           Clock::time_point deadline = Clock::time_point::max())
{
    constexpr milliseconds slice(50);
    /* Only the main thread has handlers, and at exit Python kills others that ask for the GIL. */
    bool interruptible = gettid() == getpid();
    UninterruptibleWait::interruptible_waits += interruptible;
    auto leave = c10::make_scope_exit(
        [interruptible] { UninterruptibleWait::interruptible_waits -= interruptible; });
    std::optional<pybind11::gil_scoped_release> released;
    if (PyGILState_Check())
        released.emplace();
    for (;;) {
        if (ends_within(std::min(slice, std::chrono::ceil<milliseconds>(deadline - Clock::now()))))
            return true;
        if (Clock::now() >= deadline)
            return false;
        if (interruptible) {
            pybind11::gil_scoped_acquire gil;
            if (PyErr_CheckSignals())
                throw pybind11::error_already_set();
        }
    }
}

} // namespace verbena
