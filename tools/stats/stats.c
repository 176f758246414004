#include <getopt.h>
#include <stdlib.h>
#include <string.h>

#include "tools/command.h"
#include "tools/stats/summary.h"
#include "tools/stats/trace.h"

#define ROWS_SHOWN 20

static const char usage[] =
    "usage: verbena stats DIR [--trace FILE] [--all] [--run ID]\n\n"
    "Sums up the step statistics that a job wrote with VERBENA_STEP_STATS=DIR: time and bus\n"
    "bandwidth by operation and by step, and the rank that the others waited for.\n\n"
    "  --trace FILE  also write all ranks as one Chrome-format trace, for Perfetto\n"
    "  --all         show every operation and step, and not only the 20 longest\n"
    "  --run ID      read only this run, where the folder holds several\n";

struct request {
    const char *trace;
    size_t rows;
    bool chooses_run;
    uint64_t run;
};

static vb_status take_piece(const struct piece *piece, struct summary *summary, struct trace *trace)
{
    TRY(summary_add_piece(summary, piece));
    trace_add_piece(trace, piece);
    struct event event;
    for (size_t i = 0; i < piece->device->n_node_stats; i++) {
        if (!piece_event(piece, i, &event))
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
    if (status == VB_OK)
        summary_print(&summary);
    summary_free(&summary);
    TRY(trace_close(&trace));
    return status;
}

static bool parse_run(const char *text, uint64_t *run)
{
    char *end;
    *run = strtoull(text, &end, 16);
    return end != text && !end[strspn(end, " \t\r\n")];
}

int stats_main(int argc, char **argv)
{
    static const struct option options[] = {{"trace", required_argument, NULL, 't'},
                                            {"all", no_argument, NULL, 'a'},
                                            {"run", required_argument, NULL, 'r'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    struct request request = {.rows = ROWS_SHOWN};
    for (int code; (code = getopt_long(argc, argv, ":h", options, NULL)) != -1;) {
        switch (code) {
        case 't':
            request.trace = optarg;
            break;
        case 'a':
            request.rows = SIZE_MAX;
            break;
        case 'r':
            if (!(request.chooses_run = parse_run(optarg, &request.run)))
                return command_misuse("stats", "--run takes a run's id, in hexadecimal");
            break;
        case 'h':
            fputs(usage, stdout);
            return EXIT_SUCCESS;
        default:
            return command_bad_option(code, argv);
        }
    }
    if (argc - optind != 1)
        return command_misuse("stats", "name one folder of step statistics");
    if (request.trace && names_statistics(request.trace))
        return command_misuse("stats", "--trace would overwrite statistics; name a .json file");

    struct folder folder;
    vb_status status =
        folder_open(&folder, argv[optind], request.chooses_run ? &request.run : NULL);
    if (status == VB_OK)
        status = sum_up(&folder, &request);
    if (status != VB_OK)
        command_complain("%s", vb_last_error());
    folder_close(&folder);
    return status == VB_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
