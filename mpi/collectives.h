/* Each of these takes MPI's arguments, with a NULL request for the blocking form. It carries the
 * call and gives MPI's code, or does nothing and gives PASS_ON or TRY_AGAIN. */
#pragma once

#include "buffer.h"

#define PASS_ON (-1)
/* Verbena has refused the call, perhaps for its device memory. The peers cannot know, so the same
 * call must follow at once, and will copy that memory through the host. */
#define TRY_AGAIN (-2)

int carry_barrier(MPI_Comm comm, MPI_Request *request);
int carry_bcast(void *buffer, MPI_Count count, MPI_Datatype type, int root, MPI_Comm comm,
                MPI_Request *request);

int carry_reduce(const void *in, void *out, MPI_Count count, MPI_Datatype type, MPI_Op op, int root,
                 MPI_Comm comm, MPI_Request *request);
int carry_allreduce(const void *in, void *out, MPI_Count count, MPI_Datatype type, MPI_Op op,
                    MPI_Comm comm, MPI_Request *request);
int carry_reduce_scatter_block(const void *in, void *out, MPI_Count count, MPI_Datatype type,
                               MPI_Op op, MPI_Comm comm, MPI_Request *request);
int carry_reduce_scatter(const void *in, void *out, struct integers counts, MPI_Datatype type,
                         MPI_Op op, MPI_Comm comm, MPI_Request *request);

int carry_gather(const void *in, MPI_Count in_count, MPI_Datatype in_type, void *out,
                 MPI_Count out_count, MPI_Datatype out_type, int root, MPI_Comm comm,
                 MPI_Request *request);
int carry_scatter(const void *in, MPI_Count in_count, MPI_Datatype in_type, void *out,
                  MPI_Count out_count, MPI_Datatype out_type, int root, MPI_Comm comm,
                  MPI_Request *request);
int carry_allgather(const void *in, MPI_Count in_count, MPI_Datatype in_type, void *out,
                    MPI_Count out_count, MPI_Datatype out_type, MPI_Comm comm,
                    MPI_Request *request);
int carry_alltoall(const void *in, MPI_Count in_count, MPI_Datatype in_type, void *out,
                   MPI_Count out_count, MPI_Datatype out_type, MPI_Comm comm, MPI_Request *request);

int carry_allgatherv(const void *in, MPI_Count in_count, MPI_Datatype in_type, void *out,
                     struct integers out_counts, struct integers out_places, MPI_Datatype out_type,
                     MPI_Comm comm, MPI_Request *request);
int carry_gatherv(const void *in, MPI_Count in_count, MPI_Datatype in_type, void *out,
                  struct integers out_counts, struct integers out_places, MPI_Datatype out_type,
                  int root, MPI_Comm comm, MPI_Request *request);
int carry_scatterv(const void *in, struct integers in_counts, struct integers in_places,
                   MPI_Datatype in_type, void *out, MPI_Count out_count, MPI_Datatype out_type,
                   int root, MPI_Comm comm, MPI_Request *request);
int carry_alltoallv(const void *in, struct integers in_counts, struct integers in_places,
                    MPI_Datatype in_type, void *out, struct integers out_counts,
                    struct integers out_places, MPI_Datatype out_type, MPI_Comm comm,
                    MPI_Request *request);
