/* A convener's connections to the members and the applicants, and what each has last said. */
#pragma once

#include "membership/membership.h"

struct attendee {
    struct attendance *attendance;
    struct list node;
    Verbena__MemberInfo *info; /* an applicant's is a copy */
    int rank;                  /* -1 for an applicant */

    struct connection *connection;
    int64_t first_call, next_call;
    bool answers; /* on this connection */
    bool broke;   /* some call was refused, cut off or never answered */
    Verbena__Response__Status status;

    /* A member's vote, from itself or from a witness of its death. */
    uint32_t promised, accepted;
    bool gone, superseded;
};

struct attendance {
    struct membership *membership;
    const Verbena__Generation *generation;
    uint32_t ballot;
    Verbena__Generation *proposal; /* once it is made */

    struct attendee *members; /* by rank */
    struct list everyone;     /* the members, and then the applicants */
    int64_t last_beat;

    bool saw_failure, saw_it_run; /* anyone */
    uint32_t rival;               /* a better ballot than this one, or 0 */
    Verbena__Generation *earlier; /* what was accepted under the best earlier ballot */
    uint32_t earlier_ballot;
};

vb_status attendance_open(struct attendance *attendance, struct membership *membership,
                          uint32_t ballot);
void attendance_close(struct attendance *attendance);

/* Calls those that are due, the lobby's new applicants among them, and sends heartbeats. */
vb_status attendance_tend(struct attendance *attendance);
/* To all that are connected. */
void attendance_tell(struct attendance *attendance, Verbena__PaxosMessage__KindCase kind,
                     const void *body);
/* Whether all that was said to those who answer has left. */
bool attendance_flushed(const struct attendance *attendance);
