/* The file of -J, with the keys and types of nccl-tests' own, since its parsers read it. */
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "perf/collectives/report.h"

#define SCHEMA_VERSION 1

/* As nccl-tests does, it keeps an earlier file, and takes the first free one of FILE.0, FILE.1...
 */
static vb_status create_file(struct report *report)
{
    const char *name = report->options->output_file;
    char path[PATH_MAX];
    text_copy(path, sizeof path, name);
    for (int number = 0; !(report->file = fopen(path, "wxe")); number++) {
        if (errno != EEXIST)
            return FAIL(VB_ERR_SYSTEM, "-J: cannot write %s: %m", path);
        snprintf(path, sizeof path, "%s.%d", name, number);
    }
    if (!report->options->json)
        printf("# Writing JSON output to %s\n", path);
    return VB_OK;
}

/* Those that start with the prefix. Others of the environment may be secrets. */
static json_t *list_words(char **words, const char *prefix)
{
    json_t *list = json_array();
    for (; *words; words++)
        if (strncmp(*words, prefix, strlen(prefix)) == 0)
            json_array_append_new(list, json_string(*words));
    return list;
}

static json_t *describe_config(const struct sweep_options *options, const struct member *members,
                               int ranks)
{
    json_t *devices = json_array();
    for (int rank = 0; rank < ranks; rank++)
        json_array_append_new(devices, json_pack("{si si sI ss si}", "rank", rank, "group",
                                                 members[rank].group, "pid",
                                                 (json_int_t)members[rank].pid, "hostname",
                                                 members[rank].host, "device", members[rank].gpu));
    bool multiplies = options->step_factor > 1;
    // clang-format off
    return json_pack("{si si sI sI sI si si si si si sb so}",
                     "nthreads", options->threads,
                     "ngpus", options->gpus,
                     "minimum_bytes", (json_int_t)options->min_bytes,
                     "maximum_bytes", (json_int_t)options->max_bytes,
                     multiplies ? "step_factor" : "step_bytes",
                     multiplies ? (json_int_t)options->step_factor : (json_int_t)options->step_bytes,
                     "warmup_iters", options->warmups,
                     "iterations", options->iterations,
                     "aggregated_iterations", options->batch,
                     "validation", options->checks,
                     "graph", 0,
                     "blocking_collectives", options->synchronize || options->one_by_one,
                     "devices", devices);
    // clang-format on
}

static vb_status begin(struct report *report, const struct member *members, int ranks)
{
    TRY(create_file(report));
    report->document = json_pack("{si ss so so so s[]}", "version", SCHEMA_VERSION, "start_time",
                                 report_timestamp().text, "args", list_words(report->arguments, ""),
                                 "env", list_words(environ, "NCCL_"), "config",
                                 describe_config(report->options, members, ranks), "results");
    return report->document ? VB_OK : FAIL(VB_ERR_NOMEM, "-J: cannot write the header as JSON");
}

static json_t *describe_result(const struct report *report, const struct row *row, int placement)
{
    const struct result *result = &row->results[placement];
    if (placement >= bench_placements(report->operation))
        return json_null();
    return json_pack("{sf sf sf so}", "time", result->microseconds, "alg_bw", result->algbw,
                     "bus_bw", result->busbw, "nwrong",
                     report->options->checks ? json_real((double)result->wrong) : json_null());
}

static vb_status add_row(struct report *report, const struct row *row)
{
    char root[16];
    snprintf(root, sizeof root, "%6d", row->root);
    json_t *item =
        json_pack("{sI sI ss ss ss so so si ss}", "size", (json_int_t)row->bytes, "count",
                  (json_int_t)row->count, "type", sweep_dtype_name(row->dtype), "redop",
                  report->operation->reduces ? sweep_op_name(row->op) : "none", "root", root,
                  "out_of_place", describe_result(report, row, OUT_OF_PLACE), "in_place",
                  describe_result(report, row, IN_PLACE), "actual_iterations",
                  report->options->iterations, "experiment_name", "");
    if (json_array_append_new(json_object_get(report->document, "results"), item) != 0)
        return FAIL(VB_ERR_NOMEM, "-J: cannot write a row as JSON");
    return VB_OK;
}

static vb_status end(struct report *report, const struct summary *summary)
{
    json_t *fast_enough = report->options->min_busbw > 0 ? json_boolean(!summary->too_slow)
                                                         : json_string("unchecked");
    json_t *totals = json_pack("{s{sI sb} s{sf so} s[] ss}", "out_of_bounds", "count",
                               (json_int_t)summary->wrong, "okay", !summary->failed,
                               "average_bus_bandwidth", "bandwidth", summary->busbw, "okay",
                               fast_enough, "errors", "end_time", report_timestamp().text);
    if (json_object_update_new(report->document, totals) != 0 ||
        json_dumpf(report->document, report->file, JSON_INDENT(2) | JSON_REAL_PRECISION(6)) != 0 ||
        fputc('\n', report->file) == EOF || fflush(report->file) != 0)
        return FAIL(VB_ERR_SYSTEM, "-J: cannot write %s: %m", report->options->output_file);
    return VB_OK;
}

const struct report_format report_nccl_json = {begin, add_row, end};
