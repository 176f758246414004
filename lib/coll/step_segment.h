/* A step's claim on a segment of the caller's memory, which is pinned while the operation runs: see
 * engine/registrations.h. */
#pragma once

#include "coll/runner.h"

/* Only a send, or a receive that lands in place, has the NIC use the caller's memory. */
static inline void step_segment_claim(struct runner *runner, struct active_step *step)
{
    const struct extent *extent = step->kind == STEP_SEND ? &step->from[0] : &step->to;
    if ((step->kind == STEP_SEND || step->kind == STEP_RECV) && !step->staged)
        step->segment = segment_claim(runner->registrations, extent->at, extent->bytes);
}

/* A segment may be waiting for room to be pinned. The next step stops waiting, and is staged, only
 * once no step is executing: those end with no peer's help, and may free some room. */
static inline bool step_segment_is_ready(struct runner *runner, struct active_step *step,
                                         bool is_next)
{
    return likely(!step->segment) ||
           segment_is_ready(step->segment, is_next && !runner->executing_count,
                            &step->messages[0].request.span);
}

static inline void step_segment_release(struct active_step *step)
{
    struct request *request = &step->messages[0].request;
    segment_release(step->segment, request->bytes);
    step->segment = NULL;
    request->span = NULL;
}
