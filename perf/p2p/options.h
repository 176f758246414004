/* The flags of the point-to-point tests: perftest's, and a few more. */
#pragma once

#include "perf/p2p/raw_link.h"

#define P2P_UNSET (-1)

struct p2p_options {
    const struct p2p_kind *kind;
    const char *server; /* to connect to, or NULL */
    const char *listen;
    int port, ranks;

    char device[64];
    int device_port, gid_index, service_level, traffic_class; /* or P2P_UNSET */
    struct verbs_tuning tuning;
    const char *verbs_flag; /* the name of one that was given and needs verbs, or NULL */

    size_t first_bytes, last_bytes;
    int iterations, seconds, lanes, depth;
    bool all_sizes, bidirectional;

    bool gbits, percentiles, json;
    double min_bw, max_latency; /* in the columns' units; 0: none */
};

/* As flag_table_parse. */
bool p2p_parse(const struct p2p_kind *kind, int argc, char **argv, struct p2p_options *options,
               int *exit_status);
