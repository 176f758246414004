/* A group of ranks: the struct behind vb_comm. */
#pragma once

#include "base/fd.h"
#include "coll/collective.h"
#include "coll/fusion.h"
#include "coll/schedule_cache.h"
#include "engine/diagnosis.h"
#include "p2p/p2p.h"

/* A group has these channels to each member. */
enum lane { LANE_COLLECTIVES, LANE_LETTERS, LANE_FREIGHT, LANE_COUNT };

struct vb_comm {
    struct session *session;
    struct list node;
    int rank, size;          /* from here on, all is filled in anew for each generation */
    struct list collectives; /* in order; the first is running, or about to */
    size_t unfinished;       /* Work of any kind */
    struct list busy_node;
    struct channel **channels; /* by rank and lane; NULL until first use */
    struct mailbox mailbox;
    struct run run;
    struct schedule_cache schedules;
    struct choices choices;

    uint64_t id; /* the same on every member, and for no other group */
    uint64_t splits;
    int *members; /* rank -> rank in the job */
    int local_rank, local_size;
    struct layout layout;
    bool outdated;  /* its generation is over, and only the handle is left */
    bool finalized; /* it stays only until its last letters have left */

    struct fusion fusion;
    struct diagnosis diagnosis;
    struct history history;
};

/* With the lock held. A handle starts outdated. Filling gives it members of the present generation,
 * or with NULL all of them, and retiring takes them away again. */
vb_status group_create(struct session *session, vb_comm **comm);
vb_status group_fill(vb_comm *comm, uint64_t id, const int *members, int size);
void group_retire(vb_comm *comm);
void group_destroy(vb_comm *comm);

/* Whether the application may use the handle. */
static inline vb_status group_check(const vb_comm *comm)
{
    if (unlikely(!comm))
        return FAIL(VB_ERR_INVALID, "comm is NULL");
    if (unlikely(comm->session->fork_depth != fd_fork_depth))
        return FAIL(VB_ERR_INVALID, "the group belongs to the process that forked this one");
    return VB_OK;
}

/* With the lock held: whether it may start operations. */
static inline vb_status group_check_current(const vb_comm *comm)
{
    return likely(!comm->outdated)
               ? VB_OK
               : FAIL(VB_ERR_INVALID, "the group is of a generation that has ended; finalize it");
}

static inline vb_status group_check_rank(const vb_comm *comm, const char *role, int rank)
{
    return likely(rank >= 0 && rank < comm->size)
               ? VB_OK
               : FAIL(VB_ERR_INVALID, "%s%d is not a rank of this group of %d", role, rank,
                      comm->size);
}

/* The one that is running, or about to. There must be one. */
static inline vb_work *group_first_collective(const vb_comm *comm)
{
    return container_of(comm->collectives.next, vb_work, node);
}

struct channel *group_open_channel(vb_comm *comm, int rank, enum lane lane);

/* NULL while the link is being made, or after a fault. */
static inline struct channel *group_channel(vb_comm *comm, int rank, enum lane lane)
{
    struct channel *channel = comm->channels[rank * LANE_COUNT + lane];
    return likely(channel) ? channel : group_open_channel(comm, rank, lane);
}

/* For the step's message with that peer. Asking for the channel this early lets the links of a
 * whole round be made at once. */
static inline void message_prepare(struct message *message, vb_comm *comm, const struct step *step,
                                   const struct slice *peer)
{
    message->peer = peer->index;
    message->channel = group_channel(comm, peer->index, LANE_COLLECTIVES);
    message->request.buffer = NULL;
    message->request.bytes = run_slice_bytes(&comm->run, peer, step->count);
    message->request.call_hash = comm->history.call_hash + step->check;
    message->request.any_length = message->request.done = false;
}

/* Whether anything happened. A group with nothing left to do leaves the engine's list. */
static inline bool group_advance(vb_comm *comm)
{
    bool moved = !list_empty(&comm->collectives) && collective_advance(comm);
    if (unlikely(mail_busy(&comm->mailbox)))
        moved |= mail_advance(comm);
    if (list_empty(&comm->collectives) && !mail_busy(&comm->mailbox)) {
        list_remove(&comm->busy_node);
        if (unlikely(comm->finalized) && session_sound(comm->session))
            group_destroy(comm);
    }
    return moved;
}
