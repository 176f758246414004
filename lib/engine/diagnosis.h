/* Finds out why a group's collective does not finish.
 *
 * A rank cannot tell alone whether a peer is late or has made another call. So when a collective
 * stalls, meets a message of another call or nears its deadline, the rank opens an inquiry: the
 * coordinator compares the members' call histories. It then ends the generation with the two calls
 * that differ, or answers with a finding that says who has not arrived. */
#pragma once

#include "engine/work.h"

struct diagnosis {
    struct engine *engine;
    struct group *group;
    /* The rank of the group with which the running collective has its next message, or -1. */
    int (*awaited_peer)(const void *runner);
    const void *runner;

    int64_t last_inquiry;
    bool unanswered;
    uint64_t finding_sequence; /* the call that `absentees` is about */
    char absentees[ERROR_TEXT_MAX];
    bool mismatched; /* with a message of `mismatched_peer`, a rank of the group */
    int mismatched_peer;
};

/* The diagnosis is zeroed. */
void diagnosis_init(struct diagnosis *diagnosis, struct engine *engine, struct group *group,
                    int (*awaited_peer)(const void *runner), const void *runner);
/* The alarm of a collective's Work, whose context is the diagnosis. */
void diagnosis_on_alarm(struct timer *alarm, int64_t now);
/* The running collective has met a message of another call. */
void diagnosis_mismatch(struct diagnosis *diagnosis, int peer);
void diagnosis_take_finding(struct diagnosis *diagnosis, uint64_t sequence, const char *absentees);
