/* A proposer's connections to the members and the joiners during one ballot, and what each has last
 * said. proposer.c decides from these whether it has a quorum. */
#pragma once

#include "base/connection.h"
#include "proto/membership.pb-c.h"

struct membership;

/* What the calls to a participant have shown. A failure stands until the next call ends. */
enum reach {
    REACH_UNKNOWN, /* the first call is under way, or the first since it answered */
    REACH_ANSWERS, /* on the present connection */
    REACH_NO_PATH, /* the latest call failed with no word from its host, or it fell silent */
    REACH_REFUSED, /* the latest call closed without an answer, which the network may have done */
    REACH_EXITED,  /* so did the call before that. Unlike `gone`, this is no proof. */
};

struct participant {
    struct quorum *quorum;
    struct list node;
    Verbena__MemberInfo *info;  /* a joiner's is a copy */
    int rank;                   /* -1 for a joiner */
    Verbena__MemberInfo listed; /* `info`, as the proposal has it */

    struct connection *connection;
    int64_t first_call, next_call;
    enum reach reach;
    bool was_told;  /* of the decision, on this connection */
    bool has_heard; /* a joiner has confirmed that */
    int resets;     /* calls that were reset since its last answer */
    Verbena__Response__Status status;
    int64_t status_since;

    /* A member's vote, from itself or from a rank that has proof of its death. */
    uint32_t promised, accepted;
    bool gone, superseded;
};

static inline bool participant_answers(const struct participant *participant)
{
    return participant->reach == REACH_ANSWERS;
}

struct quorum {
    struct membership *membership;
    Verbena__Generation *generation; /* whose successor is to be chosen */
    int rank;                        /* the proposer's */
    uint32_t ballot;
    Verbena__Generation *proposal; /* once it is made */
    bool is_chosen;                /* it is, without the proposer, which has yet to pass that on */
    bool announces;

    struct participant *members; /* by rank */
    struct list everyone;        /* the members, and then the joiners */

    bool saw_failure, excused, ran; /* true if any acceptor said so */
    bool was_cut_off; /* it lacked a quorum after all patience, or with members out of reach */
    uint32_t rival;   /* a better ballot than this one, or 0 */
    Verbena__Generation *earlier; /* what was accepted under the best earlier ballot */
    uint32_t earlier_ballot;
};

/* For the membership's latest generation. */
vb_status quorum_open(struct membership *membership, uint32_t ballot, struct quorum **quorum);
/* Sets the pointer to NULL; does nothing if it is. */
void quorum_close(struct quorum **quorum);

/* Connects to the participants that are due for another try, including any new joiners at the
 * rendezvous server. */
vb_status quorum_keep_connected(struct quorum *quorum);
/* Calls those that do not answer afresh, as if for the first time. */
void quorum_call_again(struct quorum *quorum);
/* Sends heartbeats, and hangs up on those that are silent. NULL does nothing. */
void quorum_beat(struct quorum *quorum);
/* To all that are connected. */
void quorum_send(struct quorum *quorum, Verbena__PaxosMessage__KindCase kind, const void *body);
/* Once on each connection that answers: that the proposal has been chosen. */
void quorum_tell_decision(struct participant *participant);
/* Tells of the membership's latest generation: its newcomers, and all that answer. Each hangs up
 * once it has read that, and is told again if its connection is reset instead. */
void quorum_announce(struct quorum *quorum);
