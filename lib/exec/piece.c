#include "exec/piece.h"

/* A multiple of every element's size, and of the cache line's. */
#define PIECE_UNIT (4 * KIB)

size_t piece_bytes(size_t task_bytes, int threads)
{
    size_t share = round_up(divide_up(task_bytes, threads), PIECE_UNIT);
    return MIN(MAX(share, PIECE_BYTES_MIN), PIECE_BYTES_MAX);
}

static void cut_reduction(struct reduction *reduction, size_t offset, size_t bytes)
{
    size_t raw_size = vb_dtype_size(reduction->dtype);
    size_t partial_size = reduce_partial_size(reduction->dtype, reduction->op);
    size_t out_size = reduction->finish ? raw_size : partial_size, first = offset / out_size;
    reduction->count = bytes / out_size;
    for (int i = 0; i < reduction->inputs; i++)
        reduction->in[i] = (const char *)reduction->in[i] +
                           first * (reduction->partial_mask & 1U << i ? partial_size : raw_size);
}

/* As a rank's send to itself may. Its pieces would depend on each other. */
static bool copy_overlaps_itself(const struct exec_task *task)
{
    uintptr_t to = (uintptr_t)task->operands.out, from = (uintptr_t)task->operands.in[0];
    return task->kind == EXEC_COPY && MAX(to, from) - MIN(to, from) < task->bytes;
}

void piece_cut(const struct exec_task *task, size_t offset, int threads, struct exec_task *piece)
{
    piece->kind = task->kind;
    piece->timed = task->timed;
    piece->operands = task->operands;
    piece->bytes = copy_overlaps_itself(task)
                       ? task->bytes
                       : MIN(piece_bytes(task->bytes, threads), task->bytes - offset);
    piece->operands.out = (char *)task->operands.out + offset;
    if (task->kind == EXEC_REDUCE)
        cut_reduction(&piece->operands, offset, piece->bytes);
    else
        piece->operands.in[0] = (const char *)task->operands.in[0] + offset;
}
