/* The device and its ports, as the profile describes them. */
#include <arpa/inet.h>
#include <string.h>

#include "tests/strict/layer.h"

#undef ibv_query_port

/* Both are rxe0 underneath. */
static struct ibv_device **real_list;
static struct ibv_device shown[2];

struct ibv_device **ibv_get_device_list(int *count)
{
    LOCKED;
    if (refuses(VERB_GET_DEVICE_LIST))
        return NULL;
    CHECK(!real_list && (real_list = REAL(ibv_get_device_list, "1.1")(NULL)) && real_list[0]);
    shown[0] = shown[1] = *real_list[0];
    shown[0].transport_type = layer.nic->profile.transport;
    strcpy(shown[1].name, "rxe1");
    static struct ibv_device *list[3] = {shown};
    list[1] = layer.nic->profile.spare_apart ? &shown[1] : NULL;
    if (count)
        *count = 1 + layer.nic->profile.spare_apart;
    object_add((struct object){KIND_LIST, list});
    return list;
}

void ibv_free_device_list(struct ibv_device **list)
{
    LOCKED;
    object_remove(KIND_LIST, list);
    REAL(ibv_free_device_list, "1.1")(real_list);
    real_list = NULL;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    LOCKED;
    if (refuses(VERB_OPEN_DEVICE))
        return NULL;
    struct ibv_context *context = REAL(ibv_open_device, "1.1")(real_list[0]);
    bool second = device == &shown[1];
    events_open(object_add((struct object){KIND_CONTEXT, context, .second = second}), context);
    layer.contexts[second] = context;
    /* The data path's functions are inline, and call through this table. */
    layer.real_ops = context->ops;
    context->num_comp_vectors = STRICT_VECTORS;
    context->ops.post_send = strict_post_send;
    context->ops.post_recv = strict_post_recv;
    context->ops.post_srq_recv = strict_post_srq_recv;
    context->ops.poll_cq = strict_poll_cq;
    context->ops.req_notify_cq = strict_req_notify_cq;
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    LOCKED;
    struct object object = *object_find(KIND_CONTEXT, context);
    object_remove(KIND_CONTEXT, context);
    events_close(&object, context);
    return released(VERB_CLOSE_DEVICE, REAL(ibv_close_device, "1.1")(context)) ? -1 : 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
    LOCKED;
    object_find(KIND_CONTEXT, context);
    if (refuses(VERB_QUERY_DEVICE))
        return errno;
    CHECK(REAL(ibv_query_device, "1.1")(context, attributes) == 0);
    const struct profile *profile = &layer.nic->profile;
    attributes->phys_port_cnt = STRICT_PORT;
    attributes->max_qp = profile->max_qp ?: attributes->max_qp;
    attributes->max_srq = profile->lacks_srqs ? 0 : attributes->max_srq;
    attributes->max_qp_wr = attributes->max_srq_wr = profile->max_qp_wr;
    attributes->max_cqe = profile->max_cqe;
    attributes->max_sge = attributes->max_srq_sge = profile->max_sge;
    attributes->max_mr_size = profile->max_mr_size;
    attributes->max_qp_rd_atom = attributes->max_qp_init_rd_atom = profile->max_reads;
    return 0;
}

bool port_is_wired(struct ibv_context *context, int port)
{
    const struct profile *profile = &layer.nic->profile;
    bool second = object_find(KIND_CONTEXT, context)->second;
    if (port == SPARE_PORT)
        return profile->spare.address[0] && second == profile->spare_apart;
    return port == STRICT_PORT && !second;
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *result)
{
    LOCKED;
    object_find(KIND_CONTEXT, context);
    REQUIRE(port >= 1 && port <= STRICT_PORT, "port %d does not exist", port);
    if (port == STRICT_PORT && refuses(VERB_QUERY_PORT))
        return errno;
    CHECK(REAL(ibv_query_port, "1.1")(context, RXE_PORT, result) == 0);
    const struct profile *profile = &layer.nic->profile;
    struct ibv_port_attr *attributes = (struct ibv_port_attr *)result;
    attributes->state =
        port_is_wired(context, port) && !layer.nic->cut[port] ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
    attributes->link_layer = profile->lid ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
    attributes->lid = profile->lid;
    attributes->flags = profile->grh_required ? IBV_QPF_GRH_REQUIRED : 0;
    attributes->active_mtu = profile->mtu;
    attributes->max_msg_sz = profile->max_msg_sz;
    if (profile->lanes[port]) {
        attributes->active_width =
            (uint8_t[]){[1] = 1, [2] = 16, [4] = 2, [8] = 4}[profile->lanes[port]];
        attributes->active_speed = 64;
    }
    attributes->gid_tbl_len = STRICT_GIDS;
    attributes->pkey_tbl_len = profile->lid ? 2 * STRICT_PKEYS : 1;
    return 0;
}

const struct gid_row *profile_gid(const struct profile *profile, int port, unsigned index,
                                  union ibv_gid *gid)
{
    if (index >= (port == SPARE_PORT ? 1 : STRICT_GIDS))
        return NULL;
    const struct gid_row *row = port == SPARE_PORT ? &profile->spare : &profile->gids[index];
    return inet_pton(AF_INET6, row->address, gid->raw) == 1 ? row : NULL;
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier): libibverbs' name */
int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size)
{
    LOCKED;
    object_find(KIND_CONTEXT, context);
    REQUIRE(index < STRICT_GIDS, "GID %u is past the table", index);
    const struct profile *profile = &layer.nic->profile;
    union ibv_gid gid;
    const struct gid_row *row = profile_gid(profile, (int)port, index, &gid);
    if (!row || !port_is_wired(context, (int)port))
        return ENODATA;
    if (refuses(VERB_QUERY_GID))
        return errno;
    enum ibv_gid_type roce = row->v1 ? IBV_GID_TYPE_ROCE_V1 : IBV_GID_TYPE_ROCE_V2;
    *entry = (struct ibv_gid_entry){gid, index, port, profile->lid ? IBV_GID_TYPE_IB : roce};
    return 0;
}

/* Soft-RoCE's IPv4 GID, which all ranks of the guest have. */
union ibv_gid rxe_gid(struct ibv_context *context, uint8_t *index)
{
    for (*index = 0; *index < STRICT_GIDS; ++*index) {
        struct ibv_gid_entry entry;
        if (!REAL(_ibv_query_gid_ex, "1.11")(context, RXE_PORT, *index, &entry, 0, sizeof entry) &&
            entry.gid.global.subnet_prefix == 0)
            return entry.gid;
    }
    check_fail(CHECK_SITE, "Soft-RoCE has no IPv4 GID");
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
    LOCKED;
    object_find(KIND_CONTEXT, context);
    if (refuses(VERB_QUERY_PKEY))
        return -1;
    if (index >= (layer.nic->profile.lid ? 2 * STRICT_PKEYS : 1)) {
        errno = ENOENT;
        return -1;
    }
    int first = layer.nic->profile.is_limited_member ? 0x7fff : 0xffff;
    *pkey = htons(index < STRICT_PKEYS ? first - index : 0);
    return 0;
}
