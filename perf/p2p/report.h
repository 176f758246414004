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

/* In the columns' unit. */
double p2p_bandwidth(const struct p2p_options *options, size_t bytes, double rate);
const char *p2p_bandwidth_unit(const struct p2p_options *options);

vb_status p2p_report_begin(struct p2p_report *report);
vb_status p2p_report_row(struct p2p_report *report, size_t bytes, const struct outcome *outcome);
vb_status p2p_report_end(struct p2p_report *report, bool ok);
