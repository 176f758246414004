/* The library's handles, and how long they live. */
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <unordered_set>
#include <vector>

#include "errors.h"
#include "interrupts.h"

namespace verbena
{

/* One vb_comm. Its lock keeps vb_finalize and changes of members apart from all other calls. */
class Group
{
  public:
    using Call = c10::function_ref<vb_status(vb_comm *)>;

    Group(vb_comm *handle, std::string for_errors) : note(std::move(for_errors)), comm(handle)
    {
    }

    vb_status use(Call call)
    {
        std::shared_lock lock(mutex);
        return call(live_handle());
    }

    vb_status use_alone(Call call)
    {
        std::lock_guard lock(mutex);
        return call(live_handle());
    }

    void abort(const char *reason)
    {
        std::shared_lock lock(mutex);
        failed = true;
        if (comm)
            vb_abort(comm, reason);
    }

    vb_status finalize()
    {
        std::unique_lock lock(mutex);
        vb_comm *handle = std::exchange(comm, nullptr);
        lock.unlock();
        return handle ? vb_finalize(handle) : VB_OK;
    }

    /* Marks the group as failed if that result ends the generation. Returns the result. */
    vb_status record_status(vb_status status)
    {
        if (status != VB_OK && status != VB_ERR_INVALID)
            failed = true;
        return status;
    }

    /* As record_status, but throws unless the result is VB_OK. */
    void check_status(vb_status status)
    {
        check(record_status(status), note);
    }

    void add_receive(vb_work *work)
    {
        std::lock_guard lock(receives_mutex);
        receives.insert(work);
    }

    void remove_receive(vb_work *work)
    {
        std::lock_guard lock(receives_mutex);
        receives.erase(work);
    }

    /* Cancels the receives that have no message, and waits until they no longer count as pending.
     * New ones are refused, since a listener's hook or loop would post the next at once. */
    void cancel_receives(const char *reason)
    {
        std::lock_guard lock(receives_mutex);
        refuses_receives = true;
        for (vb_work *work : receives)
            if (vb_cancel(work, reason) == VB_OK)
                vb_wait_for(work, INT64_MAX);
    }

    bool has_pending_collectives() const
    {
        return pending > may_hang;
    }

    const std::string note; /* its job's errors end with this */
    std::atomic<int> pending = 0;
    std::atomic<int> may_hang = 0; /* of those: sends, receives, and abandoned waits */
    std::atomic<bool> failed = false, refuses_receives = false;

  private:
    vb_comm *live_handle() const
    {
        REQUIRE(comm, "the process group has been destroyed");
        return comm;
    }

    std::shared_mutex mutex;
    vb_comm *comm;
    std::mutex receives_mutex;
    std::unordered_set<vb_work *> receives; /* until they are released */
};

/* One vb_init, which all process groups of its ranks share. It closes with the last of them. */
class Job : public std::enable_shared_from_this<Job>
{
  public:
    explicit Job(const vb_config *config, std::string note = "")
    {
        vb_comm *comm;
        vb_pool *acquired;
        check(vb_init(config, &comm), note);
        world = std::make_shared<Group>(comm, std::move(note));
        groups.push_back(world);
        check(vb_pool_acquire(comm, &acquired));
        pool.reset(acquired, vb_pool_release);
    }

    /* Of those ranks of the parent. No ranks mean the world. */
    std::shared_ptr<Group> open_group(Group &parent, const std::vector<int> &ranks, uint64_t tag)
    {
        vb_comm *made = nullptr;
        if (!ranks.empty())
            check(parent.use([&](vb_comm *comm) {
                return vb_subgroup(comm, ranks.data(), static_cast<int>(ranks.size()), tag, &made);
            }));
        std::lock_guard lock(mutex);
        users++;
        return made ? groups.emplace_back(std::make_shared<Group>(made, world->note)) : world;
    }

    bool has_one_user()
    {
        std::lock_guard lock(mutex);
        return users == 1;
    }

    void close_group(const std::shared_ptr<Group> &group)
    {
        if (getpid() != owner)
            return;
        /* One with pending Work stays until the job closes, since vb_finalize would wait. */
        bool ends_now = group != world && !group->pending;
        if (ends_now)
            check(group->finalize());
        if (group->failed)
            world->failed = true;
        std::unique_lock lock(mutex);
        if (ends_now)
            std::erase(groups, group);
        bool last = --users == 0 && !kept;
        lock.unlock();
        if (last && closes_in_background)
            start_closing();
        else if (last)
            close();
    }

    /* Waits for pending collectives, and for the other ranks to close too. That goes on in another
     * thread, so that Ctrl-C can end the wait. */
    void close()
    {
        if (getpid() != owner || closed.exchange(true))
            return;
        std::thread([job = shared_from_this()] {
            job->drain();
            job->finalize();
        }).detach();
        await_closing();
    }

    /* Waits only for pending collectives. */
    void start_closing()
    {
        if (getpid() != owner || closed)
            return;
        drain();
        start_finalizing();
    }

    /* This and the next need no interpreter. */
    void start_finalizing()
    {
        if (!closed.exchange(true))
            std::thread([job = shared_from_this()] { job->finalize(); }).detach();
    }

    bool is_finalized_within(milliseconds limit)
    {
        std::unique_lock lock(mutex);
        return finalized.wait_for(lock, limit, [this] { return !pool; });
    }

    void await_closing()
    {
        wait_in_slices([this](milliseconds slice) { return is_finalized_within(slice); });
    }

    /* Waits for pending operations. One that nobody answers would run to its deadline, so those
     * that may hang get only a short time. Then receives are cancelled, and the job is aborted if
     * any that may hang is left. */
    void drain()
    {
        const char *reason = "its process group was destroyed with operations pending";
        auto deadline = Clock::now() + std::chrono::seconds(2);
        wait_in_slices([&](milliseconds /* slice */) {
            if (!any_group([](const Group &group) { return group.pending > 0; }))
                return true;
            if (Clock::now() >= deadline) {
                for (const auto &group : snapshot())
                    if (group->may_hang > 0)
                        group->cancel_receives(reason);
                if (any_group([](const Group &group) { return group.may_hang > 0; }))
                    world->abort(reason);
            }
            std::this_thread::sleep_for(milliseconds(1));
            return false;
        });
    }

    /* Waits for the failed operations first: a sparse allreduce starts its second part on another
     * thread, which must not happen in the next generation. */
    void reform()
    {
        drain();
        check(world->use_alone(vb_reform));
        std::unique_lock lock(mutex);
        auto all = std::exchange(groups, {world});
        lock.unlock();
        for (const auto &group : all)
            if (group != world)
                check(group->finalize());
        world->failed = world->refuses_receives = false;
    }

    void admit()
    {
        world->check_status(
            world->use_alone([](vb_comm *comm) { return vb_admit(comm, nullptr); }));
    }

    void leave()
    {
        world->check_status(world->use_alone(vb_leave));
    }

    bool has_failed()
    {
        return any_group([](const Group &group) { return group.failed.load(); });
    }

    std::shared_ptr<vb_pool> share_pool()
    {
        std::lock_guard lock(mutex);
        REQUIRE(pool, "the process group has been destroyed");
        return pool;
    }

    std::shared_ptr<Group> world;
    bool kept = false; /* open even while no process group uses it */
    /* Ranks may close a process's jobs in different orders, so it waits for at most one. */
    bool closes_in_background = false;
    std::atomic<bool> closed = false;
    std::atomic<bool> host_pool_was_full = false, gpu_pool_was_full = false;

  private:
    void finalize()
    {
        bool told = has_failed();
        auto all = snapshot();
        for (auto group = all.rbegin(); group != all.rend(); ++group)
            if ((*group)->finalize() != VB_OK && !told) {
                TORCH_WARN("verbena: ", vb_last_error());
            }
        std::lock_guard lock(mutex);
        pool.reset();
        finalized.notify_all();
    }

    std::vector<std::shared_ptr<Group>> snapshot()
    {
        std::lock_guard lock(mutex);
        return groups;
    }

    bool any_group(bool (*holds)(const Group &))
    {
        for (const auto &group : snapshot())
            if (holds(*group))
                return true;
        return false;
    }

    std::mutex mutex;
    std::condition_variable finalized;
    std::vector<std::shared_ptr<Group>> groups; /* the world first */
    std::shared_ptr<vb_pool> pool;              /* until finalize() is done */
    int users = 0;
    pid_t owner = getpid();
};

} // namespace verbena
