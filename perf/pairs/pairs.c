/* The pairwise sweep: every pair of ranks, each way, and who is to blame for the slow ones. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/heap.h"
#include "perf/flag.h"
#include "perf/output.h"
#include "perf/p2p/traffic.h"
#include "perf/pairs/blame.h"
#include "perf/pairs/rounds.h"
#include "perf/perf.h"
#include "tools/command.h"
#include "tools/flag_table.h"

#define RANKS_MAX 2048 /* rank 0 holds the square of it */
#define DEPTH 16
#define PINGS 100
#define PING_BYTES 8
#define PAIRS_SHOWN 20
#define TABLE_ROWS_MAX 496 /* those of 32 ranks */

struct pairs_options {
    int ranks, iterations, repeats;
    size_t bytes;
    bool serial, json;
    double min_bw; /* GB/s; 0: none */
};

/* A rank's rails, as a comma list. Its messages are spread over them, so they are judged as one. */
struct port_name {
    char text[RAILS_MAX * sizeof(struct short_text)];
};

/* The tables have a row for each rank. Rank 0 gathers them all, and the others have their own. */
struct pairs {
    const struct pairs_options *options;
    vb_comm *comm;
    struct raw_context context;
    const struct roster *roster;
    float *bandwidths, *latencies; /* [from * ranks + to], in GB/s and microseconds */
    struct port_name *rdma_ports;  /* by rank */
    struct short_text store_host;  /* as other hosts reach it, if there are any */
    uint64_t wrong;
    uint8_t too_slow;
    json_t *document;
};

/* ---- Flags ---- */

enum { FLAG_NP = FLAG_LONG_ONLY, FLAG_SERIAL, FLAG_JSON, FLAG_MIN_BW };

static const struct flag_row rows[] = {
    {FLAG_NP, "np", "N", "start N ranks here; with 0, be one of a launcher's (0)"},
    {'s', "size", "SIZE", "of a message (1M)"},
    {'n', "iters", "N", "messages in one measurement (100)"},
    {'r', "repeats", "N", "measurements each way, of which the best counts (3)"},
    {FLAG_SERIAL, "serial", NULL, "one pair at a time, for ranks that share ports or cores"},
    {FLAG_JSON, "json", NULL, "print one JSON document, with every pair"},
    {FLAG_MIN_BW, "min-bw", "GB/S", "a pair below this is slow, and makes the exit status 3"},
};

static vb_status apply(void *context, const struct flag_row *row, const char *text)
{
    struct pairs_options *options = context;
    switch (row->code) {
    case FLAG_NP:
        return flag_integer(text, 0, RANKS_MAX, &options->ranks);
    case 's':
        return flag_message_size(text, &options->bytes);
    case 'n':
        return flag_integer(text, 1, FLAG_ITERATIONS_MAX, &options->iterations);
    case 'r':
        return flag_integer(text, 1, 1000, &options->repeats);
    case FLAG_MIN_BW:
        return flag_positive(text, &options->min_bw);
    default:
        *(row->code == FLAG_JSON ? &options->json : &options->serial) = true;
        return VB_OK;
    }
}

/* ---- Measuring ---- */

static vb_status measure_link(struct pairs *pairs, struct raw_link *raw)
{
    const struct pairs_options *options = pairs->options;
    bool lower = vb_rank(pairs->comm) < raw->peer;
    struct outcome outcome;
    for (int turn = 0; turn < 2 * options->repeats; turn++) {
        bool sends = lower == (turn % 2 == 0);
        struct traffic traffic = {options->bytes, options->iterations, 0, sends, !sends};
        TRY(traffic_measure(raw, &traffic, &outcome));
        float *best = &pairs->bandwidths[raw->peer];
        if (sends) {
            *best = MAX(*best, (float)(outcome.rate * (double)options->bytes / 1e9));
            pairs->wrong += outcome.wrong;
        }
    }
    raw->spec.ping_pong = true;
    TRY(traffic_measure(raw, &(struct traffic){PING_BYTES, PINGS, 0, lower, !lower}, &outcome));
    pairs->latencies[raw->peer] = (float)outcome.times.percentile[PERCENTILE_50];
    pairs->wrong += lower ? outcome.wrong : 0;
    return VB_OK;
}

static vb_status measure_pair(struct pairs *pairs, int peer)
{
    struct raw_link_spec spec = {
        .verb = VERB_SEND, .largest = pairs->options->bytes, .lanes = 1, .depth = DEPTH};
    struct raw_link raw;
    vb_status status = raw_link_open(&raw, &pairs->context, peer, &spec);
    if (status == VB_OK)
        status = measure_link(pairs, &raw);
    raw_link_close(&raw, status);
    return status;
}

static vb_status measure_round(struct pairs *pairs, int round)
{
    int rank = vb_rank(pairs->comm), ranks = vb_size(pairs->comm);
    int peer = pairs_partner(ranks, round, rank);
    bool serial = pairs->options->serial;
    for (int turn = 0; turn < (serial ? ranks : 1); turn++) {
        if (serial && pairs_partner(ranks, round, turn) < turn)
            continue;
        if (peer >= 0 && (!serial || turn == MIN(rank, peer)))
            TRY(measure_pair(pairs, peer));
        TRY(vb_barrier(pairs->comm, NULL, NULL));
    }
    return VB_OK;
}

static void name_rails(struct transport *verbs, struct port_name *name)
{
    const struct verbs_port *port;
    for (unsigned i = 0; verbs && (port = verbs_rail_port(verbs, i)); i++)
        text_append(name->text, sizeof name->text, "%s%s", i ? "," : "",
                    verbs_port_name(port).text);
}

static bool offers_loopback(const struct roster *roster, int rank)
{
    struct address address;
    return address_parse(roster->members[rank]->address, 0, &address) == VB_OK &&
           address_is_loopback(&address);
}

/* Ranks on the store's host may know it only as loopback, so one on another host tells them. */
static vb_status learn_store_host(struct pairs *pairs)
{
    const struct roster *roster = pairs->roster;
    int root = 0;
    while (root < roster->size && offers_loopback(roster, root))
        root++;
    if (root == roster->size)
        return VB_OK;
    if (roster->store_host.length)
        pairs->store_host = address_host(&roster->store_host);
    return vb_broadcast(pairs->comm, &pairs->store_host, sizeof pairs->store_host, VB_U8, root,
                        NULL, NULL);
}

static vb_status measure_all(struct pairs *pairs)
{
    vb_comm *comm = pairs->comm;
    size_t ranks = vb_size(comm), held = vb_rank(comm) == 0 ? ranks : 1;
    pairs->bandwidths = heap_calloc(held * ranks, sizeof(float));
    pairs->latencies = heap_calloc(held * ranks, sizeof(float));
    pairs->rdma_ports = heap_calloc(held, sizeof(struct port_name));
    if (!pairs->bandwidths || !pairs->latencies || !pairs->rdma_ports)
        return VB_ERR_NOMEM;
    name_rails(pairs->context.transports[TRANSPORT_VERBS], pairs->rdma_ports);
    TRY(learn_store_host(pairs));

    for (int round = 0; round < pairs_rounds(ranks); round++)
        TRY(measure_round(pairs, round));
    TRY(vb_gather(comm, pairs->bandwidths, pairs->bandwidths, ranks, VB_F32, 0, NULL, NULL));
    TRY(vb_gather(comm, pairs->latencies, pairs->latencies, ranks, VB_F32, 0, NULL, NULL));
    TRY(vb_gather(comm, pairs->rdma_ports, pairs->rdma_ports, sizeof(struct port_name), VB_U8, 0,
                  NULL, NULL));
    return vb_allreduce(comm, &pairs->wrong, &pairs->wrong, 1, VB_U64, VB_SUM, NULL, NULL);
}

/* ---- Judging, on rank 0. Each transport's pairs are compared among themselves. ---- */

static const char *host_of(const struct pairs *pairs, int rank)
{
    return pairs->roster->members[rank]->host_name;
}

static const char *port_of(const struct pairs *pairs, enum transport_kind kind, int rank)
{
    if (kind != TRANSPORT_TCP)
        return kind == TRANSPORT_VERBS ? pairs->rdma_ports[rank].text : transport_names[kind];
    return pairs->store_host.text[0] && offers_loopback(pairs->roster, rank)
               ? pairs->store_host.text
               : pairs->roster->members[rank]->address;
}

static void take_readings(const struct pairs *pairs, enum transport_kind kind, int *sites,
                          float *bandwidths)
{
    const struct roster *roster = pairs->roster;
    for (int rank = 0; rank < roster->size; rank++) {
        int site = 0;
        while (roster->members[site]->host != roster->members[rank]->host ||
               strcmp(port_of(pairs, kind, site), port_of(pairs, kind, rank)) != 0)
            site++;
        sites[rank] = site;
        for (int peer = 0, at = rank * roster->size; peer < roster->size; peer++, at++)
            bandwidths[at] = peer != rank && roster_transport(roster, rank, peer) == kind
                                 ? pairs->bandwidths[at]
                                 : NAN;
    }
}

static void append(struct pairs *pairs, const char *list, json_t *item)
{
    json_array_append_new(json_object_get(pairs->document, list), item);
}

static json_t *describe_end(const struct pairs *pairs, enum transport_kind kind, int rank)
{
    return json_pack("{si ss ss}", "rank", rank, "host", host_of(pairs, rank), "port",
                     port_of(pairs, kind, rank));
}

static void tell_sites(struct pairs *pairs, enum transport_kind kind,
                       const struct findings *findings)
{
    for (int site = 0; site < pairs->roster->size; site++) {
        const struct site_record *record = &findings->sites[site];
        const char *host = host_of(pairs, site), *port = port_of(pairs, kind, site);
        if (record->blamed && pairs->options->json)
            append(pairs, "slow_ports",
                   json_pack("{ss ss si si}", "host", host, "port", port, "slow_pairs",
                             record->slow, "pairs", record->pairs));
        else if (record->blamed)
            printf("slow port: %s %s, in %d of its %d pairs\n", host, port, record->slow,
                   record->pairs);
    }
}

static void print_table(const struct pairs *pairs, enum transport_kind kind,
                        const struct readings *readings, const struct findings *findings)
{
    if (findings->pairs > TABLE_ROWS_MAX) {
        printf("# too many %s pairs for a table; --json lists them\n", transport_names[kind]);
        return;
    }
    int ranks = readings->ranks, width = (int)strlen("host a");
    for (int rank = 0; rank < ranks; rank++)
        width = MAX(width, (int)strlen(host_of(pairs, rank)));
    printf("#%4s %-*s %5s %-*s %9s %11s %11s %9s\n", "a", width, "host a", "b", width, "host b",
           "transport", "a>b (GB/s)", "b>a (GB/s)", "usec");
    for_each_pair (readings, a, b)
        printf("%5d %-*s %5d %-*s %9s %11.3f %11.3f %9.2f%s\n", a, width, host_of(pairs, a), b,
               width, host_of(pairs, b), transport_names[kind], pairs->bandwidths[a * ranks + b],
               pairs->bandwidths[b * ranks + a], pairs->latencies[a * ranks + b],
               pair_bandwidth(readings, a, b) < findings->floor ? "  slow" : "");
}

/* JSON has them all, and text the slow ones that no port accounts for. */
static void tell_pairs(struct pairs *pairs, enum transport_kind kind,
                       const struct readings *readings, const struct findings *findings)
{
    int ranks = readings->ranks, unexplained = 0;
    for_each_pair (readings, a, b) {
        double there = pairs->bandwidths[a * ranks + b], back = pairs->bandwidths[b * ranks + a];
        double latency = pairs->latencies[a * ranks + b];
        bool slow = pair_bandwidth(readings, a, b) < findings->floor;
        if (pairs->options->json)
            append(pairs, "pairs",
                   json_pack("{so so ss sf sf sf sb}", "a", describe_end(pairs, kind, a), "b",
                             describe_end(pairs, kind, b), "transport", transport_names[kind],
                             "a_to_b", there, "b_to_a", back, "latency_us", latency, "slow", slow));
        else if (slow && !findings->sites[readings->sites[a]].blamed &&
                 !findings->sites[readings->sites[b]].blamed && unexplained++ < PAIRS_SHOWN)
            printf("slow pair: rank %d (%s %s) and rank %d (%s %s): %.3g GB/s there, %.3g back, "
                   "%.2f usec\n",
                   a, host_of(pairs, a), port_of(pairs, kind, a), b, host_of(pairs, b),
                   port_of(pairs, kind, b), there, back, latency);
    }
    if (unexplained > PAIRS_SHOWN)
        printf("and %d more slow pairs, which --json lists\n", unexplained - PAIRS_SHOWN);
}

static vb_status judge_transport(struct pairs *pairs, enum transport_kind kind, int *sites,
                                 float *bandwidths)
{
    struct readings readings = {pairs->roster->size, sites, bandwidths};
    struct findings findings;
    take_readings(pairs, kind, sites, bandwidths);
    TRY(blame_assign(&readings, pairs->options->min_bw, &findings));
    pairs->too_slow |= pairs->options->min_bw > 0 && findings.slow;
    if (findings.pairs && !pairs->options->json)
        print_table(pairs, kind, &readings, &findings);
    if (findings.pairs && pairs->options->json)
        append(pairs, "transports",
               json_pack("{ss si si sf sf}", "transport", transport_names[kind], "pairs",
                         findings.pairs, "slow_pairs", findings.slow, "typical", findings.typical,
                         "slow_below", findings.floor));
    else if (findings.pairs)
        printf("%s: typically %.3g GB/s; %d of %d pairs below %.3g GB/s\n", transport_names[kind],
               findings.typical, findings.slow, findings.pairs, findings.floor);
    tell_sites(pairs, kind, &findings);
    tell_pairs(pairs, kind, &readings, &findings);
    free(findings.sites);
    return VB_OK;
}

static vb_status judge_all(struct pairs *pairs)
{
    const struct pairs_options *options = pairs->options;
    size_t ranks = pairs->roster->size;
    if (options->json)
        pairs->document =
            json_pack("{ss ss si sI si so sI s[] s[] s[]}", "version", vb_version(), "test",
                      "pairs", "ranks", (int)ranks, "size", (json_int_t)options->bytes, "iters",
                      options->iterations, "min_bw", json_threshold(options->min_bw), "wrong",
                      (json_int_t)pairs->wrong, "transports", "slow_ports", "pairs");
    else
        printf("# %zu ranks; each pair, each way: the best of %d times %d messages of %s\n", ranks,
               options->repeats, options->iterations, text_bytes(options->bytes).text);

    int *sites = heap_calloc(ranks, sizeof *sites);
    float *bandwidths = heap_calloc(ranks * ranks, sizeof *bandwidths);
    vb_status status = sites && bandwidths ? VB_OK : VB_ERR_NOMEM;
    for (int kind = 0; kind < TRANSPORT_COUNT && status == VB_OK; kind++)
        status = judge_transport(pairs, kind, sites, bandwidths);
    free(sites);
    free(bandwidths);
    TRY(status);
    if (options->json)
        json_object_set_new(pairs->document, "ok", json_boolean(!pairs->wrong && !pairs->too_slow));
    TRY(options->json ? json_print(pairs->document) : table_flush());
    if (pairs->wrong)
        command_complain("%" PRIu64 " bytes arrived wrong", pairs->wrong);
    if (pairs->too_slow)
        command_complain("some pairs are below %g GB/s", options->min_bw);
    return VB_OK;
}

static vb_status run(struct pairs *pairs)
{
    int ranks = vb_size(pairs->comm);
    if (ranks < 2 || ranks > RANKS_MAX)
        return FAIL(VB_ERR_INVALID,
                    "pairs takes 2 to %d ranks, and the job has %d; use --np or a launcher",
                    RANKS_MAX, ranks);
    TRY(raw_context_open(&pairs->context, NULL));
    TRY(raw_context_connect(&pairs->context, pairs->comm));
    pairs->roster = &pairs->context.roster;
    TRY(measure_all(pairs));
    if (vb_rank(pairs->comm) == 0)
        TRY(judge_all(pairs));
    return vb_broadcast(pairs->comm, &pairs->too_slow, 1, VB_U8, 0, NULL, NULL);
}

int pairs_main(const struct perf_test *test, int argc, char **argv)
{
    static const struct flag_table table = {
        rows, COUNT_OF(rows), NULL,
        "Measures every pair of ranks, each way, and names the slow hosts and ports.", apply};
    struct pairs_options options = {.bytes = MIB, .iterations = 100, .repeats = 3};
    int exit_status;
    if (!flag_table_parse(&table, argc, argv, &options, NULL, &exit_status))
        return exit_status;
    if (options.ranks)
        return perf_launch(test, options.ranks, argc, argv);

    struct pairs pairs = {&options};
    vb_status joined = vb_init(NULL, &pairs.comm);
    if (joined != VB_OK)
        return command_conclude(joined);
    exit_status =
        run(&pairs) == VB_OK ? perf_outcome(pairs.wrong, pairs.too_slow) : perf_fail(pairs.comm);
    json_decref(pairs.document);
    free(pairs.bandwidths);
    free(pairs.latencies);
    free(pairs.rdma_ports);
    exit_status = perf_leave(pairs.comm, exit_status);
    raw_context_close(&pairs.context);
    return exit_status;
}
