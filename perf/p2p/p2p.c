/* The point-to-point tests, with perftest's flags and columns. Server and client are the two ranks
 * of a job, whose store is at the server's port. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/endpoint.h"
#include "perf/p2p/cpu_time.h"
#include "perf/p2p/report.h"
#include "perf/perf.h"
#include "tools/command.h"
#include "transport/verbs/verbs.h"

struct p2p {
    const char *test;
    const struct p2p_options *options;
    bool launched; /* or else each end has a terminal of its own */
    vb_comm *comm;
    struct raw_context context;
    struct raw_link raw;
    struct p2p_report report;
    bool wrong, too_slow;
};

/* ---- Joining ---- */

static vb_status set_number(vb_config *config, const char *name, int value)
{
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    return value == P2P_UNSET ? VB_OK : vb_config_set(config, name, text);
}

static vb_status list_ports(struct settings *settings, struct verbs_port **ports, size_t *count)
{
    struct topo *topo;
    TRY(topo_load(settings->topology_file, &topo));
    vb_status status =
        verbs_check_borrowed(settings, topo) ?: verbs_list_ports(settings, topo, ports, count);
    topo_destroy(topo);
    return status;
}

/* The setting has no way to say "this port of any device". */
static vb_status name_devices_with_port(struct settings *settings, int number, char *filter,
                                        size_t capacity)
{
    struct verbs_port *ports;
    size_t count;
    TRY(list_ports(settings, &ports, &count));
    for (size_t i = 0; i < count; i++)
        if (ports[i].number == number && !ports[i].excluded)
            text_append(filter, capacity, "%s,", verbs_port_name(&ports[i]).text);
    free(ports);
    return strchr(filter, ',') ? VB_OK
                               : FAIL(VB_ERR_INVALID, "-i: no RDMA device has a port %d", number);
}

/* It changes nothing on InfiniBand, or without RDMA. */
static vb_status choose_ipv6_gid(vb_config *config)
{
    struct settings settings;
    struct verbs_port *ports;
    size_t count;
    int index = P2P_UNSET;
    TRY(settings_load(config, &settings));
    if (settings.transports && !(settings.transports & 1 << TRANSPORT_VERBS))
        return VB_OK;
    TRY(list_ports(&settings, &ports, &count));
    const struct verbs_port *port = verbs_best_port(ports, count, settings.rank);
    vb_status status = port && port->ethernet ? verbs_find_ipv6_gid(port, &index) : VB_OK;
    free(ports);
    TRY(WITHIN(status, "--ipv6"));
    return set_number(config, "VERBENA_IB_GID_INDEX", index);
}

static vb_status choose_device(const struct p2p_options *options, struct settings *settings,
                               vb_config *config)
{
    char filter[SETTING_TEXT_MAX] = "=";
    text_append(filter, sizeof filter, "%s", options->device);
    if (options->device_port != P2P_UNSET && options->device[0])
        text_append(filter, sizeof filter, ":%d", options->device_port);
    else if (options->device_port != P2P_UNSET)
        TRY(name_devices_with_port(settings, options->device_port, filter, sizeof filter));
    if (filter[1])
        TRY(vb_config_set(config, "VERBENA_IB_HCA", filter));
    TRY(set_number(config, "VERBENA_IB_GID_INDEX", options->gid_index));
    TRY(set_number(config, "VERBENA_IB_TIMEOUT", options->qp_timeout));
    TRY(set_number(config, "VERBENA_IB_RETRY_CNT", options->retry_count));
    TRY(set_number(config, "VERBENA_IB_PKEY", options->pkey_index));
    TRY(set_number(config, "VERBENA_IB_SL", options->service_level));
    return set_number(config, "VERBENA_IB_TC", options->traffic_class);
}

static vb_status take_a_side(const struct p2p_options *options, vb_config *config)
{
    const char *host = options->server ? options->server : options->listen;
    struct endpoint endpoint = {.port = options->port};
    char text[SETTING_TEXT_MAX];
    endpoint_parse_host(span_of(host ? host : "0.0.0.0"), &endpoint);
    endpoint_format(&endpoint, text, sizeof text);
    TRY(set_number(config, "RANK", options->server != NULL));
    TRY(set_number(config, "WORLD_SIZE", 2));
    return vb_config_set(config, "VERBENA_RDZV_ENDPOINT", text);
}

static vb_status join_with(struct p2p *p2p, vb_config *config)
{
    const struct p2p_options *options = p2p->options;
    struct settings settings;
    if (options->server || options->listen)
        TRY(take_a_side(options, config));
    TRY(settings_load(config, &settings));
    p2p->launched = !options->server && !options->listen && settings.world_size > 1;
    if (p2p->launched && settings.world_size != 2)
        return FAIL(VB_ERR_INVALID,
                    "%s takes 2 ranks, and the job has %d; `verbena perf pairs` takes any number",
                    p2p->test, (int)settings.world_size);
    if (!p2p->launched)
        TRY(take_a_side(options, config));
    TRY(choose_device(options, &settings, config));

    /* Two ends on one host would otherwise take shared memory. */
    bool needs_verbs = (!settings.transports || settings.borrowed.transports) &&
                       (options->verbs_flag || options->kind->verb == VERB_WRITE);
    if (needs_verbs)
        TRY(vb_config_set(config, "VERBENA_TRANSPORT", transport_names[TRANSPORT_VERBS]));
    if (options->ipv6 && options->gid_index == P2P_UNSET)
        TRY(choose_ipv6_gid(config));
    if (!p2p->launched && !options->server && p2p_prints_table(options)) {
        printf("\n* Waiting for client to connect... *\n");
        fflush(stdout);
    }
    TRY(raw_context_open(&p2p->context, config));
    vb_status status = vb_init(config, &p2p->comm);
    if (status != VB_OK && needs_verbs)
        error_prefix("%s%s implies VERBENA_TRANSPORT=verbs", options->verbs_flag ? "--" : "",
                     options->verbs_flag ? options->verbs_flag : p2p->test);
    return status;
}

static vb_status join(struct p2p *p2p)
{
    vb_config *config;
    TRY(vb_config_create(&config));
    vb_status status = join_with(p2p, config);
    vb_config_destroy(config);
    return status;
}

/* What both ends must be given alike, as its flags; and what either may ask for. */
struct terms {
    char flags[128];
    bool percentiles, samples;
};

static vb_status agree(const struct p2p *p2p, struct terms *terms)
{
    const struct p2p_options *options = p2p->options;
    struct terms own = {"", options->percentiles, options->histogram || options->unsorted};
    if (options->all_sizes)
        text_append(own.flags, sizeof own.flags, "%s -a", p2p->test);
    else
        text_append(own.flags, sizeof own.flags, "%s -s %zu", p2p->test, options->first_bytes);
    text_append(own.flags, sizeof own.flags, " -%c %d -q %d%s%s%s", options->seconds ? 'D' : 'n',
                options->seconds ? options->seconds : options->iterations, options->lanes,
                options->bidirectional ? " -b" : "", options->reversed ? " --reversed" : "",
                options->endless ? " --run_infinitely" : "");

    TRY(peer_swap(p2p->comm, !vb_rank(p2p->comm), &own, terms, sizeof own));
    if (strncmp(own.flags, terms->flags, sizeof own.flags) != 0)
        return FAIL(VB_ERR_MISMATCH,
                    "this end runs `%s`, and the other `%.127s`; give both the same", own.flags,
                    terms->flags);
    terms->percentiles |= own.percentiles;
    terms->samples |= own.samples;
    return VB_OK;
}

static vb_status tune(struct p2p *p2p)
{
    struct raw_context *context = &p2p->context;
    enum transport_kind kind = roster_transport(&context->roster, 0, 1);
    if (kind != TRANSPORT_VERBS && p2p->options->verbs_flag)
        return FAIL(
            VB_ERR_INVALID,
            "--%s is for verbs, and the ranks are joined by %s; set VERBENA_TRANSPORT=verbs",
            p2p->options->verbs_flag, transport_names[kind]);
    if (kind == TRANSPORT_VERBS) {
        lock_acquire(&context->lock);
        verbs_tune(context->transports[kind], &p2p->options->tuning);
        lock_release(&context->lock);
    }
    return VB_OK;
}

static void limit_inline(const struct p2p *p2p)
{
    int bytes = p2p->options->tuning.inline_bytes;
    if (p2p->raw.transport != TRANSPORT_VERBS || bytes == P2P_UNSET)
        return;
    for (int i = 0; i < p2p->raw.spec.lanes; i++)
        verbs_limit_inline(p2p->raw.lanes[i].link, bytes);
}

/* ---- Measuring ---- */

static bool reports(const struct p2p *p2p)
{
    return !p2p->launched || vb_rank(p2p->comm) == 0;
}

static void judge(struct p2p *p2p, size_t bytes, const struct outcome *outcome)
{
    const struct p2p_options *options = p2p->options;
    double bandwidth = p2p_bandwidth(options, bytes, outcome->rate);
    bool narrow = bandwidth < options->min_bw;
    bool late = options->max_latency > 0 && outcome->times.mean > options->max_latency;
    bool sparse = outcome->rate / 1e6 < options->min_rate;
    p2p->wrong |= outcome->wrong > 0;
    p2p->too_slow |= narrow || sparse || late;
    if (!reports(p2p))
        return;
    if (outcome->wrong)
        command_complain("at %zu bytes, %" PRIu64 " bytes arrived wrong", bytes, outcome->wrong);
    if (narrow)
        command_complain("at %zu bytes, the average bandwidth, %g %s, is below %g", bytes,
                         bandwidth, p2p_bandwidth_unit(options), options->min_bw);
    if (sparse)
        command_complain("at %zu bytes, the message rate, %g Mpps, is below %g", bytes,
                         outcome->rate / 1e6, options->min_rate);
    if (late)
        command_complain("at %zu bytes, the average latency, %g usec, is above %g", bytes,
                         outcome->times.mean, options->max_latency);
}

static void warn_of_limit(const char *flag, int asked, int given)
{
    if (given < asked)
        command_complain("%s %d is more than the link allows; using %d", flag, asked, given);
}

static void warn_of_limits(const struct p2p *p2p)
{
    const struct p2p_options *options = p2p->options;
    if (p2p->raw.transport != TRANSPORT_VERBS)
        return;
    struct verbs_path path = verbs_path_of(p2p->raw.lanes->link);
    warn_of_limit("-m", options->tuning.mtu, path.mtu);
    warn_of_limit("-I", options->tuning.inline_bytes, path.inline_bytes);
    warn_of_limit("-t", options->depth, (int)p2p->raw.spec.depth);
}

static vb_status run_row(struct p2p *p2p, struct traffic traffic, bool with_samples)
{
    struct p2p_row row = {traffic.bytes};
    struct cpu_time before = {0}, after = {0};
    bool measures_cpu = p2p->options->cpu_util;
    traffic.samples = with_samples ? &row.samples : NULL;
    vb_status status = measures_cpu ? cpu_time_read(&before) : VB_OK;
    if (status == VB_OK)
        status = traffic_measure(&p2p->raw, &traffic, &row.outcome);
    if (status == VB_OK && measures_cpu)
        status = cpu_time_read(&after);
    row.cpu_busy = cpu_time_busy(before, after);
    if (p2p->options->no_peak)
        row.outcome.peak_rate = 0;
    if (status == VB_OK && reports(p2p))
        status = p2p_report_row(&p2p->report, &row);
    free(row.samples.values);
    TRY(status);
    judge(p2p, row.bytes, &row.outcome);
    return VB_OK;
}

static vb_status run_sizes(struct p2p *p2p, const struct terms *terms)
{
    const struct p2p_options *options = p2p->options;
    bool client = vb_rank(p2p->comm) == !options->reversed;
    struct traffic traffic = {
        .iterations = options->iterations,
        .seconds = options->seconds,
        .client = client || options->bidirectional,
        .peer_is_client = !client || options->bidirectional,
        .samples_stream = terms->percentiles,
    };
    p2p->report = (struct p2p_report){p2p->test, options, &p2p->raw};
    if (reports(p2p)) {
        warn_of_limits(p2p);
        TRY(p2p_report_begin(&p2p->report));
    }
    for (traffic.bytes = options->first_bytes; traffic.bytes <= options->last_bytes;
         traffic.bytes *= options->endless ? 1 : 2)
        TRY(run_row(p2p, traffic, terms->samples));
    return reports(p2p) ? p2p_report_end(&p2p->report, !p2p->wrong && !p2p->too_slow) : VB_OK;
}

static vb_status run(struct p2p *p2p)
{
    const struct p2p_options *options = p2p->options;
    struct terms terms;
    TRY(agree(p2p, &terms));
    TRY(raw_context_connect(&p2p->context, p2p->comm));
    TRY(tune(p2p));
    struct raw_link_spec spec = {
        .verb = options->kind->verb,
        .ping_pong = options->kind->latency,
        .largest = options->last_bytes,
        .lanes = options->lanes,
        .depth = options->depth,
    };
    vb_status status = raw_link_open(&p2p->raw, &p2p->context, !vb_rank(p2p->comm), &spec);
    if (status == VB_OK) {
        limit_inline(p2p);
        status = run_sizes(p2p, &terms);
    }
    raw_link_close(&p2p->raw, status);
    return status;
}

int p2p_main(const struct perf_test *test, int argc, char **argv)
{
    struct p2p_options options;
    int exit_status;
    if (!p2p_parse(test->subject, argc, argv, &options, &exit_status))
        return exit_status;
    if (options.prints_version) {
        puts("Version: " VB_VERSION);
        return EXIT_SUCCESS;
    }
    if (options.ranks)
        return perf_launch(test, options.ranks, argc, argv);

    struct p2p p2p = {test->name, &options};
    vb_status joined = join(&p2p);
    if (joined == VB_OK) {
        exit_status =
            run(&p2p) == VB_OK ? perf_outcome(p2p.wrong, p2p.too_slow) : perf_fail(p2p.comm);
        exit_status = perf_leave(p2p.comm, exit_status);
    } else {
        exit_status = command_conclude(joined);
    }
    json_decref(p2p.report.document);
    raw_context_close(&p2p.context);
    return exit_status;
}
