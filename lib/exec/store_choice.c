#include "exec/store_choice.h"

#define TIMED_BYTES_MIN (16 * KIB)
/* The way that is losing gets a trial now and then. Streaming needs fewer, since its time does not
 * depend on where the peer runs. */
#define TASKS_PER_ORDINARY_TRIAL 64
#define TASKS_PER_STREAMING_TRIAL 256
/* The first tasks write fresh pages, so their times say nothing. From here on, each power of two is
 * a trial too. */
#define FIRST_TRIAL 32
/* Streaming must win clearly, since the peer then reads from memory and not from a cache. The
 * stores are a smaller part of a reduction's time than of a copy's. */
#define COPY_MARGIN_PERCENT 150
#define REDUCE_MARGIN_PERCENT 120

static bool next_streams(struct store_choice *choice, enum exec_kind kind)
{
    uint64_t margin = kind == EXEC_COPY ? COPY_MARGIN_PERCENT : REDUCE_MARGIN_PERCENT;
    uint64_t ordinary = choice->ticks_per_kb[false], streaming = choice->ticks_per_kb[true];
    bool wins = streaming && 100 * ordinary > margin * streaming;
    unsigned period = wins ? TASKS_PER_ORDINARY_TRIAL : TASKS_PER_STREAMING_TRIAL;
    unsigned tasks = ++choice->tasks;
    bool is_trial = tasks % period == 0 || (tasks >= FIRST_TRIAL && (tasks & (tasks - 1)) == 0);
    return wins != is_trial;
}

void store_choice_apply(struct store_choice *choice, struct exec_task *task)
{
    task->timed = task->bytes >= TIMED_BYTES_MIN;
    task->operands.stream = task->timed && next_streams(choice, task->kind);
}

/* One slow task may only have been interrupted, so an estimate rises by steps. */
void store_choice_learn(struct store_choice *choice, const struct exec_task *task)
{
    if (!task->timed)
        return;
    uint64_t seen = task->duration * 1000 / task->bytes;
    uint64_t *known = &choice->ticks_per_kb[task->operands.stream];
    *known = MAX(*known ? MIN(seen, *known + *known / 4 + 1) : seen, 1);
}
