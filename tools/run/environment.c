#include "tools/run/environment.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/socket.h"
#include "bootstrap/addresses.h"
#include "config/endpoint.h"
#include "config/table.h"
#include "membership/liveness.h"

#define LOOPBACK "127.0.0.1"
#define TOKEN_BYTES 32

/* An outer job's or a pod's values would mislead the ranks. Those that hold are set anew. */
static const char *const inherited[] = {
    "RANK",
    "WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_USE_AGENT_STORE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
    "TORCHELASTIC_ERROR_FILE",
    "VERBENA_JOB",
    "VERBENA_JOB_TYPE",
    "VERBENA_RDZV_ENDPOINT",
    "VERBENA_RDZV_BACKEND",
    "VERBENA_MIN_REPLICAS",
    "VERBENA_MAX_REPLICAS",
    "VERBENA_NPROC_PER_NODE",
    "VERBENA_MIN_NPROC_PER_NODE",
};

/* What flags, PET_* variables and the job's file came to. */
static const char *const settled[] = {
    "VERBENA_JOB_ID",       "VERBENA_RDZV_ENDPOINT", "VERBENA_RDZV_BACKEND",
    "VERBENA_MIN_REPLICAS", "VERBENA_MAX_REPLICAS",  "VERBENA_NPROC_PER_NODE",
};

static vb_status PRINTF_LIKE(2) set_variable(const char *name, const char *format, ...)
{
    char value[SETTING_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    return setenv(name, value, 1) ? FAIL(VB_ERR_NOMEM, "cannot set %s: %m", name) : VB_OK;
}

/* The kernel hands a bound port to nobody who asks for a free one. With SO_REUSEADDR on both
 * sockets, and this one not listening, a rank can still listen there. */
vb_status environment_reserve_port(const char *host, int *port)
{
    struct address address;
    TRY(address_parse(host, 0, &address));
    int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) ||
        bind(fd, &address.any, address.length))
        return FAIL(VB_ERR_SYSTEM, "cannot reserve a port on %s: %m", host);
    address = socket_own_address(fd);
    *port = address_port(&address);
    return VB_OK;
}

vb_status environment_reserve_open_port(const struct settings *settings, int *port)
{
    struct address anywhere = addresses_wildcard();
    addresses_limit_ports(settings, &anywhere);
    if (!anywhere.free_ports.first)
        return environment_reserve_port(address_host(&anywhere).text, port);
    int fd;
    TRY(socket_listen(&anywhere, &fd));
    anywhere = socket_own_address(fd);
    *port = address_port(&anywhere);
    fd_close(&fd); /* binding would not keep it from those who ask for it by number */
    return VB_OK;
}

static vb_status export_token(void)
{
    const char *given = getenv("VERBENA_TOKEN");
    if (given && span_of(given).length)
        return VB_OK;
    uint8_t secret[TOKEN_BYTES];
    char token[2 * TOKEN_BYTES + 1];
    if (getentropy(secret, sizeof secret))
        return FAIL(VB_ERR_SYSTEM, "cannot make a token: %m");
    return set_variable("VERBENA_TOKEN", "%s",
                        sodium_bin2hex(token, sizeof token, secret, sizeof secret));
}

/* A job that has no endpoint stays on this node, and nobody else may come in. */
static vb_status export_private_store(const struct job *job, struct endpoint *store)
{
    const struct settings *settings = job->options.settings;
    *store = (struct endpoint){LOOPBACK, (int)settings->master_port};
    endpoint_parse_host(span_of(settings->master_host), store);
    if (!store->port)
        TRY(environment_reserve_port(LOOPBACK, &store->port));
    char endpoint[SETTING_TEXT_MAX];
    endpoint_format(store, endpoint, sizeof endpoint);
    if (settings->elastic)
        TRY(set_variable("VERBENA_RDZV_ENDPOINT", "%s", endpoint));
    if (!settings->job_id[0])
        TRY(set_variable("VERBENA_JOB_ID", "run-%d-%" PRIx64, job->launcher,
                         clock_read(CLOCK_REALTIME)));
    return export_token();
}

/* Where a program's own rendezvous may meet. No rank can listen at etcd's endpoint. */
static struct endpoint find_master(const struct settings *settings)
{
    struct endpoint endpoints[ENDPOINTS_MAX] = {0};
    if (settings->master_port && endpoint_parse_host(span_of(settings->master_host), &endpoints[0]))
        endpoints[0].port = (int)settings->master_port;
    else if (!settings_use_etcd(settings))
        endpoints_parse(settings->endpoints, endpoints);
    return endpoints[0];
}

static vb_status export_settled(const struct settings *settings)
{
    for (size_t i = 0; i < COUNT_OF(settled); i++) {
        char value[SETTING_TEXT_MAX];
        setting_format(setting_find(settled[i]), settings, value, sizeof value);
        if (value[0])
            TRY(set_variable(settled[i], "%s", value));
    }
    return VB_OK;
}

static vb_status set_default(const char *name, const char *value)
{
    return getenv(name) ? VB_OK : set_variable(name, "%s", value);
}

static vb_status export_torchruns(const struct job *job)
{
    const struct settings *settings = job->options.settings;
    TRY(set_variable("ROLE_NAME", "%s", job->options.role));
    TRY(set_variable("TORCHELASTIC_RUN_ID", "%s", environment_job_name()));
    TRY(set_variable("TORCHELASTIC_MAX_RESTARTS", "%" PRId64, MAX(settings->max_restarts, 0)));
    if (!job->options.like_torchrun)
        return VB_OK;
    TRY(set_variable("TORCHELASTIC_USE_AGENT_STORE", job->options.serves_store ? "True" : "False"));
    TRY(set_default("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"));
    return job->ranks > 1 ? set_default("OMP_NUM_THREADS", "1") : VB_OK;
}

/* Local rank N gets the Nth of the GPUs that the launcher sees. */
static vb_status find_own_gpu(const struct job *job, int local_rank, struct line_text *gpu)
{
    *gpu = (struct line_text){""};
    if (!job->visible_gpus) {
        text_append(gpu->text, sizeof gpu->text, "%d", local_rank);
        return VB_OK;
    }
    struct span list = span_of(job->visible_gpus), item = {""};
    for (int i = 0; i <= local_rank; i++)
        if (!span_next_item(&list, &item))
            return FAIL(VB_ERR_INVALID,
                        "--virtual-local-rank needs a GPU for each of the %d ranks, but "
                        "CUDA_VISIBLE_DEVICES lists %d",
                        job->ranks, i);
    *gpu = span_show(item);
    return VB_OK;
}

const char *environment_job_name(void)
{
    return getenv("VERBENA_JOB_ID") ?: "none";
}

vb_status environment_export_job(struct job *job)
{
    const struct settings *settings = job->options.settings;
    for (size_t i = 0; i < COUNT_OF(inherited); i++)
        unsetenv(inherited[i]);
    if (settings->elastic)
        TRY(export_settled(settings));
    else if (settings->job_id[0])
        TRY(set_variable("VERBENA_JOB_ID", "%s", settings->job_id));
    if (settings->max_restarts >= 0)
        TRY(set_variable("VERBENA_MAX_RESTARTS", "%" PRId64, settings->max_restarts));
    if (settings->min_nproc_per_node)
        TRY(set_variable("VERBENA_MIN_NPROC_PER_NODE", "%" PRId64, settings->min_nproc_per_node));
    TRY(set_variable("LOCAL_WORLD_SIZE", "%d", job->ranks));

    struct endpoint master = {LOOPBACK};
    if (!settings->endpoints[0])
        TRY(export_private_store(job, &master));
    else if (job->options.picks_master)
        TRY(environment_reserve_port(LOOPBACK, &master.port));
    else
        master = find_master(settings);
    int nodes = (int)MAX(settings->max_replicas, 1), node = (int)settings->node_rank;
    if (settings->min_replicas == settings->max_replicas && node >= 0 && node < nodes)
        job->place =
            (struct node_place){node, nodes, node * job->ranks, nodes * job->ranks, master};
    struct span token = span_of_variable("VERBENA_TOKEN");
    snprintf(job->token, sizeof job->token, "%.*s", token.length, token.start);
    /* setenv leaves the old value where it is. */
    job->visible_gpus = getenv("CUDA_VISIBLE_DEVICES");
    if (job->options.virtual_local_rank)
        TRY(find_own_gpu(job, job->ranks - 1, &(struct line_text){0}));
    return export_torchruns(job);
}

static vb_status export_place(const struct node_place *place, int local_rank)
{
    if (place->master.port) {
        TRY(set_variable("MASTER_ADDR", "%s", place->master.host));
        TRY(set_variable("MASTER_PORT", "%d", place->master.port));
    }
    TRY(set_variable("GROUP_RANK", "%d", place->node_rank));
    TRY(set_variable("GROUP_WORLD_SIZE", "%d", place->nodes));
    TRY(set_variable("ROLE_RANK", "%d", place->first_rank + local_rank));
    TRY(set_variable("ROLE_WORLD_SIZE", "%d", place->world_size));
    TRY(set_variable("RANK", "%d", place->first_rank + local_rank));
    return set_variable("WORLD_SIZE", "%d", place->world_size);
}

static vb_status export_page(const char *name, int fd)
{
    unsetenv(name);
    return fd < 0 ? VB_OK : set_variable(name, "%s", liveness_path(getpid(), fd).text);
}

vb_status environment_export_rank(const struct job *job, const struct rank_start *start)
{
    bool is_virtual = job->options.virtual_local_rank;
    TRY(set_variable("LOCAL_RANK", "%d", is_virtual ? 0 : start->local_rank));
    if (is_virtual) {
        struct line_text gpu;
        TRY(find_own_gpu(job, start->local_rank, &gpu));
        TRY(set_variable("CUDA_VISIBLE_DEVICES", "%s", gpu.text));
    }
    if (job->place.nodes)
        TRY(export_place(&job->place, start->local_rank));
    if (start->error_file)
        TRY(set_variable("TORCHELASTIC_ERROR_FILE", "%s", start->error_file));
    TRY(set_variable("TORCHELASTIC_RESTART_COUNT", "%d", start->restarts));
    TRY(export_page("VERBENA_VITALS", start->page));
    return export_page("VERBENA_PREDECESSOR", start->predecessor);
}
