/* verbena perf tune: measures the group that it runs in, and writes a tuning file. */
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "config/settings.h"
#include "config/tuning_file.h"
#include "perf/flag.h"
#include "perf/perf.h"
#include "perf/tuning/measure.h"
#include "tools/command.h"

/* With less, a link's bandwidth cannot be told from its overhead. */
#define MAX_BYTES_LEAST (64 * KIB)
#define SECONDS_MAX 86400

static const char help[] =
    "usage: verbena perf tune -o FILE [OPTION...]\n\n"
    "Times every algorithm over a range of sizes, and the links, in the group that it runs in.\n"
    "Rank 0 writes the outcome to a file that VERBENA_TUNING_FILE loads.\n\n"
    "  -o, --output FILE       replaced only once all has succeeded\n"
    "  --np N                  start N ranks here; with 0, be one of a launcher's (0)\n"
    "  -e, --maxbytes SIZE     the largest buffer (64M)\n"
    "  --seconds N             the time to keep to; sizes that do not fit are left out (60)\n"
    "  -h, --help              print this\n";

struct request {
    const char *output;
    int ranks, seconds;
    size_t max_bytes;
    bool help;
};

/* ---- Flags ---- */

enum { FLAG_NP = UCHAR_MAX + 1, FLAG_SECONDS };

static const struct option flags[] = {
    {"output", required_argument, NULL, 'o'},   {"np", required_argument, NULL, FLAG_NP},
    {"maxbytes", required_argument, NULL, 'e'}, {"seconds", required_argument, NULL, FLAG_SECONDS},
    {"help", no_argument, NULL, 'h'},           {0},
};

static vb_status apply(void *target, int code, const char *text)
{
    struct request *request = target;
    switch (code) {
    case 'o':
        request->output = text;
        return VB_OK;
    case FLAG_NP:
        return flag_integer(text, 0, WORLD_SIZE_MAX, &request->ranks);
    case 'e':
        TRY(flag_size(text, &request->max_bytes));
        if (request->max_bytes < MAX_BYTES_LEAST)
            return FAIL(VB_ERR_INVALID, "it must be at least %s", text_bytes(MAX_BYTES_LEAST).text);
        return VB_OK;
    case FLAG_SECONDS:
        return flag_integer(text, 1, SECONDS_MAX, &request->seconds);
    default:
        request->help = true;
        return VB_OK;
    }
}

static int parse(int argc, char **argv, struct request *request)
{
    int status = command_parse(argc, argv, "+:o:e:h", flags, apply, request);
    if (status != EXIT_SUCCESS)
        return status;
    if (!request->help && !request->output[0])
        return command_misuse(argv[0], "name the file to write, with -o FILE");
    return EXIT_SUCCESS;
}

/* ---- The file ---- */

/* A new file beside the output, which takes its place once it is whole. */
struct draft {
    char target[PATH_MAX], path[PATH_MAX + 32];
    FILE *stream;
};

static vb_status draft_open(struct draft *draft, const char *output)
{
    struct stat old;
    bool exists = stat(output, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return FAIL(VB_ERR_INVALID, "cannot write %s: it is not a regular file", output);
    if (exists ? !realpath(output, draft->target) || access(output, W_OK) != 0 : errno != ENOENT)
        return FAIL(VB_ERR_SYSTEM, "cannot write %s: %m", output);
    if (!exists)
        text_copy(draft->target, sizeof draft->target, output);
    snprintf(draft->path, sizeof draft->path, "%s.%d.new", draft->target, getpid());
    draft->stream = fopen(draft->path, "wxe");
    if (!draft->stream)
        return FAIL(VB_ERR_SYSTEM, "cannot write %s: %m", output);
    if (exists)
        fchmod(fileno(draft->stream), old.st_mode & ACCESSPERMS);
    return VB_OK;
}

/* So that a bad path shows before the measuring, and an interrupted run leaves nothing. */
static vb_status try_output(const char *output)
{
    struct draft draft;
    TRY(draft_open(&draft, output));
    fclose(draft.stream);
    unlink(draft.path);
    return VB_OK;
}

static vb_status save(const char *output, const struct tuning *tuning)
{
    struct draft draft;
    TRY(draft_open(&draft, output));
    fprintf(draft.stream,
            "# Measured by `verbena perf tune` %s. VERBENA_TUNING_FILE loads it; edit it freely.\n"
            "# A rule holds from its size, that of one rank's block, up to the next rule's.\n"
            "# use=auto leaves the choice to the cost model.\n",
            vb_version());
    tuning_print(tuning, draft.stream);
    bool written =
        fflush(draft.stream) == 0 && !ferror(draft.stream) && fsync(fileno(draft.stream)) == 0;
    if (fclose(draft.stream) == 0 && written && rename(draft.path, draft.target) == 0)
        return VB_OK;
    error_set("cannot write %s: %m", output);
    unlink(draft.path);
    return VB_ERR_SYSTEM;
}

/* ---- A rank ---- */

/* An earlier tuning may be missing or broken, and sizes must travel as they are given. */
static vb_status join(vb_comm **comm, bool *deterministic)
{
    vb_config *config;
    struct settings settings;
    TRY(vb_config_create(&config));
    vb_status status = vb_config_set(config, "VERBENA_TUNING_FILE", "");
    if (status == VB_OK)
        status = vb_config_set(config, "VERBENA_BF16_WIRE", "0");
    if (status == VB_OK)
        status = settings_load(config, &settings);
    if (status == VB_OK) {
        *deterministic = settings.deterministic;
        status = vb_init(config, comm);
    }
    vb_config_destroy(config);
    return status;
}

static vb_status tune(vb_comm *comm, const struct request *request, bool deterministic)
{
    bool writes = vb_rank(comm) == 0;
    struct measure_options options = {request->max_bytes, request->seconds, deterministic,
                                      writes ? stdout : NULL};
    struct tuning tuning;
    if (vb_size(comm) == 1)
        return FAIL(VB_ERR_INVALID, "a group of one has nothing to tune; use --np N or a launcher");
    if (writes)
        TRY(try_output(request->output));
    TRY(tuning_measure(comm, &options, &tuning));
    if (writes) {
        TRY(save(request->output, &tuning));
        printf("# Wrote %s. Set VERBENA_TUNING_FILE to it on every rank.\n", request->output);
    }
    return VB_OK;
}

static int run_as_rank(const struct request *request)
{
    vb_comm *comm;
    bool deterministic;
    if (join(&comm, &deterministic) != VB_OK) {
        command_complain("%s", vb_last_error());
        return EXIT_FAILURE;
    }
    int rank = vb_rank(comm);
    bool tuned = tune(comm, request, deterministic) == VB_OK;
    if (!tuned) {
        char reason[ERROR_TEXT_MAX];
        text_copy(reason, sizeof reason, vb_last_error());
        command_complain("rank %d: %s", rank, reason);
        vb_abort(comm, reason);
    }
    if (vb_finalize(comm) != VB_OK && tuned) {
        command_complain("rank %d: %s", rank, vb_last_error());
        return EXIT_FAILURE;
    }
    return tuned ? EXIT_SUCCESS : EXIT_FAILURE;
}

int tune_main(const struct perf_test *test, int argc, char **argv)
{
    struct request request = {.output = "", .seconds = 60, .max_bytes = 64 * MIB};
    int status = parse(argc, argv, &request);
    if (status != EXIT_SUCCESS)
        return status;
    if (request.help) {
        fputs(help, stdout);
        return EXIT_SUCCESS;
    }
    return request.ranks ? perf_launch(test, request.ranks, argc, argv) : run_as_rank(&request);
}
