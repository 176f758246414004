#include "perf/perf.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "config/span.h"
#include "perf/collectives/operations.h"
#include "perf/p2p/kind.h"
#include "tools/command.h"
#include "tools/run/launch.h"

#define AS_ONE_RANK "--np=0"

static const struct perf_test tests[] = {
    {"allreduce", sweep_main, &swept_operations[COLLECTIVE_ALLREDUCE],
     "every rank gets the reduction"},
    {"reduce", sweep_main, &swept_operations[COLLECTIVE_REDUCE], "the root gets the reduction"},
    {"reduce_scatter", sweep_main, &swept_operations[COLLECTIVE_REDUCE_SCATTER],
     "each rank gets one block of the reduction"},
    {"broadcast", sweep_main, &swept_operations[COLLECTIVE_BROADCAST],
     "every rank gets the root's buffer"},
    {"allgather", sweep_main, &swept_operations[COLLECTIVE_ALLGATHER],
     "every rank gets every rank's block"},
    {"gather", sweep_main, &swept_operations[COLLECTIVE_GATHER],
     "the root gets every rank's block"},
    {"scatter", sweep_main, &swept_operations[COLLECTIVE_SCATTER],
     "each rank gets one of the root's blocks"},
    {"alltoall", sweep_main, &swept_operations[COLLECTIVE_ALLTOALL],
     "each rank gets one block from every rank"},
    {"alltoallv", sweep_main, &swept_operations[SWEPT_ALLTOALLV],
     "the same, with blocks of different sizes"},
    {"hypercube", sweep_main, &swept_operations[SWEPT_HYPERCUBE],
     "an allgather made of sends and receives"},
    {"barrier", sweep_main, &swept_operations[COLLECTIVE_BARRIER], "every rank waits for all"},
    {"sendrecv", sweep_main, &swept_operations[SWEPT_SENDRECV],
     "each rank sends to the next, in a ring"},
    {"write_lat", p2p_main, &(struct p2p_kind){VERB_WRITE, true},
     "two ranks: the latency of an RDMA write"},
    {"write_bw", p2p_main, &(struct p2p_kind){VERB_WRITE, false},
     "two ranks: the bandwidth of RDMA writes"},
    {"read_lat", p2p_main, &(struct p2p_kind){VERB_READ, true},
     "two ranks: the latency of a one-sided read"},
    {"read_bw", p2p_main, &(struct p2p_kind){VERB_READ, false},
     "two ranks: the bandwidth of one-sided reads"},
    {"send_lat", p2p_main, &(struct p2p_kind){VERB_SEND, true}, "two ranks: the latency of a send"},
    {"send_bw", p2p_main, &(struct p2p_kind){VERB_SEND, false},
     "two ranks: the bandwidth of sends"},
    {"pairs", pairs_main, NULL, "every pair of ranks, to find a slow host or port"},
    {"uneven", uneven_main, NULL, "checks the results of allgatherv and the other uneven forms"},
    {"alloc", alloc_main, NULL, "the pool's allocator, against malloc and registration"},
    {"gpu", gpu_main, NULL, "one GPU alone: its reduction kernels, and its copies"},
    {"tune", tune_main, NULL, "measures the algorithms, and writes a tuning file"},
    {"model", model_main, NULL, "predicts each algorithm's time on a cluster of any size"},
};

static void print_usage(FILE *stream)
{
    fputs("usage: verbena perf TEST [OPTION...]\n\n", stream);
    for (size_t i = 0; i < COUNT_OF(tests); i++)
        fprintf(stream, "  %-16s%s\n", tests[i].name, tests[i].summary);
    fputs("\n`verbena perf TEST --help` lists a test's options.\n", stream);
}

static const char *skip_separators(const char *text)
{
    return text + strspn(text, "_- \t\r\n");
}

/* "allreduce" is also spelled all_reduce, AllReduce, all_reduce_perf and all_reduce_perf_mpi, and
 * "write_bw" ib_write_bw. */
static bool is_spelling_of(const char *name, const char *word)
{
    if (strncasecmp(word, "ib_", strlen("ib_")) == 0)
        word += strlen("ib_");
    for (; *name; name = skip_separators(name + 1), word++) {
        word = skip_separators(word);
        if (tolower((unsigned char)*word) != *name)
            return false;
    }
    struct span rest = span_of(skip_separators(word));
    return !rest.length || span_equals(rest, "perf") || span_equals(rest, "perf_mpi");
}

static const struct perf_test *find_test(const char *word)
{
    for (const struct perf_test *test = tests; test < tests + COUNT_OF(tests); test++)
        if (is_spelling_of(test->name, word))
            return test;
    return NULL;
}

/* For a program of nccl-tests or perftest that has no counterpart: why not. Otherwise NULL. */
static const char *find_refusal(const char *word)
{
    static const char *const refusals[][2] = {
        {"atomic_bw", "Verbena uses no atomics"},
        {"atomic_lat", "Verbena uses no atomics"},
        {"raw_ethernet_bw", "Verbena sends no raw Ethernet"},
        {"raw_ethernet_lat", "Verbena sends no raw Ethernet"},
        {"raw_ethernet_burst_lat", "Verbena sends no raw Ethernet"},
        {"raw_ethernet_fs_rate", "Verbena sends no raw Ethernet"},
        {"comm_ops", "it times NCCL's own communicators"},
    };
    for (size_t i = 0; i < COUNT_OF(refusals); i++)
        if (is_spelling_of(refusals[i][0], word))
            return refusals[i][1];
    return NULL;
}

/* argv[0] is the test's name. */
static int run_test(int argc, char **argv)
{
    const struct perf_test *test = find_test(argv[0]);
    if (!test && find_refusal(argv[0]))
        return command_misuse("perf", "%s is not supported: %s", argv[0], find_refusal(argv[0]));
    if (!test)
        return command_misuse("perf", "\"%s\" is not a test", argv[0]);
    static char title[64];
    snprintf(title, sizeof title, "perf %s", test->name);
    argv[0] = title;
    return test->main(test, argc, argv);
}

bool perf_run_as_link(int argc, char **argv, int *exit_status)
{
    char *name = argc ? basename(argv[0]) : "";
    /* perf_launch starts its ranks by the file's own name, which a copy or a hard link changes. */
    bool is_own_rank = argc > 3 && !strcmp(argv[1], "perf") && !strcmp(argv[argc - 1], AS_ONE_RANK);
    if (is_own_rank || (!find_test(name) && !find_refusal(name)))
        return false;
    argv[0] = name;
    *exit_status = run_test(argc, argv);
    return true;
}

int perf_main(int argc, char **argv)
{
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h")) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    return run_test(argc - 1, argv + 1);
}

int perf_launch(const struct perf_test *test, int ranks, int argc, char **argv)
{
    char self[PATH_MAX];
    char **words = calloc(argc + 4, sizeof *words);
    if (!words || !realpath("/proc/self/exe", self)) {
        command_complain("cannot start the ranks: %m");
        free(words);
        return EXIT_FAILURE;
    }
    words[0] = self;
    words[1] = "perf";
    words[2] = (char *)test->name;
    memcpy(words + 3, argv + 1, (argc - 1) * sizeof *words);
    words[argc + 2] = AS_ONE_RANK;
    int status = launch_ranks(ranks, words, NULL);
    free(words);
    return status;
}

int perf_outcome(bool wrong, bool too_slow)
{
    return wrong ? EXIT_FAILURE : too_slow ? EXIT_TOO_SLOW : EXIT_SUCCESS;
}

int perf_fail(vb_comm *comm)
{
    struct kept_error reason = keep_error();
    command_complain("rank %d: %s", vb_rank(comm), reason.text);
    vb_abort(comm, reason.text);
    return EXIT_FAILURE;
}

int perf_leave(vb_comm *comm, int exit_status)
{
    int rank = vb_rank(comm);
    if (vb_finalize(comm) == VB_OK || exit_status == EXIT_FAILURE)
        return exit_status;
    command_complain("rank %d: %s", rank, vb_last_error());
    return EXIT_FAILURE;
}
