#include "session/placement.h"

#include "base/log.h"

void placement_bind(const struct settings *settings, struct topo *topo, int nic_node)
{
    if (!settings->numa_affinity)
        return;
    if (nic_node < 0)
        log_info("VERBENA_NUMA_AFFINITY binds nothing, since no RDMA device of this rank belongs "
                 "to one NUMA node");
    /* The job is only slower for it, and a file written for TensorFlow must not stop it. */
    else if (topo_bind_to_numa_node(topo, nic_node) != VB_OK)
        log_warn("VERBENA_NUMA_AFFINITY is without effect: %s", vb_last_error());
}

static struct short_text describe_transports(const struct roster *roster)
{
    int peers[TRANSPORT_COUNT + 1] = {0};
    for (int rank = 0; rank < roster->size; rank++)
        peers[roster_transport(roster, roster->rank, rank)] += rank != roster->rank;
    struct short_text list = {""};
    for (int kind = 0; kind < TRANSPORT_COUNT; kind++)
        if (peers[kind])
            text_append(list.text, sizeof list.text, "%s%s to %d %s", list.text[0] ? ", " : "",
                        transport_names[kind], peers[kind], peers[kind] == 1 ? "peer" : "peers");
    return list.text[0] ? list : (struct short_text){"none"};
}

void placement_log(const struct routes *routes, int numa_node)
{
    const struct roster *roster = routes->engine->roster;
    if (!routes->engine->settings->log_placement)
        return;
    struct short_text node = {""};
    text_append(node.text, sizeof node.text, "%d", numa_node);
    /* It was asked for by name, so VERBENA_DEBUG does not filter it. */
    log_line(LOG_NONE, "placement of %s: NIC %s; NUMA node %s; transports %s",
             roster_name(roster, roster->rank).text,
             routes->transports[TRANSPORT_VERBS] ? routes->survey.nic.name.text : "none",
             numa_node >= 0 ? node.text : "any", describe_transports(roster).text);
}
