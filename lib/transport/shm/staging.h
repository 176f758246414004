/* Copies memory from outside the pool to where a peer can read it.
 *
 * Between cores that share a cache, ordinary stores are the fastest. Between cores that do not,
 * each such store must first take the line back from the peer, which read it last, and streaming
 * stores are over twice as fast. A virtual machine hides which is the case, and may change it, so
 * both ways are timed. */
#pragma once

#include "exec/executor.h"

/* For one peer. Zero it to start. */
struct staging {
    uint64_t ps_per_byte[2]; /* of ordinary and of streaming stores; 0 until tried */
    unsigned copies;
};

/* Submits the copy. Once the task is done, call staging_finish. */
void staging_start(struct staging *staging, struct executor *executor, struct exec_task *task,
                   void *to, const void *from, size_t bytes);
void staging_finish(struct staging *staging, const struct exec_task *task);

/* What those two use: the kind of store for the next copy, and what a copy cost. */
bool staging_streams(struct staging *staging);
void staging_learn(struct staging *staging, bool streamed, uint64_t ps_per_byte);
