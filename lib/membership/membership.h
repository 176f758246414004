/* This process as a member of a job, from generation to generation. Start here to read this folder.
 *
 * Each rank has a *member info*, and a *generation* is a list of member infos. A generation comes
 * about by:
 *
 *     rendezvous   a job of a fixed size swaps member infos through a *store*
 *     founding     the *lobby* of an elastic job makes one of the *applicants* that wait there
 *     a vote       one member *convenes* the others, and any applicants, to choose the next
 *
 * Whichever it was, the *voter* learns it, and the member then adopts it into its *roster* and
 * opens a *control* connection to the *hub* on rank 0. That lasts until all leave or one fails.
 * Others reach a member at its *door*. Its *vitals* let a *witness* on its host prove its death,
 * and with etcd the *registry* there settles which generation is the job's.
 *
 * All of it runs under the session's lock. Calls that wait release that meanwhile. */
#pragma once

#include "control/control.h"
#include "membership/acceptor.h"
#include "membership/control_listener.h"
#include "membership/failure_detector.h"

/* While a death would hold something up, the neighbours' vitals are read this often. */
#define VIGIL_INTERVAL (20 * MILLISECOND)

struct membership {
    /* Set by the owner. */
    const struct settings *settings;
    struct lock *lock;
    struct signal *changed;
    struct loop *loop; /* the service thread's */
    struct roster *roster;
    struct control *control;
    void (*report)(struct membership *membership, struct connection *asker);

    Verbena__MemberInfo *info;
    union {
        struct failure_detector detector, witness; /* the engine uses the second name */
    };
    struct door door;
    struct acceptor acceptor;
    struct rendezvous_client *rendezvous; /* in an elastic job */
    int64_t last_beat;
};

/* Safe on a struct of which only the owner's part is set. The service thread has ended. */
void membership_close(struct membership *membership);

/* Waits in the lobby until this rank is in a generation. Like membership_reform, it leaves that
 * with the voter. */
vb_status membership_join(struct membership *membership,
                          const struct rendezvous_addresses *addresses);

/* With the generation over: takes part in choosing the next. VB_ERR_EVICTED means that it was
 * chosen without this rank, which is what one that is leaving wants. */
vb_status membership_reform(struct membership *membership, bool after_failure, bool leaving);

/* Puts the voter's latest generation in the roster. The control connection must be closed. If
 * this rank has been away meanwhile, that may be one without it. */
vb_status membership_adopt(struct membership *membership);
/* After control_join. */
void membership_open_generation(struct membership *membership);

/* Words the last error, and gives VB_ERR_ABORTED, which no other end of a vb_reform has. */
vb_status membership_fail_for_restarts(const struct membership *membership);
/* The first newcomer that waits, if there is room for it; or NULL. */
Verbena__MemberInfo *membership_next_joiner(const struct membership *membership);
/* Tells the launcher and the lobby. For FATE_STOPPED, the last error is the reason. */
void membership_end(struct membership *membership, enum member_fate fate);

/* Acts on the neighbours that have gone. */
void membership_keep_vigil(struct membership *membership);
/* For the service thread; gives the time to call it again. */
int64_t membership_tick(struct membership *membership, int64_t now);
