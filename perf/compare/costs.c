/* What the library costs apart from time. scripts/costs runs it.
 *
 *   costs memory     scratch after each size of allreduce, resident memory, and an idle rank's CPU
 *   costs verbs      work requests, doorbells and completions in a steady allreduce
 *   costs tiny       the 8-byte allreduces whose instructions callgrind counts
 *   costs recording  the time that step statistics add; only even steps must be recorded
 *   costs scraping   the time that a scrape adds; `verbena metrics` must serve at $METRICS_PORT
 *   costs steps      resident memory over a million steps
 *   costs stepless   the same over a million calls, with no step marked */
#include <netinet/in.h>
#include <pthread.h>
#include <unistd.h>

#include "perf/compare/program.h"

#define IDLE_SECONDS 5
#define TURNS 301
#define WARM_CALLS 4
#define SCRAPED_TURN_MIN (25 * MILLISECOND)
/* A multiple of the period at which receives are posted and sends signalled. */
#define TINY_CALLS 64

static vb_comm *comm;

static vb_counters counters(void)
{
    vb_counters now = {sizeof now};
    must(vb_get_counters(comm, &now));
    return now;
}

static double largest(double value)
{
    must(vb_allreduce(comm, &value, &value, 1, VB_F64, VB_MAX, NULL, NULL));
    return value;
}

static void allreduce(void *buffer, size_t bytes, int times)
{
    while (times--)
        must(vb_allreduce(comm, buffer, buffer, bytes / sizeof(float), VB_F32, VB_SUM, NULL, NULL));
}

static double resident_mib(void)
{
    return memory_kib("Pss:") / KIB;
}

static void memory(void)
{
    /* Ordinary memory, since it takes the most scratch. */
    for (size_t bytes = MIB; bytes <= 256 * MIB; bytes *= 16) {
        void *buffer = calloc(1, bytes);
        allreduce(buffer, bytes, 2);
        free(buffer);
        double scratch = largest((double)counters().scratch_bytes / MIB);
        if (vb_rank(comm) == 0)
            printf("scratch after %3zu MiB: %.0f MiB\n", bytes / MIB, scratch);
    }
    double resident = largest(resident_mib());
    clock_t start = clock();
    sleep(IDLE_SECONDS);
    double idle = largest(100.0 * (clock() - start) / CLOCKS_PER_SEC / IDLE_SECONDS);
    if (vb_rank(comm) == 0)
        printf("resident: %.0f MiB\nidle: %.2f%% of a core\n", resident, idle);
}

static void count_verbs(void *buffer, size_t bytes, int times, double units, const char *unit)
{
    allreduce(buffer, bytes, 1);
    vb_counters before = counters();
    allreduce(buffer, bytes, times);
    vb_counters after = counters();
    if (vb_rank(comm) == 0)
        printf("for each %s: %.2f work requests, %.2f doorbells, %.2f completions\n", unit,
               (after.work_requests - before.work_requests) / units,
               (after.doorbells - before.doorbells) / units,
               (after.completions - before.completions) / units);
}

static void verbs(void)
{
    void *buffer;
    must(vb_alloc(comm, 16 * MIB, &buffer));
    memset(buffer, 0, 16 * MIB);
    count_verbs(buffer, 8, TINY_CALLS, TINY_CALLS, "8-byte allreduce");
    count_verbs(buffer, 16 * MIB, 2, 32, "MiB of a 16 MiB allreduce");
}

/* callgrind collects inside this function. */
__attribute__((noinline)) static void counted_allreduce(void *buffer)
{
    allreduce(buffer, 8, 1);
}

/* Rank 0 comes late, so that it never spins. */
static void tiny(void)
{
    float buffer[2] = {0};
    allreduce(buffer, sizeof buffer, TINY_CALLS);
    for (int i = 0; i < TINY_CALLS; i++) {
        if (vb_rank(comm) == 0)
            usleep(50000);
        counted_allreduce(buffer);
    }
}

/* ---- Step statistics ---- */

/* The time of each call, and of ending the step. The first few calls bring the ranks together. */
static double time_step(uint64_t step, void *buffer, size_t bytes, int calls, double *ending)
{
    must(vb_step_begin(comm, step));
    allreduce(buffer, bytes, WARM_CALLS);
    int64_t start = clock_now();
    allreduce(buffer, bytes, calls);
    int64_t end = clock_now();
    must(vb_step_end(comm));
    *ending = (double)(clock_now() - end);
    return (double)(end - start) / calls;
}

/* A step has fewer calls than wake the recorder's thread, so all encoding falls in vb_step_end. */
static void time_recording(const char *what, void *buffer, size_t bytes, int calls)
{
    double off[TURNS], added[TURNS], encoding[TURNS], unused;
    for (int turn = 0; turn < TURNS; turn++) {
        off[turn] = time_step(1, buffer, bytes, calls, &unused);
        added[turn] = time_step(2, buffer, bytes, calls, &encoding[turn]) - off[turn];
    }
    if (vb_rank(comm) == 0)
        printf("%s: %.0f ns off; recording adds %.0f ns, or %.2f%%; later, %.0f ns to encode and "
               "write each record\n",
               what, median(off, TURNS), median(added, TURNS),
               100 * median(added, TURNS) / median(off, TURNS),
               median(encoding, TURNS) / (calls + WARM_CALLS));
}

static void recording(void)
{
    float ordinary[2] = {0};
    void *pooled;
    double ending[TURNS];
    must(vb_alloc(comm, MIB, &pooled));
    memset(pooled, 0, MIB);
    time_recording("8 bytes of ordinary memory", ordinary, sizeof ordinary, 1000);
    time_recording("8 bytes of the pool", pooled, 8, 1000);
    time_recording("1 MiB of the pool", pooled, MIB, 32);
    for (int turn = 0; turn < TURNS; turn++)
        time_step(2, ordinary, sizeof ordinary, 1, &ending[turn]);
    if (vb_rank(comm) == 0)
        printf("ending a step of %d calls: %.0f ns\n", WARM_CALLS + 1, median(ending, TURNS));
}

static void watch_memory(bool marks_steps)
{
    float buffer[2] = {0};
    for (int done = 1, shown = 10000; done <= 1000000; done++) {
        if (marks_steps)
            must(vb_step_begin(comm, done));
        allreduce(buffer, sizeof buffer, 1);
        if (marks_steps)
            must(vb_step_end(comm));
        if (done == shown) {
            printf("resident after %7d %s: %.1f MiB\n", done,
                   marks_steps ? "steps" : "calls without steps", resident_mib());
            shown *= 10;
        }
    }
}

static void steps(void)
{
    watch_memory(true);
}

static void stepless(void)
{
    watch_memory(false);
}

/* ---- Live metrics ---- */

static void *scrape(void *unused)
{
    static const char request[] = "GET /metrics HTTP/1.1\r\n\r\n";
    static char answer[MIB];
    struct sockaddr_in server = {
        AF_INET, htons(strtol(getenv("METRICS_PORT") ?: "0", NULL, 10)), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    ssize_t length = fd < 0 || connect(fd, (struct sockaddr *)&server, sizeof server) != 0 ||
                             write(fd, request, strlen(request)) < 0
                         ? 0
                         : recv(fd, answer, sizeof answer - 1, MSG_WAITALL);
    answer[MAX(length, 0)] = '\0';
    if (!strstr(answer, "verbena_wait_seconds")) {
        fputs("no ranks' metrics are served at $METRICS_PORT\n", stderr);
        _exit(1);
    }
    close(fd);
    return NULL;
}

/* It includes all of the scrape, also if that outlasts the calls. */
static double time_turn(void *buffer, size_t bytes, int calls, bool scraped)
{
    pthread_t scraper;
    allreduce(buffer, bytes, WARM_CALLS);
    int64_t start = clock_now();
    scraped = scraped && vb_rank(comm) == 0;
    if (scraped && pthread_create(&scraper, NULL, scrape, NULL) != 0)
        _exit(1);
    allreduce(buffer, bytes, calls);
    if (scraped)
        pthread_join(scraper, NULL);
    return (double)(clock_now() - start);
}

/* One scrape in each short turn stands out from the noise, where one a second would not. */
static void time_scraping(const char *what, void *buffer, size_t bytes)
{
    int calls = 1;
    time_turn(buffer, bytes, calls, false);
    while (largest(time_turn(buffer, bytes, calls, false)) < SCRAPED_TURN_MIN)
        calls *= 2;
    double alone[TURNS], added[TURNS], total = 0;
    for (int turn = 0; turn < TURNS; turn++) {
        alone[turn] = time_turn(buffer, bytes, calls, false);
        total += added[turn] = time_turn(buffer, bytes, calls, true) - alone[turn];
    }
    if (vb_rank(comm) == 0)
        printf("%s: a scrape adds %.2f ms (mean %.2f) to a turn of %.1f ms, which is %.3f%% at one "
               "scrape a second\n",
               what, median(added, TURNS) / MILLISECOND, total / TURNS / MILLISECOND,
               median(alone, TURNS) / MILLISECOND, 100 * median(added, TURNS) / SECOND);
}

static void scraping(void)
{
    void *pooled;
    must(vb_alloc(comm, MIB, &pooled));
    memset(pooled, 0, MIB);
    time_scraping("8-byte allreduces", pooled, 8);
    time_scraping("1 MiB allreduces", pooled, MIB);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*measure)(void);
    } modes[] = {{"memory", memory},       {"verbs", verbs}, {"tiny", tiny},
                 {"recording", recording}, {"steps", steps}, {"stepless", stepless},
                 {"scraping", scraping}};
    void (*measure)(void) = NULL;
    for (size_t i = 0; argc == 2 && i < COUNT_OF(modes); i++)
        if (strcmp(argv[1], modes[i].name) == 0)
            measure = modes[i].measure;
    if (!measure) {
        fputs("usage: costs memory|verbs|tiny|recording|scraping|steps|stepless\n", stderr);
        return 2;
    }
    must(vb_init(NULL, &comm));
    measure();
    must(vb_finalize(comm));
    return 0;
}
