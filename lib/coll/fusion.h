/* Fusion: small asynchronous allreduces that wait in a row run as one.
 *
 * Ranks queue them at different moments. So the ranks first compare how many calls each has queued,
 * and fuse the smallest of those counts. A clock decides only when a rank offers its count, never
 * what the batch is, and no rank is asked for an operation that it has not made. */
#pragma once

#include "coll/planner.h"
#include "coll/runner.h"

struct fusion {
    struct planner *planner;
    struct runner *runner;

    size_t queued; /* fusible Work that has not ended */
    size_t full;   /* 1 while callers must wait for room */
    bool holding;  /* for more operations to come, until the timer is due */
    struct timer hold_timer;

    enum { FUSION_IDLE, FUSION_AGREEING, FUSION_RUNNING } state;
    int32_t batch; /* this rank's count, and then the smallest of all ranks' */
    struct operation operation;
    void **ins, **outs; /* NULL if fusion is off */
    size_t *counts;
};

vb_status fusion_init(struct fusion *fusion, struct planner *planner, struct runner *runner);
void fusion_free(struct fusion *fusion);

/* For an asynchronous operation: makes it CALL_FUSIBLE if it may be fused. */
void fusion_mark(const struct fusion *fusion, struct operation *operation);
/* For each asynchronous collective that is queued. Whether it ends the wait for more. */
bool fusion_note_queued(struct fusion *fusion, const struct operation *operation);
/* Runs the group's collectives while the first is fusible. Whether anything happened. */
bool fusion_advance(struct fusion *fusion);
/* The engine has ended all Work. */
void fusion_abandon(struct fusion *fusion);
