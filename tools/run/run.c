/* verbena run */
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "config/table.h"
#include "tools/command.h"
#include "tools/run/launch.h"
#include "tools/run/settings.h"

static void print_usage(void)
{
    printf(
        "usage: verbena run (-n N | --job FILE) [OPTION...] PROGRAM [ARG...]\n\n"
        "Starts this node's ranks of PROGRAM, and replaces those that fail while the job has\n"
        "restarts left. Ends with the status of the first failure that it could not make good.\n\n"
        "  -n, --np N                 the number of ranks on this node\n"
        "  --job FILE                 Flyte's ElasticConfig or PyTorch task\n"
        "  --nnodes MIN[:MAX]         the nodes that the job needs, and takes; or one at a time,\n"
        "                             --min-replicas and --max-replicas\n"
        "  --max-restarts N           the failures that the whole job survives (default 0)\n"
        "  --rdzv-endpoint HOST:PORT  where the nodes meet\n"
        "  --rdzv-backend NAME        static, c10d or etcd\n"
        "  --job-id NAME              the job's name\n"
        "  --node-rank N              this node's place in a job of fixed size\n"
        "  --no-bind                  do not bind each rank to its share of the cores\n"
        "  --grace SECONDS            after a failure, the time until the other ranks get\n"
        "                             SIGTERM, and again until SIGKILL (default %g)\n\n"
        "Flags win over VERBENA_* and PET_* variables, and those over the file.\n",
        (double)LAUNCH_OPTIONS_DEFAULT.grace_ms / 1000);
}

/* The names with underscores are torchrun's. */
static const struct option flag_table[] = {
    {"np", required_argument, NULL, 'n'},
    {"nproc-per-node", required_argument, NULL, 'n'},
    {"nproc_per_node", required_argument, NULL, 'n'},
    {"job", required_argument, NULL, 'j'},
    {"nnodes", required_argument, NULL, 'N'},
    {"min-replicas", required_argument, NULL, 'm'},
    {"max-replicas", required_argument, NULL, 'M'},
    {"max-restarts", required_argument, NULL, 'r'},
    {"max_restarts", required_argument, NULL, 'r'},
    {"rdzv-endpoint", required_argument, NULL, 'e'},
    {"rdzv_endpoint", required_argument, NULL, 'e'},
    {"rdzv-backend", required_argument, NULL, 'b'},
    {"rdzv_backend", required_argument, NULL, 'b'},
    {"job-id", required_argument, NULL, 'i'},
    {"rdzv-id", required_argument, NULL, 'i'},
    {"rdzv_id", required_argument, NULL, 'i'},
    {"node-rank", required_argument, NULL, 'k'},
    {"node_rank", required_argument, NULL, 'k'},
    {"no-bind", no_argument, NULL, 'B'},
    {"grace", required_argument, NULL, 'g'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static vb_status parse_count(const char *flag, struct span text, int least, int most,
                             int64_t *count)
{
    if (!span_to_integer(text, least, most, count))
        return FAIL(VB_ERR_INVALID, "%s takes a whole number from %d to %d, not \"%.*s\"", flag,
                    least, most, SPAN_SHOWN(text));
    return VB_OK;
}

static vb_status set_count(struct run_flags *flags, const char *flag, const char *variable,
                           struct span text, int least)
{
    int64_t count;
    struct short_text value = {""};
    TRY(parse_count(flag, text, least, (int)setting_find(variable)->max, &count));
    text_append(value.text, sizeof value.text, "%" PRId64, count);
    return vb_config_set(flags->config, variable, value.text);
}

static vb_status set_text(struct run_flags *flags, const char *flag, const char *variable,
                          const char *text)
{
    if (!span_of(text).length)
        return FAIL(VB_ERR_INVALID, "%s needs a value", flag);
    /* A trial under the flag's name, so that an error has that. */
    struct setting row = *setting_find(variable);
    struct settings trial;
    row.variable = flag;
    TRY(setting_parse(&row, text, &trial));
    return vb_config_set(flags->config, variable, text);
}

static vb_status set_nodes(struct run_flags *flags, const char *text)
{
    const char *colon = strchrnul(text, ':');
    TRY(set_count(flags, "--nnodes", "VERBENA_MIN_REPLICAS", span_between(text, colon), 1));
    return set_count(flags, "--nnodes", "VERBENA_MAX_REPLICAS", span_of(*colon ? colon + 1 : text),
                     1);
}

static vb_status take_flag(int code, const char *text, struct run_flags *flags,
                           struct launch_options *options)
{
    switch (code) {
    case 'n':
        flags->sized = true;
        return set_count(flags, "-n", "VERBENA_NPROC_PER_NODE", span_of(text), 1);
    case 'j':
        return set_text(flags, "--job", "VERBENA_JOB", text);
    case 'N':
        return set_nodes(flags, text);
    case 'm':
        return set_count(flags, "--min-replicas", "VERBENA_MIN_REPLICAS", span_of(text), 1);
    case 'M':
        return set_count(flags, "--max-replicas", "VERBENA_MAX_REPLICAS", span_of(text), 1);
    case 'r':
        return set_count(flags, "--max-restarts", "VERBENA_MAX_RESTARTS", span_of(text), 0);
    case 'e':
        flags->elastic = true;
        return set_text(flags, "--rdzv-endpoint", "VERBENA_RDZV_ENDPOINT", text);
    case 'b':
        return set_text(flags, "--rdzv-backend", "VERBENA_RDZV_BACKEND", text);
    case 'i':
        flags->named = true;
        return set_text(flags, "--job-id", "VERBENA_JOB_ID", text);
    case 'k':
        return parse_count("--node-rank", span_of(text), 0, WORLD_SIZE_MAX - 1, &flags->node_rank);
    case 'g':
        return command_parse_seconds("--grace", text, &options->grace_ms);
    default:
        options->unbound = true;
        return VB_OK;
    }
}

static int run(int argc, char **argv, struct run_flags *flags)
{
    struct settings settings;
    struct launch_options options = LAUNCH_OPTIONS_DEFAULT;
    /* The "only" form also takes mpirun's -np. */
    for (int code; (code = getopt_long_only(argc, argv, "+:n:h", flag_table, NULL)) != -1;) {
        if (code == 'h') {
            print_usage();
            return EXIT_SUCCESS;
        }
        if (code == ':' || code == '?')
            return command_bad_option(code, argv);
        if (take_flag(code, optarg, flags, &options) != VB_OK)
            return command_misuse("run", "%s", vb_last_error());
    }
    if (run_settle(flags, &settings) != VB_OK)
        return command_misuse("run", "%s", vb_last_error());
    if (optind == argc)
        return command_misuse("run", "give a program to run");
    options.settings = &settings;
    return launch_ranks((int)settings.nproc_per_node, argv + optind, &options);
}

int run_main(int argc, char **argv)
{
    struct run_flags flags = {.node_rank = -1};
    if (vb_config_create(&flags.config) != VB_OK) {
        command_complain("%s", vb_last_error());
        return EXIT_FAILURE;
    }
    int status = run(argc, argv, &flags);
    vb_config_destroy(flags.config);
    return status;
}
