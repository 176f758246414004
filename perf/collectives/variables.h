/* The variables of nccl-tests, but for those of alltoallv (traffic_matrix.h). */
#pragma once

#include "perf/collectives/options.h"

/* An error names the variable. */
vb_status variables_read(struct sweep_options *options);
/* The group that a process belongs to. */
int split_color(struct split split, int process);
