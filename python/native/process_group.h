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
};

} // namespace verbena
