/* A group has two structs. The handle is the application's, and lasts until it is finalized. The
 * communicator does the work, and lasts for one generation at most. */
#pragma once

#include "base/fd.h"
#include "base/hash_table.h"
#include "coll/collectives.h"

struct vb_comm {
    struct session *session;
    struct engine *engine;
    /* Under the engine's lock. NULL once its generation is over. */
    struct communicator *communicator;
    /* These need no lock. They change only on the world's handle, in calls that no other call on
     * that handle may overlap. */
    int rank, size, local_rank, local_size;
    char name[GROUP_NAME_MAX]; /* under the engine's lock; for the next generation's group */
};

struct communicator {
    struct collectives collectives;
    struct layout layout;
    vb_comm *handle; /* NULL once it is finalized */
    struct list node;
    struct hash_node by_id;
    uint64_t splits; /* calls of vb_split */
    struct group group;
};

#define FINALIZED_GROUPS_KEPT 64

/* A group's last call, which was vb_finalize. */
struct finalized_group {
    uint64_t id, sequence, call_hash;
};

/* The communicators of the present generation. All functions need the engine's lock. */
struct communicators {
    /* Set by the owner. */
    struct engine *engine;
    const struct tuning *tuning;
    size_t cache_bytes; /* of the CPU */

    struct list all;
    struct hash_table by_id;
    struct hash_table subgroup_names;
    /* The latest, so that a peer which waits in one of them can be told why. */
    struct finalized_group finalized[FINALIZED_GROUPS_KEPT];
    size_t finalized_count;
};

static inline uint64_t world_id(const struct roster *roster)
{
    return hash_mix(roster->generation->job, roster->generation->number);
}

/* Gives the handle a communicator. The members are ranks of the job; NULL means all of them. */
vb_status communicator_create(struct communicators *communicators, vb_comm *handle, uint64_t id,
                              const int *members, int size);
/* The same for a group that its members make without talking to each other. Its name is a hash that
 * they share, and that they may use again once they have finalized it. */
vb_status communicator_create_named(struct communicators *communicators, vb_comm *handle,
                                    uint64_t name, const int *members, int size);
/* It has no handle and no Work left. */
void communicator_finalize(struct communicators *communicators, struct communicator *communicator);
struct communicator *communicator_find(struct communicators *communicators, uint64_t id);
/* Fills in the group's calls up to that one. False if this rank knows no such group. */
bool communicator_recall(struct communicators *communicators, uint64_t id, uint64_t sequence,
                         struct call_history *history);
/* At the end of a generation, with the transports halted. */
void communicator_destroy_all(struct communicators *communicators);

/* ---- Checks of a handle ---- */

/* Whether the application may use it. */
static inline vb_status handle_check(const vb_comm *comm)
{
    if (unlikely(!comm))
        return FAIL(VB_ERR_INVALID, "comm is NULL");
    if (unlikely(comm->engine->fork_depth != fd_fork_depth))
        return FAIL(VB_ERR_INVALID, "the group belongs to the process that forked this one");
    return VB_OK;
}

/* With the engine's lock held. */
static inline vb_status handle_check_current(const vb_comm *comm)
{
    return likely(comm->communicator)
               ? VB_OK
               : FAIL(VB_ERR_INVALID, "the group is of a generation that has ended; finalize it");
}

static inline vb_status handle_check_rank(const vb_comm *comm, const char *role, int rank)
{
    return likely(rank >= 0 && rank < comm->size)
               ? VB_OK
               : FAIL(VB_ERR_INVALID, "%s%d is not a rank of this group of %d", role, rank,
                      comm->size);
}
