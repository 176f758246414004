/* A task's work on the CPU, which all executors of host memory share. */
#include "exec/executor.h"
#include "stats/ticks.h"

void exec_perform(const struct executor *executor, struct exec_task *task)
{
    const struct reduction *operands = &task->operands;
    uint64_t start = unlikely(task->timed) ? ticks_now() : 0;
    if (task->kind == EXEC_REDUCE)
        reduce_run(executor->kernels, operands);
    else if (unlikely(task->kind == EXEC_CALL))
        task->call(task);
    else if (operands->stream)
        reduce_stream_copy(executor->kernels, operands->out, operands->in[0], task->bytes);
    else if (task->bytes)
        memmove(operands->out, operands->in[0], task->bytes); /* a rank may send to itself */
    if (unlikely(task->timed))
        task->duration = (int64_t)(ticks_now() - start);
}
