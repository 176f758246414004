/* The fast path for a small blocking collective, where latency is all that counts. Its cached
 * schedule runs on the caller's thread, with no Work and no queue. At the first step that would
 * take a while, the runner takes over where this left off. */
#pragma once

#include "coll/collectives.h"

enum fast_path_outcome {
    FAST_PATH_DECLINED,    /* nothing has happened */
    FAST_PATH_HANDED_OVER, /* it is resolved and running, and must be queued next */
    FAST_PATH_FINISHED,
};

/* With the engine's lock held. */
enum fast_path_outcome fast_path_run(struct collectives *collectives, struct operation *operation);
/* The same for an operation that is recorded. It is a copy, so that the other pays nothing. */
enum fast_path_outcome fast_path_run_timed(struct collectives *collectives,
                                           struct operation *operation, struct timing *timing);
