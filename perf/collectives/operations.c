#include "perf/collectives/operations.h"

#include "base/error.h"

/* The arguments that every operation ends in. */
#define OPTS_AND_WORK call->opts, call->blocks ? NULL : works

static vb_status start_allreduce(const struct call *call, vb_work **works)
{
    return vb_allreduce(call->comm, call->in, call->out, call->count, call->dtype, call->op,
                        OPTS_AND_WORK);
}

static vb_status start_reduce(const struct call *call, vb_work **works)
{
    return vb_reduce(call->comm, call->in, call->out, call->count, call->dtype, call->op,
                     call->root, OPTS_AND_WORK);
}

static vb_status start_reduce_scatter(const struct call *call, vb_work **works)
{
    return vb_reduce_scatter(call->comm, call->in, call->out, call->count, call->dtype, call->op,
                             OPTS_AND_WORK);
}

static vb_status start_broadcast(const struct call *call, vb_work **works)
{
    return vb_broadcast(call->comm, call->in ? call->in : call->out, call->count, call->dtype,
                        call->root, OPTS_AND_WORK);
}

static vb_status start_allgather(const struct call *call, vb_work **works)
{
    return vb_allgather(call->comm, call->in, call->out, call->count, call->dtype, OPTS_AND_WORK);
}

static vb_status start_gather(const struct call *call, vb_work **works)
{
    return vb_gather(call->comm, call->in, call->out, call->count, call->dtype, call->root,
                     OPTS_AND_WORK);
}

static vb_status start_scatter(const struct call *call, vb_work **works)
{
    return vb_scatter(call->comm, call->in, call->out, call->count, call->dtype, call->root,
                      OPTS_AND_WORK);
}

static vb_status start_alltoall(const struct call *call, vb_work **works)
{
    return vb_alltoall(call->comm, call->in, call->out, call->count, call->dtype, OPTS_AND_WORK);
}

static vb_status start_barrier(const struct call *call, vb_work **works)
{
    return vb_barrier(call->comm, OPTS_AND_WORK);
}

/* The receive never blocks, or the ring would deadlock. */
static vb_status start_sendrecv(const struct call *call, vb_work **works)
{
    int rank = vb_rank(call->comm), ranks = vb_size(call->comm);
    TRY(vb_recv(call->comm, call->out, call->count, call->dtype, (rank + ranks - 1) % ranks, 0,
                call->opts, &works[1]));
    return vb_send(call->comm, call->in, call->count, call->dtype, (rank + 1) % ranks, 0,
                   OPTS_AND_WORK);
}

static vb_status start_alltoallv(const struct call *call, vb_work **works)
{
    return vb_alltoallv(call->comm, call->in, call->in_counts, call->out, call->out_counts,
                        call->dtype, OPTS_AND_WORK);
}

static vb_status swap(const struct call *call, int peer, const void *in, void *out, size_t count)
{
    return vb_sendrecv(call->comm, in, count, call->dtype, peer, 0, out, count, call->dtype, peer,
                       0, call->opts);
}

/* In each round, a rank swaps all that it has with its neighbour along one more dimension. A round
 * needs the last one's data, so this always blocks. */
static vb_status start_hypercube(const struct call *call, vb_work **works)
{
    int rank = vb_rank(call->comm);
    size_t block = call->count * vb_dtype_size(call->dtype);
    char *out = call->out;
    if (call->in != out + rank * block)
        TRY(swap(call, rank, call->in, out + rank * block, call->count));
    for (int held = 1; held < vb_size(call->comm); held *= 2) {
        int first = rank / held * held;
        TRY(swap(call, rank ^ held, out + first * block, out + (first ^ held) * block,
                 call->count * held));
    }
    return VB_OK;
}

static double whole(int ranks)
{
    return 1;
}

static double others_blocks(int ranks)
{
    return (ranks - 1.0) / ranks;
}

static double others_blocks_twice(int ranks)
{
    return 2 * others_blocks(ranks);
}

const struct swept_operation swept_operations[] = {
    [COLLECTIVE_ALLREDUCE] = {.start = start_allreduce,
                              .in = ONE_BLOCK,
                              .out = ONE_BLOCK,
                              .reduces = true,
                              .has_in_place = true,
                              .bus_factor = others_blocks_twice},
    [COLLECTIVE_REDUCE] = {.start = start_reduce,
                           .in = ONE_BLOCK,
                           .out = ONE_BLOCK,
                           .root = ROOT_RECEIVES,
                           .reduces = true,
                           .has_in_place = true,
                           .bus_factor = whole},
    [COLLECTIVE_REDUCE_SCATTER] = {.start = start_reduce_scatter,
                                   .in = BLOCK_PER_RANK,
                                   .out = ONE_BLOCK,
                                   .reduces = true,
                                   .has_in_place = true,
                                   .bus_factor = others_blocks},
    [COLLECTIVE_BROADCAST] = {.start = start_broadcast,
                              .in = ONE_BLOCK,
                              .out = ONE_BLOCK,
                              .root = ROOT_SENDS,
                              .has_in_place = true,
                              .bus_factor = whole},
    [COLLECTIVE_ALLGATHER] = {.start = start_allgather,
                              .in = ONE_BLOCK,
                              .out = BLOCK_PER_RANK,
                              .has_in_place = true,
                              .bus_factor = others_blocks},
    [COLLECTIVE_GATHER] = {.start = start_gather,
                           .in = ONE_BLOCK,
                           .out = BLOCK_PER_RANK,
                           .root = ROOT_RECEIVES,
                           .has_in_place = true,
                           .bus_factor = others_blocks},
    [COLLECTIVE_SCATTER] = {.start = start_scatter,
                            .in = BLOCK_PER_RANK,
                            .out = ONE_BLOCK,
                            .root = ROOT_SENDS,
                            .has_in_place = true,
                            .bus_factor = others_blocks},
    [COLLECTIVE_ALLTOALL] = {.start = start_alltoall,
                             .in = BLOCK_PER_RANK,
                             .out = BLOCK_PER_RANK,
                             .has_in_place = true,
                             .bus_factor = others_blocks},
    [COLLECTIVE_BARRIER] = {.start = start_barrier, .bus_factor = whole},
    [SWEPT_SENDRECV] = {.start = start_sendrecv,
                        .in = ONE_BLOCK,
                        .out = ONE_BLOCK,
                        .bus_factor = whole},
    [SWEPT_ALLTOALLV] = {.start = start_alltoallv,
                         .in = BLOCK_PER_RANK,
                         .out = BLOCK_PER_RANK,
                         .is_uneven = true,
                         .bus_factor = others_blocks},
    [SWEPT_HYPERCUBE] = {.start = start_hypercube,
                         .in = ONE_BLOCK,
                         .out = BLOCK_PER_RANK,
                         .has_in_place = true,
                         .needs_power_of_two = true,
                         .omits_own_block = true,
                         .bus_factor = whole},
};

static int blocks_of(enum extent extent, int ranks)
{
    return extent == BLOCK_PER_RANK ? ranks : extent == ONE_BLOCK;
}

int swept_blocks(const struct swept_operation *operation, int ranks)
{
    return blocks_of(MAX(operation->in, operation->out), ranks);
}

size_t swept_count(const struct swept_operation *operation, size_t bytes, vb_dtype dtype, int ranks)
{
    if (operation->in == BLOCK_PER_RANK || operation->out == BLOCK_PER_RANK)
        bytes = bytes / ranks / BLOCK_ALIGNMENT * BLOCK_ALIGNMENT;
    return bytes / vb_dtype_size(dtype);
}

int swept_in_blocks(const struct swept_operation *operation, int rank, int ranks, int root)
{
    return operation->root == ROOT_SENDS && rank != root ? 0 : blocks_of(operation->in, ranks);
}

int swept_out_blocks(const struct swept_operation *operation, int rank, int ranks, int root)
{
    /* A broadcast has one buffer, which on the root is the input. */
    if (operation->root == ROOT_SENDS && operation->in == ONE_BLOCK && rank == root)
        return 0;
    return operation->root == ROOT_RECEIVES && rank != root ? 0 : blocks_of(operation->out, ranks);
}
