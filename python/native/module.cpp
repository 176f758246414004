/* verbena.torch._native. It is one translation unit, since each would parse PyTorch's headers. */
#include <pthread.h>

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/distributed/c10d/control_plane/Handlers.hpp>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"
#include "generation_store.h"
#include "lazy_views.h"
#include "process_group.h"
#include "store.h"

namespace verbena
{
namespace
{

using WithoutGil = py::call_guard<py::gil_scoped_release>;

/* With the GIL released, since a change of members may hold the group for long. */
void on_world(Job &job, Group::Call call)
{
    py::gil_scoped_release released;
    check(job.world->use(call));
}

py::bytes fetch(Job &job, c10::function_ref<vb_status(vb_comm *, void **, size_t *)> serialize)
{
    void *data = nullptr;
    size_t bytes = 0;
    auto release = c10::make_scope_exit([&] { free(data); });
    on_world(job, [&](vb_comm *comm) { return serialize(comm, &data, &bytes); });
    return {static_cast<const char *>(data), bytes};
}

py::dict counters(Job &job)
{
    vb_counters all{};
    all.size = sizeof all;
    on_world(job, [&](vb_comm *comm) { return vb_get_counters(comm, &all); });
    py::dict named;
#define COUNTER(name) std::pair(#name, all.name)
    for (auto [name, value] : {COUNTER(operations),
                               COUNTER(batches),
                               COUNTER(shm_bytes),
                               COUNTER(verbs_bytes),
                               COUNTER(tcp_bytes),
                               COUNTER(staged_bytes),
                               COUNTER(registrations),
                               COUNTER(heap_allocations),
                               COUNTER(work_requests),
                               COUNTER(doorbells),
                               COUNTER(completions),
                               COUNTER(sleeps),
                               COUNTER(links),
                               COUNTER(pool_bytes),
                               COUNTER(pool_bytes_in_use),
                               COUNTER(scratch_bytes),
                               COUNTER(device_mapped_bytes),
                               COUNTER(device_direct_bytes),
                               COUNTER(device_staged_bytes),
                               COUNTER(device_pool_bytes),
                               COUNTER(device_pool_bytes_in_use),
                               COUNTER(device_scratch_bytes)})
        named[name] = value;
#undef COUNTER
    return named;
}

/* The generation, this rank and the size. */
py::tuple place(Job &job)
{
    int64_t generation = 0;
    int rank = 0, size = 0;
    on_world(job, [&](vb_comm *comm) {
        generation = vb_generation(comm);
        rank = vb_rank(comm);
        size = vb_size(comm);
        return VB_OK;
    });
    return py::make_tuple(generation, rank, size);
}

/* Each rank's numbers, with no process group. */
std::vector<std::vector<int64_t>> gather_numbers(Job &job, const std::vector<int64_t> &own)
{
    std::vector<std::vector<int64_t>> rows;
    job.world->check_status(job.world->use([&](vb_comm *comm) {
        rows.assign(vb_size(comm), own);
        std::vector<void *> outs;
        outs.reserve(rows.size());
        for (auto &row : rows)
            outs.push_back(row.data());
        std::vector<size_t> counts(rows.size(), own.size());
        return vb_allgather_list(comm, own.data(), outs.data(), counts.data(), VB_I64, nullptr,
                                 nullptr);
    }));
    return rows;
}

bool should_leave(Job &job)
{
    bool answer = false;
    on_world(job, [&](vb_comm *comm) {
        answer = vb_should_leave(comm);
        return VB_OK;
    });
    return answer;
}

c10::intrusive_ptr<c10d::Backend> make_backend(const std::shared_ptr<Job> &job,
                                               const std::vector<int> &ranks, uint64_t tag,
                                               int rank, int size, int64_t timeout_ms,
                                               bool gpu_buckets)
{
    return c10::make_intrusive<Backend>(job, job->open_group(*job->world, ranks, tag), rank, size,
                                        milliseconds(timeout_ms), gpu_buckets);
}

/* Like PyTorch's fr_trace_json, it gives the collectives that have not completed. A handler in
 * Python would be freed after the interpreter has ended. */
void add_debug_handler(const std::string &name)
{
    c10d::control_plane::registerHandler(name, [](const auto & /* request */, auto &response) {
        py::gil_scoped_acquire gil;
        py::object dump =
            py::module_::import("torch._C._distributed_c10d").attr("_dump_fr_trace_json");
        response.setContent(dump(true, true).cast<std::string>(), "application/json");
        response.setStatus(200);
    });
}

/* What torch.distributed asks of a backend that can be split. */
void bind_backend(py::module_ &module)
{
    using Options = Backend::OwnOptions;
    py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(module, "Options")
        .def("__deepcopy__",
             [](const Options &options, const py::dict & /* memo */) { return options.clone(); });
    py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
        .def_property_readonly("options", &Backend::options_in_force)
        .def_static("reconfigurable", &Backend::reconfigurable)
        .def("describe", &Backend::describe)
        .def("_set_default_timeout", &Backend::setTimeout)
        /* Only the members of a subgroup take part in making it. */
        .def("perform_nocolor_split", [](const Backend &, const py::object & /* device */) {});
}

void bind_job(py::module_ &module)
{
    py::class_<Job, std::shared_ptr<Job>>(module, "Job")
        .def_static("from_store", StoreAdapter::join, WithoutGil())
        .def_static(
            "from_environment", [] { return std::make_shared<Job>(nullptr); }, WithoutGil())
        .def_readwrite("kept", &Job::kept)
        .def_readwrite("closes_in_background", &Job::closes_in_background)
        .def("is_closed", [](Job &job) { return job.closed.load(); })
        .def("has_failed", &Job::has_failed)
        .def("place", place)
        .def("make_backend", make_backend, WithoutGil())
        .def("reform", &Job::reform, WithoutGil())
        .def("admit", &Job::admit, WithoutGil())
        .def("leave", &Job::leave, WithoutGil())
        .def("should_leave", should_leave)
        .def("gather_numbers", gather_numbers, WithoutGil())
        .def(
            "store",
            [](Job &job) -> c10::intrusive_ptr<c10d::Store> {
                return c10::make_intrusive<GenerationStore>(job.world);
            },
            WithoutGil())
        .def("close", &Job::close)
        .def("start_closing", &Job::start_closing)
        .def("await_closing", &Job::await_closing)
        .def("is_finalized", [](Job &job) { return job.is_finalized_within(milliseconds(0)); })
        .def(
            "abort", [](Job &job, const char *reason) { job.world->abort(reason); }, WithoutGil())
        .def(
            "empty",
            [](Job &job, const std::vector<int64_t> &sizes, at::ScalarType type, at::Device device,
               const char *name) {
                return pool_tensor(job, sizes, at::dtype(type).device(device), name);
            },
            WithoutGil())
        .def("counters", counters)
        .def("step_begin",
             [](Job &job, uint64_t step) {
                 on_world(job, [&](vb_comm *comm) { return vb_step_begin(comm, step); });
             })
        .def("step_end", [](Job &job) { on_world(job, vb_step_end); })
        .def("step_stats",
             [](Job &job, bool as_run_metadata) {
                 auto message = as_run_metadata ? VB_STATS_RUN_METADATA : VB_STATS_STEP_STATS;
                 return fetch(job, [&](vb_comm *comm, void **data, size_t *bytes) {
                     return vb_get_step_stats(comm, message, data, bytes);
                 });
             })
        .def("memory_dump",
             [](Job &job, bool of_gpu) {
                 return fetch(job, of_gpu ? vb_get_device_memory_dump : vb_get_memory_dump);
             })
        .def("dump_memory", [](Job &job, const char *path) {
            on_world(job, [&](vb_comm *comm) { return vb_dump_memory(comm, path); });
        });
}

} // namespace
} // namespace verbena

PYBIND11_MODULE(_native, module)
{
    using namespace verbena;
    Completions::start_afresh();
    FlightRecorder::start_afresh();
    pthread_atfork(nullptr, nullptr, [] {
        Completions::start_afresh();
        FlightRecorder::start_afresh();
        UninterruptibleWait::forget_parent();
    });
    module.attr("BUILT_FOR_TORCH") = BUILT_FOR_TORCH;
    bind_job(module);
    bind_backend(module);
    module.def("close_at_exit", close_at_exit);
    module.def("receive_lazy_views", LazyViewKernel::install);
    module.def("is_in_pool", is_in_pool);
    module.def("drain_completions", [] { Completions::get().drain(); });
    module.def("in_hook", Completions::in_hook);
    module.def("suspend_hook", [] { Completions::get().suspend(); });
    module.def("resume_hook", [] { Completions::get().resume(); });
    module.def("make_process_group", ProcessGroup::make);
    module.def("recorded_collectives",
               [](bool with_frames) { return FlightRecorder::get().dump(with_frames); });
    module.def("add_debug_handler", add_debug_handler);
    module.def("report_interrupts_to", UninterruptibleWait::report_to);
    module.def("no_wait_ended_since", UninterruptibleWait::none_ended_since);
}
