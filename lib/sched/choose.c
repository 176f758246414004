/* Chooses an algorithm: the measured best, or else the cheapest by the cost model. A few rules
 * exclude those whose drawbacks the model does not price. */
#include "sched/bundle.h"
#include "sched/tuning.h"

/* Up to here, `local` is tuned by measurement, which beats a model. */
#define ALWAYS_LOCAL_RANKS 32
/* Beyond this, a link to every rank takes too much memory, and too long to set up. */
#define ALL_LINKS_RANKS 64
/* Doubling in place makes a copy, and a large allreduce must make none. */
#define DOUBLING_MAX_BYTES (256 * KIB)
/* Copying a longer block in every round of an alltoall costs more than a message of its own. */
#define BRUCK_BLOCK_MAX_BYTES 256

/* In order of preference. Prices are rough, so a later algorithm wins only if it is cheaper by a
 * margin: 1 part in MARGIN. */
#define MARGIN 32
static const vb_algo candidates[] = {VB_ALGO_LOCAL,    VB_ALGO_HIERARCHICAL, VB_ALGO_RING,
                                     VB_ALGO_DOUBLING, VB_ALGO_DIRECT,       VB_ALGO_TREE};

/* Inside a host a chunk should stay in a core's own cache; on a network it should hide a round
 * trip. */
#define LOCAL_CHUNK (256 * KIB)
#define NETWORK_CHUNK (512 * KIB)

size_t sched_default_chunk_bytes(const struct layout *layout)
{
    return layout->hosts == 1 ? LOCAL_CHUNK : NETWORK_CHUNK;
}

/* A message needs a clear-to-send, and its buffer an acknowledgement: two round trips. On a busy
 * fabric each waits in switches too, and then for a thread that polls only between two pieces. */
#define WINDOW_LATENCIES 4
#define WINDOW_SLACK_NS 32000
#define WINDOW_MAX_BYTES (16 * MIB)

/* Over TCP the sockets' buffers keep the wire busy. */
size_t sched_window_bytes(const struct layout *layout, struct interconnect network,
                          const struct costs *costs)
{
    if (!network.rdma || layout->hosts == 1)
        return 0;
    uint64_t nanoseconds = WINDOW_LATENCIES * costs->network.latency_ns + WINDOW_SLACK_NS;
    return MIN(divide_up(1000 * nanoseconds, MAX(costs->network.ps_per_byte, 1)), WINDOW_MAX_BYTES);
}

bool sched_is_advisable(vb_algo algo, const struct plan *plan)
{
    if (algo == VB_ALGO_LOCAL || algo == VB_ALGO_DIRECT)
        return plan->layout->size <= ALL_LINKS_RANKS;
    /* Between two ranks it is the ring, in more messages. */
    if (algo == VB_ALGO_TREE && plan->collective == COLLECTIVE_ALLREDUCE)
        return plan->layout->size > 2;
    if (algo == VB_ALGO_DOUBLING && plan->collective == COLLECTIVE_ALLREDUCE)
        return plan_bytes(plan) <= DOUBLING_MAX_BYTES;
    if (algo == VB_ALGO_DOUBLING && plan->collective == COLLECTIVE_ALLTOALL)
        return plan_bytes(plan) <= BRUCK_BLOCK_MAX_BYTES && bundle_fits(plan);
    return true;
}

vb_algo sched_choose(const struct plan *plan, const struct costs *costs)
{
    if (plan->layout->hosts == 1 && plan->layout->size <= ALWAYS_LOCAL_RANKS)
        return VB_ALGO_LOCAL;

    vb_algo usable[COUNT_OF(candidates)];
    size_t count = 0;
    for (size_t i = 0; i < COUNT_OF(candidates); i++)
        if (sched_covers(candidates[i], plan) && sched_is_advisable(candidates[i], plan))
            usable[count++] = candidates[i];
    if (count == 0) /* a large alltoall, or a deterministic reduction */
        return sched_all_links_algo(plan->layout);

    vb_algo best = usable[0];
    uint64_t best_ns = UINT64_MAX;
    for (size_t i = 0; count > 1 && i < count; i++) {
        uint64_t ns = sched_predict_ns(usable[i], plan, costs);
        if (ns < best_ns - best_ns / MARGIN) {
            best = usable[i];
            best_ns = ns;
        }
    }
    return best;
}

/* ---- With measurements ---- */

const struct tuned_group *tuning_find_group(const struct tuning *tuning, int ranks, int hosts,
                                            int transport)
{
    for (int i = 0; i < tuning->group_count; i++) {
        const struct tuned_group *group = &tuning->groups[i];
        if (group->ranks == ranks && group->hosts == hosts && group->transport == transport)
            return group;
    }
    return NULL;
}

struct chooser chooser_for(const struct tuning *tuning, const struct layout *layout,
                           struct interconnect network)
{
    int transport = network.rdma ? TRANSPORT_VERBS : TRANSPORT_TCP;
    struct chooser chooser = {
        .costs = sched_default_costs(network),
        .tuned = tuning_find_group(tuning, layout->size, layout->hosts,
                                   layout->hosts == 1 ? TRANSPORT_SHM : transport),
    };
    if (tuning->has_link[TRANSPORT_SHM])
        chooser.costs.local = tuning->links[TRANSPORT_SHM];
    if (tuning->has_link[transport])
        chooser.costs.network = tuning->links[transport];
    return chooser;
}

static vb_algo follow_rules(const struct tuned_group *group, enum collective collective, bool wide,
                            int size_class)
{
    for (int type = wide; group && type >= 0; type--)
        for (int start = size_class; start >= 0; start--)
            if (group->rules[collective][type][start].exists)
                return group->rules[collective][type][start].algo;
    return VB_ALGO_AUTO;
}

/* Every size in a class is priced as the same one, so the choice does not depend on which a rank
 * met first. */
vb_algo chooser_pick(const struct chooser *chooser, const struct plan *plan,
                     enum collective collective, bool wide, int size_class)
{
    size_t element_size = wide ? 2 : 4;
    struct plan typical = {
        .collective = collective,
        .layout = plan->layout,
        .count = divide_up(size_class_start(size_class), element_size),
        .element_size = element_size,
        .partial_size = 4,
        .chunk_bytes = plan->chunk_bytes,
        .window_bytes = plan->window_bytes,
        .deterministic = plan->deterministic,
    };
    vb_algo measured = follow_rules(chooser->tuned, collective, wide, size_class);
    return sched_covers(measured, &typical) ? measured : sched_choose(&typical, &chooser->costs);
}
