/* The Paxos proposer, which leads the vote on the next generation. proposer.c has the procedure. */
#pragma once

#include "membership/membership.h"

/* How often a rank in vb_reform looks at its deadlines. */
#define REFORM_LOOK_INTERVAL (20 * MILLISECOND)

/* The present round of one vb_reform, and the times that carry over from round to round. */
struct round {
    int64_t start, last_look;
    int64_t deadline; /* NEVER until only a quorum or the minimum is missing */
    unsigned number;  /* the highest that this rank has used or seen */
};

/* Whether this process was stopped since the last call. If so, the deadlines move by that time,
 * since the other ranks were not to blame for it. */
bool round_was_paused(struct round *round, const struct settings *settings);

/* Leads one round. VB_OK means either that the acceptor has learnt the next generation, or that
 * another round is needed, which a rival proposer may lead. */
vb_status proposer_run_round(struct membership *membership, struct round *round);
