/* Fortran's collectives and MPI_Alloc_mem, as calls of C's. */
#include "fortran.h"

typedef const MPI_Fint *integer;

SUBROUTINE(barrier, integer comm)
{
    give_code(error, MPI_Barrier(PMPI_Comm_f2c(*comm)));
}

SUBROUTINE(ibarrier, integer comm, MPI_Fint *request)
{
    MPI_Request made = MPI_REQUEST_NULL;
    int code = MPI_Ibarrier(PMPI_Comm_f2c(*comm), &made);
    give_request(request, made, error, code);
}

SUBROUTINE(alloc_mem, const MPI_Aint *size, integer info, void *baseptr)
{
    give_code(error, MPI_Alloc_mem(*size, PMPI_Info_f2c(*info), baseptr));
}

#ifdef OPEN_MPI
EXPORT_AS(fortran_alloc_mem, mpi_alloc_mem_cptr_);

SUBROUTINE(free_mem, void *base)
{
    give_code(error, MPI_Free_mem(base));
}

/* Fortran passes the addresses of these variables for MPI_IN_PLACE and MPI_BOTTOM. An Open MPI that
 * was built without Fortran lacks them. */
extern __attribute__((weak, visibility("default"))) MPI_Fint mpi_fortran_in_place_,
    mpi_fortran_bottom_;

static void *buffer(void *address)
{
    return address == &mpi_fortran_in_place_ ? MPI_IN_PLACE
           : address == &mpi_fortran_bottom_ ? MPI_BOTTOM
                                             : address;
}

/* An argument that MPI ignores may hold any number, which gives a null pointer here. */
static MPI_Datatype type(integer handle)
{
    return PMPI_Type_f2c(*handle) ?: MPI_DATATYPE_NULL;
}

static MPI_Op operation(integer handle)
{
    return PMPI_Op_f2c(*handle) ?: MPI_OP_NULL;
}

/* Defines the blocking and the non-blocking form. Each list is without the communicator. */
#define COLLECTIVE(Name, name, parameters, arguments)                                              \
    SUBROUTINE(name, LIST parameters, integer comm)                                                \
    {                                                                                              \
        give_code(error, MPI_##Name(LIST arguments, PMPI_Comm_f2c(*comm)));                        \
    }                                                                                              \
    SUBROUTINE(i##name, LIST parameters, integer comm, MPI_Fint *request)                          \
    {                                                                                              \
        MPI_Request made = MPI_REQUEST_NULL;                                                       \
        int code = MPI_I##name(LIST arguments, PMPI_Comm_f2c(*comm), &made);                       \
        give_request(request, made, error, code);                                                  \
    }

// clang-format off
COLLECTIVE(Bcast, bcast,
    (void *data, integer count, integer datatype, integer root),
    (buffer(data), *count, type(datatype), *root))
COLLECTIVE(Reduce, reduce,
    (void *in, void *out, integer count, integer datatype, integer op, integer root),
    (buffer(in), buffer(out), *count, type(datatype), operation(op), *root))
COLLECTIVE(Allreduce, allreduce,
    (void *in, void *out, integer count, integer datatype, integer op),
    (buffer(in), buffer(out), *count, type(datatype), operation(op)))
COLLECTIVE(Reduce_scatter_block, reduce_scatter_block,
    (void *in, void *out, integer count, integer datatype, integer op),
    (buffer(in), buffer(out), *count, type(datatype), operation(op)))
COLLECTIVE(Reduce_scatter, reduce_scatter,
    (void *in, void *out, integer counts, integer datatype, integer op),
    (buffer(in), buffer(out), counts, type(datatype), operation(op)))
COLLECTIVE(Gather, gather,
    (void *in, integer in_count, integer in_type,
     void *out, integer out_count, integer out_type, integer root),
    (buffer(in), *in_count, type(in_type), buffer(out), *out_count, type(out_type), *root))
COLLECTIVE(Scatter, scatter,
    (void *in, integer in_count, integer in_type,
     void *out, integer out_count, integer out_type, integer root),
    (buffer(in), *in_count, type(in_type), buffer(out), *out_count, type(out_type), *root))
COLLECTIVE(Allgather, allgather,
    (void *in, integer in_count, integer in_type, void *out, integer out_count, integer out_type),
    (buffer(in), *in_count, type(in_type), buffer(out), *out_count, type(out_type)))
COLLECTIVE(Alltoall, alltoall,
    (void *in, integer in_count, integer in_type, void *out, integer out_count, integer out_type),
    (buffer(in), *in_count, type(in_type), buffer(out), *out_count, type(out_type)))
COLLECTIVE(Allgatherv, allgatherv,
    (void *in, integer in_count, integer in_type,
     void *out, integer counts, integer places, integer out_type),
    (buffer(in), *in_count, type(in_type), buffer(out), counts, places, type(out_type)))
COLLECTIVE(Gatherv, gatherv,
    (void *in, integer in_count, integer in_type,
     void *out, integer counts, integer places, integer out_type, integer root),
    (buffer(in), *in_count, type(in_type), buffer(out), counts, places, type(out_type), *root))
COLLECTIVE(Scatterv, scatterv,
    (void *in, integer counts, integer places, integer in_type,
     void *out, integer out_count, integer out_type, integer root),
    (buffer(in), counts, places, type(in_type), buffer(out), *out_count, type(out_type), *root))
COLLECTIVE(Alltoallv, alltoallv,
    (void *in, integer in_counts, integer in_places, integer in_type,
     void *out, integer out_counts, integer out_places, integer out_type),
    (buffer(in), in_counts, in_places, type(in_type),
     buffer(out), out_counts, out_places, type(out_type)))
// clang-format on
#endif
