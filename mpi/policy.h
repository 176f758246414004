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

/* From 8 bytes to 16 MiB, by powers of two. */
#define SMALLEST_SIZE_LOG2 3
#define SIZE_COUNT 22

extern const char policy_wins[COLLECTIVE_COUNT][2][SIZE_COUNT + 1];

/* `bytes` must be the same on all ranks: a block's, or 0 where the ranks share no size. */
static inline bool policy_carries(enum collective kind, bool is_nonblocking, int ranks,
                                  size_t bytes)
{
    int size = 63 - __builtin_clzll(bytes | 1 << SMALLEST_SIZE_LOG2) - SMALLEST_SIZE_LOG2;
    return layer.carries_all ||
           (ranks > 1 &&
            policy_wins[kind][is_nonblocking][size < SIZE_COUNT ? size : SIZE_COUNT - 1] == '+');
}
