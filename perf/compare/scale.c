/* What it costs each rank to form a group and finish an allreduce. scripts/scale runs it.
 *
 * usage: scale TITLE START COUNT      START is when the launcher began, in ns since the epoch */
#include <dirent.h>

#include "perf/compare/program.h"

enum { FORMED_MS, SUMMED_MS, CPU_MS, LINKS, DESCRIPTORS, HEAP_KIB, SHARED_KIB, FIGURES };

static double count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    int count = -3; /* ".", "..", and this listing's own */
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

static double ms_since(clockid_t clock, int64_t start)
{
    return (double)(clock_read(clock) - start) / MILLISECOND;
}

static void measure(vb_comm *comm, int64_t start, size_t count, double figures[FIGURES])
{
    void *memory;
    figures[FORMED_MS] = ms_since(CLOCK_REALTIME, start);
    must(vb_alloc(comm, count * sizeof(float), &memory));
    float *values = memory;
    for (size_t i = 0; i < count; i++)
        values[i] = (float)vb_rank(comm);
    must(vb_allreduce(comm, values, values, count, VB_F32, VB_SUM, NULL, NULL));
    figures[SUMMED_MS] = ms_since(CLOCK_REALTIME, start);
    figures[CPU_MS] = ms_since(CLOCK_PROCESS_CPUTIME_ID, 0);
    for (size_t i = 0; i < count; i++)
        if (2 * values[i] != (float)(vb_size(comm) * (vb_size(comm) - 1)))
            errx(EXIT_FAILURE, "a sum is wrong");

    vb_counters counters = {.size = sizeof counters};
    must(vb_get_counters(comm, &counters));
    figures[LINKS] = (double)counters.links;
    figures[DESCRIPTORS] = count_descriptors();
    figures[HEAP_KIB] = memory_kib("Pss_Anon:");
    figures[SHARED_KIB] = memory_kib("Pss_Shmem:");
    must(vb_free(comm, memory));
}

int main(int argc, char **argv)
{
    if (argc != 4)
        errx(2, "usage: scale TITLE START COUNT");
    vb_comm *comm;
    double own[FIGURES], mean[FIGURES], most[FIGURES];
    must(vb_init(NULL, &comm));
    measure(comm, strtoll(argv[2], NULL, 10), strtoul(argv[3], NULL, 10), own);
    must(vb_allreduce(comm, own, mean, FIGURES, VB_F64, VB_AVG, NULL, NULL));
    must(vb_allreduce(comm, own, most, FIGURES, VB_F64, VB_MAX, NULL, NULL));
    if (vb_rank(comm) == 0) {
        printf("%-14s%6d%10.0f%10.0f", argv[1], vb_size(comm), most[FORMED_MS], most[SUMMED_MS]);
        for (int i = CPU_MS; i < FIGURES; i++)
            printf("%8.0f/%-6.0f", mean[i], most[i]);
        putchar('\n');
    }
    must(vb_finalize(comm));
    return EXIT_SUCCESS;
}
