/* A case that breaks one of MPI's rules of progress hangs. */
#include <stdlib.h>
#include <unistd.h>

#include "rules.h"

static void mpi_advances_while_a_rank_waits_here(void)
{
    for (int blocks = 0; blocks < 2; blocks++) {
        MPI_Request heard = MPI_REQUEST_NULL, barrier = MPI_REQUEST_NULL;
        if (rank == 0)
            MPI_Irecv(NULL, 0, MPI_INT, 1, 0, WORLD, &heard);
        if (rank == 1) {
            usleep(50000);
            tell(0);
        }
        blocks ? MPI_Barrier(WORLD) : MPI_Ibarrier(WORLD, &barrier);
        MPI_Wait(&barrier, MPI_STATUS_IGNORE);
        MPI_Wait(&heard, MPI_STATUS_IGNORE);
    }
}

/* MPI_MAXLOC is always passed on, and its later rounds start only when MPI is polled. */
static void mpis_collective_advances_while_a_rank_waits_here(void)
{
    for (int waiter = 0; waiter < size; waiter++) {
        MPI_Request request;
        int best[] = {rank, rank};
        MPI_Iallreduce(MPI_IN_PLACE, best, 1, MPI_2INT, MPI_MAXLOC, WORLD, &request);
        if (rank == waiter)
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(best[1] == size - 1);
    }
}

/* Calls on one rank never wait, like those whose peers are all on time. */
static void mpi_advances_between_quick_calls(void)
{
    static int arrived;
    MPI_Request request = MPI_REQUEST_NULL;
    if (rank == 1) {
        hear(0);
        usleep(20000);
        MPI_Send(&size, 1, MPI_INT, 0, 1, WORLD);
    } else if (rank == 0) {
        MPI_Irecv(&arrived, 1, MPI_INT, 1, 1, WORLD, &request);
        tell(1);
        while (!*(volatile int *)&arrived)
            MPI_Barrier(MPI_COMM_SELF);
    }
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* MPICH advances a collective write only in a wait or a test for that very request. */
static void waitall_advances_a_file(void)
{
    char name[] = "/tmp/verbena-rules-XXXXXX";
    CHECK(rank != 0 || close(mkstemp(name)) == 0);
    MPI_Bcast(name, sizeof name, MPI_CHAR, 0, WORLD);
    MPI_File file;
    MPI_Datatype column;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    CHECK(MPI_File_open(WORLD, name, MPI_MODE_WRONLY, MPI_INFO_NULL, &file) == MPI_SUCCESS);
    MPI_Type_vector(4, 1, size, MPI_INT, &column);
    MPI_Type_commit(&column);
    MPI_File_set_view(file, rank * (MPI_Offset)sizeof(int), MPI_INT, column, "native",
                      MPI_INFO_NULL);
    MPI_File_iwrite_all(file, many, 4, MPI_INT, &requests[1]);
    if (rank != 0)
        MPI_Wait(&requests[1], MPI_STATUS_IGNORE);
    MPI_Ibarrier(WORLD, &requests[0]);
    MPI_Waitall(2, requests, statuses);
    MPI_File_close(&file);
    MPI_Type_free(&column);
    CHECK(rank != 0 || unlink(name) == 0);
}

static void a_collective_advances_while_a_rank_waits_in_mpi(void)
{
    MPI_Request request;
    fill_many();
    MPI_Iallreduce(MPI_IN_PLACE, many, MANY, MPI_INT, MPI_SUM, WORLD, &request);
    if (rank == 0)
        hear(1);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (rank == 1)
        tell(0);
    CHECK(many[MANY - 1] == (MANY - 1) * size);
}

/* Rank 1 starts only after rank 0 has, and takes the communicators in the other order. They have
 * the same members, and are freed before the calls end. */
static void first_use_waits_for_nobody(void)
{
    MPI_Comm comms[4];
    MPI_Request requests[4];
    MPI_Status statuses[4];
    int values[4];
    MPI_Comm_dup(WORLD, &comms[0]);
    MPI_Comm_dup(WORLD, &comms[1]);
    MPI_Comm_split(WORLD, 0, 0, &comms[2]);
    MPI_Comm_split(WORLD, 0, 0, &comms[3]);
    if (rank == 1)
        hear(0);
    for (int turn = 0; turn < 4; turn++) {
        int i = rank == 1 ? 3 - turn : turn;
        values[i] = 1 << 4 * i;
        MPI_Iallreduce(MPI_IN_PLACE, &values[i], 1, MPI_INT, MPI_SUM, comms[i], &requests[i]);
    }
    if (rank == 0)
        tell(1);
    for (int i = 0; i < 4; i++)
        MPI_Comm_free(&comms[i]);
    MPI_Waitall(4, requests, statuses);
    for (int i = 0; i < 4; i++)
        CHECK(values[i] == size << 4 * i && requests[i] == MPI_REQUEST_NULL);
}

/* MPI_Waitany must return MPI's request, though ours comes first and cannot end yet. */
static void waitany_takes_what_ends_first(void)
{
    MPI_Request requests[2];
    int index;
    if (rank == 1) {
        tell(0);
        hear(0);
    }
    MPI_Ibarrier(WORLD, &requests[0]);
    if (rank == 0) {
        MPI_Irecv(NULL, 0, MPI_INT, 1, 0, WORLD, &requests[1]);
        MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
        CHECK(index == 1);
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
        int class;
        MPI_Error_class(MPI_Request_free(&requests[0]), &class);
        CHECK(class == MPI_ERR_REQUEST && requests[0] != MPI_REQUEST_NULL);
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
        tell(1);
    }
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
}

void check_progress(void)
{
    mpi_advances_while_a_rank_waits_here();
    mpis_collective_advances_while_a_rank_waits_here();
    mpi_advances_between_quick_calls();
    waitall_advances_a_file();
    a_collective_advances_while_a_rank_waits_in_mpi();
    first_use_waits_for_nobody();
    waitany_takes_what_ends_first();
}

/* With the table, which carries this allreduce and passes the barrier on. */
void check_barrier(void)
{
    for (int waiter = 0; waiter < size; waiter++) {
        MPI_Request request;
        fill_many();
        MPI_Iallreduce(MPI_IN_PLACE, many, MANY, MPI_INT, MPI_SUM, WORLD, &request);
        if (rank == waiter)
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(many[MANY - 1] == (MANY - 1) * size);
    }
}

/* Rank 1 starts its calls only after rank 0 has started all of its own. */
void check_queue(void)
{
    enum { CALLS = 16 };
    MPI_Request requests[CALLS];
    MPI_Status statuses[CALLS];
    fill_many();
    if (rank == 1)
        hear(0);
    for (int i = 0; i < CALLS; i++)
        MPI_Iallreduce(MPI_IN_PLACE, &many[i], 1, MPI_INT, MPI_SUM, WORLD, &requests[i]);
    if (rank == 0)
        tell(1);
    MPI_Waitall(CALLS, requests, statuses);
    CHECK(many[CALLS - 1] == (CALLS - 1) * size);
}
