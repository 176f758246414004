/* An executor copies and reduces payloads. The engine decides what may run; the executor decides
 * who does it, and when.
 *
 * Tasks that run at the same time must be independent, since they may finish in any order. A task
 * and the memory that it names must stay in place until it is done. All calls need the engine's
 * lock.
 *
 * There is one for the CPU and, once the rank uses device memory, one for the GPU. Submit every
 * task to the first, which passes on those that touch device memory. */
#pragma once

#include <sched.h>
#include <string.h>

#include "base/clock.h"
#include "base/list.h"
#include "base/lock.h"
#include "mem/memory_kind.h"
#include "reduce/reduce.h"

/* A task that writes less than this takes about as long as handing it over would. */
#define EXEC_SMALL_BYTES (16 * KIB)
/* Enough to bridge the gap between two chunks. After a call, the application wants its cores. */
#define EXEC_WORKER_SPIN_MAX (50 * MICROSECOND)

/* A call is other slow work for the payload's sake, such as pinning. It runs with no lock. */
enum exec_kind { EXEC_COPY, EXEC_REDUCE, EXEC_CALL };

/* See gpu_executor.c. */
struct gpu_task {
    uint8_t stage;
    struct gpu_event *event;
    char *bounce;
};

struct exec_task {
    enum exec_kind kind;
    size_t bytes;              /* that it writes */
    struct reduction operands; /* a copy uses only `out`, `in[0]` and `stream` */
    enum memory_kind out_memory, in_memory[REDUCE_INPUTS_MAX];
    bool chained; /* it counts as done once it is sure to finish before the next task that has the
                     same kinds of memory */
    bool timed;   /* measure `duration` */
    int64_t duration; /* in ticks of the cycle counter, once it is done */
    bool done;
    void (*call)(struct exec_task *task);

    /* The executor's. */
    struct list node;
    struct gpu_task gpu;
};

/* The threads that may copy and reduce. What it points to outlasts the executor. */
struct exec_threads {
    int count; /* with the one that polls; at most THREADS_MAX */
    /* If this is set, workers use only cores that are spare: they get no new task while it is 0,
     * or for a while after one of them has lost its core. */
    const int *callers;
    int64_t spin;          /* how long an idle worker spins before it sleeps */
    const cpu_set_t *cpus; /* where workers run; or NULL */
    size_t cpus_bytes;
};

struct executor {
    const struct executor_ops *ops;
    const struct reduce_kernels *kernels;
    size_t small_bytes;   /* a smaller task runs at once, on the thread that submits it */
    size_t depth;         /* how many tasks of one operation are worth having in flight */
    size_t unfinished;    /* tasks */
    struct executor *gpu; /* in the CPU's; NULL until there is one */
    struct exec_threads threads;
};

struct executor_ops {
    /* It may finish the task at once. */
    void (*submit)(struct executor *executor, struct exec_task *task);
    /* Marks finished tasks as done, and tells whether it may have. It may release
     * the lock meanwhile. */
    bool (*poll)(struct executor *executor);
    /* When it returns, no task touches memory any more. Those that had not run may be dropped. It
     * releases the lock while it waits for a call. */
    void (*drain)(struct executor *executor);
    void (*destroy)(struct executor *executor);
    /* Only while it has no task. NULL if it has no threads. */
    void (*set_threads)(struct executor *executor, struct exec_threads threads);
};

/* The CPU's executor. It starts with one thread: the one that polls. */
vb_status executor_create(const struct reduce_kernels *kernels, struct lock *lock,
                          struct executor **executor);

/* For executors: does a task's work on this thread, which needs no lock. */
void exec_perform(const struct executor *executor, struct exec_task *task);

static inline void exec_mark_done(struct executor *executor, struct exec_task *task)
{
    task->done = true;
    executor->unfinished--;
}

static inline void exec_set_output(struct exec_task *task, struct memory_ref output)
{
    task->operands.out = output.at;
    task->out_memory = output.kind;
}

static inline void exec_set_input(struct exec_task *task, int index, struct memory_ref input)
{
    task->operands.in[index] = input.at;
    task->in_memory[index] = input.kind;
}

static inline int exec_input_count(const struct exec_task *task)
{
    return task->kind == EXEC_REDUCE ? task->operands.inputs : 1;
}

static inline bool exec_touches(const struct exec_task *task, enum memory_kind kind)
{
    return task->out_memory == kind || memchr(task->in_memory, kind, exec_input_count(task));
}

/* Whether the task is done already. */
static inline bool exec_submit(struct executor *executor, struct exec_task *task)
{
    if (unlikely(executor->gpu) && exec_touches(task, MEMORY_DEVICE))
        executor = executor->gpu;
    task->done = task->bytes < executor->small_bytes;
    if (likely(task->done)) {
        exec_perform(executor, task);
    } else {
        executor->unfinished++;
        executor->ops->submit(executor, task);
    }
    return task->done;
}

/* It never runs at once. */
static inline void exec_submit_call(struct executor *executor, struct exec_task *task)
{
    task->done = false;
    executor->unfinished++;
    executor->ops->submit(executor, task);
}

static inline void exec_describe_copy(struct exec_task *task, struct memory_ref to,
                                      struct memory_ref from, size_t bytes)
{
    task->kind = EXEC_COPY;
    task->bytes = bytes;
    exec_set_output(task, to);
    exec_set_input(task, 0, from);
    task->operands.stream = task->timed = task->chained = false;
}

static inline bool exec_submit_copy(struct executor *executor, struct exec_task *task,
                                    struct memory_ref to, struct memory_ref from, size_t bytes)
{
    exec_describe_copy(task, to, from, bytes);
    return exec_submit(executor, task);
}

/* Nothing wakes a sleeping thread when the GPU finishes a task, so it must poll now and then. */
static inline bool exec_waits_for_gpu(const struct executor *executor)
{
    return executor->gpu && executor->gpu->unfinished;
}

static inline bool exec_poll(struct executor *executor)
{
    bool moved = unlikely(exec_waits_for_gpu(executor)) && executor->gpu->ops->poll(executor->gpu);
    return (unlikely(executor->unfinished) && executor->ops->poll(executor)) | moved;
}

static inline void exec_drain(struct executor *executor)
{
    for (; executor; executor = executor->gpu)
        executor->ops->drain(executor);
}

static inline void exec_set_threads(struct executor *executor, struct exec_threads threads)
{
    if (executor->ops->set_threads)
        executor->ops->set_threads(executor, threads);
}

/* It may be NULL. */
static inline void exec_destroy(struct executor *executor)
{
    if (executor && executor->gpu)
        executor->gpu->ops->destroy(executor->gpu);
    if (executor)
        executor->ops->destroy(executor);
}

/* ---- With no task, for payloads that a protocol or the fast path keeps short ---- */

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
