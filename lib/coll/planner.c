#include "coll/planner.h"

#include <string.h>

static bool all_on_one_fabric(const struct roster *roster, const struct group *group)
{
    const char *fabric = roster->members[group->members[0]]->fabric;
    bool same = fabric[0];
    for (int rank = 0; rank < group->size; rank++)
        same &= strcmp(roster->members[group->members[rank]]->fabric, fabric) == 0;
    return same;
}

static int count_nics(const struct roster *roster, const struct group *group,
                      const struct layout *layout, int host)
{
    int nics = 0;
    for (int place = layout->host_start[host]; place < layout->host_start[host + 1]; place++) {
        uint64_t nic = roster->members[group->members[layout->order[place]]]->nic;
        int first = layout->host_start[host];
        while (roster->members[group->members[layout->order[first]]]->nic != nic)
            first++;
        nics += first == place;
    }
    return nics;
}

static struct interconnect survey_network(const struct roster *roster, const struct group *group,
                                          const struct layout *layout)
{
    if (layout->hosts == 1 || !all_on_one_fabric(roster, group))
        return (struct interconnect){0};
    struct interconnect network = {.rdma = true, .mbits = UINT32_MAX, .nics = group->size};
    for (int rank = 0; rank < group->size; rank++)
        network.mbits = MIN(network.mbits, roster->members[group->members[rank]]->nic_mbits);
    for (int host = 0; host < layout->hosts; host++) {
        int nics = count_nics(roster, group, layout, host);
        network.nics = MIN(network.nics, nics);
    }
    return network;
}

void planner_init(struct planner *planner, const struct engine *engine, const struct group *group,
                  const struct layout *layout, const struct tuning *tuning)
{
    const struct settings *settings = engine->settings;
    struct interconnect network = survey_network(engine->roster, group, layout);
    planner->chooser = chooser_for(tuning, layout, network);
    planner->narrows_fp32 = settings->bf16_wire && layout->hosts > 1;
    planner->base = (struct plan){
        .layout = layout,
        .chunk_bytes = (size_t)settings->chunk_bytes ?: sched_default_chunk_bytes(layout),
        .window_bytes = sched_window_bytes(layout, network, &planner->chooser.costs),
        .deterministic = settings->deterministic,
        .rank = group->rank,
    };
}

static size_t wire_size(const struct operation *operation)
{
    return unlikely(operation->narrows) ? vb_dtype_size(VB_BF16) : operation->element_size;
}

static size_t partial_size(const struct operation *operation)
{
    const struct call *call = &operation->call;
    return operation->element_size == 2 && call_reduces(call)
               ? reduce_partial_size(call->dtype, call->op)
               : wire_size(operation);
}

static bool is_uneven_alltoall(const struct call *call)
{
    return unlikely(call->form == CALL_UNEVEN) && call->kind == COLLECTIVE_ALLTOALL;
}

void plan_describe_call(struct plan *plan, const struct operation *operation)
{
    const struct call *call = &operation->call;
    bool uneven_alltoall = is_uneven_alltoall(call);
    plan->collective = call->kind;
    plan->root = call->peer;
    plan->count = call->count;
    plan->counts = uneven_alltoall             ? operation->in.counts
                   : call->form == CALL_UNEVEN ? operation->counts
                                               : NULL;
    plan->out_counts = uneven_alltoall ? operation->out.counts : NULL;
    plan->element_size = wire_size(operation);
    plan->partial_size = partial_size(operation);
}

static bool asked_algo_covers(const struct planner *planner, const struct operation *operation)
{
    struct plan plan = planner->base;
    plan_describe_call(&plan, operation);
    return sched_covers(operation->asked_algo, &plan);
}

static vb_algo choose(struct planner *planner, const struct operation *operation)
{
    const struct call *call = &operation->call;
    int size_class = size_class_of(call->count * wire_size(operation));
    bool wide = partial_size(operation) != wire_size(operation);
    uint8_t *chosen = &planner->chosen[call->kind][wide][size_class];
    if (unlikely(*chosen == VB_ALGO_AUTO))
        *chosen = chooser_pick(&planner->chooser, &planner->base, call->kind, wide, size_class);
    /* An uneven alltoall counts as empty, since no rank knows the others' blocks. So it shares the
     * choice and the tuning rule of the smallest even one, but its blocks cannot be bundled. */
    if (is_uneven_alltoall(call) && *chosen == VB_ALGO_DOUBLING)
        return sched_all_links_algo(planner->base.layout);
    return *chosen;
}

vb_algo planner_algo(struct planner *planner, const struct operation *operation)
{
    return likely(operation->asked_algo == VB_ALGO_AUTO) || !asked_algo_covers(planner, operation)
               ? choose(planner, operation)
               : operation->asked_algo;
}

void planner_resolve(struct planner *planner, struct operation *operation)
{
    struct call *call = &operation->call;
    if (planner_narrows(planner, call))
        operation->narrows = true;
    call->algo = planner_algo(planner, operation);
    uint64_t rest = (uint64_t)call->peer << 40 | (uint64_t)call->algo << 32 | call->op << 24 |
                    call->dtype << 16 | call->form << 8 | call->kind;
    call->digest = hash_mix(hash_mix(call->digest, call->count), rest);
}
