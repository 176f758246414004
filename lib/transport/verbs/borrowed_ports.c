/* Tries what the settings have borrowed from NCCL on this host's ports. */
#include <endian.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/names.h"
#include "config/borrowed.h"
#include "config/name_filter.h"
#include "transport/verbs/device.h"
#include "transport/verbs/verbs.h"

static bool has_partition_key(const struct verbs_port *port, int index)
{
    __be16 key = 0;
    struct ibv_context *context = verbs_open_by_name(port->device);
    if (!context)
        return false;
    ibv_query_pkey(context, port->number, index, &key);
    ibv_close_device(context);
    return be16toh(key) & PKEY_PARTITION;
}

/* Whether the settings leave a usable port, with that partition key unless it is 0. */
static vb_status find_port(const struct settings *settings, const struct topo *topo, int pkey_index,
                           bool *found)
{
    struct verbs_port *ports;
    size_t count;
    TRY(verbs_list_ports(settings, topo, &ports, &count));
    *found = false;
    for (size_t i = 0; i < count && !*found; i++)
        *found = !*ports[i].problem && (!pkey_index || has_partition_key(&ports[i], pkey_index));
    free(ports);
    return VB_OK;
}

static void pass_over_number(const char **lender, int64_t *value, int64_t unset, const char *reason)
{
    struct short_text text = {""};
    text_append(text.text, sizeof text.text, "%d", (int)*value);
    borrowed_warn(*lender, text.text, reason);
    *lender = NULL;
    *value = unset;
}

/* A filter that lists what to leave out may be meant to leave nothing, and so to choose TCP. */
static vb_status check_devices(struct settings *settings, const struct topo *topo)
{
    bool found, needs_verbs = settings->transports & 1 << TRANSPORT_VERBS;
    if (!settings->borrowed.ib_hca || (name_filter_excludes(settings->ib_hca) && !needs_verbs))
        return VB_OK;
    TRY(find_port(settings, topo, 0, &found));
    if (!found) {
        borrowed_warn(settings->borrowed.ib_hca, settings->ib_hca,
                      "it allows no usable RDMA port of this host");
        settings->borrowed.ib_hca = NULL;
        settings->ib_hca[0] = '\0';
    }
    return VB_OK;
}

/* Each is tried without those that follow it, so that it gets only its own blame. */
vb_status verbs_check_borrowed(struct settings *settings, const struct topo *topo)
{
    if (settings->transports && !(settings->transports & 1 << TRANSPORT_VERBS))
        return VB_OK;
    bool found;
    int64_t gid_index = settings->ib_gid_index;
    if (settings->borrowed.ib_gid_index)
        settings->ib_gid_index = -1;
    TRY(check_devices(settings, topo));
    settings->ib_gid_index = gid_index;

    if (settings->borrowed.ib_gid_index && gid_index >= 0) {
        TRY(find_port(settings, topo, 0, &found));
        if (!found)
            pass_over_number(&settings->borrowed.ib_gid_index, &settings->ib_gid_index, -1,
                             "no usable RDMA port of this host has that GID");
    }
    if (settings->borrowed.ib_pkey_index && settings->ib_pkey_index) {
        TRY(find_port(settings, topo, (int)settings->ib_pkey_index, &found));
        if (!found)
            pass_over_number(&settings->borrowed.ib_pkey_index, &settings->ib_pkey_index, 0,
                             "no usable RDMA port of this host has a partition key there");
    }
    return VB_OK;
}
