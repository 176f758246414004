/* A process group that has only this backend. PyTorch's own class calls any backend from outside
 * "custom", as in DDP's log, and gives no sequence numbers for it. */
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "version.h"

namespace verbena
{

class ProcessGroup final : public c10d::ProcessGroup
{
  public:
    using c10d::ProcessGroup::ProcessGroup;

    static c10::intrusive_ptr<c10d::ProcessGroup> make(const c10::intrusive_ptr<c10d::Store> &store,
                                                       int rank, int size)
    {
        return c10::make_intrusive<ProcessGroup>(store, rank, size);
    }

    const std::string getBackendName() const override
    {
        return "verbena";
    }

#if !PYTORCH_AT_LEAST(2, 14)
    void setSequenceNumberForGroup() override
    {
        getDefaultBackend()->setSequenceNumberForGroup();
    }

    uint64_t getSequenceNumberForGroup() override
    {
        return getDefaultBackend()->getSequenceNumberForGroup();
    }
#endif

#if PYTORCH_AT_LEAST(2, 13) /* before, it had other arguments */
    c10::intrusive_ptr<c10d::ProcessGroup> splitGroup(
        const std::vector<int> &ranks, const std::optional<std::chrono::milliseconds> &timeout,
        const std::optional<c10::intrusive_ptr<c10d::Backend::Options>> &options,
        const std::optional<std::string> &name, const std::optional<std::string> &description,
        const std::optional<std::vector<c10::Device>> &devices) override
    {
        return remake(
            c10d::ProcessGroup::splitGroup(ranks, timeout, options, name, description, devices));
    }
#endif

#if PYTORCH_AT_LEAST(2, 9)
    c10::intrusive_ptr<c10d::ProcessGroup>
    mergeRemoteGroup(const c10::intrusive_ptr<c10d::Store> &store, const MergeOptions &options,
                     const int &size) override
    {
        return remake(c10d::ProcessGroup::mergeRemoteGroup(store, options, size));
    }

  private:
    /* The same group, in this class. Null stays null. */
    static c10::intrusive_ptr<c10d::ProcessGroup>
    remake(const c10::intrusive_ptr<c10d::ProcessGroup> &plain)
    {
        if (!plain)
            return nullptr;
        auto own = make(plain->getStore(), plain->getRank(), plain->getSize());
        for (c10::Device device : plain->getDeviceTypes())
            own->setBackend(device.type(), CUSTOM, plain->getBackend(device.type()));
        own->setDefaultBackend(CUSTOM);
        own->setGroupName(plain->getGroupName());
        own->setGroupDesc(plain->getGroupDesc());
        return own;
    }
#endif
};

} // namespace verbena
