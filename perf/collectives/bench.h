/* Times and checks one collective at one size. Every rank makes the same calls. */
#pragma once

#include "perf/collectives/operations.h"
#include "perf/collectives/options.h"
#include "perf/collectives/traffic_matrix.h"
#include "perf/percentile.h"

/* How bytes leave a GPU's memory. */
enum device_path { PATH_MAPPED, PATH_DIRECT, PATH_STAGED, PATH_COUNT };
extern const char *const device_path_names[PATH_COUNT];

/* The same on every rank. Times are for one operation. */
struct result {
    double microseconds;
    double algbw, busbw; /* GB/s */
    double percentile_us[PERCENTILE_COUNT];
    uint64_t wrong;                  /* elements, over all ranks */
    uint64_t path_bytes[PATH_COUNT]; /* sent in the timed iterations, over all ranks */
};

enum placement { OUT_OF_PLACE, IN_PLACE, PLACEMENT_COUNT };

/* How many of those a row has. */
static inline int bench_placements(const struct swept_operation *operation)
{
    return operation->in == NO_BLOCK ? 1 : PLACEMENT_COUNT;
}

struct row {
    size_t bytes, count;
    size_t shared_out; /* the bytes that each rank of an uneven operation has for all */
    vb_dtype dtype;
    vb_op op;
    int root;
    struct result results[PLACEMENT_COUNT];
};

struct bench {
    vb_comm *comm;
    const struct swept_operation *operation;
    const struct sweep_options *options;
    vb_comm *world; /* if `comm` is one of several groups that run at once; or NULL */
    const struct traffic_matrix *matrix; /* for an uneven operation */

    /* Each buffer has a slot of this size for each operation in flight. */
    size_t stride;
    void *in, *out;
    void *host_copy;    /* of one block at a time, if those two are on the GPU; or NULL */
    struct call *calls; /* one for each slot */
    size_t *counts;     /* for an uneven operation: to each rank, and then from each */
    vb_work **works;    /* CALL_WORKS_MAX for each slot */
    double *samples;    /* one for each iteration, with --percentiles */
    int registered;     /* how many of `in` and `out` the bench has registered itself */
    uint64_t seed;
    bool saw_wrong; /* known without the library's word, which is under test */
};

/* The bench starts with its first five fields set, and the rest zero. Close it in any case. */
vb_status bench_open(struct bench *bench);
vb_status bench_close(struct bench *bench);
vb_status bench_measure(struct bench *bench, struct row *row, enum placement placement);
