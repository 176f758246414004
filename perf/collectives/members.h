/* Who takes part in a benchmark, for its header. */
#pragma once

#include "verbena.h"

struct member {
    const char *host; /* valid until vb_finalize */
    int64_t pid;
    unsigned transports; /* a bit for each enum transport_kind by which it reaches a peer */
    int gpu;             /* as its process numbers them, or -1 */
    int group;           /* its colour under NCCL_TESTS_SPLIT */
};

/* Collective. Gives one for each rank, to release with free(). */
vb_status members_gather(vb_comm *comm, int group, struct member **members);
