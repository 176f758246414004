/* What rank 0 prints of a sweep: nccl-tests' table, row by row, or one JSON document at the end;
 * and with -J, nccl-tests' own JSON in a file. */
#pragma once

#include <jansson.h>
#include <stdio.h>
#include <time.h>

#include "base/text.h"
#include "perf/collectives/bench.h"
#include "perf/collectives/members.h"

enum memory_use { USE_POOL, USE_SCRATCH, USE_DEVICE_POOL, USE_DEVICE_SCRATCH, USE_COUNT };

struct summary {
    uint64_t memory_bytes[USE_COUNT]; /* with -M: the most of any rank */
    uint64_t wrong, path_bytes[PATH_COUNT];
    double busbw; /* the mean over all results */
    bool failed, too_slow;
};

struct report {
    const char *test;
    const struct swept_operation *operation;
    const struct sweep_options *options;
    const struct traffic_matrix *matrix;
    int group_ranks;
    char **arguments;
    json_t *document; /* a JSON format's; release it with json_decref */
    FILE *file;       /* -J's, while it is open */
};

struct report_format {
    vb_status (*begin)(struct report *report, const struct member *members, int ranks);
    vb_status (*row)(struct report *report, const struct row *row);
    vb_status (*end)(struct report *report, const struct summary *summary);
};

extern const struct report_format report_table, report_json, report_nccl_json;

/* The local time, as nccl-tests writes it. */
static inline struct short_text report_timestamp(void)
{
    struct short_text text;
    strftime(text.text, sizeof text.text, "%F %T", localtime(&(time_t){time(NULL)}));
    return text;
}
