/* MPI's collectives, constructors and destructors, under their names in C. */
#include "collectives.h"
#include "communicators.h"

/* Defines the blocking and the non-blocking form. Each list is without the communicator. */
#define COLLECTIVE(Name, name, suffix, parameters, arguments, arguments_to_carry)                  \
    int MPI_##Name##suffix(LIST parameters, MPI_Comm comm)                                         \
    {                                                                                              \
        int code = carry_##name(LIST arguments_to_carry, comm, NULL);                              \
        return code != PASS_ON ? code : PMPI_##Name##suffix(LIST arguments, comm);                 \
    }                                                                                              \
    int MPI_I##name##suffix(LIST parameters, MPI_Comm comm, MPI_Request *request)                  \
    {                                                                                              \
        int code = request ? carry_##name(LIST arguments_to_carry, comm, request) : PASS_ON;       \
        return code != PASS_ON ? code : PMPI_I##name##suffix(LIST arguments, comm, request);       \
    }

#define EVEN(Name, name, suffix, parameters, arguments)                                            \
    COLLECTIVE(Name, name, suffix, parameters, arguments, arguments)

// clang-format off
/* The large-count forms differ from the others only in the types of counts and displacements. */
#define COLLECTIVES(suffix, Count, Place)                                                          \
    EVEN(Bcast, bcast, suffix,                                                                     \
         (void *buffer, Count count, MPI_Datatype type, int root),                                 \
         (buffer, count, type, root))                                                              \
    EVEN(Reduce, reduce, suffix,                                                                   \
         (const void *in, void *out, Count count, MPI_Datatype type, MPI_Op op, int root),         \
         (in, out, count, type, op, root))                                                         \
    EVEN(Allreduce, allreduce, suffix,                                                             \
         (const void *in, void *out, Count count, MPI_Datatype type, MPI_Op op),                   \
         (in, out, count, type, op))                                                               \
    EVEN(Reduce_scatter_block, reduce_scatter_block, suffix,                                       \
         (const void *in, void *out, Count count, MPI_Datatype type, MPI_Op op),                   \
         (in, out, count, type, op))                                                               \
    EVEN(Gather, gather, suffix,                                                                   \
         (const void *in, Count in_count, MPI_Datatype in_type,                                    \
          void *out, Count out_count, MPI_Datatype out_type, int root),                            \
         (in, in_count, in_type, out, out_count, out_type, root))                                  \
    EVEN(Scatter, scatter, suffix,                                                                 \
         (const void *in, Count in_count, MPI_Datatype in_type,                                    \
          void *out, Count out_count, MPI_Datatype out_type, int root),                            \
         (in, in_count, in_type, out, out_count, out_type, root))                                  \
    EVEN(Allgather, allgather, suffix,                                                             \
         (const void *in, Count in_count, MPI_Datatype in_type,                                    \
          void *out, Count out_count, MPI_Datatype out_type),                                      \
         (in, in_count, in_type, out, out_count, out_type))                                        \
    EVEN(Alltoall, alltoall, suffix,                                                               \
         (const void *in, Count in_count, MPI_Datatype in_type,                                    \
          void *out, Count out_count, MPI_Datatype out_type),                                      \
         (in, in_count, in_type, out, out_count, out_type))                                        \
    COLLECTIVE(Reduce_scatter, reduce_scatter, suffix,                                             \
         (const void *in, void *out, const Count counts[], MPI_Datatype type, MPI_Op op),          \
         (in, out, counts, type, op),                                                              \
         (in, out, INTEGERS(counts), type, op))                                                    \
    COLLECTIVE(Allgatherv, allgatherv, suffix,                                                     \
         (const void *in, Count in_count, MPI_Datatype in_type,                                    \
          void *out, const Count counts[], const Place places[], MPI_Datatype out_type),           \
         (in, in_count, in_type, out, counts, places, out_type),                                   \
         (in, in_count, in_type, out, INTEGERS(counts), INTEGERS(places), out_type))               \
    COLLECTIVE(Gatherv, gatherv, suffix,                                                           \
         (const void *in, Count in_count, MPI_Datatype in_type,                                    \
          void *out, const Count counts[], const Place places[], MPI_Datatype out_type, int root), \
         (in, in_count, in_type, out, counts, places, out_type, root),                             \
         (in, in_count, in_type, out, INTEGERS(counts), INTEGERS(places), out_type, root))         \
    COLLECTIVE(Scatterv, scatterv, suffix,                                                         \
         (const void *in, const Count counts[], const Place places[], MPI_Datatype in_type,        \
          void *out, Count out_count, MPI_Datatype out_type, int root),                            \
         (in, counts, places, in_type, out, out_count, out_type, root),                            \
         (in, INTEGERS(counts), INTEGERS(places), in_type, out, out_count, out_type, root))        \
    COLLECTIVE(Alltoallv, alltoallv, suffix,                                                       \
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

int MPI_Barrier(MPI_Comm comm)
{
    int code = carry_barrier(comm, NULL);
    return code != PASS_ON ? code : PMPI_Barrier(comm);
}

int MPI_Ibarrier(MPI_Comm comm, MPI_Request *request)
{
    int code = request ? carry_barrier(comm, request) : PASS_ON;
    return code != PASS_ON ? code : PMPI_Ibarrier(comm, request);
}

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
