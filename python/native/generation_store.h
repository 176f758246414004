/* The keys and values of one generation of a job, as a store of PyTorch's. */
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "job.h"

namespace verbena
{

class GenerationStore final : public c10d::Store
{
    using Bytes = std::vector<uint8_t>;

  public:
    explicit GenerationStore(std::shared_ptr<Group> of_world) : world(std::move(of_world))
    {
        world->use([&](vb_comm *comm) {
            generation = vb_generation(comm);
            return VB_OK;
        });
    }

    c10::intrusive_ptr<Store> clone() override
    {
        return c10::make_intrusive<GenerationStore>(*this);
    }

    void set(const std::string &key, const Bytes &value) override
    {
        ask([&](vb_comm *comm) {
            return vb_kv_set(comm, key.c_str(), value.data(), value.size());
        });
    }

    Bytes compareSet(const std::string &key, const Bytes &expected, const Bytes &value) override
    {
        Answer outcome;
        ask([&](vb_comm *comm) {
            return vb_kv_compare_set(comm, key.c_str(), expected.data(), expected.size(),
                                     value.data(), value.size(), &outcome.data, &outcome.size);
        });
        /* PyTorch's stores give the expected value for a key that is not set. */
        return outcome.size || check({key}) ? outcome.bytes() : expected;
    }

    Bytes get(const std::string &key) override
    {
        Answer value;
        await(key, timeout_, &value.data, &value.size);
        return value.bytes();
    }

    int64_t add(const std::string &key, int64_t amount) override
    {
        int64_t sum = 0;
        ask([&](vb_comm *comm) { return vb_kv_add(comm, key.c_str(), amount, &sum); });
        return sum;
    }

    bool deleteKey(const std::string &key) override
    {
        return ask([&](vb_comm *comm) { return vb_kv_delete(comm, key.c_str()); });
    }

    bool check(const std::vector<std::string> &keys) override
    {
        return std::ranges::all_of(keys, [&](const std::string &key) {
            return ask(
                [&](vb_comm *comm) { return vb_kv_get(comm, key.c_str(), 0, nullptr, nullptr); });
        });
    }

    int64_t getNumKeys() override
    {
        C10_THROW_ERROR(NotImplementedError, "verbena: an elastic job's store does not count keys");
    }

    void wait(const std::vector<std::string> &keys) override
    {
        wait(keys, timeout_);
    }

    void wait(const std::vector<std::string> &keys, const milliseconds &timeout) override
    {
        for (const std::string &key : keys)
            await(key, timeout, nullptr, nullptr);
    }

  private:
    struct Answer {
        ~Answer()
        {
            free(data);
        }

        Bytes bytes() const
        {
            return {static_cast<uint8_t *>(data), static_cast<uint8_t *>(data) + size};
        }

        void *data = nullptr;
        size_t size = 0;
    };

    /* False if the key is not set. */
    bool ask(Group::Call call)
    {
        vb_status status = world->use([&](vb_comm *comm) {
            REQUIRE(vb_generation(comm) == generation, "the store's generation has ended");
            return call(comm);
        });
        if (status != VB_PENDING)
            world->check_status(status);
        return status == VB_OK;
    }

    void await(const std::string &key, milliseconds timeout, void **value, size_t *bytes)
    {
        auto is_set_within = [&](milliseconds slice) {
            int64_t patience = std::max<int64_t>(slice.count(), 0);
            return ask([&](vb_comm *comm) {
                return vb_kv_get(comm, key.c_str(), patience, value, bytes);
            });
        };
        auto deadline = timeout == kNoTimeout ? Clock::time_point::max() : Clock::now() + timeout;
        if (!wait_in_slices(is_set_within, deadline))
            C10_THROW_ERROR(DistStoreError, c10::str("verbena: Timed out after ", timeout.count(),
                                                     " ms waiting for the key ", key));
    }

    std::shared_ptr<Group> world;
    int64_t generation = 0;
};

} // namespace verbena
