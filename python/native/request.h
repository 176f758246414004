/* One asynchronous operation of the library, with the memory that it uses. */
#pragma once

#include <c10/util/ScopeExit.h>

#include "buffers.h"
#include "completions.h"
#include "job.h"
#include "trace.h"

namespace verbena
{

/* What a Work stands for. It must live until it has ended: an owner that lets go earlier first
 * calls when_ended(). */
class Operation
{
  public:
    virtual ~Operation() = default;
    virtual bool has_ended() = 0;
    /* It has ended, and its outputs need no finish(). */
    virtual bool is_finished() = 0;
    /* The program has come to depend on its end, by a wait with no limit or through a future. */
    virtual void expect_end()
    {
    }
    /* False if the deadline comes first. That, like Ctrl-C, leaves the operation running. */
    virtual bool wait_until(Clock::time_point deadline) = 0;
    /* Runs the task now if the operation has ended, or else on a thread of Completions. */
    virtual void when_ended(std::function<void()> task) = 0;
    /* After the end: fills the outputs and lets go of the memory, once. Gives the error, if any. */
    virtual std::exception_ptr finish() = 0;
    virtual void abort() = 0;
};

class Request final : public Operation
{
  public:
    enum Kind : uint8_t { COLLECTIVE, SEND, RECEIVE };
    using Start = c10::function_ref<vb_status(vb_comm *, const vb_opts *, vb_work **)>;

    Request(std::shared_ptr<Group> in_group, Kind of_kind, Buffers memory, vb_opts opts,
            std::shared_ptr<Trace> of_call, Start start)
        : group(std::move(in_group)), kind(of_kind), trace(std::move(of_call)),
          timeout_ms(opts.timeout_ms), buffers(std::move(memory))
    {
        REQUIRE(kind != RECEIVE || !group->refuses_receives, "the process group is ending");
        /* As in Gloo, a message's timeout counts from the wait, and a collective's from its turn.
         */
        if (kind != COLLECTIVE)
            opts.timeout_ms = INT64_MAX;
        opts.received = &received;
        group->check_status(group->use([&](vb_comm *comm) { return start(comm, &opts, &work); }));
        if (kind == COLLECTIVE && group->has_pending_collectives())
            check(vb_set_timeout(work, timeout_ms));
        group->pending++;
        if (trace)
            trace->hold();
        if (kind != COLLECTIVE)
            mark_may_hang();
        check(vb_on_done(work, on_done, this));
        if (kind == RECEIVE)
            group->add_receive(work);
    }

    Request(const Request &) = delete;
    Request &operator=(const Request &) = delete;

    ~Request() override
    {
        if (kind == RECEIVE)
            group->remove_receive(work);
        vb_work_release(work);
    }

    bool has_ended() override
    {
        std::lock_guard lock(mutex);
        return ended;
    }

    bool is_finished() override
    {
        std::lock_guard lock(mutex);
        return !buffers;
    }

    void expect_end() override
    {
        if (kind != COLLECTIVE && !has_ended())
            check(vb_set_timeout(work, timeout_ms));
    }

    bool wait_until(Clock::time_point deadline) override
    {
        auto unless_ended = c10::make_scope_exit([this] { mark_may_hang(); });
        return wait_in_slices(
            [this](milliseconds slice) {
                vb_status outcome = vb_wait_for(work, slice.count());
                if (outcome == VB_ERR_INVALID) /* in a forked child */
                    check(outcome);
                return outcome != VB_PENDING;
            },
            deadline);
    }

    void when_ended(std::function<void()> task) override
    {
        schedule(std::move(task), false);
    }

    /* For a task that runs no hook, and that a slow hook must not hold up. */
    void when_ended_out_of_turn(std::function<void()> task)
    {
        schedule(std::move(task), true);
    }

    std::exception_ptr finish() override
    {
        std::optional<Buffers> released; /* after the lock, since that may take the GIL */
        std::lock_guard lock(mutex);
        released.swap(buffers);
        try {
            if (released && status != VB_OK)
                throw_error(status, cause, group->note);
            if (released)
                released->write_back();
        } catch (const std::exception &) {
            error = std::current_exception();
        }
        return error;
    }

    int source()
    {
        REQUIRE(kind == RECEIVE, "only a receive has a source");
        return has_ended() ? received.source : -1;
    }

    void abort() override
    {
        if (!has_ended())
            group->abort("a Work was aborted");
    }

  private:
    void schedule(std::function<void()> task, bool out_of_turn)
    {
        std::unique_lock lock(mutex);
        if (!ended) {
            tasks.push_back(Completions::get().prepare(std::move(task), out_of_turn));
            return;
        }
        lock.unlock();
        task();
    }

    void mark_may_hang()
    {
        std::lock_guard lock(mutex);
        if (!ended && !std::exchange(may_hang, true))
            group->may_hang++;
    }

    /* All progress waits for this callback, so it only records the result and queues the tasks. */
    static void on_done(vb_status outcome, void *context)
    {
        auto *request = static_cast<Request *>(context);
        std::unique_lock lock(request->mutex);
        if (request->trace)
            request->trace->release(outcome == VB_OK);
        request->ended = true;
        request->status = outcome;
        if (outcome != VB_OK)
            request->cause = vb_last_error();
        if (request->kind != RECEIVE || outcome != VB_ERR_MISMATCH) /* the job goes on after that */
            request->group->record_status(outcome);
        request->group->may_hang -= request->may_hang;
        std::shared_ptr<Group> group = request->group;
        std::vector<Completions::Task> due = std::move(request->tasks);
        lock.unlock();
        for (Completions::Task &task : due)
            Completions::get().push(std::move(task));
        group->pending--; /* last, so that whoever sees none pending can drain the tasks */
    }

    const std::shared_ptr<Group> group;
    const Kind kind;
    const std::shared_ptr<Trace> trace; /* or null */
    const int64_t timeout_ms;
    vb_work *work = nullptr;
    vb_received received{};

    std::mutex mutex; /* for all below */
    std::optional<Buffers> buffers;
    std::vector<Completions::Task> tasks;
    bool ended = false, may_hang = false;
    vb_status status = VB_PENDING;
    std::string cause;
    std::exception_ptr error;
};

} // namespace verbena
