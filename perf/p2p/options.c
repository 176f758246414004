#include "perf/p2p/options.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/endpoint.h"
#include "config/name_filter.h"
#include "perf/flag.h"
#include "tools/command.h"
#include "tools/flag_table.h"

#define SECONDS_MAX 604800
#define LANES_MAX 1024
#define DEPTH_MAX 15000
#define INLINE_MAX 1024
#define ALL_SIZES_LAST (8 * MIB)
/* A ping-pong has one message in flight, but need not wait for its completion. */
#define LATENCY_DEPTH 16

enum {
    FLAG_TCLASS = FLAG_LONG_ONLY,
    FLAG_GBITS,
    FLAG_NP,
    FLAG_LISTEN,
    FLAG_PERCENTILES,
    FLAG_JSON,
    FLAG_MIN_BW,
    FLAG_MAX_LAT,
};

static const struct flag_row rows[] = {
    {'d', "ib-dev", "DEVICE", "the RDMA device (the nearest)"},
    {'i', "ib-port", "N", "its port (an active one)"},
    {'x', "gid-index", "N", "the entry of the GID table (the best)"},
    {'m', "mtu", "BYTES", "256, 512, 1024, 2048 or 4096 (the port's)"},
    {'I', "inline_size", "BYTES", "the longest work request that goes inline"},
    {'S', "sl", "N", "the service level (0)"},
    {FLAG_TCLASS, "tclass", "N", "the traffic class (0)"},
    {'s', "size", "SIZE", "of a message (65536, or 2 for latency)"},
    {'a', "all", NULL, "every power of two from 2 to 8M"},
    {'n', "iters", "N", "messages on each queue pair (1000, or 5000 for write_bw)"},
    {'D', "duration", "SECONDS", "run each size this long instead"},
    {'q', "qp", "N", "queue pairs; without verbs, channels or windows (1)"},
    {'t', "tx-depth", "N", "unfinished messages on each (128, or 16 for latency)"},
    {'b', "bidirectional", NULL, "both ends send, and the bandwidths are added"},
    {'p', "port", "N", "the server's TCP port (18515)"},
    {'F', "CPU-freq", NULL, "accepted: the clock does not depend on the CPU's frequency"},
    {FLAG_GBITS, "report_gbits", NULL, "Gb/sec (10^9 bits) in place of MB/sec (2^20 bytes)"},
    {FLAG_NP, "np", "2", "start both ends here"},
    {FLAG_LISTEN, "listen", "ADDRESS", "give localhost to keep the server off the network"},
    {FLAG_PERCENTILES, "percentiles", NULL, "add the messages' p50, p90, p99 and longest time"},
    {FLAG_JSON, "json", NULL, "print one JSON document in place of the table"},
    {FLAG_MIN_BW, "min-bw", "RATE", "exit with 3 if a row's BW average is lower"},
    {FLAG_MAX_LAT, "max-lat", "USEC", "exit with 3 if a row's t_avg is higher"},

    /* The rest of perftest's. */
    {'c', "connection"},
    {'C', "report-cycles"},
    {'e', "events"},
    {'f', "margin"},
    {'g', "mcg"},
    {'H', "report-histogram"},
    {'l', "post_list"},
    {'L', "hop_limit"},
    {'M', "MGID"},
    {'N', "noPeak"},
    {'o', "outs"},
    {'O', "dualport"},
    {'Q', "cq-mod"},
    {'r', "rx-depth"},
    {'R', "rdma_cm"},
    {'T', "tos"},
    {'u', "qp-timeout"},
    {'U', "report-unsorted"},
    {'V', "version"},
    {'w', "limit_bw"},
    {'W', "report-counters"},
    {'X', "vector"},
    {'y', "limit_msgrate"},
    {'z', "com_rdma_cm"},
};

static const char *counterpart_of(int code)
{
    switch (code) {
    case 'c':
        return ": queue pairs are always RC";
    case 'H':
    case 'U':
        return ": use --percentiles";
    case 'u':
        return ": set VERBENA_IB_TIMEOUT";
    case 'w':
    case 'y':
        return ": use --min-bw";
    default:
        return "";
    }
}

static vb_status parse_device(const char *text, struct p2p_options *options)
{
    struct span name = span_of(text);
    if (!name.length || name.length >= (int)sizeof options->device || strpbrk(text, ",:^=") ||
        !name_filter_is_valid(text))
        return FAIL(VB_ERR_INVALID, "\"%.200s\" is not one device's name, such as mlx5_0", text);
    snprintf(options->device, sizeof options->device, "%.*s", name.length, name.start);
    return VB_OK;
}

static vb_status parse_mtu(const char *text, int *mtu)
{
    static const char *const names[] = {"256", "512", "1024", "2048", "4096", NULL};
    int index;
    TRY(flag_choice(text, names, &index));
    *mtu = 256 << index;
    return VB_OK;
}

static vb_status only_if(bool allowed, const char *tests)
{
    return allowed ? VB_OK : FAIL(VB_ERR_INVALID, "it is only for the %s tests", tests);
}

static vb_status set(bool *flag)
{
    *flag = true;
    return VB_OK;
}

static vb_status apply(void *context, const struct flag_row *row, const char *text)
{
    struct p2p_options *options = context;
    bool latency = options->kind->latency;
    if (row->code == FLAG_TCLASS || (row->code < FLAG_LONG_ONLY && strchr("dixmIS", row->code)))
        options->verbs_flag = row->name;
    switch (row->code) {
    case 'd':
        return parse_device(text, options);
    case 'i':
        return flag_integer(text, 1, UINT8_MAX, &options->device_port);
    case 'x':
        return flag_integer(text, 0, UINT8_MAX, &options->gid_index);
    case 'm':
        return parse_mtu(text, &options->tuning.mtu);
    case 'I':
        TRY(flag_integer(text, 0, INLINE_MAX, &options->tuning.inline_bytes));
        return only_if(options->kind->verb != VERB_READ || !options->tuning.inline_bytes,
                       "write and send");
    case 'S':
        return flag_integer(text, 0, 15, &options->service_level);
    case FLAG_TCLASS:
        return flag_integer(text, 0, UINT8_MAX, &options->traffic_class);
    case 's':
        return flag_message_size(text, &options->first_bytes);
    case 'a':
        return set(&options->all_sizes);
    case 'n':
        return flag_integer(text, 1, FLAG_ITERATIONS_MAX, &options->iterations);
    case 'D':
        return flag_integer(text, 1, SECONDS_MAX, &options->seconds);
    case 'q':
        TRY(flag_integer(text, 1, LANES_MAX, &options->lanes));
        return only_if(!latency || options->lanes == 1, "bandwidth");
    case 't':
        return flag_integer(text, 1, DEPTH_MAX, &options->depth);
    case 'b':
        TRY(only_if(!latency, "bandwidth"));
        return set(&options->bidirectional);
    case 'p':
        return flag_integer(text, 1, UINT16_MAX, &options->port);
    case 'F':
        return VB_OK;
    case FLAG_GBITS:
        return set(&options->gbits);
    case FLAG_NP:
        if (flag_integer(text, 0, 2, &options->ranks) != VB_OK || options->ranks == 1)
            return FAIL(VB_ERR_INVALID, "this test takes 2 ranks; `verbena perf pairs` takes more");
        return VB_OK;
    case FLAG_LISTEN:
        options->listen = text;
        return VB_OK;
    case FLAG_PERCENTILES:
        return set(&options->percentiles);
    case FLAG_JSON:
        return set(&options->json);
    case FLAG_MIN_BW:
        TRY(only_if(!latency, "bandwidth"));
        return flag_positive(text, &options->min_bw);
    case FLAG_MAX_LAT:
        TRY(only_if(latency, "latency"));
        return flag_positive(text, &options->max_latency);
    default:
        return FAIL(VB_ERR_INVALID, "this flag of perftest is not supported%s",
                    counterpart_of(row->code));
    }
}

static int check_hosts(const char *title, const struct p2p_options *options)
{
    const char *host = options->server ? options->server : options->listen;
    struct endpoint endpoint;
    if (host && !endpoint_parse_host(span_of(host), &endpoint))
        return command_misuse(
            title, "\"%.200s\" is not a host's name or address; a port goes in -p", host);
    if (options->server && options->listen)
        return command_misuse(title, "--listen is for the server, which takes no host");
    if (host && options->ranks)
        return command_misuse(title, "--np starts both ends here, so it takes no host");
    return EXIT_SUCCESS;
}

bool p2p_parse(const struct p2p_kind *kind, int argc, char **argv, struct p2p_options *options,
               int *exit_status)
{
    static const struct flag_table table = {
        rows, COUNT_OF(rows), "[HOST]",
        "Without a host, waits for a client; with one, connects to the server there.\n"
        "Under a launcher, or with --np 2, rank 0 is the server and rank 1 the client.",
        apply};
    *options = (struct p2p_options){
        .kind = kind,
        .port = 18515,
        .device_port = P2P_UNSET,
        .gid_index = P2P_UNSET,
        .service_level = P2P_UNSET,
        .traffic_class = P2P_UNSET,
        /* As in perftest, a stream of writes or reads has none unless it is asked for. */
        .tuning.inline_bytes =
            kind->verb == VERB_SEND || (kind->verb == VERB_WRITE && kind->latency) ? P2P_UNSET : 0,
        .first_bytes = kind->latency ? 2 : 64 * KIB,
        .iterations = kind->verb == VERB_WRITE && !kind->latency ? 5000 : 1000,
        .lanes = 1,
        .depth = kind->latency ? LATENCY_DEPTH : 128,
    };
    if (!flag_table_parse(&table, argc, argv, options, &options->server, exit_status))
        return false;
    if (options->all_sizes)
        options->first_bytes = 2;
    options->last_bytes = options->all_sizes ? ALL_SIZES_LAST : options->first_bytes;
    *exit_status = check_hosts(argv[0], options);
    return *exit_status == EXIT_SUCCESS;
}
