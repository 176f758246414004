/* verbena run: its flags. Most stand for a setting, and are laid over the environment. */
#include <getopt.h>
#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"
#include "config/table.h"
#include "tools/command.h"
#include "tools/flag_table.h"
#include "tools/run/launch.h"
#include "tools/run/settings.h"

enum {
    FLAG_JOB = FLAG_LONG_ONLY,
    FLAG_NODES,
    FLAG_MIN_NODES,
    FLAG_MAX_NODES,
    FLAG_RESTARTS,
    FLAG_ENDPOINT,
    FLAG_BACKEND,
    FLAG_JOB_ID,
    FLAG_NODE_RANK,
    FLAG_NO_BIND,
    FLAG_GRACE,
};

static const struct flag_row rows[] = {
    {'n', "np", "N", "the number of ranks on this node"},
    {FLAG_JOB, "job", "FILE", "Flyte's ElasticConfig or PyTorch task"},
    {FLAG_NODES, "nnodes", "MIN[:MAX]", "the nodes that the job needs, and takes"},
    {FLAG_MIN_NODES, "min-replicas", "N", "MIN alone"},
    {FLAG_MAX_NODES, "max-replicas", "N", "MAX alone"},
    {FLAG_RESTARTS, "max-restarts", "N", "the failures that the whole job survives"},
    {FLAG_ENDPOINT, "rdzv-endpoint", "HOST:PORT", "where the nodes meet"},
    {FLAG_BACKEND, "rdzv-backend", "NAME", "static, c10d or etcd"},
    {FLAG_JOB_ID, "job-id", "NAME", "the job's name"},
    {FLAG_NODE_RANK, "node-rank", "N", "this node's place in a job of fixed size"},
    {FLAG_NO_BIND, "no-bind", NULL, "do not bind each rank to its share of the cores"},
    {FLAG_GRACE, "grace", "SECONDS", "from a failure to SIGTERM, and on to SIGKILL (3)"},

    /* torchrun's names. */
    {'n', "nproc-per-node", "N"},
    {'n', "nproc_per_node", "N"},
    {FLAG_RESTARTS, "max_restarts", "N"},
    {FLAG_ENDPOINT, "rdzv_endpoint", "HOST:PORT"},
    {FLAG_BACKEND, "rdzv_backend", "NAME"},
    {FLAG_JOB_ID, "rdzv-id", "NAME"},
    {FLAG_JOB_ID, "rdzv_id", "NAME"},
    {FLAG_NODE_RANK, "node_rank", "N"},
};

struct request {
    struct run_flags flags;
    struct launch_options launch;
};

static vb_status parse_count(struct span text, int least, int most, int64_t *count)
{
    if (!span_to_integer(text, least, most, count))
        return FAIL(VB_ERR_INVALID, "\"%s\" is not a whole number from %d to %d",
                    span_show(text).text, least, most);
    return VB_OK;
}

static vb_status set_count(vb_config *config, const char *variable, struct span text, int least)
{
    int64_t count;
    struct short_text value = {""};
    TRY(parse_count(text, least, (int)setting_find(variable)->max, &count));
    text_append(value.text, sizeof value.text, "%" PRId64, count);
    return vb_config_set(config, variable, value.text);
}

static vb_status set_text(vb_config *config, const char *variable, const char *text)
{
    if (!span_of(text).length)
        return FAIL(VB_ERR_INVALID, "its value is empty");
    /* A trial, whose error does not name a variable that the user never set. */
    struct setting nameless = *setting_find(variable);
    nameless.variable = "its value";
    TRY(setting_check(&nameless, text));
    return vb_config_set(config, variable, text);
}

static vb_status set_nodes(vb_config *config, const char *text)
{
    const char *colon = strchrnul(text, ':');
    TRY(set_count(config, "VERBENA_MIN_REPLICAS", span_between(text, colon), 1));
    return set_count(config, "VERBENA_MAX_REPLICAS", span_of(*colon ? colon + 1 : text), 1);
}

static vb_status take_flag(void *options, const struct flag_row *row, const char *text)
{
    struct request *request = options;
    struct run_flags *flags = &request->flags;
    switch (row->code) {
    case 'n':
        flags->sized = true;
        return set_count(flags->config, "VERBENA_NPROC_PER_NODE", span_of(text), 1);
    case FLAG_JOB:
        return set_text(flags->config, "VERBENA_JOB", text);
    case FLAG_NODES:
        return set_nodes(flags->config, text);
    case FLAG_MIN_NODES:
        return set_count(flags->config, "VERBENA_MIN_REPLICAS", span_of(text), 1);
    case FLAG_MAX_NODES:
        return set_count(flags->config, "VERBENA_MAX_REPLICAS", span_of(text), 1);
    case FLAG_RESTARTS:
        return set_count(flags->config, "VERBENA_MAX_RESTARTS", span_of(text), 0);
    case FLAG_ENDPOINT:
        flags->elastic = true;
        return set_text(flags->config, "VERBENA_RDZV_ENDPOINT", text);
    case FLAG_BACKEND:
        return set_text(flags->config, "VERBENA_RDZV_BACKEND", text);
    case FLAG_JOB_ID:
        flags->named = true;
        return set_text(flags->config, "VERBENA_JOB_ID", text);
    case FLAG_NODE_RANK:
        return parse_count(span_of(text), 0, WORLD_SIZE_MAX - 1, &flags->node_rank);
    case FLAG_GRACE:
        return command_parse_seconds(text, &request->launch.grace_ms);
    default:
        request->launch.unbound = true;
        return VB_OK;
    }
}

static int run(int argc, char **argv, vb_config *config)
{
    static const struct flag_table table = {
        .rows = rows,
        .count = COUNT_OF(rows),
        .operand = "PROGRAM [ARG...]",
        .about =
            "Starts this node's ranks of PROGRAM, and replaces those that fail while the job has\n"
            "restarts left. Ends with the status of the first failure that it did not recover "
            "from.\n\n"
            "Give -n or --job, except in a pod. Flags win over VERBENA_* and PET_* variables, and\n"
            "those over the file.",
        .apply = take_flag,
        .runs_program = true,
    };
    struct request request = {{.config = config, .node_rank = -1}, LAUNCH_OPTIONS_DEFAULT};
    const char *program = NULL;
    int exit_status;
    if (!flag_table_parse(&table, argc, argv, &request, &program, &exit_status))
        return exit_status;

    struct settings settings;
    if (run_settle(&request.flags, &settings) != VB_OK) {
        command_complain("%s; see `verbena run --help` and `verbena config`", vb_last_error());
        return EXIT_USAGE;
    }
    if (!program)
        return command_misuse(argv[0], "give a program to run");
    request.launch.settings = &settings;
    return launch_ranks((int)settings.nproc_per_node, argv + optind, &request.launch);
}

int run_main(int argc, char **argv)
{
    vb_config *config;
    vb_status status = vb_config_create(&config);
    if (status != VB_OK)
        return command_conclude(status);
    int exit_status = run(argc, argv, config);
    vb_config_destroy(config);
    return exit_status;
}
