/* One call as PyTorch's tools see it: an event of the profiler, and an entry of the flight
 * recorder. Both last until the call's last operation has ended, whether or not anyone waits. */
#pragma once

#include <ATen/record_function.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/profiler/orchestration/observer.h>

#include "flight_recorder.h"

namespace verbena
{

class Trace
{
  public:
    /* The caller has the first hold. The entry may be null. */
    Trace(const char *name, at::TensorList inputs, std::shared_ptr<FlightRecorder::Entry> recorded)
        : entry(std::move(recorded))
    {
        auto observers = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE);
        if (!observers)
            return;
        profiler = c10::ThreadLocalDebugInfo::current();
        event = std::make_unique<at::RecordFunction>(std::move(*observers));
        event->_setAsync();
        std::vector<c10::IValue> arguments(inputs.begin(), inputs.end());
        event->before(std::string(name),
                      c10::ArrayRef<const c10::IValue>(arguments.data(), arguments.size()));
    }

    void hold()
    {
        holds++;
    }

    /* On any thread. It neither blocks nor takes the GIL, so the library's callback may call it. */
    void release(bool succeeded)
    {
        if (!succeeded)
            failed = true;
        if (--holds)
            return;
        if (entry)
            entry->retire(!failed);
        if (event)
            end_event();
    }

  private:
    /* A profiler that has stopped has freed its events, and ending one would write there. */
    struct Profiler : torch::profiler::impl::ProfilerStateBase {
        static bool has_stopped()
        {
            auto *state = static_cast<ProfilerStateBase *>(
                c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PROFILER_STATE));
            return state && !(state->*&Profiler::handle_);
        }
    };

    void end_event()
    {
        c10::DebugInfoGuard guard(profiler);
        if (Profiler::has_stopped())
            std::ignore = event.release(); /* since its destructor would end it too */
        else
            event->end();
    }

    const std::shared_ptr<FlightRecorder::Entry> entry;
    std::shared_ptr<c10::ThreadLocalDebugInfo> profiler;
    std::unique_ptr<at::RecordFunction> event;
    std::atomic<int> holds = 1;
    std::atomic<bool> failed = false;
};

} // namespace verbena
