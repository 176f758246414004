/* Start-up through the store that PyTorch passes in. */
#pragma once

#include <map>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "job.h"

namespace verbena
{

class StoreAdapter
{
  public:
    /* The settings override the environment's. The job's errors end with the note. */
    static std::shared_ptr<Job> join(c10d::Store &store, int rank, int size,
                                     const std::map<std::string, std::string> &settings,
                                     const std::string &note)
    {
        vb_config *made;
        check(vb_config_create(&made));
        std::unique_ptr<vb_config, void (*)(vb_config *)> config(made, vb_config_destroy);
        StoreAdapter adapter(store);
        check(vb_config_use_store(made, rank, size, set, get, &adapter));
        for (const auto &[name, value] : settings)
            check(vb_config_set(made, name.c_str(), value.c_str()));
        try {
            return std::make_shared<Job>(made, note);
        } catch (const c10::Error &error) {
            if (adapter.problem.empty())
                throw;
            C10_THROW_ERROR(DistStoreError,
                            c10::str(error.what_without_backtrace(), ": ", adapter.problem));
        }
    }

  private:
    explicit StoreAdapter(c10d::Store &adapted) : store(adapted)
    {
    }

    /* No exception may pass through the library. */
    static int attempt(void *context, c10::function_ref<void(c10d::Store &)> action)
    {
        auto *adapter = static_cast<StoreAdapter *>(context);
        try {
            action(adapter->store);
            return 0;
        } catch (const std::exception &error) {
            adapter->problem = c10::GetExceptionString(error);
            return 1;
        }
    }

    static int set(void *context, const char *key, const void *value, size_t bytes)
    {
        const auto *first = static_cast<const uint8_t *>(value);
        return attempt(context, [&](c10d::Store &store) {
            store.set(key, std::vector<uint8_t>(first, first + bytes));
        });
    }

    static int get(void *context, const char *key, void *value, size_t capacity, size_t *bytes,
                   int64_t timeout_ms)
    {
        return attempt(context, [&](c10d::Store &store) {
            store.wait({key}, milliseconds(std::max<int64_t>(timeout_ms, 1))); /* 0 is for ever */
            std::vector<uint8_t> found = store.get(key);
            std::copy_n(found.begin(), std::min(capacity, found.size()),
                        static_cast<uint8_t *>(value));
            *bytes = found.size();
        });
    }

    c10d::Store &store;
    std::string problem;
};

} // namespace verbena
