/* Threads share a task by cutting it into pieces, each a range of its elements. Elements do not
 * depend on each other, so the bits are the same wherever the cuts are. */
#pragma once

#include "exec/executor.h"

/* Handing a piece to a core that shares no cache takes nearly a microsecond, so a task has only one
 * for each thread. A smaller piece would cost more than it saves, and a larger one would hold up
 * the polling thread. */
#define PIECE_BYTES_MIN (32 * KIB)
#define PIECE_BYTES_MAX (256 * KIB)

/* How much each piece of such a task writes; the last may write less. */
size_t piece_bytes(size_t task_bytes, int threads);
/* Describes, as a task of its own, the piece that starts at `offset` of the task's output. */
void piece_cut(const struct exec_task *task, size_t offset, int threads, struct exec_task *piece);
