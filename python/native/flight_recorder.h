/* The last collectives of this process, for PyTorch's flight recorder.
 *
 * PyTorch exports no way to write to its own recorder. So this one keeps the same facts, and
 * _flight_recorder.py adds them to PyTorch's dumps. */
#pragma once

#include <deque>
#include <mutex>
#include <pthread.h>

#include <c10/util/ApproximateClock.h>
#include <c10/util/thread_name.h>
#include <torch/csrc/distributed/c10d/Utils.hpp>
#include <torch/csrc/profiler/combined_traceback.h>
#include <torch/csrc/utils/pybind.h>

namespace verbena
{

class FlightRecorder
{
  public:
    struct GroupInfo {
        std::string name, description;
        std::vector<int> global_ranks;
        std::atomic<int64_t> last_started = -1, last_completed = -1;
    };

    /* A list counts as one tensor, since PyTorch's analyser compares only the first of each. */
    struct Shape {
        explicit Shape(at::TensorList tensors)
        {
            if (tensors.empty())
                return;
            type = tensors[0].scalar_type();
            int64_t elements = 0;
            bool alike = true;
            for (const at::Tensor &tensor : tensors) {
                elements += tensor.numel();
                alike = alike && tensor.sizes() == tensors[0].sizes();
            }
            if (tensors.size() > 1)
                sizes.push_back(alike ? static_cast<int64_t>(tensors.size()) : elements);
            if (alike)
                sizes.append(tensors[0].sizes().begin(), tensors[0].sizes().end());
        }

        std::optional<at::ScalarType> type;
        at::DimVector sizes;
    };

    struct Entry {
        Entry(std::shared_ptr<GroupInfo> of_group, int64_t number, const char *title,
              at::TensorList inputs, at::TensorList outputs, int64_t limit_ms)
            : group(std::move(of_group)), sequence(number), name(title), input(inputs),
              output(outputs), timeout_ms(limit_ms)
        {
        }

        void retire(bool succeeded)
        {
            if (succeeded) {
                completed_ns = c10::getTime();
                group->last_completed = sequence;
            }
            retired = true;
        }

        const std::shared_ptr<GroupInfo> group;
        const int64_t sequence;
        const char *const name;
        const Shape input, output;
        const int64_t timeout_ms, created_ns = c10::getTime();
        const pthread_t thread = pthread_self();
        std::string thread_name;
        std::shared_ptr<torch::CapturedTraceback> traceback;
        std::atomic<int64_t> completed_ns = 0;
        std::atomic<bool> retired = false;
    };

    static FlightRecorder &get()
    {
        return *instance;
    }

    /* At import, and in a forked child, where another thread may have held the lock. */
    static void start_afresh()
    {
        instance = new FlightRecorder;
    }

    bool is_on() const
    {
        return capacity > 0;
    }

    /* This takes the GIL. */
    void record(const std::shared_ptr<Entry> &entry)
    {
        static thread_local const std::string thread_name = c10::getThreadName();
        entry->thread_name = thread_name;
        entry->traceback = torch::CapturedTraceback::gather(true, false, with_cpp_frames);
        entry->group->last_started = entry->sequence;
        std::lock_guard lock(mutex);
        entries.push_back(entry);
        recorded++;
        if (std::ssize(entries) > capacity)
            entries.pop_front();
    }

    /* As dicts, in the order of their calls. */
    py::list dump(bool with_frames)
    {
        std::unique_lock lock(mutex);
        std::vector copied(entries.begin(), entries.end());
        size_t first_id = recorded - entries.size();
        lock.unlock();

        std::vector<torch::CapturedTraceback *> tracebacks;
        for (size_t i = 0; with_frames && i < copied.size(); i++)
            tracebacks.push_back(copied[i]->traceback.get());
        torch::SymbolizedTracebacks symbols = torch::symbolize(tracebacks);

        py::list dumped;
        for (size_t i = 0; i < copied.size(); i++) {
            py::dict facts = describe(*copied[i]);
            facts["record_id"] = first_id + i;
            if (with_frames)
                facts["frames"] = describe(symbols.all_frames, symbols.tracebacks[i]);
            dumped.append(facts);
        }
        return dumped;
    }

  private:
    static void describe(const Shape &shape, py::dict &facts, const char *sizes, const char *types)
    {
        py::list all_sizes, all_types;
        if (shape.type) {
            all_sizes.append(std::vector(shape.sizes.begin(), shape.sizes.end()));
            all_types.append(c10::toString(*shape.type));
        }
        facts[sizes] = all_sizes;
        facts[types] = all_types;
    }

    static py::dict describe(const Entry &entry)
    {
        const GroupInfo &group = *entry.group;
        py::dict facts;
        facts["group"] = py::make_tuple(group.global_ranks, group.last_started.load(),
                                        group.last_completed.load());
        facts["process_group"] = py::make_tuple(group.name, group.description);
        facts["thread_name"] = py::bytes(entry.thread_name).attr("decode")("utf-8", "replace");
        facts["thread_id"] = std::to_string(entry.thread);
        facts["collective_seq_id"] = entry.sequence;
        facts["profiling_name"] = entry.name;
        facts["timeout_ms"] = entry.timeout_ms;
        facts["retired"] = entry.retired.load();
        facts["time_created_ns"] = entry.created_ns;
        facts["time_discovered_completed_ns"] = entry.completed_ns.load();
        describe(entry.input, facts, "input_sizes", "input_dtypes");
        describe(entry.output, facts, "output_sizes", "output_dtypes");
        return facts;
    }

    static py::list describe(const std::vector<torch::unwind::Frame> &frames,
                             const std::vector<uint64_t> &traceback)
    {
        py::list described;
        for (uint64_t index : traceback) {
            py::dict frame;
            frame["name"] = frames[index].funcname;
            frame["filename"] = frames[index].filename;
            frame["line"] = frames[index].lineno;
            described.append(frame);
        }
        return described;
    }

    static inline FlightRecorder *instance; /* never freed: its tracebacks need the interpreter */

    const int capacity =
        c10d::getCvarInt({"TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"}, 2000);
    const bool with_cpp_frames =
        c10d::getCvarBool({"TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK"}, false);
    std::mutex mutex;
    std::deque<std::shared_ptr<Entry>> entries;
    size_t recorded = 0;
};

} // namespace verbena
