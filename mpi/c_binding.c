/* MPI's collectives, constructors and destructors, under their names in C. */
#include "collectives.h"
#include "communicators.h"
#include "policy.h"

/* MPI's shortest calls take some 50 ns, so most calls that the policy passes on go at once, with no
 * stack frame and no look at the communicator. These tests never pass on what carry_* would carry.
 * So it does no harm that one rank decides here, and another with a derived datatype there. */

INLINE bool loses_always(enum collective kind, bool is_nonblocking)
{
    return policy_losses[kind][is_nonblocking] == UINT64_MAX;
}

INLINE bool loses_at(enum collective kind, bool is_nonblocking, MPI_Count count, MPI_Datatype type)
{
    size_t size = datatype_known_size(type);
    return size && policy_passes_on(kind, is_nonblocking, count * size);
}

#define ANY_SIZE(...) loses_always(__VA_ARGS__)
#define ONE_SIZE(...) loses_at(__VA_ARGS__, count, type)
#define SENT_SIZE(...) (in != MPI_IN_PLACE && loses_at(__VA_ARGS__, in_count, in_type))
#define RECEIVED_SIZE(...) (out != MPI_IN_PLACE && loses_at(__VA_ARGS__, out_count, out_type))

#define DEFINE(Name, parameters, arguments, loses, carry, attributes)                              \
    OUT_OF_LINE attributes static int decide_##Name parameters                                     \
    {                                                                                              \
        int code;                                                                                  \
        do                                                                                         \
            code = carry;                                                                          \
        while (__builtin_expect(code == TRY_AGAIN, false));                                        \
        return code != PASS_ON ? code : PMPI_##Name arguments;                                     \
    }                                                                                              \
    int MPI_##Name parameters                                                                      \
    {                                                                                              \
        return (loses) && !layer.counts_calls ? PMPI_##Name arguments : decide_##Name arguments;   \
    }

/* Only a blocking call with a small count is short enough to gain from its own copy of carry_*. */
#define FLAT __attribute__((flatten))
#define FLAT_c

/* Defines the blocking and the non-blocking form. Each list is without the communicator. */
#define COLLECTIVE(KIND, Name, name, suffix, LOSES, parameters, arguments, arguments_to_carry)     \
    DEFINE(Name##suffix, (LIST parameters, MPI_Comm comm), (LIST arguments, comm),                 \
           LOSES(KIND, false), carry_##name(LIST arguments_to_carry, comm, NULL), FLAT##suffix)    \
    DEFINE(I##name##suffix, (LIST parameters, MPI_Comm comm, MPI_Request * request),               \
           (LIST arguments, comm, request), LOSES(KIND, true),                                     \
           request ? carry_##name(LIST arguments_to_carry, comm, request) : PASS_ON, )

#define EVEN(KIND, Name, name, suffix, LOSES, parameters, arguments)                               \
    COLLECTIVE(KIND, Name, name, suffix, LOSES, parameters, arguments, arguments)

// clang-format off
/* The large-count forms differ from the others only in the types of counts and displacements. */
#define COLLECTIVES(suffix, Count, Place)                                                          \
    EVEN(BCAST, Bcast, bcast, suffix, ONE_SIZE,                                                    \
         (void *buffer, Count count, MPI_Datatype type, int root),                                 \
         (buffer, count, type, root))                                                              \
    EVEN(REDUCE, Reduce, reduce, suffix, ONE_SIZE,                                                 \
         (const void *in, void *out, Count count, MPI_Datatype type, MPI_Op op, int root),         \
         (in, out, count, type, op, root))                                                         \
    EVEN(ALLREDUCE, Allreduce, allreduce, suffix, ONE_SIZE,                                        \
         (const void *in, void *out, Count count, MPI_Datatype type, MPI_Op op),                   \
         (in, out, count, type, op))                                                               \
    EVEN(REDUCE_SCATTER_BLOCK, Reduce_scatter_block, reduce_scatter_block, suffix, ONE_SIZE,       \
         (const void *in, void *out, Count count, MPI_Datatype type, MPI_Op op),                   \
         (in, out, count, type, op))                                                               \
    EVEN(GATHER, Gather, gather, suffix, SENT_SIZE,                                                \
         (const void *in, Count in_count, MPI_Datatype in_type,                                    \
          void *out, Count out_count, MPI_Datatype out_type, int root),                            \
         (in, in_count, in_type, out, out_count, out_type, root))                                  \
    EVEN(SCATTER, Scatter, scatter, suffix, RECEIVED_SIZE,                                         \
         (const void *in, Count in_count, MPI_Datatype in_type,                                    \
          void *out, Count out_count, MPI_Datatype out_type, int root),                            \
         (in, in_count, in_type, out, out_count, out_type, root))                                  \
    EVEN(ALLGATHER, Allgather, allgather, suffix, SENT_SIZE,                                       \
         (const void *in, Count in_count, MPI_Datatype in_type,                                    \
          void *out, Count out_count, MPI_Datatype out_type),                                      \
         (in, in_count, in_type, out, out_count, out_type))                                        \
    EVEN(ALLTOALL, Alltoall, alltoall, suffix, SENT_SIZE,                                          \
         (const void *in, Count in_count, MPI_Datatype in_type,                                    \
          void *out, Count out_count, MPI_Datatype out_type),                                      \
         (in, in_count, in_type, out, out_count, out_type))                                        \
    COLLECTIVE(REDUCE_SCATTER, Reduce_scatter, reduce_scatter, suffix, ANY_SIZE,                   \
         (const void *in, void *out, const Count counts[], MPI_Datatype type, MPI_Op op),          \
         (in, out, counts, type, op),                                                              \
         (in, out, INTEGERS(counts), type, op))                                                    \
    COLLECTIVE(ALLGATHERV, Allgatherv, allgatherv, suffix, ANY_SIZE,                               \
         (const void *in, Count in_count, MPI_Datatype in_type,                                    \
          void *out, const Count counts[], const Place places[], MPI_Datatype out_type),           \
         (in, in_count, in_type, out, counts, places, out_type),                                   \
         (in, in_count, in_type, out, INTEGERS(counts), INTEGERS(places), out_type))               \
    COLLECTIVE(GATHERV, Gatherv, gatherv, suffix, ANY_SIZE,                                        \
         (const void *in, Count in_count, MPI_Datatype in_type,                                    \
          void *out, const Count counts[], const Place places[], MPI_Datatype out_type, int root), \
         (in, in_count, in_type, out, counts, places, out_type, root),                             \
         (in, in_count, in_type, out, INTEGERS(counts), INTEGERS(places), out_type, root))         \
    COLLECTIVE(SCATTERV, Scatterv, scatterv, suffix, ANY_SIZE,                                     \
         (const void *in, const Count counts[], const Place places[], MPI_Datatype in_type,        \
          void *out, Count out_count, MPI_Datatype out_type, int root),                            \
         (in, counts, places, in_type, out, out_count, out_type, root),                            \
         (in, INTEGERS(counts), INTEGERS(places), in_type, out, out_count, out_type, root))        \
    COLLECTIVE(ALLTOALLV, Alltoallv, alltoallv, suffix, ANY_SIZE,                                  \
         (const void *in, const Count in_counts[], const Place in_places[], MPI_Datatype in_type,  \
          void *out, const Count out_counts[], const Place out_places[], MPI_Datatype out_type),   \
         (in, in_counts, in_places, in_type, out, out_counts, out_places, out_type),               \
         (in, INTEGERS(in_counts), INTEGERS(in_places), in_type,                                   \
          out, INTEGERS(out_counts), INTEGERS(out_places), out_type))
// clang-format on

COLLECTIVES(, int, int)
#if HAS_LARGE_COUNTS
_Static_assert(sizeof(MPI_Aint) == sizeof(MPI_Count), "struct integers has only two widths");
COLLECTIVES(_c, MPI_Count, MPI_Aint)
#endif

DEFINE(Barrier, (MPI_Comm comm), (comm), loses_always(BARRIER, false), carry_barrier(comm, NULL),
       FLAT)
DEFINE(Ibarrier, (MPI_Comm comm, MPI_Request *request), (comm, request),
       loses_always(BARRIER, true), request ? carry_barrier(comm, request) : PASS_ON, )

/* The lists have what is between the parent and the new communicator. */
#define CONSTRUCTOR(Name, parameters, arguments)                                                   \
    int MPI_##Name(MPI_Comm parent, LIST parameters, MPI_Comm *made)                               \
    {                                                                                              \
        communicator_expect();                                                                     \
        return communicator_adopt(PMPI_##Name(parent, LIST arguments, made), parent, made);        \
    }

CONSTRUCTOR(Comm_split, (int color, int key), (color, key))
CONSTRUCTOR(Comm_split_type, (int type, int key, MPI_Info info), (type, key, info))
CONSTRUCTOR(Comm_create, (MPI_Group group), (group))
CONSTRUCTOR(Comm_create_group, (MPI_Group group, int tag), (group, tag))
CONSTRUCTOR(Intercomm_merge, (int high), (high))
CONSTRUCTOR(Cart_create, (int count, const int sizes[], const int periods[], int reorder),
            (count, sizes, periods, reorder))
CONSTRUCTOR(Cart_sub, (const int kept[]), (kept))
CONSTRUCTOR(Graph_create, (int count, const int index[], const int edges[], int reorder),
            (count, index, edges, reorder))
CONSTRUCTOR(Dist_graph_create,
            (int count, const int sources[], const int degrees[], const int targets[],
             const int weights[], MPI_Info info, int reorder),
            (count, sources, degrees, targets, weights, info, reorder))
CONSTRUCTOR(Dist_graph_create_adjacent,
            (int in_degree, const int sources[], const int source_weights[], int out_degree,
             const int targets[], const int target_weights[], MPI_Info info, int reorder),
            (in_degree, sources, source_weights, out_degree, targets, target_weights, info,
             reorder))

#define DESTRUCTOR(Name)                                                                           \
    int MPI_##Name(MPI_Comm *comm)                                                                 \
    {                                                                                              \
        communicator_disown(comm ? *comm : MPI_COMM_NULL);                                         \
        return PMPI_##Name(comm);                                                                  \
    }

DESTRUCTOR(Comm_free)
DESTRUCTOR(Comm_disconnect)
