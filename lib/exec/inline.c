/* The inline executor has no threads: each poll runs the oldest task. So the engine sends what is
 * ready for its peers before each large task, and other threads can use the lock during it. */
#include <stdlib.h>

#include "base/heap.h"
#include "exec/executor.h"

/* A chunk on shared memory takes some 10 us. Queueing those would cost staged allreduces 5%. */
#define AT_ONCE_BYTES_MAX (256 * KIB)
/* After so much, one is queued all the same. Otherwise an operation that waits for no peer would
 * keep the lock to its end. */
#define UNQUEUED_BYTES_MAX (4 * MIB)

struct inline_executor {
    struct executor executor;
    struct lock *lock;
    struct list queue;
    size_t unqueued_bytes; /* since a task was last queued */
};

static struct inline_executor *as_inline(struct executor *executor)
{
    return container_of(executor, struct inline_executor, executor);
}

static void inline_submit(struct executor *executor, struct exec_task *task)
{
    struct inline_executor *self = as_inline(executor);
    self->unqueued_bytes += task->bytes;
    if (task->bytes <= AT_ONCE_BYTES_MAX && self->unqueued_bytes <= UNQUEUED_BYTES_MAX) {
        exec_perform(executor, task);
        exec_mark_done(executor, task);
    } else {
        self->unqueued_bytes = 0;
        list_append(&self->queue, &task->node);
    }
}

static bool inline_poll(struct executor *executor)
{
    struct inline_executor *self = as_inline(executor);
    struct exec_task *task = list_first(&self->queue, struct exec_task, node);
    if (!task)
        return false;
    list_remove(&task->node);
    lock_release(self->lock);
    exec_perform(executor, task);
    lock_acquire(self->lock);
    exec_mark_done(executor, task);
    return true;
}

/* Only the thread that drives the engine polls or drains, so no task is running now. */
static void inline_drain(struct executor *executor)
{
    list_init(&as_inline(executor)->queue);
    executor->unfinished = 0;
}

static void inline_destroy(struct executor *executor)
{
    free(as_inline(executor));
}

vb_status executor_create(const struct reduce_kernels *kernels, struct lock *lock,
                          struct executor **executor)
{
    static const struct executor_ops ops = {inline_submit, inline_poll, inline_drain,
                                            inline_destroy};
    struct inline_executor *made = heap_calloc(1, sizeof *made);
    if (!made)
        return VB_ERR_NOMEM;
    *made = (struct inline_executor){{&ops, kernels, EXEC_SMALL_BYTES, .depth = 1}, lock};
    list_init(&made->queue);
    *executor = &made->executor;
    return VB_OK;
}
