/* Which calls the layer carries, of those that it could. */
#pragma once

#include "layer.h"

enum collective {
    BARRIER,
    BCAST,
    REDUCE,
    ALLREDUCE,
    REDUCE_SCATTER_BLOCK,
    REDUCE_SCATTER,
    GATHER,
    SCATTER,
    ALLGATHER,
    ALLGATHERV,
    ALLTOALL,
    GATHERV,
    SCATTERV,
    ALLTOALLV,
    COLLECTIVE_COUNT
};

/* Bit n is set where blocks of over 2^n bytes, and up to twice that, are left to MPI. The top bit
 * stands for a block of no bytes. */
extern uint64_t policy_losses[COLLECTIVE_COUNT][2];

/* On all ranks, once `layer.carries_all` is known. */
void policy_start(void);

/* Any size would do, since the row of such a call is the same throughout. */
#define NO_SHARED_SIZE 1

/* `bytes` must be the same on all ranks: a block's, or NO_SHARED_SIZE. */
static inline bool policy_passes_on(enum collective kind, bool is_nonblocking, size_t bytes)
{
    return policy_losses[kind][is_nonblocking] >> (63 ^ __builtin_clzll((bytes - 1) | 1)) & 1;
}
