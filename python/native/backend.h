/* The life of a process group's backend: its options, splits and merges, new members, and its end.
 *
 *     MEMBERLESS <--> JOINING <--> OPEN --> CLOSING --> DESTROYED
 *
 * Only a reconfigurable one has the first two states. Any thread may call abort() or shutdown() in
 * any state. */
#pragma once

#include <set>

#include <pybind11/chrono.h>

#include "exit.h"
#include "operations.h"
#include "pool.h"
#include "version.h"

namespace verbena
{

class Backend final : public Operations
{
  public:
    /* A type of our own, since split_group needs options that Python can copy. */
    struct OwnOptions : Options {
        using Options::Options;

        /* From 2.14, this overrides a method, without which a split would share them. */
        c10::intrusive_ptr<Options> clone() const
        {
            return c10::make_intrusive<OwnOptions>(*this);
        }
    };

    Backend(const std::shared_ptr<Job> &job, const std::shared_ptr<Group> &group, int rank,
            int size, milliseconds timeout, bool pool_serves_gpu)
        : Operations(rank, size), options(c10::make_intrusive<OwnOptions>("verbena", timeout)),
          gpu_buckets(pool_serves_gpu), state(job ? OPEN : MEMBERLESS)
    {
        if (job)
            communicator = std::make_shared<Communicator>(job, group, rank, size, options);
        init();
    }

    /* Ends the old job, if there is one, and joins a new one: from a uuid, a rank and a size. While
     * it waits, it calls its last argument, which throws if the wait is to end. */
    using Join =
        std::function<std::shared_ptr<Job>(int64_t, int, int, milliseconds, std::function<void()>)>;

    static c10::intrusive_ptr<Backend> reconfigurable(int rank, int size, milliseconds timeout,
                                                      bool gpu_buckets, std::string handle,
                                                      Join join)
    {
        auto made =
            c10::make_intrusive<Backend>(nullptr, nullptr, rank, size, timeout, gpu_buckets);
        made->handle = std::move(handle);
        made->join = std::move(join);
        return made;
    }

    const std::string getBackendName() const override
    {
        return options->backend;
    }

    /* As PyTorch's tools show the group. Before its first operation. */
    void describe(const std::string &name, const std::string &description,
                  const std::vector<int> &global_ranks)
    {
        setGroupUid(name);
        setGroupDesc(description);
        last_communicator()->info->global_ranks = global_ranks;
#if PYTORCH_AT_LEAST(2, 9)
        options->group_name = name;
        options->global_ranks_in_group.assign(global_ranks.begin(), global_ranks.end());
#endif
    }

    /* A copy, since before 2.14 PyTorch writes a split's or a merge's timeout into what it gets. */
    c10::intrusive_ptr<Options> getBackendOptions() OVERRIDE_FROM_2_9
    {
        return options->clone();
    }

    c10::intrusive_ptr<Options> options_in_force() const
    {
        return options;
    }

    void setTimeout(milliseconds timeout) OVERRIDE_FROM_2_9
    {
        REQUIRE(timeout.count() > 0, "the timeout must be at least 1 ms");
        options->timeout = timeout;
    }

    /* The flight recorder always has the durations. */
    void enableCollectivesTiming() override
    {
    }

    void setSequenceNumberForGroup() override
    {
        if (auto last = last_communicator())
            last->collectives = 0;
    }

    uint64_t getSequenceNumberForGroup() override
    {
        auto last = last_communicator();
        return last ? last->collectives.load() : 0;
    }

    /* The CPU has no index. */
    bool supportsTensorAlloc(c10::DeviceIndex device) override
    {
        return device == -1 || gpu_buckets;
    }

    at::Tensor allocateTensor(long count, at::TensorOptions wanted) override
    {
        return buffer_tensor(*live_communicator()->job, count, wanted, "DDP bucket or FSDP buffer");
    }

#if PYTORCH_AT_LEAST(2, 9)
    /* Once init_process_group has a device_id, a device mesh makes its groups only in this way. */
    bool supportsSplitting() const override
    {
        return true;
    }

    /* PyTorch may ask once for each type of device, with one store, and keeps one answer. */
    c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store> &store,
                                            const std::vector<int> &ranks,
                                            const c10::intrusive_ptr<Options> &given) override
    {
        auto parent = live_communicator();
        auto own = std::ranges::find(ranks, parent->rank);
        if (own == ranks.end())
            return nullptr;
        if (!has_just_made(store, own - ranks.begin())) {
            /* _groups.py counts its tags up from 1. */
            uint64_t tag = UINT64_MAX - parent->splits[ranks]++;
            last_child = c10::make_intrusive<Backend>(
                parent->job, parent->job->open_group(*parent->group, ranks, tag),
                own - ranks.begin(), ranks.size(), given->timeout, gpu_buckets);
            std::vector<int> global_ranks = ranks;
            for (int &member : global_ranks)
                member = parent->info->global_ranks.at(member);
            last_child->describe(given->group_name, "", global_ranks);
            last_child->origin = store;
        }
        return last_child;
    }

    /* The members come from different jobs, so they start another. As with a split, PyTorch may
     * ask twice. It draws the rank from a counter in the store. */
    c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store> &store,
                                            const c10::intrusive_ptr<Options> &given,
                                            const int &rank, const int &size) override
    {
        REQUIRE(rank < size, "this store has already had ", rank, " members for a merged group of ",
                size, ": each merge needs a store or a prefix of its own");
        if (!has_just_made(store, rank)) {
            py::gil_scoped_acquire gil;
            last_child = py::module_::import("verbena.torch._groups")
                             .attr("create_separate_backend")(store, rank, size, given->timeout,
                                                              given->group_name)
                             .cast<c10::intrusive_ptr<Backend>>();
            last_child->origin = store;
        }
        return last_child;
    }
#endif

#ifdef C10D_BACKEND_HAS_RECONFIGURE
    bool supportsReconfigure() const override
    {
        return static_cast<bool>(join);
    }

    c10d::ReconfigureHandle get_reconfigure_handle() const override
    {
        REQUIRE(join, "pass enable_reconfigure=True to init_process_group");
        return handle;
    }

    AnyWork reconfigure(const c10d::ReconfigureOptions &given) override
    {
        auto as_list = [](const auto &all) { return std::vector(all.begin(), all.end()); };
        std::vector<std::string> handles = std::visit(as_list, given.handles);
        if (!std::holds_alternative<std::vector<std::string>>(given.handles))
            std::ranges::sort(handles);
        auto own = std::ranges::find(handles, get_reconfigure_handle());
        REQUIRE(own != handles.end(), "the handles must include this rank's");
        REQUIRE(std::set(handles.begin(), handles.end()).size() == handles.size(),
                "the handles must all differ");

        int rank = static_cast<int>(own - handles.begin()), size = static_cast<int>(handles.size());
        c10d::BarrierOptions first;
        first.timeout = given.timeout.value_or(options->timeout);
        replace_members(given.uuid, rank, size, first.timeout);
        return barrier(first);
    }
#endif

    /* Once the group is destroyed, its job may be going on without it. */
    void abort() override
    {
        std::unique_lock lock(mutex);
        was_aborted = true;
        auto aborted = state == DESTROYED ? nullptr : communicator;
        lock.unlock();
        if (aborted)
            aborted->job->world->abort("its process group was aborted");
    }

    /* In JOINING, the thread that joins closes the old job and the new. */
    void shutdown() override
    {
        std::unique_lock lock(mutex);
        if (state != OPEN) {
            if (state != CLOSING)
                state = DESTROYED;
            return;
        }
        state = CLOSING;
        auto closing = communicator;
        lock.unlock();

        auto closed = c10::make_scope_exit([this] { state = DESTROYED; });
        if (closing->job->has_one_user()) /* until then, the program may have more to do */
            abort_if_exiting(*closing->job);
        closing->job->close_group(closing->group);
    }

  private:
    enum State : uint8_t { MEMBERLESS, JOINING, OPEN, CLOSING, DESTROYED };

    bool has_just_made(const c10::intrusive_ptr<c10d::Store> &store, int64_t rank) const
    {
        return last_child && last_child->origin == store && last_child->getRank() == rank &&
               last_child->state == OPEN;
    }

    std::shared_ptr<Communicator> last_communicator()
    {
        std::lock_guard lock(mutex);
        return communicator;
    }

    std::shared_ptr<Communicator> live_communicator() override
    {
        std::unique_lock lock(mutex);
        require_not_destroyed();
        REQUIRE(state == OPEN, "the process group has no members: call _reconfigure");
        auto live = communicator;
        lock.unlock();
        /* PyTorch names a backend only after making it, and tells nobody. */
        live->take_name(getGroupUid(), getGroupDesc());
        return live;
    }

    void require_not_destroyed() const
    {
        REQUIRE(state < CLOSING, "the process group has been destroyed");
    }

#ifdef C10D_BACKEND_HAS_RECONFIGURE
    void replace_members(int64_t uuid, int rank, int size, milliseconds timeout)
    {
        std::unique_lock lock(mutex);
        require_not_destroyed();
        REQUIRE(state != JOINING, "another thread is reconfiguring the process group");
        state = JOINING;
        was_aborted = false;
        lock.unlock();

        std::shared_ptr<Communicator> other; /* the new one, and then the old */
        try {
            auto job = join(uuid, rank, size, timeout, [this] {
                std::lock_guard polling(mutex);
                require_still_joining();
            });
            other = std::make_shared<Communicator>(job, job->open_group(*job->world, {}, 0), rank,
                                                   size, options);
            std::lock_guard joined(mutex);
            require_still_joining();
            communicator.swap(other);
            rank_ = rank;
            size_ = size;
            state = OPEN;
        } catch (...) {
            if (other) {
                other->job->world->abort("its process group was aborted");
                other->job->close();
            }
            State joining = JOINING;
            state.compare_exchange_strong(joining, MEMBERLESS);
            throw;
        }
    }

    void require_still_joining() const
    {
        require_not_destroyed();
        if (was_aborted)
            throw_error(VB_ERR_ABORTED, "the process group was aborted during _reconfigure");
    }
#endif

    std::string handle;
    Join join;
    const c10::intrusive_ptr<OwnOptions> options;
    const bool gpu_buckets;
    c10::intrusive_ptr<Backend> last_child; /* from a split or a merge */
    c10::intrusive_ptr<c10d::Store> origin; /* the store of the split or the merge that made it */

    std::mutex mutex; /* for all below; never held in a wait, or while taking the GIL */
    std::atomic<State> state;
    std::shared_ptr<Communicator> communicator; /* null until there have been members */
    bool was_aborted = false;                   /* since JOINING began */
};

} // namespace verbena
