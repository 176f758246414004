/* conda-forge has OSU's benchmarks only as programs for MPICH's ABI. This translates the calls that
 * the collective ones make with no options, so that they run on Open MPI. It costs a few
 * instructions a call, with and without the layer. The numbers are MPICH's handles. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static _Noreturn void refuse(const char *kind, int handle)
{
    fprintf(stderr, "osu_on_openmpi.c does not translate the %s %#x\n", kind, handle);
    exit(2);
}

static inline MPI_Comm comm(int handle)
{
    if (handle != 0x44000000)
        refuse("communicator", handle);
    return MPI_COMM_WORLD;
}

static inline MPI_Datatype type(int handle)
{
    switch (handle) {
    case 0x4c000101:
        return MPI_CHAR;
    case 0x4c000405:
        return MPI_INT;
    case 0x4c00040a:
        return MPI_FLOAT;
    case 0x4c00080b:
        return MPI_DOUBLE;
    default:
        refuse("datatype", handle);
    }
}

static inline MPI_Op op(int handle)
{
    switch (handle) {
    case 0x58000001:
        return MPI_MAX;
    case 0x58000002:
        return MPI_MIN;
    case 0x58000003:
        return MPI_SUM;
    default:
        refuse("operation", handle);
    }
}

static inline void *buffer(void *address)
{
    return address == (void *)-1 ? MPI_IN_PLACE : address;
}

#define TRANSLATE(Name, parameters, ...)                                                           \
    int XPI_##Name parameters;                                                                     \
    int XPI_##Name parameters                                                                      \
    {                                                                                              \
        return MPI_##Name(__VA_ARGS__);                                                            \
    }

TRANSLATE(Init, (int *argc, char ***argv), argc, argv)
TRANSLATE(Finalize, (void))
TRANSLATE(Comm_rank, (int world, int *rank), comm(world), rank)
TRANSLATE(Comm_size, (int world, int *size), comm(world), size)
TRANSLATE(Type_size, (int datatype, int *size), type(datatype), size)
TRANSLATE(Type_get_name, (int datatype, char *name, int *length), type(datatype), name, length)

/* OSU has one request at a time, and does not look at its status. */
static MPI_Request request;
TRANSLATE(Wait, (int *handle, void *status), &request, MPI_STATUS_IGNORE)
TRANSLATE(Barrier, (int world), comm(world))
TRANSLATE(Ibarrier, (int world, int *handle), comm(world), &request)

/* Both forms. The lists are without the communicator. */
#define LIST(...) __VA_ARGS__
#define COLLECTIVE(Name, name, parameters, ...)                                                    \
    TRANSLATE(Name, (LIST parameters, int world), __VA_ARGS__, comm(world))                        \
    TRANSLATE(I##name, (LIST parameters, int world, int *handle), __VA_ARGS__, comm(world),        \
              &request)

/* A buffer of even blocks, and one of uneven blocks: their parameters, and then their arguments. */
#define EVEN(side) void *(side), int side##_count, int side##_type
#define UNEVEN(side) void *(side), int *side##_counts, int *side##_places, int side##_type
#define AS_EVEN(side) buffer(side), side##_count, type(side##_type)
#define AS_UNEVEN(side) buffer(side), side##_counts, side##_places, type(side##_type)

COLLECTIVE(Bcast, bcast, (EVEN(data), int root), AS_EVEN(data), root)
COLLECTIVE(Reduce, reduce, (void *in, EVEN(out), int how, int root), buffer(in), AS_EVEN(out),
           op(how), root)
COLLECTIVE(Allreduce, allreduce, (void *in, EVEN(out), int how), buffer(in), AS_EVEN(out), op(how))
COLLECTIVE(Reduce_scatter_block, reduce_scatter_block, (void *in, EVEN(out), int how), buffer(in),
           AS_EVEN(out), op(how))
COLLECTIVE(Reduce_scatter, reduce_scatter,
           (void *in, void *out, int *counts, int datatype, int how), buffer(in), out, counts,
           type(datatype), op(how))
COLLECTIVE(Gather, gather, (EVEN(in), EVEN(out), int root), AS_EVEN(in), AS_EVEN(out), root)
COLLECTIVE(Scatter, scatter, (EVEN(in), EVEN(out), int root), AS_EVEN(in), AS_EVEN(out), root)
COLLECTIVE(Allgather, allgather, (EVEN(in), EVEN(out)), AS_EVEN(in), AS_EVEN(out))
COLLECTIVE(Alltoall, alltoall, (EVEN(in), EVEN(out)), AS_EVEN(in), AS_EVEN(out))
COLLECTIVE(Gatherv, gatherv, (EVEN(in), UNEVEN(out), int root), AS_EVEN(in), AS_UNEVEN(out), root)
COLLECTIVE(Scatterv, scatterv, (UNEVEN(in), EVEN(out), int root), AS_UNEVEN(in), AS_EVEN(out), root)
COLLECTIVE(Allgatherv, allgatherv, (EVEN(in), UNEVEN(out)), AS_EVEN(in), AS_UNEVEN(out))
COLLECTIVE(Alltoallv, alltoallv, (UNEVEN(in), UNEVEN(out)), AS_UNEVEN(in), AS_UNEVEN(out))

double XPI_Wtime(void);
double XPI_Wtime(void)
{
    return MPI_Wtime();
}
