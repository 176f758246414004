/* This process as a member of a job. Start here to read this folder.
 *
 * Each rank describes itself in a *member info*, and a *generation* is a numbered list of those:
 * the job's members, by rank. A generation comes about in one of three ways:
 *
 *   - In a job of a fixed size, the ranks swap member infos through a store (membership_gather).
 *   - In an elastic job, ranks wait at a rendezvous server, which forms the first generation out of
 *     them (membership_join).
 *   - After a failure, or to take in joiners, the members choose the next generation by one round
 *     of Paxos (membership_reform). Every member is an acceptor, and any may be the proposer.
 *
 * In each case the acceptor learns the generation. The owner then takes these steps, all in one
 * hold of the lock: control_close, membership_adopt, control_join, membership_open_generation. It
 * prepares its data plane with the lock released, and calls control_ready. The generation lasts
 * until all ranks leave or one fails.
 *
 * Other processes reach a member at its control listener. A liveness page in shared memory lets the
 * failure detectors of its neighbours, the members on the same host, prove that it has died. With
 * etcd, the registry there settles which generation is the job's.
 *
 * The control lock guards all of this, and every function here but membership_note_wait needs it.
 * Those that wait, or that call a store or etcd, release it meanwhile. The owner must not hold it
 * for the calls of bootstrap/ that block: rendezvous_open, rendezvous_close and locate_rank.
 *
 * The owner also runs the control thread:
 *
 *     liveness_hold(membership->detector.own);
 *     lock_acquire(lock);
 *     while (!stopping)
 *         loop_run(loop, NEVER, lock);
 *     lock_release(lock);
 *     liveness_release(membership->detector.own);
 */
#pragma once

#include "control/control.h"
#include "membership/acceptor.h"
#include "membership/control_listener.h"
#include "membership/failure_detector.h"
#include "membership/liveness_poll.h"
#include "membership/status_requests.h"

struct membership {
    /* Set by the owner, before membership_init. */
    const struct settings *settings;
    struct lock *lock;      /* the control lock */
    struct signal *changed; /* what this folder's waits sleep on */
    struct loop *loop;      /* the control thread's */
    struct roster *roster;
    struct control *control;
    /* `verbena status` has asked. It runs on the control thread, under the lock, and must not
     * block. The owner calls membership_report, now or later. */
    void (*wants_activities)(void *owner);
    void *owner;

    /* Set by the owner, under the lock: ranks leave to finalize, and not to change the members. */
    bool finalizing;

    uint64_t id;               /* of this member; random, from membership_init */
    Verbena__MemberInfo *info; /* NULL until membership_introduce */
    struct failure_detector detector;
    struct control_listener listener;
    struct acceptor acceptor;
    struct status_requests status_requests;
    struct rendezvous_client *rendezvous; /* in an elastic job */

    struct liveness_poll liveness_poll;
    struct timer beat_timer;  /* for the acceptor's connections */
    struct timer lease_timer; /* when this member's lease in etcd may have run out */
    bool initialized;
};

/* Chooses the member's id, opens its liveness page, and starts the heartbeat timer. The settings
 * must be loaded and the loop open. The control thread starts after this. */
vb_status membership_init(struct membership *membership);
/* After the control thread has ended, and before the loop closes. Safe after a failed
 * membership_init, and without one. */
void membership_close(struct membership *membership);

/* Opens the control listener, sets the roster's `store_host`, and completes this rank's member
 * info. The draft has what the data plane offers: ring key, transports, fabric and link port, or
 * else a problem. */
vb_status membership_introduce(struct membership *membership,
                               const struct rendezvous_addresses *addresses,
                               Verbena__MemberInfo draft);

/* These three wait until there is a new generation, which they leave with the acceptor. */

/* In a job of a fixed size: swaps member infos with all ranks. */
vb_status membership_gather(struct membership *membership, struct rendezvous *rendezvous);
/* In an elastic job: waits at the rendezvous server until this rank is taken in. */
vb_status membership_join(struct membership *membership,
                          const struct rendezvous_addresses *addresses);
/* With the generation over: takes part in choosing the next. VB_ERR_EVICTED means that it was
 * chosen without this rank, which is what a rank that is leaving wants. */
vb_status membership_reform(struct membership *membership, bool after_failure, bool leaving);

/* Puts the acceptor's latest generation in the roster, and frees the roster's last. The control
 * connection must be closed. VB_ERR_EVICTED means that the job has gone on without this rank. */
vb_status membership_adopt(struct membership *membership);
/* Right after control_join: lets in the ranks that called early, and watches the new neighbours. */
void membership_open_generation(struct membership *membership);

/* Words the last error, and gives VB_ERR_ABORTED, which no other end of a vb_reform has. */
vb_status membership_fail_for_restarts(const struct membership *membership);
/* The first joiner that waits, if there is room for it; or NULL. */
Verbena__MemberInfo *membership_next_joiner(const struct membership *membership);
/* Tells the launcher and the rendezvous server. For FATE_STOPPED, the last error is the reason. */
void membership_end(struct membership *membership, enum member_fate fate);

/* Answers all of `verbena status` that wait, if any still do: after 500 ms they get an answer
 * without the activities. Nothing is kept of the arguments. */
void membership_report(struct membership *membership, Verbena__Activity **activities, size_t count);

/* Without the lock, from any thread: a wait for other ranks has turned out to last, or such a wait
 * has ended. The calls come in pairs, which may overlap. While any wait lasts, the control thread
 * checks regularly whether a neighbour has died. */
void membership_note_wait(struct membership *membership, bool begins);
