/* usage: mpi_layer ratios|table [COLLECTIVE...]
 *
 * Times each collective with and without the preloaded MPI layer. scripts/mpi-compare runs it.
 *
 * The method is that of OSU's benchmarks: malloc's buffers of MPI_INT, a barrier after each call,
 * and the mean time over the calls and the ranks. A turn times a batch of MPI_ calls and one of
 * PMPI_ calls, which go past the layer. A ratio is the median over the turns, so what slows the
 * machine for a while slows both alike. A size is that of one rank's block.
 *
 * `ratios` checks the targets, and exits with 1 if one is missed. `table` prints the rows of
 * mpi/policy.c, and needs VERBENA_MPI_CARRY_ALL=1. */
#include <math.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define SMALLEST 8
#define SIZE_COUNT 22
#define RANKS_MAX 128
#define BATCH_SECONDS 0.001
#define TURNS 5
/* Where the ratio is too close to the line that decides. */
#define CLOSE_TURNS 21
#define ALLREDUCE_TARGET 1.7
#define SLOWEST_ALLOWED (1 / 1.1)

/* Each with its name in mpi/policy.c, its arguments, and whether its ranks share a size. */
#define COLLECTIVES(X)                                                                             \
    X(BCAST, Bcast, bcast, true, out, count, MPI_INT, 0)                                           \
    X(REDUCE, Reduce, reduce, true, in, out, count, MPI_INT, MPI_SUM, 0)                           \
    X(ALLREDUCE, Allreduce, allreduce, true, in, out, count, MPI_INT, MPI_SUM)                     \
    X(REDUCE_SCATTER_BLOCK, Reduce_scatter_block, reduce_scatter_block, true, in, out, count,      \
      MPI_INT, MPI_SUM)                                                                            \
    X(REDUCE_SCATTER, Reduce_scatter, reduce_scatter, true, in, out, counts, MPI_INT, MPI_SUM)     \
    X(GATHER, Gather, gather, true, in, count, MPI_INT, out, count, MPI_INT, 0)                    \
    X(SCATTER, Scatter, scatter, true, in, count, MPI_INT, out, count, MPI_INT, 0)                 \
    X(ALLGATHER, Allgather, allgather, true, in, count, MPI_INT, out, count, MPI_INT)              \
    X(ALLGATHERV, Allgatherv, allgatherv, true, in, count, MPI_INT, out, counts, places, MPI_INT)  \
    X(ALLTOALL, Alltoall, alltoall, true, in, count, MPI_INT, out, count, MPI_INT)                 \
    X(GATHERV, Gatherv, gatherv, false, in, count, MPI_INT, out, counts, places, MPI_INT, 0)       \
    X(SCATTERV, Scatterv, scatterv, false, in, counts, places, MPI_INT, out, count, MPI_INT, 0)    \
    X(ALLTOALLV, Alltoallv, alltoallv, false, in, counts, places, MPI_INT, out, counts, places,    \
      MPI_INT)

static int rank, ranks, count, counts[RANKS_MAX], places[RANKS_MAX];
static int *in, *out;

#define DEFINE(NAME, Name, name, has_size, ...)                                                    \
    static void call_##name(bool layered, MPI_Request *request)                                    \
    {                                                                                              \
        if (request)                                                                               \
            (layered ? MPI_I##name : PMPI_I##name)(__VA_ARGS__, MPI_COMM_WORLD, request);          \
        else                                                                                       \
            (layered ? MPI_##Name : PMPI_##Name)(__VA_ARGS__, MPI_COMM_WORLD);                     \
    }
COLLECTIVES(DEFINE)

static void call_barrier(bool layered, MPI_Request *request)
{
    if (request)
        (layered ? MPI_Ibarrier : PMPI_Ibarrier)(MPI_COMM_WORLD, request);
    else
        (layered ? MPI_Barrier : PMPI_Barrier)(MPI_COMM_WORLD);
}

#define ROW(NAME, Name, name, has_size, ...)                                                       \
    {"[" #NAME "] =", #name, call_##name, SIZE_COUNT, has_size},
static const struct collective {
    const char *row, *name;
    void (*call)(bool layered, MPI_Request *request);
    int sizes;
    bool has_size;
} collectives[] = {{"[BARRIER] =", "barrier", call_barrier, 1}, COLLECTIVES(ROW)};

/* ---- Measuring. All ranks get the same figures. ---- */

static double time_batch(const struct collective *collective, bool blocks, bool layered, int calls)
{
    double seconds = 0;
    MPI_Request request;
    call_barrier(layered, NULL);
    for (int i = 0; i < calls; i++) {
        double start = PMPI_Wtime();
        collective->call(layered, blocks ? NULL : &request);
        if (!blocks)
            (layered ? MPI_Wait : PMPI_Wait)(&request, MPI_STATUS_IGNORE);
        seconds += PMPI_Wtime() - start;
        call_barrier(layered, NULL);
    }
    PMPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return seconds / ranks / calls;
}

static int compare(const void *one, const void *other)
{
    double a = *(const double *)one, b = *(const double *)other;
    return (a > b) - (a < b);
}

/* MPI's time over the layer's. It takes more turns if that lies between `low` and `high`. */
static double measure(const struct collective *collective, bool blocks, int size, double low,
                      double high)
{
    count = (SMALLEST << size) / (int)sizeof *in;
    for (int i = 0; i < ranks; i++) {
        counts[i] = count;
        places[i] = i * count;
    }
    int warm_up = count < 4096 ? 20 : 1;
    time_batch(collective, blocks, true, warm_up);
    /* The barrier takes its time too. */
    double once = time_batch(collective, blocks, false, warm_up) + 1e-6;
    int calls = 1 + (int)(BATCH_SECONDS / once);

    double ratios[CLOSE_TURNS], median = 0;
    for (int turn = 0; turn < CLOSE_TURNS; turn++) {
        double times[2];
        for (int side = 0; side < 2; side++)
            times[(side + turn) % 2] = time_batch(collective, blocks, (side + turn) % 2, calls);
        ratios[turn] = times[false] / times[true];
        qsort(ratios, turn + 1, sizeof *ratios, compare);
        median = ratios[turn / 2];
        if (turn + 1 == TURNS && (median < low || median > high))
            break;
    }
    return median;
}

struct series {
    double ratios[SIZE_COUNT], mean, least;
};

static struct series measure_series(const struct collective *collective, bool blocks,
                                    bool for_table)
{
    struct series series = {.least = INFINITY};
    double logarithms = 0;
    for (int size = 0; size < collective->sizes; size++) {
        double ratio = series.ratios[size] = for_table
                                                 ? measure(collective, blocks, size, 0.93, 1.12)
                                                 : measure(collective, blocks, size, 0, 0.94);
        logarithms += log(ratio);
        series.least = fmin(series.least, ratio);
    }
    series.mean = exp(logarithms / collective->sizes);
    return series;
}

/* ---- Reporting ---- */

static void print_heading(void)
{
    printf("%-22s %5s %5s ", "MPI's time over ours", "mean", "least");
    for (int size = 0; size < SIZE_COUNT; size++) {
        int unit = size < 7 ? 0 : size < 17 ? 1 : 2;
        printf(" %3d%c", SMALLEST << size >> 10 * unit, "BKM"[unit]);
    }
    printf("\n");
}

static void print_series(const struct collective *collective, bool blocks,
                         const struct series *series)
{
    printf("%s%-*s %5.2f %5.2f ", blocks ? "" : "i", blocks ? 22 : 21, collective->name,
           series->mean, series->least);
    for (int size = 0; size < collective->sizes; size++)
        printf(" %4.*f", series->ratios[size] < 9.9 ? 2 : 0, series->ratios[size]);
    printf("\n");
    fflush(stdout);
}

static void mark_wins(const struct collective *collective, const struct series *series, char *marks)
{
    for (int size = 0; collective->has_size && size < SIZE_COUNT; size++)
        marks[size] = series->ratios[size] > 1.02 ? '+' : '.';
    if (!collective->has_size)
        marks[0] = series->mean > 1.02 && series->least > 0.95 ? '+' : '.';
}

static bool is_chosen(const char *name, int argc, char **argv)
{
    for (int i = 2; i < argc; i++)
        if (strcasecmp(argv[i], name) == 0)
            return true;
    return argc == 2;
}

static bool report(const char *what, double ratio, double target)
{
    printf("%s: %.2f, against a target of %.2f: %s\n", what, ratio, target,
           ratio >= target ? "met" : "MISSED");
    return ratio >= target;
}

int main(int argc, char **argv)
{
    enum { COUNT = sizeof collectives / sizeof *collectives };
    static char marks[COUNT][2][SIZE_COUNT + 1];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int chosen = 0;
    for (int i = 0; i < COUNT; i++)
        chosen += is_chosen(collectives[i].name, argc, argv);
    bool for_table = argc > 1 && strcmp(argv[1], "table") == 0;
    size_t bytes = ((size_t)SMALLEST << (SIZE_COUNT - 1)) * ranks;
    if (argc < 2 || chosen < argc - 2 || ranks > RANKS_MAX || !(in = malloc(bytes)) ||
        !(out = malloc(bytes)) || (rank > 0 && !freopen("/dev/null", "w", stdout))) {
        fprintf(stderr, "usage: mpi_layer ratios|table [barrier|bcast|reduce|allreduce|...]\n");
        return MPI_Abort(MPI_COMM_WORLD, 2);
    }
    memset(in, 1, bytes);
    memset(out, 1, bytes);

    print_heading();
    double allreduce = 0, least = INFINITY;
    for (int i = 0; i < COUNT; i++)
        for (int form = 0; form < 2 && is_chosen(collectives[i].name, argc, argv); form++) {
            struct series series = measure_series(&collectives[i], form == 0, for_table);
            print_series(&collectives[i], form == 0, &series);
            mark_wins(&collectives[i], &series, marks[i][form]);
            least = fmin(least, series.least);
            if (collectives[i].call == call_allreduce && form == 0)
                allreduce = series.mean;
        }
    for (int i = 0; for_table && i < COUNT; i++)
        if (marks[i][0][0])
            printf("    %-25s{\"%s\", \"%s\"},\n", collectives[i].row, marks[i][0], marks[i][1]);
    bool met = for_table || !allreduce ||
               report("allreduce, in geometric mean", allreduce, ALLREDUCE_TARGET);
    met &= for_table || report("the least of any call and size", least, SLOWEST_ALLOWED);
    MPI_Finalize();
    return rank == 0 && !met;
}
