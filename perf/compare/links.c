/* One rank of scripts/compare-links, whose header gives the method.
 *
 * usage: links TURNS MEBIBYTES ADDRESS_OF_NEXT_RANK */
#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include "perf/compare/program.h"

#define TURNS_MAX 99
#define STREAM_PORT 29501
#define PIECE_BYTES (512 * KIB)
#define CALIBRATION_STEPS 20000000

enum figure {
    STREAM,
    ALLREDUCE,
    BANDWIDTH_RATIO,
    COMPUTING,
    BESIDE_COMPUTING,
    FINAL_WAIT,
    HIDDEN_BY_COMPUTING,
    STREAMS_HIDDEN,
    HIDDEN_BY_SLEEPING,
    PROCESSOR_SHARE,
    FIGURE_COUNT
};

static const char *const labels[FIGURE_COUNT] = {
    [STREAM] = "one plain TCP stream, MB/s",
    [ALLREDUCE] = "allreduce bus bandwidth, MB/s",
    [BANDWIDTH_RATIO] = "  of the stream's, % (target 90)",
    [COMPUTING] = "computation alone, % of the allreduce",
    [BESIDE_COMPUTING] = "both at once, % of the allreduce",
    [FINAL_WAIT] = "  of which after the computation",
    [HIDDEN_BY_COMPUTING] = "  hidden, % (target 80)",
    [STREAMS_HIDDEN] = "  hidden, of plain TCP instead, %",
    [HIDDEN_BY_SLEEPING] = "  hidden beside a sleep instead, %",
    [PROCESSOR_SHARE] = "  a rank's use of a core meanwhile, %",
};

static vb_comm *comm;
static float *buffer;
static size_t count;
static int rank, ranks;

static double seconds_on(clockid_t clock)
{
    return (double)clock_read(clock) / SECOND;
}

static double over_ranks(double value, vb_op op)
{
    must(vb_allreduce(comm, &value, &value, 1, VB_F64, op, NULL, NULL));
    return value;
}

static double start_together(void)
{
    must(vb_barrier(comm, NULL, NULL));
    return seconds_on(CLOCK_MONOTONIC);
}

static double slowest_since(double start)
{
    return over_ranks(seconds_on(CLOCK_MONOTONIC) - start, VB_MAX);
}

/* ---- Plain TCP streams, from each rank to the next ---- */

struct stream_end {
    int fd;
    size_t bytes;
    pthread_t thread;
};

static struct stream_end to_next, from_previous;

static void open_streams(const char *next_host)
{
    struct sockaddr_in address = {AF_INET, htons(STREAM_PORT)};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1))
        err(1, "cannot listen for a stream");
    if (inet_pton(AF_INET, next_host, &address.sin_addr) != 1)
        errx(2, "%s is not an IPv4 address", next_host);
    must(vb_barrier(comm, NULL, NULL));
    to_next.fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(to_next.fd, (struct sockaddr *)&address, sizeof address) ||
        (from_previous.fd = accept(listener, NULL, NULL)) < 0)
        err(1, "cannot connect the streams");
}

/* It is woken once for each piece, as the library is. */
static ssize_t read_when_ready(int fd, char *to, int bytes)
{
    setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof bytes);
    poll(&(struct pollfd){fd, POLLIN}, 1, -1);
    return recv(fd, to, bytes, MSG_DONTWAIT);
}

static void *transfer(void *argument)
{
    const struct stream_end *end = argument;
    for (size_t done = 0; done < end->bytes;) {
        char *next = (char *)buffer + done % (count * sizeof *buffer);
        int bytes = (int)MIN(end->bytes - done, PIECE_BYTES - done % PIECE_BYTES);
        ssize_t moved =
            end == &to_next ? write(end->fd, next, bytes) : read_when_ready(end->fd, next, bytes);
        if (moved <= 0)
            errx(1, "a stream broke");
        done += moved;
    }
    return NULL;
}

static double time_one_stream(void)
{
    to_next.bytes = from_previous.bytes = count * sizeof *buffer;
    double start = start_together();
    if (rank <= 1)
        transfer(rank ? &from_previous : &to_next);
    return slowest_since(start);
}

/* Every rank sends and receives as many bytes as in the allreduce, and adds nothing up. */
static double time_all_streams(void (*activity)(double), double amount)
{
    to_next.bytes = from_previous.bytes = count * sizeof *buffer * 2 * (ranks - 1) / ranks;
    double start = start_together();
    if (pthread_create(&to_next.thread, NULL, transfer, &to_next) ||
        pthread_create(&from_previous.thread, NULL, transfer, &from_previous))
        errx(1, "cannot start a thread");
    activity(amount);
    pthread_join(to_next.thread, NULL);
    pthread_join(from_previous.thread, NULL);
    return slowest_since(start);
}

/* ---- The allreduce, and what runs beside it ---- */

/* Each step needs the one before, so the compiler can drop none. */
static void compute(double steps)
{
    static volatile double result = 1;
    double value = result;
    for (int64_t step = (int64_t)steps; step > 0; step--)
        value = value * 0.999 + 1;
    result = value;
}

static void doze(double seconds)
{
    struct timespec duration = clock_timespec((int64_t)(seconds * SECOND));
    nanosleep(&duration, NULL);
}

static double time_alone(void (*activity)(double), double amount)
{
    double start = start_together();
    activity(amount);
    return slowest_since(start);
}

struct timing {
    double whole, activity; /* until each has ended */
    double processor;       /* a rank's time on a core */
};

/* It blocks if there is no activity. */
static struct timing time_allreduce(void (*activity)(double), double amount)
{
    for (size_t i = 0; i < count; i++)
        buffer[i] = (float)(i % 1021 + rank);

    vb_work *work;
    double start = start_together(), used = seconds_on(CLOCK_PROCESS_CPUTIME_ID), active = 0;
    must(vb_allreduce(comm, buffer, buffer, count, VB_F32, VB_SUM, NULL, activity ? &work : NULL));
    if (activity) {
        activity(amount);
        active = seconds_on(CLOCK_MONOTONIC) - start;
        must(vb_wait(work));
    }
    used = seconds_on(CLOCK_PROCESS_CPUTIME_ID) - used;
    struct timing timing;
    timing.whole = slowest_since(start);
    timing.activity = over_ranks(active, VB_MAX);
    timing.processor = over_ranks(used, VB_AVG);

    size_t sum_of_ranks = (size_t)ranks * (ranks - 1) / 2;
    for (size_t i = 0; i < count; i++)
        if (buffer[i] != (float)(i % 1021 * ranks + sum_of_ranks))
            errx(1, "element %zu is wrong on rank %d", i, rank);
    return timing;
}

static double percent_hidden(double allreduce, double activity, double both)
{
    return 100 * (allreduce + activity - both) / (activity < allreduce ? activity : allreduce);
}

static void take_turn(double figures[FIGURE_COUNT][TURNS_MAX], int turn)
{
    double megabytes = (double)(count * sizeof *buffer) / 1e6;
    figures[STREAM][turn] = megabytes / time_one_stream();

    double allreduce = time_allreduce(NULL, 0).whole;
    figures[ALLREDUCE][turn] = megabytes / allreduce * 2 * (ranks - 1) / ranks;
    figures[BANDWIDTH_RATIO][turn] = 100 * figures[ALLREDUCE][turn] / figures[STREAM][turn];

    double steps = CALIBRATION_STEPS * allreduce / time_alone(compute, CALIBRATION_STEPS);
    steps *= allreduce / time_alone(compute, steps);
    double computing = time_alone(compute, steps);
    struct timing both = time_allreduce(compute, steps);
    figures[COMPUTING][turn] = 100 * computing / allreduce;
    figures[BESIDE_COMPUTING][turn] = 100 * both.whole / allreduce;
    figures[FINAL_WAIT][turn] = 100 * (both.whole - both.activity) / allreduce;
    figures[HIDDEN_BY_COMPUTING][turn] = percent_hidden(allreduce, computing, both.whole);

    double streams = time_all_streams(compute, 0);
    figures[STREAMS_HIDDEN][turn] =
        percent_hidden(streams, computing, time_all_streams(compute, steps));

    struct timing asleep = time_allreduce(doze, allreduce);
    figures[HIDDEN_BY_SLEEPING][turn] = percent_hidden(allreduce, allreduce, asleep.whole);
    figures[PROCESSOR_SHARE][turn] = 100 * asleep.processor / allreduce;
}

static void print_figures(double figures[FIGURE_COUNT][TURNS_MAX], int turns)
{
    printf("%-40s%8s%8s%8s\n", "", "median", "least", "most");
    for (int figure = 0; figure < FIGURE_COUNT; figure++) {
        double *values = figures[figure], middle = median(values, turns);
        printf("%-40s%8.1f%8.1f%8.1f\n", labels[figure], middle, values[0], values[turns - 1]);
    }
}

int main(int argc, char **argv)
{
    static double figures[FIGURE_COUNT][TURNS_MAX];
    int turns = argc == 4 ? atoi(argv[1]) : 0;
    if (turns < 1 || turns > TURNS_MAX || atoi(argv[2]) < 1)
        errx(2, "usage: links TURNS MEBIBYTES ADDRESS_OF_NEXT_RANK");
    count = ((size_t)atoi(argv[2]) << 20) / sizeof *buffer;

    must(vb_init(NULL, &comm));
    rank = vb_rank(comm);
    ranks = vb_size(comm);
    must(vb_alloc(comm, count * sizeof *buffer, (void **)&buffer));
    open_streams(argv[3]);

    /* Links are made, and TCP's windows grow. */
    time_allreduce(NULL, 0);
    time_all_streams(compute, 0);

    for (int turn = 0; turn < turns; turn++)
        take_turn(figures, turn);
    if (rank == 0)
        print_figures(figures, turns);
    must(vb_finalize(comm));
    return 0;
}
