/* A Fortran binding that calls PMPI itself would go past the layer, so the layer defines those
 * subroutines too:
 *
 *                  mpif.h and `use mpi`     `use mpi_f08`
 *     Open MPI     all                      all
 *     MPICH        MPI_Init[_thread]        those without a buffer
 *
 * Where both are defined they take the same arguments, since a handle of mpi_f08 holds only the
 * integer. But mpi_f08 may leave the error's argument out, and then passes NULL. */
#pragma once

#include "layer.h"

_Static_assert(sizeof(MPI_Fint) == sizeof(int), "Fortran's arrays of counts are used as they are");

#define EXPORT_AS(function, symbol)                                                                \
    extern __typeof__(function) symbol __attribute__((alias(#function), visibility("default")))

#ifdef OPEN_MPI
#define EXPORT(name)                                                                               \
    EXPORT_AS(fortran_##name, mpi_##name##_);                                                      \
    EXPORT_AS(fortran_##name, mpi_##name##_f08_)
#else
#define EXPORT(name) EXPORT_AS(fortran_##name, mpi_##name##_f08_)
#endif

/* Begins the definition of a subroutine, whose last parameter is `error`. */
#define SUBROUTINE(name, ...)                                                                      \
    static void fortran_##name(__VA_ARGS__, MPI_Fint *error);                                      \
    EXPORT(name);                                                                                  \
    static void fortran_##name(__VA_ARGS__, MPI_Fint *error)

static inline void give_code(MPI_Fint *error, int code)
{
    if (error)
        *error = code;
}

static inline void give_request(MPI_Fint *request, MPI_Request made, MPI_Fint *error, int code)
{
    if (code == MPI_SUCCESS)
        *request = PMPI_Request_c2f(made);
    give_code(error, code);
}
