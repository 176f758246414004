/* The short way for a small blocking collective, where latency is all. Its routine runs on the
 * caller's thread, with no Work and no queue. At the first step that would take a while, the engine
 * takes over where this left off. */
#pragma once

#include "engine/operation.h"
#include "engine/timing.h"

enum express_outcome {
    EXPRESS_DECLINED,    /* nothing has happened */
    EXPRESS_HANDED_OVER, /* it is resolved and running, and must be queued next */
    EXPRESS_FINISHED,
};

/* With the lock held. */
enum express_outcome express_run(vb_comm *comm, struct operation *operation);
/* The same for an operation that is recorded. It is a copy, so that the other pays nothing. */
enum express_outcome express_run_timed(vb_comm *comm, struct operation *operation,
                                       struct timing *timing);
