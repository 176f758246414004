/* A process of nccl-tests drives -g GPUs from each of -t threads. Here each of those is a rank, and
 * a process of its own. */
#pragma once

#include "perf/collectives/options.h"
#include "perf/perf.h"

/* Whether this process is to go on as a rank. If so, *gpu is the number of its GPU. If not, it has
 * started the ranks and waited for them, or has complained. */
bool expand_into_ranks(const struct perf_test *test, const struct sweep_options *options, int argc,
                       char **argv, int64_t *gpu, int *exit_status);
