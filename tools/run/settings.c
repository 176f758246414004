#include "tools/run/settings.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "config/endpoint.h"
#include "tools/command.h"

/* A pod's RANK and WORLD_SIZE count nodes. Beside -n alone, they are some outer job's. */
static void count_nodes(struct settings *settings, bool sized)
{
    int64_t pods =
        sized && !settings->min_replicas && !settings->max_replicas ? 0 : settings->world_size;
    if (!settings->max_replicas)
        settings->max_replicas = MAX(MAX(settings->min_replicas, pods), 1);
    if (!settings->min_replicas)
        settings->min_replicas = pods ? MIN(pods, settings->max_replicas) : settings->max_replicas;
    if (settings->max_replicas == 1)
        settings->node_rank = 0;
    else if (settings->node_rank < 0 && settings->world_size == settings->max_replicas)
        settings->node_rank = settings->rank;
}

static vb_status find_endpoint(struct settings *settings)
{
    if (settings->endpoints[0])
        return VB_OK;
    if (settings_use_etcd(settings))
        return FAIL(VB_ERR_INVALID, "the backend is etcd, but no endpoint says where that is; give "
                                    "--rdzv-endpoint HOST:PORT, or set VERBENA_RDZV_ENDPOINT");
    if (settings->max_replicas == 1)
        return VB_OK;
    /* One node is enough, and nothing suggests that there are others. */
    if (settings->min_replicas == 1 && !settings->world_size && settings->node_rank < 0 &&
        !settings->master_host[0] && !settings->master_port) {
        command_complain("running on this node alone; other nodes could join with --rdzv-endpoint");
        settings->max_replicas = 1;
        settings->node_rank = 0;
        return VB_OK;
    }
    struct endpoint master;
    if (!settings->master_port || !endpoint_parse_host(span_of(settings->master_host), &master))
        return FAIL(VB_ERR_INVALID,
                    "the job has up to %" PRId64 " nodes, but no endpoint at which they meet; give "
                    "every node --rdzv-endpoint HOST:PORT, or VERBENA_RDZV_ENDPOINT, with one "
                    "node's name and a free port there",
                    settings->max_replicas);
    master.port = (int)settings->master_port;
    endpoint_format(&master, settings->endpoints, sizeof settings->endpoints);
    return VB_OK;
}

vb_status run_settle(const struct run_flags *flags, struct settings *settings)
{
    TRY(settings_load_for_launcher(flags->config, settings));
    settings->elastic |= flags->elastic || settings->min_replicas || settings->max_replicas ||
                         settings->max_restarts > 0 || settings->job_file[0] ||
                         settings_use_etcd(settings);
    if (!settings->elastic && !settings->nproc_per_node)
        return FAIL(VB_ERR_INVALID,
                    "give the number of ranks with -n, or a job with --job, before the program");
    settings->nproc_per_node = MAX(settings->nproc_per_node, 1);
    count_nodes(settings, flags->sized);
    settings->elastic |= settings->max_replicas > 1;
    if (flags->node_rank >= 0)
        settings->node_rank = flags->node_rank;
    if (settings->min_replicas == settings->max_replicas &&
        settings->node_rank >= settings->max_replicas)
        return FAIL(VB_ERR_INVALID,
                    "the node's rank is %" PRId64
                    ", but must be below the number of nodes, %" PRId64,
                    settings->node_rank, settings->max_replicas);
    if (settings->elastic)
        return find_endpoint(settings);
    settings->endpoints[0] = '\0';
    /* A rank that starts a job of its own hands its job's name down. */
    if (!flags->named && getenv("LOCAL_RANK") && getenv("VERBENA_JOB_ID"))
        settings->job_id[0] = '\0';
    return VB_OK;
}
