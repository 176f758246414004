/* Fusion: small asynchronous allreduces that wait in a row run as one.
 *
 * Ranks queue them at different moments, so they vote. Each proposes how many it has, and the least
 * wins. A clock decides only when a rank votes, never what the batch is, and no rank is asked for
 * an operation that it has not made. */
#pragma once

#include "engine/work.h"

struct fusion {
    size_t queued; /* fusible Work that has not ended */
    size_t full;   /* 1 while callers must wait for room */
    bool holding;  /* for more operations to come */
    int64_t hold_until;

    enum { FUSION_IDLE, FUSION_VOTING, FUSION_RUNNING } state;
    int32_t batch; /* this rank's proposal, and then the outcome */
    struct operation operation;
    void **ins, **outs;
    size_t *counts;
};

vb_status fusion_create(vb_comm *comm);
void fusion_free(struct fusion *fusion);

/* For an asynchronous operation: makes it CALL_FUSIBLE if it may be fused. */
void fusion_mark(const vb_comm *comm, struct operation *operation);
/* Counts fusible Work in or out, by 1 or -1. */
void fusion_count(vb_comm *comm, int change);
/* Whether a group that holds a batch open should look again, now that this has been queued. */
bool fusion_should_close(const vb_comm *comm, const struct operation *operation);
/* In place of collective_advance, while the group's first Work is fusible. */
bool fusion_advance(vb_comm *comm);
