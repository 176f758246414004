/* What a point-to-point test prints: a table, row by row, or one JSON document at the end. */
#pragma once

#include <jansson.h>

#include "perf/p2p/options.h"
#include "perf/p2p/traffic.h"

struct p2p_report {
    const char *test;
    const struct p2p_options *options;
    const struct raw_link *raw;
    json_t *document; /* with --json; release it with json_decref */
};

struct p2p_row {
    size_t bytes;
    struct outcome outcome;
    struct samples samples; /* with -H or -U */
    double cpu_busy;        /* with --cpu_util */
};

static inline bool p2p_prints_table(const struct p2p_options *options)
{
    return !options->json && options->figure == FIGURE_NONE;
}

/* In the columns' unit. */
double p2p_bandwidth(const struct p2p_options *options, size_t bytes, double rate);
const char *p2p_bandwidth_unit(const struct p2p_options *options);

/* Such as "RDMA_Write BW Test", with that between the words. */
struct short_text p2p_title(const struct p2p_options *options, const char *separator);
/* What --output asks for. */
double p2p_figure(const struct p2p_options *options, const struct p2p_row *row);
/* The reads that a queue pair may have in flight. */
int p2p_outstanding_reads(const struct p2p_report *report);

vb_status p2p_report_begin(struct p2p_report *report);
/* It may sort the samples. */
vb_status p2p_report_row(struct p2p_report *report, struct p2p_row *row);
vb_status p2p_report_end(struct p2p_report *report, bool ok);
