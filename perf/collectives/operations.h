/* The operations that are swept over sizes: the shape of their buffers, and how to call them. */
#pragma once

#include "sched/sched.h"

#define CALL_WORKS_MAX 2
/* nccl-tests rounds a rank's block down to this many bytes. */
#define BLOCK_ALIGNMENT 16

struct call {
    vb_comm *comm;
    void *in, *out;                       /* NULL on a rank that has none */
    size_t count;                         /* of one block */
    const size_t *in_counts, *out_counts; /* by rank, in its place, if the operation is uneven */
    vb_dtype dtype;
    vb_op op;
    int root;
    const vb_opts *opts;
    bool blocks; /* or else the call leaves Work to wait for */
};

enum extent { NO_BLOCK, ONE_BLOCK, BLOCK_PER_RANK };
enum role { NO_ROOT, ROOT_SENDS, ROOT_RECEIVES };

struct swept_operation {
    /* `works` has CALL_WORKS_MAX places, all NULL. */
    vb_status (*start)(const struct call *call, vb_work **works);
    enum extent in, out;
    enum role root;
    bool reduces;
    bool has_in_place; /* or else the in-place columns time the other form again */
    bool is_uneven;
    bool needs_power_of_two; /* of ranks */
    bool omits_own_block;    /* from its algbw */
    /* busbw over algbw: the share of the size that one rank's link carries. */
    double (*bus_factor)(int ranks);
};

/* By enum collective, and then these. */
enum { SWEPT_SENDRECV = COLLECTIVE_COUNT, SWEPT_ALLTOALLV, SWEPT_HYPERCUBE, SWEPT_COUNT };
extern const struct swept_operation swept_operations[SWEPT_COUNT];

/* The blocks in the larger buffer, whose bytes are a row's size. */
int swept_blocks(const struct swept_operation *operation, int ranks);
/* The elements of one block, for a size that the user asked for. */
size_t swept_count(const struct swept_operation *operation, size_t bytes, vb_dtype dtype,
                   int ranks);
/* These give 0 on a rank that has no such buffer. */
int swept_in_blocks(const struct swept_operation *operation, int rank, int ranks, int root);
int swept_out_blocks(const struct swept_operation *operation, int rank, int ranks, int root);
