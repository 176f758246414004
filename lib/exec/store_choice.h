/* Chooses how to write memory that a rank on this host reads next.
 *
 * Between cores that share a cache, ordinary stores are the fastest. Between cores that do not,
 * each such store must first take the line back from the peer, which read it last, and streaming
 * stores are over twice as fast. A virtual machine hides which is the case, and may change it, so
 * both ways are timed. */
#pragma once

#include "exec/executor.h"

/* For tasks of one kind. Zero it to start. */
struct store_choice {
    uint64_t ticks_per_kb[2]; /* of ordinary and of streaming stores; 0 until tried */
    unsigned tasks;
};

/* Call it before submitting the task, which has its `kind` and `bytes`. */
void store_choice_apply(struct store_choice *choice, struct exec_task *task);
/* Call it once the task is done. */
void store_choice_learn(struct store_choice *choice, const struct exec_task *task);
