/* The short way for a small blocking collective, where latency is all. Its schedule runs on the
 * caller's thread, with no Work and no queue. At the first step that would take a while, the engine
 * takes over where this left off. */
#pragma once

#include "engine/operation.h"
#include "engine/timing.h"

enum fast_path_outcome {
    FAST_PATH_DECLINED,    /* nothing has happened */
    FAST_PATH_HANDED_OVER, /* it is resolved and running, and must be queued next */
    FAST_PATH_FINISHED,
};

/* With the lock held. */
enum fast_path_outcome fast_path_run(vb_comm *comm, struct operation *operation);
/* The same for an operation that is recorded. It is a copy, so that the other pays nothing. */
enum fast_path_outcome fast_path_run_timed(vb_comm *comm, struct operation *operation,
                                           struct timing *timing);
