/* A collective that the layer carries. */
#pragma once

#include "communicators.h"
#include "policy.h"
#include "staging.h"

struct call {
    enum collective kind;
    struct communicator *communicator;
    MPI_Request *request; /* NULL if it blocks */
    vb_work *work;
    struct staging *input, *output; /* NULL where Verbena uses the program's own buffer */
    int error;                      /* MPI's code for the first */
    bool is_retry;
};

/* Once Verbena has ended it with that status, or never got it: delivers the output, and frees the
 * copies. Gives MPI's code, which no handler has seen yet. */
int call_end(struct call *call, vb_status status);
