/* A process group's members, and what it keeps for as long as they stay the same.
 *
 * _reconfigure replaces all of it. So a call takes it once, and sees one set of members. */
#pragma once

#include <map>
#include <numeric>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "work.h"

namespace verbena
{

class Communicator
{
  public:
    Communicator(std::shared_ptr<Job> of_job, std::shared_ptr<Group> of_group, int own_rank,
                 int ranks, c10::intrusive_ptr<c10d::Backend::Options> of_backend)
        : job(std::move(of_job)), group(std::move(of_group)), rank(own_rank), size(ranks),
          options(std::move(of_backend))
    {
        info->global_ranks.resize(size);
        std::iota(info->global_ranks.begin(), info->global_ranks.end(), 0);
    }

    /* Only the first call counts. */
    void take_name(const std::string &name, const std::string &description)
    {
        std::call_once(named, [&] {
            info->name = name;
            info->description = description;
            if (!description.empty() && description != "undefined")
                check(group->use(
                    [&](vb_comm *comm) { return vb_set_group_name(comm, description.c_str()); }));
        });
    }

    /* A batch takes only its own thread's operations, and not those of a hook that runs then. */
    void start_batch()
    {
        std::thread::id nobody;
        REQUIRE(batch_owner.compare_exchange_strong(nobody, std::this_thread::get_id()),
                "coalescing has already started");
        open_batch =
            c10::make_intrusive<Work>(rank, c10d::OpType::COALESCED, at::TensorList().vec());
    }

    Work *batch() const
    {
        return batch_owner == std::this_thread::get_id() ? open_batch.get() : nullptr;
    }

    c10::intrusive_ptr<Work> end_batch()
    {
        REQUIRE(batch(), "coalescing has not started");
        auto ended = std::exchange(open_batch, {});
        batch_owner = std::thread::id();
        return ended;
    }

    /* After a barrier, all earlier collectives have filled their outputs. The library's barrier
     * does not see to that for outputs that travel as copies, nor for a sparse allreduce, whose
     * rows go as messages. */
    void finish_at_barrier(const std::shared_ptr<Operation> &operation)
    {
        std::lock_guard lock(barrier_mutex);
        if (for_barrier.size() == for_barrier.capacity())
            std::erase_if(for_barrier, [](const auto &earlier) { return earlier.expired(); });
        for_barrier.push_back(operation);
    }

    Work::Requests left_for_barrier()
    {
        std::unique_lock lock(barrier_mutex);
        auto all = for_barrier;
        lock.unlock();
        Work::Requests left;
        for (const auto &earlier : all)
            if (auto operation = earlier.lock(); operation && !operation->is_finished())
                left.push_back(operation);
        return left;
    }

    const std::shared_ptr<Job> job;
    const std::shared_ptr<Group> group;
    const int rank, size;
    const c10::intrusive_ptr<c10d::Backend::Options> options;
    const std::shared_ptr<FlightRecorder::GroupInfo> info =
        std::make_shared<FlightRecorder::GroupInfo>();
    std::atomic<uint64_t> collectives = 0;
    std::atomic<int64_t> sparse_calls = 0;
    std::map<std::vector<int>, uint64_t> splits; /* how often each list of ranks was split off */

  private:
    std::once_flag named;
    std::atomic<std::thread::id> batch_owner;
    c10::intrusive_ptr<Work> open_batch;
    std::mutex barrier_mutex;
    std::vector<std::weak_ptr<Operation>> for_barrier;
};

} // namespace verbena
