/* verbena stats: one pass over a folder's pieces feeds the summary and the trace. */
#include <stdlib.h>
#include <string.h>

#include "config/span.h"
#include "tools/command.h"
#include "tools/flag_table.h"
#include "tools/stats/json.h"
#include "tools/stats/print.h"
#include "tools/stats/trace.h"
#include "tools/stats/window.h"

#define ROWS_SHOWN 20

enum { FLAG_TRACE = FLAG_LONG_ONLY, FLAG_ALL, FLAG_RUN, FLAG_JSON, FLAG_LAST };

struct request {
    const char *trace;
    size_t rows;
    int64_t last_steps; /* 0: all */
    bool as_json, chooses_run;
    uint64_t run;
};

static vb_status take_piece(const struct piece *piece, struct summary *summary, struct trace *trace)
{
    TRY(summary_add_piece(summary, piece));
    trace_add_piece(trace, piece);
    struct event event;
    for (size_t i = 0; i < piece->device->n_node_stats; i++) {
        if (!event_read(piece->device->node_stats[i], &event))
            continue;
        TRY(summary_add_event(summary, piece->member, &event));
        trace_add_event(trace, piece->member, &event);
    }
    return VB_OK;
}

static vb_status read_pieces(struct folder *folder, struct summary *summary, struct trace *trace)
{
    for (;;) {
        struct piece piece;
        vb_status status = folder_next(folder, &piece);
        if (status == VB_OK && !piece.device)
            return summary_finish(summary);
        if (status == VB_OK)
            status = take_piece(&piece, summary, trace);
        piece_free(&piece);
        TRY(status);
    }
}

static vb_status sum_up(struct folder *folder, const struct request *request)
{
    struct summary summary;
    struct trace trace = {0};
    vb_status status = summary_init(&summary, folder, request->rows);
    if (status == VB_OK)
        status = trace_open(&trace, folder, request->trace);
    if (status == VB_OK)
        status = read_pieces(folder, &summary, &trace);
    if (status == VB_OK && request->as_json)
        status = summary_print_json(&summary);
    else if (status == VB_OK)
        summary_print(&summary);
    summary_free(&summary);
    TRY(trace_close(&trace));
    return status;
}

static vb_status parse_run(const char *text, uint64_t *run)
{
    char *end;
    uint64_t id = strtoull(text, &end, 16);
    if (end == text || end[strspn(end, " \t\r\n")])
        return FAIL(VB_ERR_INVALID, "\"%s\" is not a run's id, in hexadecimal", text);
    *run = id;
    return VB_OK;
}

static vb_status take_flag(void *options, const struct flag_row *row, const char *text)
{
    struct request *request = options;
    switch (row->code) {
    case FLAG_TRACE:
        request->trace = text;
        return names_statistics(text)
                   ? FAIL(VB_ERR_INVALID, "that would overwrite statistics; name a .json file")
                   : VB_OK;
    case FLAG_ALL:
    case FLAG_JSON:
        request->rows = SIZE_MAX;
        request->as_json |= row->code == FLAG_JSON;
        return VB_OK;
    case FLAG_LAST:
        return span_to_integer(span_of(text), 1, INT32_MAX, &request->last_steps)
                   ? VB_OK
                   : FAIL(VB_ERR_INVALID, "\"%s\" is not a number of steps from 1 up", text);
    default:
        request->chooses_run = true;
        return parse_run(text, &request->run);
    }
}

int stats_main(int argc, char **argv)
{
    static const struct flag_row rows[] = {
        {FLAG_TRACE, "trace", "FILE",
         "also write all ranks as one Chrome-format trace, for Perfetto"},
        {FLAG_ALL, "all", NULL, "show every operation and step, and not only the 20 longest"},
        {FLAG_LAST, "last", "N", "read only the last N recorded steps"},
        {FLAG_JSON, "json", NULL, "write one JSON object, with every operation and step"},
        {FLAG_RUN, "run", "ID", "read only this run, where the folder holds several"},
    };
    static const struct flag_table table = {
        .rows = rows,
        .count = COUNT_OF(rows),
        .operand = "DIR",
        .about =
            "Sums up the step statistics that a job wrote with VERBENA_STEP_STATS=DIR: time and\n"
            "bus bandwidth by operation and by step, and the rank that the others waited for.",
        .apply = take_flag,
        .surplus_hint = "name one folder of step statistics",
    };
    struct request request = {.rows = ROWS_SHOWN};
    const char *path = NULL;
    int exit_status;
    if (!flag_table_parse(&table, argc, argv, &request, &path, &exit_status))
        return exit_status;
    if (!path)
        return command_misuse(argv[0], "%s", table.surplus_hint);

    command_raise_descriptor_limit(); /* all members' files are open at once */
    struct folder folder;
    vb_status status = folder_open(&folder, path, request.chooses_run ? &request.run : NULL);
    if (status == VB_OK)
        status = window_choose(&folder, request.last_steps);
    if (status == VB_OK)
        status = sum_up(&folder, &request);
    folder_close(&folder);
    return command_conclude(status);
}
