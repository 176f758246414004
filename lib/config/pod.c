#include "config/pod.h"

#include "base/error.h"

/* PyTorch's defaults. */
#define C10D_PORT 29400
#define ETCD_PORT 2379

static const struct {
    const char *pod, *ours;
} plain_variables[] = {
    {"PET_RDZV_BACKEND", "VERBENA_RDZV_BACKEND"}, {"PET_RDZV_ID", "VERBENA_JOB_ID"},
    {"PET_MAX_RESTARTS", "VERBENA_MAX_RESTARTS"}, {"PET_MASTER_ADDR", "MASTER_ADDR"},
    {"PET_MASTER_PORT", "MASTER_PORT"},
};

/* The value is checked only if no layer above replaces it. */
static vb_status give(vb_config *layer, const char *pod, const char *ours, struct span value)
{
    struct short_text origin = {""};
    text_append(origin.text, sizeof origin.text, "environment %s", pod);
    return value.length ? config_give(layer, setting_find(ours), value, origin.text) : VB_OK;
}

static vb_status give_nodes(vb_config *layer)
{
    struct span nodes = span_of_variable("PET_NNODES"), min = nodes, max = nodes;
    if (span_split(nodes, ':', &min, &max) && (!min.length || !max.length))
        return FAIL(VB_ERR_INVALID, "PET_NNODES is \"%s\", but must be N or MIN:MAX",
                    span_show(nodes).text);
    TRY(give(layer, "PET_NNODES", "VERBENA_MIN_REPLICAS", min));
    return give(layer, "PET_NNODES", "VERBENA_MAX_REPLICAS", max);
}

static vb_status give_ranks_per_node(vb_config *layer, vb_status (*count_cores)(int *cores))
{
    struct span count = span_of_variable("PET_NPROC_PER_NODE");
    struct short_text digits = {""};
    if (span_equals(count, "auto") || span_equals(count, "cpu")) {
        int cores;
        TRY(count_cores(&cores));
        text_append(digits.text, sizeof digits.text, "%d", cores);
        count = span_of(digits.text);
    }
    return give(layer, "PET_NPROC_PER_NODE", "VERBENA_NPROC_PER_NODE", count);
}

static vb_status give_endpoint(vb_config *layer, const vb_config *config)
{
    const struct setting *row = setting_find("VERBENA_RDZV_BACKEND");
    struct span backend = span_of(config_lookup(config, row)),
                text = span_of_variable("PET_RDZV_ENDPOINT");
    if (!backend.length)
        backend = span_of(layer->values[row - setting_table].text ?: "");
    struct endpoint bare;
    char with_port[SETTING_TEXT_MAX];
    if (endpoint_parse_host(text, &bare)) {
        bare.port =
            span_equals(backend, "etcd") || span_equals(backend, "etcd-v2") ? ETCD_PORT : C10D_PORT;
        endpoint_format(&bare, with_port, sizeof with_port);
        text = span_of(with_port);
    }
    return give(layer, "PET_RDZV_ENDPOINT", "VERBENA_RDZV_ENDPOINT", text);
}

vb_status pod_load(vb_config *layer, const vb_config *config, vb_status (*count_cores)(int *cores),
                   int64_t *node_rank)
{
    static const struct setting rank_form = {"PET_NODE_RANK", .type = SETTING_INTEGER,
                                             .max = WORLD_SIZE_MAX - 1};
    for (size_t i = 0; i < COUNT_OF(plain_variables); i++)
        TRY(give(layer, plain_variables[i].pod, plain_variables[i].ours,
                 span_of_variable(plain_variables[i].pod)));
    TRY(give_nodes(layer));
    TRY(give_ranks_per_node(layer, count_cores));
    TRY(give_endpoint(layer, config));
    struct span rank = span_of_variable(rank_form.variable);
    return rank.length ? setting_parse_number(&rank_form, rank, node_rank) : VB_OK;
}
