/* Deadlines, and finding out why an operation does not finish. */
#pragma once

#include "engine/work.h"

struct diagnosis {
    int64_t last_inquiry;
    bool unanswered;
    uint64_t finding_sequence; /* the call that `absentees` is about */
    char absentees[ERROR_TEXT_MAX];
    bool mismatched; /* with a message of `stranger`, a rank of the group */
    int stranger;
};

/* Sets the Work's deadline, and its first alarm. */
void diagnosis_start_clock(vb_work *work, int64_t now);
/* Asks the hub about a stall, or fails the generation at the deadline. */
void diagnosis_sound_alarm(vb_work *work, int64_t now);
/* The running collective has met a message of another call. */
void diagnosis_mismatch(vb_comm *comm, int peer);
void diagnosis_take_finding(vb_comm *comm, uint64_t sequence, const char *absentees);
