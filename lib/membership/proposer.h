/* Leading a vote on the next generation; convener.c has the procedure. */
#pragma once

#include "membership/membership.h"

/* How often a rank in vb_reform looks at its deadlines. */
#define REFORM_LOOK_INTERVAL (20 * MILLISECOND)

/* What one vb_reform remembers from ballot to ballot. */
struct sitting {
    int64_t start, last_look;
    int64_t deadline; /* NEVER until only a quorum or the minimum is missing */
    unsigned round;   /* the best that it has seen */
};

/* Whether this process was stopped since the last call. That time counts against nobody. */
bool sitting_was_paused(struct sitting *sitting, const struct settings *settings);

/* Leads one ballot. VB_OK means that the voter has learnt the next generation, or that it takes
 * another ballot, perhaps a rival's. */
vb_status convene(struct membership *membership, struct sitting *sitting);
