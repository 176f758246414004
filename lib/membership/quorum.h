/* A proposer's connections to the members and the joiners during one ballot, and what each has last
 * said. proposer.c decides from these whether it has a quorum. */
#pragma once

#include "membership/membership.h"

struct participant {
    struct quorum *quorum;
    struct list node;
    Verbena__MemberInfo *info; /* a joiner's is a copy */
    int rank;                  /* -1 for a joiner */

    struct connection *connection;
    int64_t first_call, next_call;
    bool answers; /* on this connection */
    bool broke;   /* some call was refused, cut off or never answered */
    Verbena__Response__Status status;

    /* A member's vote, from itself or from a rank that has proof of its death. */
    uint32_t promised, accepted;
    bool gone, superseded;
};

struct quorum {
    struct membership *membership;
    const Verbena__Generation *generation;
    uint32_t ballot;
    Verbena__Generation *proposal; /* once it is made */

    struct participant *members; /* by rank */
    struct list everyone;        /* the members, and then the joiners */
    int64_t last_beat;

    bool saw_failure, saw_it_run; /* true if any acceptor said so */
    uint32_t rival;               /* a better ballot than this one, or 0 */
    Verbena__Generation *earlier; /* what was accepted under the best earlier ballot */
    uint32_t earlier_ballot;
};

vb_status quorum_open(struct quorum *quorum, struct membership *membership, uint32_t ballot);
void quorum_close(struct quorum *quorum);

/* Connects to the participants that are due for another try, including any new joiners at the
 * rendezvous server. Also sends heartbeats, and hangs up on those that are silent. */
vb_status quorum_keep_connected(struct quorum *quorum);
/* To all that are connected. */
void quorum_send(struct quorum *quorum, Verbena__PaxosMessage__KindCase kind, const void *body);
/* Whether all that was said to those who answer has left. */
bool quorum_flushed(const struct quorum *quorum);
