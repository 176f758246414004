/* An executor copies and reduces payloads. The engine decides what may run; the executor decides
 * who does it, and when.
 *
 * Tasks that run at the same time must be independent, since they may finish in any order. A task
 * and the memory that it names must stay in place until it is done. All calls need the engine's
 * lock. */
#pragma once

#include <string.h>

#include "base/list.h"
#include "base/lock.h"
#include "reduce/reduce.h"

/* A task that writes less than this takes about as long as handing it over would. */
#define EXEC_SMALL_BYTES (16 * KIB)

enum exec_kind { EXEC_COPY, EXEC_REDUCE };

struct exec_task {
    enum exec_kind kind;
    size_t bytes;              /* that it writes */
    struct reduction operands; /* a copy uses only `out`, `in[0]` and `stream` */
    bool timed;                /* measure `duration` */
    int64_t duration;          /* in nanoseconds, once it is done */
    bool done;
    struct list node; /* the executor's */
};

struct executor {
    const struct executor_ops *ops;
    const struct reduce_kernels *kernels;
    size_t small_bytes; /* a smaller task runs at once, on the thread that submits it */
    size_t depth;       /* how many tasks of one operation are worth having in flight */
    size_t unfinished;  /* tasks */
};

struct executor_ops {
    /* It may finish the task at once. */
    void (*submit)(struct executor *executor, struct exec_task *task);
    /* Marks finished tasks as done, and tells whether it may have. It may release
     * the lock meanwhile. */
    bool (*poll)(struct executor *executor);
    /* When it returns, no task touches memory any more. Those that had not run may be dropped. */
    void (*drain)(struct executor *executor);
    void (*destroy)(struct executor *executor);
};

/* The inline executor: the thread that polls runs the tasks, with the lock released. */
vb_status executor_create(const struct reduce_kernels *kernels, struct lock *lock,
                          struct executor **executor);

/* For executors: does a task's work on this thread, which needs no lock. */
void exec_perform(const struct executor *executor, struct exec_task *task);

static inline void exec_mark_done(struct executor *executor, struct exec_task *task)
{
    task->done = true;
    executor->unfinished--;
}

/* Whether the task is done already. */
static inline bool exec_submit(struct executor *executor, struct exec_task *task)
{
    task->done = task->bytes < executor->small_bytes;
    if (likely(task->done)) {
        exec_perform(executor, task);
    } else {
        executor->unfinished++;
        executor->ops->submit(executor, task);
    }
    return task->done;
}

static inline bool exec_submit_copy(struct executor *executor, struct exec_task *task, void *to,
                                    const void *from, size_t bytes)
{
    task->kind = EXEC_COPY;
    task->bytes = bytes;
    task->operands.out = to;
    task->operands.in[0] = from;
    task->operands.stream = task->timed = false;
    return exec_submit(executor, task);
}

static inline bool exec_poll(struct executor *executor)
{
    return unlikely(executor->unfinished) && executor->ops->poll(executor);
}

/* ---- With no task, for payloads that a protocol keeps below EXEC_SMALL_BYTES ---- */

/* With no bytes, the pointers may be NULL. */
static inline void exec_copy_small(void *to, const void *from, size_t bytes)
{
    if (bytes)
        memcpy(to, from, bytes);
}

static inline void exec_reduce_small(const struct executor *executor,
                                     const struct reduction *reduction)
{
    reduce_run(executor->kernels, reduction);
}
