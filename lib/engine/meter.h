/* Keeps the operations' part of the live metrics. All of it needs the engine's lock.
 *
 * Timing a small operation would add a tenth to its cost, so the histograms are a stratified
 * sample:
 *
 *     large, on a GPU, or an asynchronous collective    timed from its call
 *     small, and it turns out to wait                   timed from the moment that its clock starts
 *     small and quick                                   one in 256 is timed, for them all
 *
 * So no long wait is missed or multiplied, which is what finding a straggler depends on. */
#pragma once

#include "base/list.h"
#include "engine/operation.h"
#include "engine/timing.h"
#include "stats/metrics_page.h"

#define METER_LARGE_BYTES (256 * KIB)

struct meter {
    struct metrics_page *page;
    int fd;
    int countdown;                      /* calls until the next sample */
    uint64_t untimed[METERED_KINDS];    /* quick operations, for which the next sample stands */
    struct list pending[METERED_KINDS]; /* struct metered, oldest first */
    uint64_t draws;
    struct tick_scale scale;
};

/* A Work's part. */
struct metered {
    int64_t since; /* 0 while it counts as quick; then it is in no list */
    struct list node;
};

vb_status meter_open(struct meter *meter);
/* The member disappears from the metrics. The page stays, for Work that the application holds. */
void meter_withdraw(struct meter *meter);
void meter_close(struct meter *meter);

static inline enum metered_kind metered_kind_of(const struct operation *operation)
{
    return call_is_collective(&operation->call) ? METERED_COLLECTIVE : METERED_MESSAGE;
}

static inline bool meter_always_times(const struct operation *operation, bool is_asynchronous)
{
    size_t blocks = MAX(operation->in.blocks, operation->out.blocks);
    return operation->call.count * operation->element_size * blocks > METER_LARGE_BYTES ||
           operation_uses_gpu(operation) ||
           (is_asynchronous && call_is_collective(&operation->call));
}

/* For each call. If it gives true, time the operation, and call meter_plan_sample. */
static inline bool meter_wants_sample(struct meter *meter)
{
    return unlikely(--meter->countdown < 0);
}

/* Where ranks share a core, even a quick operation may sit through the others' turns. */
void meter_plan_sample(struct meter *meter, bool oversubscribed);

/* The operation is not a quick one. Only its first call counts. */
static inline void meter_note_pending(struct meter *meter, enum metered_kind kind,
                                      struct metered *metered, int64_t now)
{
    if (metered->since)
        return;
    metered->since = now;
    if (list_empty(&meter->pending[kind]))
        meter->page->operations[kind].pending_since = now;
    list_append(&meter->pending[kind], &metered->node);
}

/* A quick operation has succeeded. The timing is NULL unless it was timed. */
void meter_add_sample(struct meter *meter, enum metered_kind kind, const struct timing *timing);
static inline void meter_add_quick(struct meter *meter, enum metered_kind kind,
                                   const struct timing *timing)
{
    if (unlikely(timing))
        meter_add_sample(meter, kind, timing);
    else
        meter->untimed[kind]++;
}

/* Any other has ended. */
void meter_add(struct meter *meter, enum metered_kind kind, struct metered *metered,
               const struct timing *timing, vb_status status);
