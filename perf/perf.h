/* verbena perf: a table of tests, each with its own flags.
 *
 *     collectives/   allreduce and the rest, in the manner of nccl-tests
 *     p2p/           write_bw and the rest, in the manner of perftest
 *     pairs/         sends between all pairs of ranks, to find a slow port
 *     tuning/        tune and model
 *     windows/       one-sided reads and writes, which the library does not have
 *     uneven.c       the results of the uneven collectives
 *     alloc.c        the allocator
 *     gpu.c          one GPU's copies and kernels
 *
 * The other files here serve several of those. compare/ is no part of the command: it holds the
 * programs behind docs/performance.md. */
#pragma once

#include "base/util.h"
#include "verbena.h"

#define EXIT_TOO_SLOW 3

struct perf_test {
    const char *name;
    /* argv[0] is "perf NAME", as messages show it. Returns the exit status. */
    int (*main)(const struct perf_test *test, int argc, char **argv);
    const void *subject; /* tells apart the tests that share a main */
    const char *summary;
};

int perf_main(int argc, char **argv);
/* If the program's own name is a test's, such as all_reduce_perf or ib_write_bw: runs that. */
bool perf_run_as_link(int argc, char **argv, int *exit_status);

/* The subject of the first is a struct swept_operation, and of the second a struct p2p_kind. */
int sweep_main(const struct perf_test *test, int argc, char **argv);
int p2p_main(const struct perf_test *test, int argc, char **argv);
int pairs_main(const struct perf_test *test, int argc, char **argv);
int uneven_main(const struct perf_test *test, int argc, char **argv);
int tune_main(const struct perf_test *test, int argc, char **argv);
int model_main(const struct perf_test *test, int argc, char **argv);
int gpu_main(const struct perf_test *test, int argc, char **argv);
int alloc_main(const struct perf_test *test, int argc, char **argv);

/* Runs the test again as each of `ranks` new processes, with the same flags and then --np=0. */
int perf_launch(const struct perf_test *test, int ranks, int argc, char **argv);

/* ---- How a rank ends. Each returns the exit status. ---- */

/* It ran to its end. */
int perf_outcome(bool wrong, bool too_slow);
/* It did not: complains of the last error, and aborts the group with it. */
int perf_fail(vb_comm *comm);
/* Finalizes, and passes the status on unless that fails. */
int perf_leave(vb_comm *comm, int exit_status);
