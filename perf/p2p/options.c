#include "perf/p2p/options.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/endpoint.h"
#include "config/name_filter.h"
#include "perf/flag.h"
#include "tools/command.h"
#include "tools/flag_table.h"

#define SECONDS_MAX 604800
#define ENDLESS_SECONDS 5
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
    FLAG_PKEY,
    FLAG_RETRY_COUNT,
    FLAG_IPV6,
    FLAG_REVERSED,
    FLAG_ENDLESS,
    FLAG_OUTPUT,
    FLAG_OUT_JSON,
    FLAG_OUT_JSON_FILE,
    FLAG_CPU_UTIL,
    FLAG_NO_EFFECT, /* and the codes after it */
};

/* Why the rest of perftest's flags are refused. */
#define NO_CM "queue pairs connect over TCP, without rdma_cm"
#define ONLY_RC "queue pairs are always RC"
#define OWN_QUEUES "the library sets up and polls its own queues"
#define OWN_MEMORY "the buffers are the pool's, on the host; see `verbena perf sendrecv --memory`"
#define OWN_PATH "the port and the peer give the path"
#define NO_PACING "messages go as fast as they can"
#define NO_OFFLOAD "the library does not use that feature of the NIC"
#define NO_RAW "Verbena sends no raw Ethernet"
#define NO_REPORT "there is no such report"

static const struct flag_row rows[] = {
    {'d', "ib-dev", "DEVICE", "the RDMA device (the nearest)"},
    {'i', "ib-port", "N", "its port (an active one)"},
    {'x', "gid-index", "N", "the entry of the GID table (the best)"},
    {'m', "mtu", "BYTES", "256, 512, 1024, 2048 or 4096 (the port's)"},
    {'I', "inline_size", "BYTES", "the longest work request that goes inline"},
    {'S', "sl", "N", "the service level (0)"},
    {FLAG_TCLASS, "tclass", "N", "the traffic class (0)"},
    {'u', "qp-timeout", "N", "the NIC resends after 4.096 usec times 2 to this power (20)"},
    {FLAG_RETRY_COUNT, "retry_count", "N", "how often it resends (7)"},
    {FLAG_PKEY, "pkey_index", "N", "the entry of the table of partition keys (0)"},
    {FLAG_IPV6, "ipv6", NULL, "on RoCE and without -x, take an IPv6 GID"},
    {'s', "size", "SIZE", "of a message (65536, or 2 for latency)"},
    {'a', "all", NULL, "every power of two from 2 to 8M"},
    {'n', "iters", "N", "messages on each queue pair (1000, or 5000 for write_bw)"},
    {'D', "duration", "SECONDS", "run each size this long instead"},
    {'q', "qp", "N", "queue pairs; without verbs, channels or windows (1)"},
    {'t', "tx-depth", "N", "unfinished messages on each (128, or 16 for latency)"},
    {'b', "bidirectional", NULL, "both ends send, and the bandwidths are added"},
    {'o', "outs", "N", "the most reads in flight on each queue pair (the device's limit)"},
    {FLAG_REVERSED, "reversed", NULL, "the server writes, reads or sends, and not the client"},
    {FLAG_ENDLESS, "run_infinitely", NULL, "print a row every -D seconds (5), until interrupted"},
    {'p', "port", "N", "the server's TCP port (18515)"},
    {FLAG_GBITS, "report_gbits", NULL, "Gb/sec (10^9 bits) in place of MB/sec (2^20 bytes)"},
    {'N', "noPeak", NULL, "give the peak as 0"},
    {'H', "report-histogram", NULL, "list a latency test's samples, sorted"},
    {'H', "report-histogrm"},
    {'U', "report-unsorted", NULL, "list them in their order"},
    {FLAG_CPU_UTIL, "cpu_util", NULL, "add how busy this host's CPUs were, in percent"},
    {FLAG_OUTPUT, "output", "FIGURE", "print only a row's bandwidth, message_rate or latency"},
    {FLAG_OUT_JSON, "out_json", NULL, "also write the last row as perftest's JSON"},
    {FLAG_OUT_JSON_FILE, "out_json_file", "FILE", "where that goes (perftest_out.json)"},
    {'w', "limit_bw", "RATE", "as --min-bw"},
    {'y', "limit_msgrate", "MPPS", "exit with 3 if a row's MsgRate is lower"},
    {'V', "version", NULL, "print the version"},
    {FLAG_NP, "np", "2", "start both ends here"},
    {FLAG_LISTEN, "listen", "ADDRESS", "give localhost to keep the server off the network"},
    {FLAG_PERCENTILES, "percentiles", NULL, "add the messages' p50, p90, p99 and longest time"},
    {FLAG_JSON, "json", NULL, "print one JSON document in place of the table"},
    {FLAG_MIN_BW, "min-bw", "RATE", "exit with 3 if a row's BW average is lower"},
    {FLAG_MAX_LAT, "max-lat", "USEC", "exit with 3 if a row's t_avg is higher"},

    {'F', "CPU-freq", NULL, "accepted: the clock does not depend on the CPU's frequency"},
    {'Q', "cq-mod", "N", "accepted: the library chooses which messages get a completion"},
    {'r', "rx-depth", "N", "accepted: -t sets how many receives are posted"},
    {'f', "margin", "SECONDS", "accepted: -D has no margins"},
    {FLAG_NO_EFFECT, "perform_warm_up", NULL, "accepted: an untimed message always goes first"},
    {FLAG_NO_EFFECT + 1, "data_validation", NULL, "accepted: the data is always checked"},
    {FLAG_NO_EFFECT + 2, "use_hugepages", NULL, "accepted: the pool takes huge pages where it can"},
    {FLAG_NO_EFFECT + 3, "use_old_post_send", NULL, "accepted: ibv_post_send is always used"},
    {FLAG_NO_EFFECT + 4, "mr_per_qp", NULL, "accepted: reads and writes always have that"},
    {FLAG_NO_EFFECT + 5, "dont_xchg_versions", NULL, "accepted: both ends are Verbena's"},
    {FLAG_NO_EFFECT + 6, "ipv6-addr", NULL, "accepted: the host may be an IPv6 address or name"},
    {FLAG_NO_EFFECT + 7, "disable_dynamic_polling", NULL, "accepted: the batch of a poll is fixed"},
    {FLAG_NO_EFFECT + 8, "disable_numa", NULL,
     "accepted: no thread is bound unless VERBENA_NUMA_AFFINITY is set"},

    ONLY('c', "connection", "RC", ONLY_RC),
    REFUSED('g', "mcg", ONLY_RC),
    REFUSED('M', "MGID", ONLY_RC),
    REFUSED_LONG("connectionless", ONLY_RC),
    REFUSED_LONG("log_dci_streams", ONLY_RC),
    REFUSED_LONG("log_active_dci_streams", ONLY_RC),
    REFUSED('R', "rdma_cm", NO_CM),
    REFUSED('z', "comm_rdma_cm", NO_CM),
    {'z', "com_rdma_cm"},
    REFUSED('T', "tos", "use --tclass"),
    ONLY('l', "post_list", "1", OWN_QUEUES),
    REFUSED('e', "events", OWN_QUEUES),
    REFUSED('X', "vector", OWN_QUEUES),
    REFUSED_LONG("recv_post_list", OWN_QUEUES),
    REFUSED_LONG("use-srq", OWN_QUEUES),
    REFUSED_LONG("inline_recv", OWN_QUEUES),
    REFUSED_LONG("cqe_poll", OWN_QUEUES),
    REFUSED_LONG("no_lock", OWN_QUEUES),
    REFUSED_LONG("write_with_imm", OWN_QUEUES),
    REFUSED_LONG("send_with_imm", OWN_QUEUES),
    REFUSED_LONG("unsolicited_write", OWN_QUEUES),
    REFUSED_LONG("wait_destroy", OWN_QUEUES),
    REFUSED_LONG("use_cuda", OWN_MEMORY),
    REFUSED_LONG("use_cuda_bus_id", OWN_MEMORY),
    REFUSED_LONG("use_cuda_dmabuf", OWN_MEMORY),
    REFUSED_LONG("use_cuda_pcie_mapping", OWN_MEMORY),
    REFUSED_LONG("use_data_direct", OWN_MEMORY),
    REFUSED_LONG("cuda_mem_type", OWN_MEMORY),
    REFUSED_LONG("gpu_touch", OWN_MEMORY),
    REFUSED_LONG("use_cc_unprotected", OWN_MEMORY),
    REFUSED_LONG("use_rocm", OWN_MEMORY),
    REFUSED_LONG("use_rocm_dmabuf", OWN_MEMORY),
    REFUSED_LONG("use_musa", OWN_MEMORY),
    REFUSED_LONG("use_musa_bus_id", OWN_MEMORY),
    REFUSED_LONG("use_musa_dmabuf", OWN_MEMORY),
    REFUSED_LONG("use_musa_pcie_mapping", OWN_MEMORY),
    REFUSED_LONG("use_neuron", OWN_MEMORY),
    REFUSED_LONG("use_neuron_dmabuf", OWN_MEMORY),
    REFUSED_LONG("use_hl", OWN_MEMORY),
    REFUSED_LONG("use_mlu", OWN_MEMORY),
    REFUSED_LONG("use_mlu_dmabuf", OWN_MEMORY),
    REFUSED_LONG("use_opencl", OWN_MEMORY),
    REFUSED_LONG("opencl_platform_id", OWN_MEMORY),
    REFUSED_LONG("use_ib_dm_dmabuf", OWN_MEMORY),
    REFUSED_LONG("mmap", OWN_MEMORY),
    REFUSED_LONG("mmap-offset", OWN_MEMORY),
    REFUSED_LONG("odp", OWN_MEMORY),
    REFUSED_LONG("use-null-mr", OWN_MEMORY),
    REFUSED_LONG("payload_file_path", OWN_MEMORY),
    REFUSED('O', "dualport", "run once for each port, with -i"),
    REFUSED('L', "hop_limit", OWN_PATH),
    REFUSED_LONG("dlid", OWN_PATH),
    REFUSED_LONG("flow_label", OWN_PATH),
    REFUSED_LONG("force-link", OWN_PATH),
    REFUSED_LONG("bind_source_ip", "set VERBENA_LOCAL_ADDR"),
    REFUSED_LONG("pin_cores", "use taskset or numactl"),
    REFUSED_LONG("numa_node", "use taskset or numactl"),
    REFUSED_LONG("rate_limit", NO_PACING),
    REFUSED_LONG("rate_limit_type", NO_PACING),
    REFUSED_LONG("rate_units", NO_PACING),
    REFUSED_LONG("burst_size", NO_PACING),
    REFUSED_LONG("typical_pkt_size", NO_PACING),
    REFUSED_LONG("latency_gap", NO_PACING),
    REFUSED('A', "atomic_type", NO_OFFLOAD),
    REFUSED_LONG("aes_xts", NO_OFFLOAD),
    REFUSED_LONG("encrypt_on_tx", NO_OFFLOAD),
    REFUSED_LONG("sig_before", NO_OFFLOAD),
    REFUSED_LONG("aes_block_size", NO_OFFLOAD),
    REFUSED_LONG("kek_path", NO_OFFLOAD),
    REFUSED_LONG("credentials_path", NO_OFFLOAD),
    REFUSED_LONG("data_enc_keys_number", NO_OFFLOAD),
    REFUSED_LONG("data_enc_key_app_path", NO_OFFLOAD),
    REFUSED_LONG("sig_offload", NO_OFFLOAD),
    REFUSED_LONG("disable_pcie_relaxed", NO_OFFLOAD),
    REFUSED_LONG("use_ooo", NO_OFFLOAD),
    REFUSED_LONG("no_enhanced_reorder", NO_OFFLOAD),
    REFUSED_LONG("congest_type", NO_OFFLOAD),
    REFUSED_LONG("tph_mem", NO_OFFLOAD),
    REFUSED_LONG("cpu_id", NO_OFFLOAD),
    REFUSED_LONG("ph", NO_OFFLOAD),
    REFUSED('C', "report-cycles", NO_REPORT),
    REFUSED('W', "report-counters", NO_REPORT),
    REFUSED_LONG("report-both", NO_REPORT),
    REFUSED_LONG("report-per-port", NO_REPORT),
    REFUSED_LONG("data_validation_debug", NO_REPORT),
    REFUSED('B', "source_mac", NO_RAW),
    REFUSED('E', "dest_mac", NO_RAW),
    REFUSED('j', "source_ip", NO_RAW),
    REFUSED('J', "dest_ip", NO_RAW),
    REFUSED('k', "source_port", NO_RAW),
    REFUSED('K', "dest_port", NO_RAW),
    REFUSED('Y', "ethertype", NO_RAW),
    REFUSED('Z', "server", NO_RAW),
    REFUSED('P', "client", NO_RAW),
    REFUSED('v', "mac_fwd", NO_RAW),
    REFUSED('G', "use_rss", NO_RAW),
    REFUSED_LONG("local_mac", NO_RAW),
    REFUSED_LONG("remote_mac", NO_RAW),
    REFUSED_LONG("local_ip", NO_RAW),
    REFUSED_LONG("remote_ip", NO_RAW),
    REFUSED_LONG("local_port", NO_RAW),
    REFUSED_LONG("remote_port", NO_RAW),
    REFUSED_LONG("tcp", NO_RAW),
    REFUSED_LONG("raw_ipv6", NO_RAW),
    REFUSED_LONG("raw_mcast", NO_RAW),
    REFUSED_LONG("promiscuous", NO_RAW),
    REFUSED_LONG("sniffer", NO_RAW),
    REFUSED_LONG("flows", NO_RAW),
    REFUSED_LONG("flows_burst", NO_RAW),
    REFUSED_LONG("reply_every", NO_RAW),
    REFUSED_LONG("vlan_en", NO_RAW),
    REFUSED_LONG("vlan_pcp", NO_RAW),
};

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
    static const char *const figure_names[] = {"bandwidth", "message_rate", "latency", NULL};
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
    case 'u':
        return flag_integer(text, 0, 31, &options->qp_timeout);
    case FLAG_RETRY_COUNT:
        return flag_integer(text, 0, 7, &options->retry_count);
    case FLAG_PKEY:
        return flag_integer(text, 0, INT16_MAX, &options->pkey_index);
    case FLAG_IPV6:
        return set(&options->ipv6);
    case 'o':
        return flag_integer(text, 1, DEPTH_MAX, &options->outstanding_reads);
    case FLAG_REVERSED:
        return set(&options->reversed);
    case FLAG_ENDLESS:
        return set(&options->endless);
    case 'N':
        return set(&options->no_peak);
    case 'H':
        return set(&options->histogram);
    case 'U':
        return set(&options->unsorted);
    case FLAG_CPU_UTIL:
        return set(&options->cpu_util);
    case FLAG_OUTPUT:
        TRY(flag_choice(text, figure_names, &options->figure));
        return only_if(latency == (options->figure == FIGURE_LATENCY),
                       latency ? "bandwidth" : "latency");
    case FLAG_OUT_JSON:
        return set(&options->out_json);
    case FLAG_OUT_JSON_FILE:
        options->out_json_file = text;
        return VB_OK;
    case 'V':
        return set(&options->prints_version);
    case 'Q':
    case 'r':
    case 'f':
        return flag_integer(text, 0, INT_MAX, &(int){0});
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
    case 'y':
        TRY(only_if(!latency, "bandwidth"));
        return flag_positive(text, &options->min_rate);
    case 'w':
    case FLAG_MIN_BW:
        TRY(only_if(!latency, "bandwidth"));
        return flag_positive(text, &options->min_bw);
    case FLAG_MAX_LAT:
        TRY(only_if(latency, "latency"));
        return flag_positive(text, &options->max_latency);
    default:
        return row->why_refused ? flag_refuse("perftest", row, text) : VB_OK;
    }
}

static int check_together(const char *title, const struct p2p_options *options)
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
    if (options->endless && (options->all_sizes || options->json))
        return command_misuse(title, "--run_infinitely never gets to %s",
                              options->json ? "the end, where --json prints"
                                            : "the next size of -a");
    if (options->json && options->figure != FIGURE_NONE)
        return command_misuse(title, "--json and --output each take the place of the table");
    return EXIT_SUCCESS;
}

const struct flag_table p2p_flags = {
    rows, COUNT_OF(rows), "[HOST]",
    "Without a host, waits for a client; with one, connects to the server there.\n"
    "Under a launcher, or with --np 2, rank 0 is the server and rank 1 the client.",
    apply};

bool p2p_parse(const struct p2p_kind *kind, int argc, char **argv, struct p2p_options *options,
               int *exit_status)
{
    *options = (struct p2p_options){
        .kind = kind,
        .port = 18515,
        .device_port = P2P_UNSET,
        .gid_index = P2P_UNSET,
        .service_level = P2P_UNSET,
        .traffic_class = P2P_UNSET,
        .qp_timeout = P2P_UNSET,
        .retry_count = P2P_UNSET,
        .pkey_index = P2P_UNSET,
        .out_json_file = "perftest_out.json",
        .figure = FIGURE_NONE,
        /* As in perftest, a stream of writes or reads has none unless it is asked for. */
        .tuning.inline_bytes =
            kind->verb == VERB_SEND || (kind->verb == VERB_WRITE && kind->latency) ? P2P_UNSET : 0,
        .first_bytes = kind->latency ? 2 : 64 * KIB,
        .iterations = kind->verb == VERB_WRITE && !kind->latency ? 5000 : 1000,
        .lanes = 1,
        .depth = kind->latency ? LATENCY_DEPTH : 128,
    };
    if (!flag_table_parse(&p2p_flags, argc, argv, options, &options->server, exit_status))
        return false;
    if (options->endless && !options->seconds)
        options->seconds = ENDLESS_SECONDS;
    if (kind->verb != VERB_READ)
        options->outstanding_reads = 0;
    if (options->outstanding_reads)
        options->depth = MIN(options->depth, options->outstanding_reads);
    if (!kind->latency)
        options->histogram = options->unsorted = false;
    if (options->all_sizes)
        options->first_bytes = 2;
    options->last_bytes = options->all_sizes ? ALL_SIZES_LAST : options->first_bytes;
    *exit_status = check_together(argv[0], options);
    return *exit_status == EXIT_SUCCESS;
}
