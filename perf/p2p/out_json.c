#include "perf/p2p/out_json.h"

static json_t *describe_test(const struct p2p_report *report)
{
    const struct raw_link *raw = report->raw;
    json_t *test = json_pack("{ss si si}", "test", p2p_title(report->options, "_").text,
                             "Number_of_qps", raw->spec.lanes, "TX_depth", (int)raw->spec.depth);
    if (raw->transport != TRANSPORT_VERBS) {
        json_object_set_new(test, "Transport_type", json_string(transport_names[raw->transport]));
        return test;
    }
    const struct verbs_port *port = verbs_link_port(raw->lanes->link, 0);
    struct verbs_path path = verbs_path_of(raw->lanes->link);
    bool reads = raw->spec.verb == VERB_READ;
    // clang-format off
    json_object_update_new(test, json_pack("{ss ss ss si ss si si}",
        "Transport_type", "IB",
        "Device", port->device,
        "Connection_type", "RC",
        "Mtu", path.mtu,
        "Link_type", port->ethernet ? "Ethernet" : "IB",
        "GID_index", port->gid_index,
        reads ? "Outstand_reads" : "Max_inline_data",
        reads ? p2p_outstanding_reads(report) : path.inline_bytes));
    // clang-format on
    return test;
}

static json_t *describe_figures(const struct p2p_options *options, const struct p2p_row *row)
{
    const struct outcome *outcome = &row->outcome;
    const struct spread *times = &outcome->times;
    if (!options->kind->latency)
        return json_pack("{sf sf sf}", "BW_peak",
                         p2p_bandwidth(options, row->bytes, outcome->peak_rate), "BW_average",
                         p2p_bandwidth(options, row->bytes, outcome->rate), "MsgRate",
                         outcome->rate / 1e6);
    if (options->seconds)
        return json_pack("{sf sf}", "t_avg", times->mean, "tps_average", outcome->rate);
    return json_pack("{sf sf sf sf sf sf sf}", "t_min", times->least, "t_max",
                     times->percentile[PERCENTILE_MAX], "t_typical",
                     times->percentile[PERCENTILE_50], "t_avg", times->mean, "t_stdev",
                     times->deviation, "percentile_99", times->percentile[PERCENTILE_99],
                     "percentile_99.9", times->p999);
}

static json_t *describe_results(const struct p2p_options *options, const struct p2p_row *row)
{
    static const char *const figure_keys[] = {[FIGURE_BANDWIDTH] = "bw_avg",
                                              [FIGURE_MESSAGE_RATE] = "msgRate_avg",
                                              [FIGURE_LATENCY] = "avg_lat"};
    json_t *results = json_pack("{sI sI}", "MsgSize", (json_int_t)row->bytes, "n_iterations",
                                (json_int_t)row->outcome.messages);
    json_object_update_new(results, describe_figures(options, row));
    if (options->figure != FIGURE_NONE)
        json_object_set_new(results, figure_keys[options->figure],
                            json_real(p2p_figure(options, row)));
    if (options->cpu_util)
        json_object_set_new(results, "CPU_util", json_real(row->cpu_busy));
    return results;
}

vb_status out_json_write(const struct p2p_report *report, const struct p2p_row *row)
{
    const char *path = report->options->out_json_file;
    json_t *document = json_pack("{so so}", "test_info", describe_test(report), "results",
                                 describe_results(report->options, row));
    vb_status status = json_dump_file(document, path, JSON_INDENT(2) | JSON_REAL_PRECISION(6)) == 0
                           ? VB_OK
                           : FAIL(VB_ERR_SYSTEM, "--out_json: cannot write %s: %m", path);
    json_decref(document);
    return status;
}
