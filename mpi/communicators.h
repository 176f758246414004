/* A communicator's subgroup is made on first use. That use may be a non-blocking call, and ranks
 * may first use two communicators in different orders. So they need a tag for vb_subgroup that
 * they have agreed on before, when the communicator was made:
 *
 *     a duplicate        its parent's tag, mixed with the count of the parent's duplicates
 *     any other          from its rank 0, by a broadcast inside the constructor
 *
 * The tag is kept in an attribute. MPI copies that to a duplicate, and deletes it with the
 * communicator. One that has no attribute is left to MPI. */
#pragma once

#include <stdatomic.h>
#include <sys/queue.h>

#include "layer.h"

/* The arguments of Verbena's list forms. */
struct block_list {
    void **addresses;
    size_t *counts;
};

struct communicator {
    int rank, size;
    vb_comm *group; /* NULL until its first use */
    /* Room for one call. MPI lets only one thread at a time start a collective here. */
    struct block_list in, out;
    unsigned calls;
    bool is_retrying; /* the call that is being started: see TRY_AGAIN */

    uint64_t tag, duplicates;
    _Atomic MPI_Comm handle; /* for errors: from its first use, and MPI_COMM_WORLD once freed */
    atomic_int holders;      /* the attribute, and each request */
    LIST_ENTRY(communicator) node;
};

/* NULL unless the layer is running. */
extern struct communicator *world_communicator;

void communicators_start(void);
/* Finalizes all subgroups. */
void communicators_stop(void);

/* These two go around a constructor other than a duplication. `code` is the constructor's, and so
 * is the result unless this fails. */
void communicator_expect(void);
int communicator_adopt(int code, MPI_Comm parent, const MPI_Comm *made);

/* Before it is freed. The callbacks of its other attributes may still call collectives on it, and
 * MPI may delete ours before those on one rank, and after them on another. */
void communicator_disown(MPI_Comm comm);

struct communicator *communicator_look_up(MPI_Comm comm);
/* NULL if it is left to MPI. */
static inline struct communicator *communicator_find(MPI_Comm comm)
{
    return comm == MPI_COMM_WORLD ? world_communicator : communicator_look_up(comm);
}

/* Makes the subgroup, and waits for nobody. Gives MPI's code. */
int communicator_open(struct communicator *communicator, MPI_Comm comm);
void communicator_release(struct communicator *communicator);
