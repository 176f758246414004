/* The table has perftest's headings and columns, since scripts pick them by text and position. */
#include "perf/p2p/report.h"

#include "perf/output.h"
#include "perf/p2p/out_json.h"

#define RULE                                                                                       \
    "---------------------------------------------------------------------------------------"

double p2p_bandwidth(const struct p2p_options *options, size_t bytes, double rate)
{
    return (double)bytes * rate / (options->gbits ? 1e9 / 8 : (double)MIB);
}

const char *p2p_bandwidth_unit(const struct p2p_options *options)
{
    return options->gbits ? "Gb/sec" : "MB/sec";
}

struct short_text p2p_title(const struct p2p_options *options, const char *separator)
{
    static const char *const verbs[] = {
        [VERB_WRITE] = "RDMA_Write", [VERB_READ] = "RDMA_Read", [VERB_SEND] = "Send"};
    struct short_text title = {""};
    text_append(title.text, sizeof title.text, "%s%s", verbs[options->kind->verb], separator);
    if (options->bidirectional)
        text_append(title.text, sizeof title.text, "Bidirectional%s", separator);
    text_append(title.text, sizeof title.text, "%s%sTest",
                options->kind->latency ? "Latency" : "BW", separator);
    return title;
}

int p2p_outstanding_reads(const struct p2p_report *report)
{
    return MIN(verbs_path_of(report->raw->lanes->link).reads,
               report->options->outstanding_reads ?: INT_MAX);
}

static const char *host_of(const struct raw_link *raw, int rank)
{
    return raw->context->roster.members[rank]->host_name;
}

/* ---- The table ---- */

static void print_address(const char *side, const struct verbs_address *address)
{
    printf(" %s address: LID %#04x QPN %#06x PSN %#08x\n GID: ", side, address->lid,
           address->qp_number, address->first_psn);
    for (size_t i = 0; i < sizeof address->gid; i++)
        printf("%02d%c", address->gid[i], i + 1 < sizeof address->gid ? ':' : '\n');
}

/* Only long sends use more than the first. */
static void print_rails(const struct link *link)
{
    printf(" Rails           :");
    const struct verbs_port *port;
    for (unsigned i = 0; (port = verbs_link_port(link, i)); i++)
        printf(" %s", verbs_port_name(port).text);
    putchar('\n');
}

static void print_verbs(const struct p2p_report *report)
{
    const struct raw_link *raw = report->raw;
    const struct settings *settings = &raw->context->settings;
    const struct verbs_port *port = verbs_link_port(raw->lanes->link, 0);
    struct verbs_path path = verbs_path_of(raw->lanes->link);
    printf(" Device          : %s\n Port            : %d\n Connection type : RC\n"
           " Mtu             : %d[B]\n Link type       : %s\n GID index       : %d\n"
           " Service level   : %d\n Traffic class   : %d\n",
           port->device, port->number, path.mtu, port->ethernet ? "Ethernet" : "IB",
           port->gid_index, (int)settings->ib_sl, (int)settings->ib_tc);
    if (verbs_link_port(raw->lanes->link, 1))
        print_rails(raw->lanes->link);
    if (raw->spec.verb == VERB_READ)
        printf(" Outstand reads  : %d\n", p2p_outstanding_reads(report));
    else
        printf(" Max inline data : %d[B]\n", path.inline_bytes);
    if (raw->spec.verb == VERB_WRITE && raw->spec.ping_pong)
        printf(" Arrival seen by : %s\n",
               raw->lanes->window->ordered_bytes ? "last byte" : "immediate");
    puts(RULE);
    for (int remote = 0; remote < 2; remote++) {
        for (int i = 0; i < raw->spec.lanes; i++) {
            path = verbs_path_of(raw->lanes[i].link);
            print_address(remote ? "remote" : "local", remote ? &path.theirs : &path.own);
        }
    }
}

static void print_heading(const struct p2p_report *report)
{
    const struct raw_link *raw = report->raw;
    printf(RULE "\n                    %s\n", p2p_title(report->options, " ").text);
    printf(" Transport       : %s\n Server          : %s\n Client          : %s\n"
           " Number of qps   : %d\n TX depth        : %u\n",
           transport_names[raw->transport], host_of(raw, 0), host_of(raw, 1), raw->spec.lanes,
           raw->spec.depth);
    if (raw->transport == TRANSPORT_VERBS)
        print_verbs(report);
}

static void print_titles(const struct p2p_options *options)
{
    puts(RULE);
    const char *unit = p2p_bandwidth_unit(options);
    if (!options->kind->latency)
        printf(" #bytes     #iterations    BW peak[%s]    BW average[%s]   MsgRate[Mpps]", unit,
               unit);
    else if (options->seconds)
        printf(" #bytes        #iterations       t_avg[usec]    tps average");
    else
        printf(" #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]  "
               "  t_stdev[usec]   99%% percentile[usec]   99.9%% percentile[usec] ");
    if (options->cpu_util)
        printf("    CPU_Util[%%]");
    for (int i = 0; options->percentiles && i < PERCENTILE_COUNT; i++)
        printf("   %6s[usec]", percentiles[i].name);
    putchar('\n');
}

static void print_samples(const struct samples *samples)
{
    puts("#, usec");
    for (size_t i = 0; i < samples->count; i++)
        printf("%zu, %g\n", i + 1, samples->values[i]);
}

static void print_row(const struct p2p_options *options, struct p2p_row *row)
{
    if (options->unsorted)
        print_samples(&row->samples);
    if (options->histogram) {
        percentiles_take(row->samples.values, row->samples.count, (double[PERCENTILE_COUNT]){0});
        print_samples(&row->samples);
    }
    if (options->unsorted || options->histogram)
        print_titles(options);

    size_t bytes = row->bytes;
    const struct outcome *outcome = &row->outcome;
    const struct spread *times = &outcome->times;
    unsigned long long messages = outcome->messages;
    if (!options->kind->latency)
        printf(" %-7zu    %-10llu       %-7.2f            %-7.2f\t\t   %-7.6f", bytes, messages,
               p2p_bandwidth(options, bytes, outcome->peak_rate),
               p2p_bandwidth(options, bytes, outcome->rate), outcome->rate / 1e6);
    else if (options->seconds)
        printf(" %-7zu       %llu            %-7.2f        %-7.2f", bytes, messages, times->mean,
               outcome->rate);
    else
        printf(" %-7zu %llu          %-7.2f        %-7.2f      %-7.2f  \t       %-7.2f     \t%-7.2f"
               "\t\t%-7.2f \t\t%-7.2f",
               bytes, messages, times->least, times->percentile[PERCENTILE_MAX],
               times->percentile[PERCENTILE_50], times->mean, times->deviation,
               times->percentile[PERCENTILE_99], times->p999);
    if (options->cpu_util)
        printf("\t    %-3.2f", row->cpu_busy);
    for (int i = 0; options->percentiles && i < PERCENTILE_COUNT; i++)
        printf("   %12.2f", times->percentile[i]);
    putchar('\n');
}

/* ---- JSON ---- */

static json_t *describe_rails(const struct link *link)
{
    json_t *rails = json_array();
    const struct verbs_port *port;
    for (unsigned i = 0; (port = verbs_link_port(link, i)); i++)
        json_array_append_new(rails, json_string(verbs_port_name(port).text));
    return rails;
}

static json_t *describe_verbs(const struct p2p_report *report)
{
    const struct raw_link *raw = report->raw;
    if (raw->transport != TRANSPORT_VERBS)
        return json_null();
    const struct settings *settings = &raw->context->settings;
    const struct verbs_port *port = verbs_link_port(raw->lanes->link, 0);
    struct verbs_path path = verbs_path_of(raw->lanes->link);
    return json_pack("{ss si si si si si si si so}", "device", port->device, "port", port->number,
                     "gid_index", port->gid_index, "mtu", path.mtu, "inline_size",
                     path.inline_bytes, "outstanding_reads", p2p_outstanding_reads(report), "sl",
                     (int)settings->ib_sl, "tclass", (int)settings->ib_tc, "rails",
                     describe_rails(raw->lanes->link));
}

static json_t *describe_run(const struct p2p_report *report)
{
    const struct p2p_options *options = report->options;
    const struct raw_link *raw = report->raw;
    return json_pack("{ss ss ss ss ss so si si sb ss so so s[]}", "version", vb_version(), "test",
                     report->test, "transport", transport_names[raw->transport], "server",
                     host_of(raw, 0), "client", host_of(raw, 1), "verbs", describe_verbs(report),
                     "qps", raw->spec.lanes, "tx_depth", (int)raw->spec.depth, "bidirectional",
                     options->bidirectional, "bw_unit", p2p_bandwidth_unit(options), "min_bw",
                     json_threshold(options->min_bw), "max_lat",
                     json_threshold(options->max_latency), "results");
}

static json_t *describe_times(const struct spread *times)
{
    json_t *object = json_pack("{sf sf sf sf}", "min", times->least, "avg", times->mean, "stdev",
                               times->deviation, "p99.9", times->p999);
    for (int i = 0; i < PERCENTILE_COUNT; i++)
        json_object_set_new(object, percentiles[i].name, json_real(times->percentile[i]));
    return object;
}

static json_t *describe_row(const struct p2p_options *options, size_t bytes,
                            const struct outcome *outcome)
{
    bool latency = options->kind->latency;
    return json_pack(
        "{sI sI so so sf so sI}", "size", (json_int_t)bytes, "iterations",
        (json_int_t)outcome->messages, "bw_peak",
        latency ? json_null() : json_real(p2p_bandwidth(options, bytes, outcome->peak_rate)),
        "bw_average",
        latency ? json_null() : json_real(p2p_bandwidth(options, bytes, outcome->rate)),
        "msg_rate_mpps", outcome->rate / 1e6, "time_us",
        latency || options->percentiles ? describe_times(&outcome->times) : json_null(), "wrong",
        (json_int_t)outcome->wrong);
}

/* ---- Either ---- */

vb_status p2p_report_begin(struct p2p_report *report)
{
    if (report->options->json)
        report->document = describe_run(report);
    if (p2p_prints_table(report->options)) {
        print_heading(report);
        print_titles(report->options);
    }
    return table_flush();
}

double p2p_figure(const struct p2p_options *options, const struct p2p_row *row)
{
    if (options->figure == FIGURE_BANDWIDTH)
        return p2p_bandwidth(options, row->bytes, row->outcome.rate);
    return options->figure == FIGURE_LATENCY ? row->outcome.times.mean : row->outcome.rate / 1e6;
}

vb_status p2p_report_row(struct p2p_report *report, struct p2p_row *row)
{
    const struct p2p_options *options = report->options;
    if (options->json)
        json_array_append_new(json_object_get(report->document, "results"),
                              describe_row(options, row->bytes, &row->outcome));
    else if (options->figure != FIGURE_NONE)
        printf("%f\n", p2p_figure(options, row));
    else
        print_row(options, row);
    TRY(table_flush());
    return options->out_json ? out_json_write(report, row) : VB_OK;
}

vb_status p2p_report_end(struct p2p_report *report, bool ok)
{
    if (report->options->json) {
        json_object_set_new(report->document, "ok", json_boolean(ok));
        return json_print(report->document);
    }
    if (p2p_prints_table(report->options))
        puts(RULE);
    return table_flush();
}
