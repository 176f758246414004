/* usage: rules all|sum|barrier|queue|late|quit|large|device|other_devices|session */
#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rules.h"

int rank, size, many[MANY];

_Noreturn void fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: on rank %d, not so: %s\n", file, line, rank, condition);
    _exit(1);
}

void tell(int peer)
{
    MPI_Ssend(NULL, 0, MPI_INT, peer, 0, WORLD);
}

void hear(int peer)
{
    MPI_Recv(NULL, 0, MPI_INT, peer, 0, WORLD, MPI_STATUS_IGNORE);
}

void fill_many(void)
{
    for (int i = 0; i < MANY; i++)
        many[i] = i;
}

static void sum(void)
{
    int one = 1, total = 0;
    MPI_Allreduce(&one, &total, 1, MPI_INT, MPI_SUM, WORLD);
    CHECK(total == size);
    MPI_Request request;
    MPI_Ibarrier(WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void quit(void)
{
    if (rank == 1) {
        usleep(100000);
        exit(3);
    }
    sum();
}

static void late(void)
{
    if (rank == 1)
        pause();
    sum();
}

static void all(void)
{
    check_progress();
    check_threads();
    check_communicators();
    check_memory();
    check_datatypes();
    check_errors();
}

/* MPICH 5's own MPI_Init raises FE_INVALID. */
#if defined MPICH_NUMVERSION && MPICH_NUMVERSION >= 50000000
#define RAISED_WITHOUT_LAYER (FE_INEXACT | FE_INVALID)
#else
#define RAISED_WITHOUT_LAYER FE_INEXACT
#endif

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } cases[] = {{"all", all},
                 {"sum", sum},
                 {"barrier", check_barrier},
                 {"queue", check_queue},
                 {"late", late},
                 {"quit", quit},
                 {"large", check_large},
                 {"device", check_device},
                 {"other_devices", check_refused_memory},
                 {"session", check_session}};
    size_t chosen = 0;
    CHECK(argc == 2);
    while (strcmp(argv[1], cases[chosen].name) != 0)
        CHECK(++chosen < COUNT_OF(cases));
    if (strstr(argv[1], "device"))
        load_driver();

    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(provided == MPI_THREAD_MULTIPLE && size > 1);
    CHECK(!fetestexcept(FE_ALL_EXCEPT & ~RAISED_WITHOUT_LAYER)); /* gfortran reports them at STOP */
    cases[chosen].run();
    MPI_Finalize();
    check_memory_after_finalize();
    return 0;
}
