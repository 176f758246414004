/* What was not measured, or does not apply, is null. */
#include "base/error.h"
#include "base/names.h"
#include "perf/collectives/buffer.h"
#include "perf/collectives/report.h"
#include "perf/output.h"

static json_t *integer_if(bool applies, json_int_t value)
{
    return applies ? json_integer(value) : json_null();
}

static vb_status append(struct report *report, const char *list, json_t *item)
{
    if (json_array_append_new(json_object_get(report->document, list), item) != 0)
        return FAIL(VB_ERR_NOMEM, "cannot write the %s as JSON", list);
    return VB_OK;
}

static json_t *describe_rank(int rank, const struct member *member)
{
    json_t *transports = json_array();
    for (int kind = 0; kind < TRANSPORT_COUNT; kind++)
        if (member->transports & 1U << kind)
            json_array_append_new(transports, json_string(transport_names[kind]));
    return json_pack("{si ss sI so so si}", "rank", rank, "host", member->host, "pid",
                     (json_int_t)member->pid, "transports", transports, "gpu",
                     integer_if(member->gpu >= 0, member->gpu), "group", member->group);
}

static vb_status begin(struct report *report, const struct member *members, int ranks)
{
    const struct sweep_options *options = report->options;
    report->document =
        json_pack("{ss ss ss ss si si si s[] s[]}", "version", vb_version(), "test", report->test,
                  "memory", memory_names[options->memory], "algo", algo_names[options->algo],
                  "iters", options->iterations, "warmup_iters", options->warmups, "agg_iters",
                  options->batch, "ranks", "results");
    for (int rank = 0; rank < ranks; rank++)
        TRY(append(report, "ranks", describe_rank(rank, &members[rank])));
    return VB_OK;
}

static json_t *describe_paths(const struct sweep_options *options, const uint64_t *bytes)
{
    if (!buffer_is_on_device(options->memory))
        return json_null();
    json_t *paths = json_object();
    for (int path = 0; path < PATH_COUNT; path++)
        json_object_set_new(paths, device_path_names[path], json_integer((json_int_t)bytes[path]));
    return paths;
}

static json_t *describe_result(const struct sweep_options *options, const struct result *result)
{
    json_t *times = options->percentiles ? json_object() : json_null();
    for (int i = 0; options->percentiles && i < PERCENTILE_COUNT; i++)
        json_object_set_new(times, percentiles[i].name, json_real(result->percentile_us[i]));
    return json_pack("{sf sf sf so so so}", "time_us", result->microseconds, "algbw", result->algbw,
                     "busbw", result->busbw, "wrong",
                     integer_if(options->checks, (json_int_t)result->wrong), "percentiles_us",
                     times, "path_bytes", describe_paths(options, result->path_bytes));
}

static vb_status add_row(struct report *report, const struct row *row)
{
    const struct swept_operation *operation = report->operation;
    json_t *out_of_place = describe_result(report->options, &row->results[OUT_OF_PLACE]);
    json_t *in_place = bench_placements(operation) > IN_PLACE
                           ? describe_result(report->options, &row->results[IN_PLACE])
                           : json_null();
    const char *type = operation->in == NO_BLOCK ? NULL : sweep_dtype_name(row->dtype);
    const char *op = operation->reduces ? sweep_op_name(row->op) : NULL;
    return append(report, "results",
                  json_pack("{sI sI ss? ss? so so so}", "size", (json_int_t)row->bytes, "count",
                            (json_int_t)row->count, "type", type, "redop", op, "root",
                            integer_if(operation->root != NO_ROOT, row->root), "out_of_place",
                            out_of_place, "in_place", in_place));
}

static vb_status end(struct report *report, const struct summary *summary)
{
    const struct sweep_options *options = report->options;
    json_t *totals = json_pack(
        "{so so sf so sb}", "wrong", integer_if(options->checks, (json_int_t)summary->wrong),
        "path_bytes", describe_paths(options, summary->path_bytes), "avg_busbw", summary->busbw,
        "min_busbw", json_threshold(options->min_busbw), "ok",
        !summary->failed && !summary->too_slow);
    if (json_object_update_new(report->document, totals) != 0)
        return FAIL(VB_ERR_NOMEM, "cannot write the totals as JSON");
    return json_print(report->document);
}

const struct report_format report_json = {begin, add_row, end};
