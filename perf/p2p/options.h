/* The flags of the point-to-point tests: perftest's, and a few more. */
#pragma once

#include "perf/p2p/raw_link.h"
#include "tools/flag_table.h"

#define P2P_UNSET (-1)

/* What --output prints in place of the table. */
enum figure { FIGURE_BANDWIDTH, FIGURE_MESSAGE_RATE, FIGURE_LATENCY, FIGURE_NONE };

struct p2p_options {
    const struct p2p_kind *kind;
    const char *server; /* to connect to, or NULL */
    const char *listen;
    int port, ranks;

    char device[64];
    int device_port, gid_index, service_level, traffic_class; /* or P2P_UNSET */
    int qp_timeout, retry_count, pkey_index;                  /* the same */
    bool ipv6;
    struct verbs_tuning tuning;
    const char *verbs_flag; /* the name of one that was given and needs verbs, or NULL */

    size_t first_bytes, last_bytes;
    int iterations, seconds, lanes, depth;
    int outstanding_reads; /* 0: as many as the depth and the device allow */
    bool all_sizes, bidirectional, reversed, endless;

    bool gbits, percentiles, json, no_peak, cpu_util, histogram, unsorted, out_json;
    const char *out_json_file;
    int figure; /* enum figure */
    bool prints_version;
    double min_bw, min_rate, max_latency; /* in the columns' units; 0: none */
};

extern const struct flag_table p2p_flags;
/* As flag_table_parse. */
bool p2p_parse(const struct p2p_kind *kind, int argc, char **argv, struct p2p_options *options,
               int *exit_status);
