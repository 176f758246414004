/* The MPI layer defines MPI's collectives. It carries a call on Verbena's public API, or passes it
 * on to the real MPI under its PMPI name.
 *
 *     c_binding.c, fortran_*.c   the names that a program calls
 *     collectives.c              decides on a call, and starts it
 *     policy.c                   the sizes at which Verbena wins
 *     datatypes.c, staging.c     what a datatype's bytes are, and copies of those that lie apart
 *     device.c                   copies of device memory that Verbena refuses
 *     requests.c                 non-blocking calls, among MPI's own requests
 *     communicators.c            a subgroup for each communicator
 *     layer.c                    starting, falling back and stopping
 *
 * Only the program's threads call MPI, so the layer needs no higher thread level than they do. */
#pragma once

/* What the layer defines of these is all that it exports. */
#pragma GCC visibility push(default)
#include <mpi.h>
#pragma GCC visibility pop

#include <stdbool.h>
#include <verbena.h>

#define HAS_LARGE_COUNTS (MPI_VERSION >= 4)
#define HAS_GET_STATUS_OF_MANY (MPI_VERSION * 10 + MPI_SUBVERSION >= 41)

/* A small collective takes a few hundred instructions in all. */
#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline))
/* Lets a macro take a list, in parentheses, as one argument. */
#define LIST(...) __VA_ARGS__

/* It changes only inside MPI_Init and MPI_Finalize. */
extern struct layer {
    vb_comm *world; /* NULL unless the layer is running */
    /* These two are the same on all ranks. */
    bool carries_all, counts_calls;
} layer;

/* Before MPI starts: ends the process if it has another kind of MPI than the layer was built for.
 */
void layer_check_mpi(void);
/* Once MPI has started. Collective. */
void layer_start(void);
/* Lets MPI's pending sends, receives and windows advance. It is a vb_poll_fn. */
void layer_advance_mpi(void *unused);
