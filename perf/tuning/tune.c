/* verbena perf tune: measures the group that it runs in, and writes a tuning file. */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/text.h"
#include "config/settings.h"
#include "perf/flag.h"
#include "perf/perf.h"
#include "perf/tuning/measure.h"
#include "sched/tuning_file.h"
#include "tools/command.h"
#include "tools/flag_table.h"

/* With less, a link's bandwidth cannot be told from its overhead. */
#define MAX_BYTES_LEAST (64 * KIB)
#define SECONDS_MAX 86400

struct tune_options {
    const char *output;
    int ranks, seconds;
    size_t max_bytes;
};

/* ---- Flags ---- */

enum { FLAG_NP = FLAG_LONG_ONLY, FLAG_SECONDS };

static const struct flag_row flags[] = {
    {'o', "output", "FILE", "required; replaced only once all has succeeded"},
    {FLAG_NP, "np", "N", "start N ranks here; with 0, be one of a launcher's (0)"},
    {'e', "maxbytes", "SIZE", "the largest buffer (64M)"},
    {FLAG_SECONDS, "seconds", "N", "the time to keep to; sizes that do not fit are left out (60)"},
};

static vb_status apply(void *target, const struct flag_row *row, const char *text)
{
    struct tune_options *options = target;
    switch (row->code) {
    case 'o':
        options->output = text;
        return VB_OK;
    case FLAG_NP:
        return flag_integer(text, 0, WORLD_SIZE_MAX, &options->ranks);
    case 'e':
        TRY(flag_size(text, &options->max_bytes));
        if (options->max_bytes < MAX_BYTES_LEAST)
            return FAIL(VB_ERR_INVALID, "it must be at least %s", text_bytes(MAX_BYTES_LEAST).text);
        return VB_OK;
    default:
        return flag_integer(text, 1, SECONDS_MAX, &options->seconds);
    }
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

static vb_status tune(vb_comm *comm, const struct tune_options *options, bool deterministic)
{
    bool writes = vb_rank(comm) == 0;
    struct measure_options measuring = {options->max_bytes, options->seconds, deterministic,
                                        writes ? stdout : NULL};
    struct tuning tuning;
    if (vb_size(comm) == 1)
        return FAIL(VB_ERR_INVALID, "a group of one has nothing to tune; use --np N or a launcher");
    if (writes)
        TRY(try_output(options->output));
    TRY(tuning_measure(comm, &measuring, &tuning));
    if (writes) {
        TRY(save(options->output, &tuning));
        printf("# Wrote %s. Set VERBENA_TUNING_FILE to it on every rank.\n", options->output);
    }
    return VB_OK;
}

static int run_as_rank(const struct tune_options *options)
{
    vb_comm *comm;
    bool deterministic;
    vb_status joined = join(&comm, &deterministic);
    if (joined != VB_OK)
        return command_conclude(joined);
    bool tuned = tune(comm, options, deterministic) == VB_OK;
    return perf_leave(comm, tuned ? EXIT_SUCCESS : perf_fail(comm));
}

int tune_main(const struct perf_test *test, int argc, char **argv)
{
    static const struct flag_table table = {
        .rows = flags,
        .count = COUNT_OF(flags),
        .about = "Times every algorithm over a range of sizes, and the links, in the group that it "
                 "runs in.\n"
                 "Rank 0 writes the outcome to the file of -o, which VERBENA_TUNING_FILE loads.",
        .apply = apply};
    struct tune_options options = {.output = "", .seconds = 60, .max_bytes = 64 * MIB};
    int exit_status;
    if (!flag_table_parse(&table, argc, argv, &options, NULL, &exit_status))
        return exit_status;
    if (!options.output[0])
        return command_misuse(argv[0], "name the file to write, with -o FILE");
    return options.ranks ? perf_launch(test, options.ranks, argc, argv) : run_as_rank(&options);
}
