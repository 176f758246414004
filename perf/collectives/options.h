/* The flags of the collective tests: nccl-tests', and a few more. */
#pragma once

#include "base/util.h"
#include "tools/flag_table.h"
#include "verbena.h"

#define OPTION_ALL (-1)

/* How the ranks' times become one. */
enum average { AVERAGE_RANK_0, AVERAGE_MEAN, AVERAGE_MIN, AVERAGE_MAX };

/* A process's colour is its number with this applied to it. */
struct split {
    char operation; /* '&', '|', '%' or '/'; 0: all are one group */
    int operand;
};

struct sweep_options {
    size_t min_bytes, max_bytes, step_bytes;
    int step_factor; /* 1: step_bytes applies */
    int iterations, warmups, checks;
    int batch;           /* operations in flight at once */
    int cycles;          /* 0: without end */
    int dtype, op, root; /* or OPTION_ALL */
    int average;         /* enum average */
    int synchronize;     /* a barrier follows each iteration */
    bool one_by_one;     /* a batch's operations each block */
    int processes;       /* to start; 0: this one is a launcher's, or alone */
    int gpus, threads;   /* a process of nccl-tests has this many times that many ranks */
    bool expanded;       /* those ranks have been started, and this process is one of them */
    struct split split;
    int first_gpu;     /* of each process; -1: by its local rank */
    int timeout_s;     /* 0: VERBENA_TIMEOUT_MS */
    int registers;     /* the buffers, if they are not from a pool */
    int unalign;       /* elements that each buffer is shifted by */
    int memory;        /* enum buffer_kind */
    int algo;          /* vb_algo */
    double min_busbw;  /* GB/s; 0: none */
    double site_busbw; /* the same from NCCL_TESTS_MIN_BW, for where that flag is not given */
    bool percentiles, json;
    int timestamps, reports_memory;
    const char *output_file; /* or NULL */
};

static inline int sweep_ranks_per_process(const struct sweep_options *options)
{
    return options->gpus * options->threads;
}

extern const struct flag_table sweep_flags;
/* As flag_table_parse. It reads nccl-tests' variables too. */
bool sweep_parse(int argc, char **argv, struct sweep_options *options, int *exit_status);

/* As nccl-tests prints them. */
const char *sweep_dtype_name(vb_dtype dtype);
const char *sweep_op_name(vb_op op);
