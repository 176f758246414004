/* This process as a member of a job. Start here to read this folder.
 *
 * Each rank describes itself in a *member info*, and a *generation* is a numbered list of those:
 * the job's members, by rank. A generation comes about in one of two ways:
 *
 *   - Ranks wait at a rendezvous server, which forms the first generation out of them
 *     (membership_join). If they have only a store or an allgather, the owner carries the same
 *     messages through that, and gives the outcome to membership_learn.
 *   - After a failure, or to take in joiners, the members choose the next generation by one round
 *     of Paxos (membership_reform). Every member is an acceptor, and any may be the proposer.
 *
 * The owner then takes these steps, all in one hold of the lock: control_close, membership_adopt,
 * control_join, membership_open_generation. It prepares its data plane with the lock released, and
 * calls control_ready. The generation *runs* once all ranks have, until all leave or one fails.
 * "Who may go on" in docs/elastic.md has the rules, on one page.
 *
 * This folder and control/ are state machines. Nothing in them blocks, reads a clock or makes a
 * system call. They take messages, timers and the owner's calls, and act only through these:
 *
 *     base/loop.h                          the time, and timers
 *     base/connection.h, base/listener.h   messages
 *     worker.h                             looking up names, and etcd
 *     liveness.h, liveness_poll.h          liveness pages, by which neighbours prove a death
 *
 * tests/simulator links the same objects to its own version of those, and runs whole jobs.
 *
 * The control lock guards all of this, and every function here needs it.
 * The owner runs the loop on the control thread, which holds the liveness page. */
#pragma once

#include "control/control.h"
#include "membership/acceptor.h"
#include "membership/control_listener.h"
#include "membership/failure_detector.h"
#include "membership/liveness_poll.h"
#include "membership/proposer.h"
#include "membership/registry.h"

/* The wait for a generation, from membership_join or membership_reform on. */
struct change {
    vb_status outcome; /* VB_PENDING while it lasts. An error is final, and `problem` says why. */
    char problem[ERROR_TEXT_MAX];
    bool after_failure, leaving;
    int64_t deadline; /* NEVER until something is missing that may never come */
};

struct membership {
    /* Set by the owner, before membership_init. */
    const struct settings *settings;
    uint64_t id;       /* of this member; random */
    struct loop *loop; /* the control thread's */
    struct roster *roster;
    struct control *control;
    void (*concluded)(void *owner); /* the change has an outcome */
    void (*status_asked)(void *owner, struct connection *connection); /* for status_requests.h */
    void *owner;

    /* Set by the owner, under the lock: ranks leave to finalize, and not to change the members. */
    bool finalizing;

    Verbena__MemberInfo *info; /* NULL until membership_introduce */
    struct rendezvous_addresses addresses;
    /* The latest generation that it knows of; NULL while it waits for its first. Once that is
     * adopted, the roster owns it. */
    Verbena__Generation *latest;
    struct change change;
    struct proposer proposer;
    struct failure_detector detector;
    struct control_listener listener;
    struct acceptor acceptor;
    struct rendezvous_client *rendezvous; /* from membership_join on */
    struct registry registry;             /* with etcd */

    struct liveness_poll liveness_poll;
    struct timer beat_timer, review_timer;
    bool initialized;
};

/* Opens the liveness page, and starts the heartbeat timer. The settings must be loaded and the loop
 * open. The control thread starts after this. */
vb_status membership_init(struct membership *membership);
/* After the control thread and the worker have ended, and just before the loop closes. Safe after
 * a failed membership_init, and without one. */
void membership_close(struct membership *membership);

/* Takes over this rank's member info, even on failure. It sets the roster's `store_host`. Unless
 * the info names a problem, it opens the control listener, and adds its port there. */
vb_status membership_introduce(struct membership *membership,
                               const struct rendezvous_addresses *addresses,
                               Verbena__MemberInfo *info);

/* These two begin a change, unless they can give its outcome at once. */

/* Waits at the rendezvous server until this rank is taken in. */
void membership_join(struct membership *membership, struct worker *worker);
/* With the generation over: takes part in choosing the next. VB_ERR_EVICTED means that it was
 * chosen without this rank, which is what a rank that is leaving wants. */
void membership_reform(struct membership *membership, bool after_failure, bool leaving);
/* Whether a rank whose generation failed with that error, before it ran, should re-form. */
bool membership_may_retry(const struct membership *membership, vb_status status);
/* Copies a generation that has been decided, if it is news and concerns this rank. */
void membership_learn(struct membership *membership, const Verbena__Generation *generation);

/* Puts the latest generation in the roster, and frees the roster's last. The control
 * connection must be closed. VB_ERR_EVICTED means that the job has gone on without this rank. */
vb_status membership_adopt(struct membership *membership);
/* Right after control_join: lets in the ranks that called early, and watches the new neighbours. */
void membership_open_generation(struct membership *membership);

/* After a failure in vb_init: whether ranks may yet call this one, and need to hear why. */
bool membership_expects_latecomers(const struct membership *membership);
/* The first joiner that waits, if there is room for it; or NULL. */
Verbena__MemberInfo *membership_next_joiner(const struct membership *membership);
/* Tells the launcher and the rendezvous server. For FATE_STOPPED, the last error is the reason. */
void membership_end(struct membership *membership, enum member_fate fate);
/* Whether its generation has ended with an error, and its program is not re-forming. */
bool membership_has_failed(const struct membership *membership);

/* ---- For the acceptor and the proposer ---- */

Verbena__Response__Status membership_status(const struct membership *membership);
/* Has the loop take whatever steps have become possible, once the present event is over. */
void membership_review_soon(struct membership *membership);
/* Ends the change, if one is under way, with the last error. */
void membership_give_up(struct membership *membership, vb_status status);
/* For a change that lacks what the last error says. The first call starts the deadline. */
vb_status membership_check_deadline(struct membership *membership, int64_t now);
/* Words the last error, and gives VB_ERR_ABORTED, which no other end of a vb_reform has. */
vb_status membership_fail_for_restarts(const struct membership *membership);
