/* usage: mpi_layer check|table [COLLECTIVE...]
 *
 * Times each collective with and without the preloaded MPI layer. scripts/mpi-compare runs it.
 *
 * The method is that of OSU's benchmarks: page-aligned heap buffers of MPI_INT, a barrier before
 * each call, and the mean time over the calls and the ranks. A turn times a short batch of MPI_
 * calls and one of PMPI_ calls, which go past the layer. A ratio is the median over the turns, so
 * what slows the machine for a while slows both alike. A size is that of one rank's block.
 *
 *     check   its status is 1 if a call is over 10% slower
 *     table   prints the rows of mpi/policy.c; it needs VERBENA_MPI_CARRY_ALL=1
 *
 * A row of the table holds down to just over half of each size, so those sizes are timed too. They
 * count towards the least ratio, and not towards the mean. There, MPI_Reduce_scatter and
 * MPI_Allgatherv get uneven counts, for which Verbena has no fast path. */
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
/* Above this size, the two ends take long to time and tell the same. */
#define BOTH_ENDS_BYTES_MAX (512 << 10)
#define BATCH_SECONDS 100e-6
#define TURNS_MAX 101
/* Turns end once so many more lie on one side of the line. Noise must not pass for a loss. */
#define LEAD_ABOVE 5
#define LEAD_BELOW 15
#define SLOWEST_ALLOWED (1 / 1.1)
/* Passing on is not quite free either. */
#define SLOWEST_CARRIED 0.98

static enum mode { CHECK, TABLE, MODE_COUNT } mode;
static const char *const mode_names[MODE_COUNT] = {"check", "table"};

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
    X(ALLGATHERV, Allgatherv, allgatherv, true, in, counts[rank], MPI_INT, out, counts, places,    \
      MPI_INT)                                                                                     \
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

/* The calls that come first refill the caches, and are not timed. */
static double time_batch(const struct collective *collective, bool blocks, bool layered, int calls)
{
    double seconds = 0;
    MPI_Request request;
    for (int i = -1 - calls / 4; i < calls; i++) {
        /* The table is for a layer that passes barriers on. */
        call_barrier(layered && mode != TABLE, NULL);
        double start = PMPI_Wtime();
        collective->call(layered, blocks ? NULL : &request);
        if (!blocks)
            (layered ? MPI_Wait : PMPI_Wait)(&request, MPI_STATUS_IGNORE);
        seconds += (PMPI_Wtime() - start) * (i >= 0);
    }
    PMPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return seconds / ranks / calls;
}

static int compare(const void *one, const void *other)
{
    double a = *(const double *)one, b = *(const double *)other;
    return (a > b) - (a < b);
}

/* MPI's time over the layer's. */
static double measure(const struct collective *collective, bool blocks, int bytes, bool is_even)
{
    count = bytes / (int)sizeof *in;
    for (int i = 0; i < ranks; i++) {
        counts[i] = is_even ? count : count - i % 2;
        places[i] = i * count;
    }
    /* The barrier takes its time too. */
    double once = time_batch(collective, blocks, false, bytes < 16384 ? 16 : 1) + 1e-6;
    int calls = 1 + (int)(BATCH_SECONDS / once), turns = 0;

    double ratios[TURNS_MAX], line = mode == TABLE ? SLOWEST_CARRIED : SLOWEST_ALLOWED;
    for (int lead = 0; turns < TURNS_MAX && lead < LEAD_ABOVE && lead > -LEAD_BELOW; turns++) {
        double times[2];
        for (int side = 0; side < 2; side++)
            times[(side + turns) % 2] = time_batch(collective, blocks, (side + turns) % 2, calls);
        ratios[turns] = times[false] / times[true];
        lead += ratios[turns] >= line ? 1 : -1;
    }
    qsort(ratios, turns, sizeof *ratios, compare);
    return ratios[turns / 2];
}

struct series {
    double ratios[SIZE_COUNT], mean, least;
    double barrier_seconds; /* MPI's, which tells whether the cores share a cache */
};

static struct series measure_series(const struct collective *collective, bool blocks)
{
    struct series series = {.least = INFINITY};
    double logarithms = 0;
    for (int size = 0; size < collective->sizes; size++) {
        int bytes = SMALLEST << size;
        double ratio = measure(collective, blocks, bytes, true);
        logarithms += log(ratio);
        if (bytes <= BOTH_ENDS_BYTES_MAX)
            ratio = fmin(ratio, measure(collective, blocks, bytes / 2 + (int)sizeof *in,
                                        !collective->has_size));
        series.ratios[size] = ratio;
        series.least = fmin(series.least, ratio);
    }
    series.mean = exp(logarithms / collective->sizes);
    series.barrier_seconds = time_batch(&collectives[0], true, false, 100);
    return series;
}

/* ---- Reporting ---- */

static void print_heading(void)
{
    printf("%-22s %10s %5s %5s ", "MPI's time over ours", "barrier ns", "mean", "least");
    for (int size = 0; size < SIZE_COUNT; size++) {
        int unit = size < 7 ? 0 : size < 17 ? 1 : 2;
        printf(" %3d%c", SMALLEST << size >> 10 * unit, "BKM"[unit]);
    }
    printf("\n");
}

static void print_series(const struct collective *collective, bool blocks,
                         const struct series *series)
{
    printf("%s%-*s %10.0f %5.2f %5.2f ", blocks ? "" : "i", blocks ? 22 : 21, collective->name,
           series->barrier_seconds * 1e9, series->mean, series->least);
    for (int size = 0; size < collective->sizes; size++)
        printf(" %4.*f", series->ratios[size] < 9.9 ? 2 : 0, series->ratios[size]);
    printf("\n");
    fflush(stdout);
}

static void mark_wins(const struct collective *collective, const struct series *series, char *marks)
{
    for (int size = 0; collective->has_size && size < SIZE_COUNT; size++)
        marks[size] = series->ratios[size] >= SLOWEST_CARRIED ? '+' : '.';
    if (!collective->has_size)
        marks[0] = series->least >= SLOWEST_CARRIED ? '+' : '.';
}

static bool is_chosen(const char *name, int argc, char **argv)
{
    for (int i = 2; i < argc; i++)
        if (strcasecmp(argv[i], name) == 0)
            return true;
    return argc == 2;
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
    while (argc > 1 && mode < MODE_COUNT && strcmp(argv[1], mode_names[mode]) != 0)
        mode++;
    size_t bytes = ((size_t)SMALLEST << (SIZE_COUNT - 1)) * ranks;
    if (argc < 2 || mode == MODE_COUNT || chosen < argc - 2 || ranks > RANKS_MAX ||
        !(in = valloc(bytes)) || !(out = valloc(bytes)) ||
        (rank > 0 && !freopen("/dev/null", "w", stdout))) {
        fprintf(stderr, "usage: mpi_layer check|table [barrier|bcast|allreduce|...]\n");
        return MPI_Abort(MPI_COMM_WORLD, 2);
    }
    memset(in, 1, bytes);
    memset(out, 1, bytes);

    /* The first calls make links and touch pages. */
    count = SMALLEST / sizeof *in;
    for (int layered = 0; layered < 2; layered++)
        time_batch(&(struct collective){.call = call_allreduce}, true, layered, 10000);

    print_heading();
    double least = INFINITY;
    for (int i = 0; i < COUNT; i++)
        for (int form = 0; form < 2 && is_chosen(collectives[i].name, argc, argv); form++) {
            struct series series = measure_series(&collectives[i], form == 0);
            print_series(&collectives[i], form == 0, &series);
            mark_wins(&collectives[i], &series, marks[i][form]);
            least = fmin(least, series.least);
        }
    for (int i = 1; mode == TABLE && i < COUNT; i++) /* all but the barrier */
        if (marks[i][0][0])
            printf("    %-25s{\"%s\", \"%s\"},\n", collectives[i].row, marks[i][0], marks[i][1]);
    bool met = mode != CHECK || least >= SLOWEST_ALLOWED;
    if (mode == CHECK)
        printf("the least of any call and size: %.2f, against a target of %.2f: %s\n", least,
               SLOWEST_ALLOWED, met ? "met" : "MISSED");
    MPI_Finalize();
    return rank == 0 && !met;
}
