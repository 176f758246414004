/* A member's live metrics: shared memory that its threads keep up to date as they work, and that
 * `verbena metrics` reads as /proc/PID/fd/FD. Reading needs nothing of the member, so it works
 * while that hangs, is stopped or holds a lock, and the memory goes with the process.
 *
 * Every number has one writer at a time and is one aligned word, so it is read whole. Other
 * versions of the command read this layout: a change other than at its end needs a new name. */
#pragma once

#include <limits.h>

#include "config/resolved.h"
#include "mem/gauges.h"
#include "stats/rails.h"

#define METRICS_MEMFD_NAME "verbena-metrics-1"
#define METRICS_PAGE_BYTES (8 * KIB)

enum metered_kind { METERED_COLLECTIVE, METERED_MESSAGE, METERED_KINDS };

/* The buckets' upper bounds, in nanoseconds. One more bucket takes what is longer. */
#define HISTOGRAM_BOUNDS 17
extern const int64_t histogram_bounds[HISTOGRAM_BOUNDS];

struct histogram {
    uint64_t counts[HISTOGRAM_BOUNDS + 1];
    double sum; /* in nanoseconds */
};

struct member_identity {
    /* Fixed, once `size` is not 0. */
    uint64_t id;
    int64_t pid;
    char host[HOST_NAME_MAX + 1], job[SETTING_TEXT_MAX];
    /* Of its latest generation. */
    _Atomic uint64_t run, generation, restarts, rank, size;
};

struct operation_metrics {
    struct histogram wait, transfer;
    int64_t pending_since; /* of the oldest, on the monotonic clock; or 0 */
    uint64_t failures;
};

struct metrics_page {
    struct member_identity member;
    struct pool_gauges pools[MEMORY_KIND_COUNT];

    /* Under the engine's lock. */
    uint64_t steps; /* that have ended */
    struct operation_metrics operations[METERED_KINDS];
    struct rail_metrics rails[STATS_RAILS_MAX];
    vb_counters counters; /* those of the data path; it grows, so it comes last */
};
_Static_assert(sizeof(struct metrics_page) <= METRICS_PAGE_BYTES, "its file has a fixed size");

/* A blank page, which readers find for as long as the descriptor is open. */
vb_status metrics_page_create(struct metrics_page **page, int *fd);
void metrics_page_unmap(struct metrics_page *page);

/* Copies the page behind a path in /proc. False if it leads to something else, or has gone. */
bool metrics_page_read(const char *path, struct metrics_page *copy);

static inline void histogram_add(struct histogram *histogram, int64_t nanos, uint64_t times)
{
    int bucket = 0;
    while (bucket < HISTOGRAM_BOUNDS && nanos > histogram_bounds[bucket])
        bucket++;
    histogram->counts[bucket] += times;
    histogram->sum += (double)nanos * (double)times;
}
