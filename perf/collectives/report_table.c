/* Scripts read nccl-tests' columns by position, so percentiles come after them all. */
#include <inttypes.h>
#include <stdio.h>

#include "base/names.h"
#include "base/text.h"
#include "perf/collectives/buffer.h"
#include "perf/collectives/report.h"
#include "perf/output.h"

static const char *const placement_titles[] = {"out-of-place", "in-place"};

static void print_settings(const struct report *report, int ranks)
{
    const struct sweep_options *options = report->options;
    bool multiplies = options->step_factor > 1;
    printf("# verbena %s perf %s: nRanks %d memory %s algo %s\n", vb_version(), report->test, ranks,
           memory_names[options->memory], algo_names[options->algo]);
    printf("# minBytes %zu maxBytes %zu step: %zu(%s) warmup iters: %d iters: %d agg iters: %d "
           "validation: %d\n",
           options->min_bytes, options->max_bytes,
           multiplies ? (size_t)options->step_factor : options->step_bytes,
           multiplies ? "factor" : "bytes", options->warmups, options->iterations, options->batch,
           options->checks);
}

static void print_rank(int rank, const struct member *member, bool with_group)
{
    char transports[32] = "";
    for (int kind = 0; kind < TRANSPORT_COUNT; kind++)
        if (member->transports & 1U << kind)
            text_append(transports, sizeof transports, "%s%s", *transports ? "," : "",
                        transport_names[kind]);
    printf("#  Rank %2d", rank);
    if (with_group)
        printf(" Group %2d", member->group);
    printf(" Pid %7" PRId64 " on %s", member->pid, member->host);
    if (member->gpu >= 0)
        printf(" device %d", member->gpu);
    printf(" via %s\n", *transports ? transports : "self");
}

static void print_titles(const struct sweep_options *options)
{
    int extra = options->percentiles ? PLACEMENT_COUNT : 0;
    printf("#%51s%23s%10s%21s", "", placement_titles[OUT_OF_PLACE], "", placement_titles[IN_PLACE]);
    for (int i = 0; i < extra; i++)
        printf("%*s", i ? 34 : 38, placement_titles[i]);

    printf("\n# %10s  %12s  %8s  %6s  %6s", "size", "count", "type", "redop", "root");
    for (int i = 0; i < PLACEMENT_COUNT; i++)
        printf("  %7s  %6s  %6s  %6s", "time", "algbw", "busbw", "#wrong");
    for (int i = 0; i < extra * PERCENTILE_COUNT; i++)
        printf("  %7s", percentiles[i % PERCENTILE_COUNT].name);
    if (options->timestamps)
        printf("  %19s", "timestamp");

    printf("\n# %10s  %12s%26s", "(B)", "(elements)", "");
    for (int i = 0; i < PLACEMENT_COUNT; i++)
        printf("  %7s  %6s  %6s%8s", "(us)", "(GB/s)", "(GB/s)", "");
    for (int i = 0; i < extra * PERCENTILE_COUNT; i++)
        printf("  %7s", "(us)");
    putchar('\n');
}

static vb_status print_header(struct report *report, const struct member *members, int ranks)
{
    print_settings(report, ranks);
    puts("#");
    for (int rank = 0; rank < ranks; rank++)
        print_rank(rank, &members[rank], report->options->split.operation);
    puts("#");
    print_titles(report->options);
    return table_flush();
}

static void print_time(double microseconds)
{
    printf("  %7.*f", microseconds < 100 ? 2 : microseconds < 10000 ? 1 : 0, microseconds);
}

static void print_result(const struct result *result, bool checked)
{
    print_time(result->microseconds);
    printf("  %6.2f  %6.2f", result->algbw, result->busbw);
    if (checked)
        printf("  %6" PRIu64, result->wrong);
    else
        printf("  %6s", "N/A");
}

static void print_loads(const struct report *report, const struct row *row)
{
    int ranks = report->group_ranks;
    for (int rank = 0; rank < ranks; rank++) {
        struct traffic_load load =
            traffic_matrix_load(report->matrix, rank, ranks, row->shared_out);
        double algbw =
            (double)MAX(load.sent, load.received) / row->results[OUT_OF_PLACE].microseconds / 1000;
        printf("#   rank=%d send_bytes=%zu recv_bytes=%zu alg_bw=%.2f bus_bw=%.2f\n", rank,
               load.sent, load.received, algbw, algbw * report->operation->bus_factor(ranks));
    }
}

static vb_status print_row(struct report *report, const struct row *row)
{
    const struct swept_operation *operation = report->operation;
    int measured = bench_placements(operation);
    printf("%12zu  %12zu  %8s  %6s  %6d", row->bytes, row->count,
           operation->in == NO_BLOCK ? "none" : sweep_dtype_name(row->dtype),
           operation->reduces ? sweep_op_name(row->op) : "none", row->root);
    for (int i = 0; i < PLACEMENT_COUNT; i++) {
        if (i < measured)
            print_result(&row->results[i], report->options->checks);
        else
            printf("  %7s  %6s  %6s  %6s", "N/A", "N/A", "N/A", "N/A");
    }
    for (int i = 0; report->options->percentiles && i < PLACEMENT_COUNT * PERCENTILE_COUNT; i++) {
        if (i / PERCENTILE_COUNT < measured)
            print_time(row->results[i / PERCENTILE_COUNT].percentile_us[i % PERCENTILE_COUNT]);
        else
            printf("  %7s", "N/A");
    }
    if (report->options->timestamps)
        printf("  %s", report_timestamp().text);
    putchar('\n');
    if (operation->is_uneven && report->matrix->prints_summary)
        print_loads(report, row);
    return table_flush();
}

static void print_paths(const uint64_t *bytes)
{
    char paths[128] = "";
    for (int path = 0; path < PATH_COUNT; path++)
        if (bytes[path])
            text_append(paths, sizeof paths, "%s%s %s", *paths ? ", " : "", device_path_names[path],
                        text_bytes(bytes[path]).text);
    printf("# Sent from GPUs       : %s\n", *paths ? paths : "nothing");
}

static vb_status print_footer(struct report *report, const struct summary *summary)
{
    if (report->options->checks)
        printf("# Out of bounds values : %" PRIu64 " %s\n", summary->wrong,
               summary->failed ? "FAILED" : "OK");
    else
        puts("# Out of bounds values : N/A");
    if (buffer_is_on_device(report->options->memory))
        print_paths(summary->path_bytes);
    printf("# Avg bus bandwidth    : %g", summary->busbw);
    if (report->options->min_busbw > 0)
        printf(" %s", summary->too_slow ? "FAILED" : "OK");
    const uint64_t *bytes = summary->memory_bytes;
    if (report->options->reports_memory)
        printf("\n# Memory usage         : pool %s | scratch %s | GPU pool %s | GPU scratch %s",
               text_bytes(bytes[USE_POOL]).text, text_bytes(bytes[USE_SCRATCH]).text,
               text_bytes(bytes[USE_DEVICE_POOL]).text, text_bytes(bytes[USE_DEVICE_SCRATCH]).text);
    puts("\n#");
    return table_flush();
}

const struct report_format report_table = {print_header, print_row, print_footer};
