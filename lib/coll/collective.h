/* A group's collectives: choosing an algorithm for each, and running them in order. */
#pragma once

#include "engine/work.h"
#include "sched/tuning.h"

/* What has been chosen so far: by collective, whether partial sums are wider than
 * elements, and the bits in the size. VB_ALGO_AUTO means not yet asked. */
struct choices {
    struct chooser chooser;
    uint8_t algo[COLLECTIVE_COUNT][2][SIZE_CLASSES];
};

/* Sets the part of the group's plan that never changes. */
void collective_init(vb_comm *comm);
/* Settles the call's algorithm and digest. */
void collective_resolve(vb_comm *comm, struct operation *operation);
/* Starts the group's run on a resolved operation. */
void collective_start(vb_comm *comm, const struct operation *operation);
/* Has the run keep the times of this Work, if it is recorded. It is the latest in the history. */
void collective_time(vb_comm *comm, vb_work *work);
bool collective_advance(vb_comm *comm);
