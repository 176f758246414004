/* A tool on MPI's profiling interface that comes before the layer, and so waits past it. */
#include <mpi.h>

int MPI_Wait(MPI_Request *request, MPI_Status *status)
{
    return PMPI_Wait(request, status);
}
