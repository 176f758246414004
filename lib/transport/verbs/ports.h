/* Which RDMA ports the host has, and which of them and which GIDs a rank should use. */
#pragma once

#include "base/text.h"
#include "config/settings.h"
#include "topo/topo.h"

#define PKEY_PARTITION 0x7fff /* 0 is no partition */
#define PKEY_FULL_MEMBER 0x8000
#define RAILS_MAX 8

struct ibv_context;

struct verbs_port {
    char device[64];
    int number;     /* from 1; 0 stands for a whole device that cannot be opened */
    bool excluded;  /* by VERBENA_IB_HCA, which is then its problem */
    bool ethernet;  /* RoCE; otherwise InfiniBand */
    bool needs_grh; /* every packet takes a global header */
    uint16_t lid;
    uint16_t pkey; /* a rail's partition key, or 0 if that is unknown */
    int gid_index;
    uint8_t gid[16];
    int gid_grade;   /* as gid_grade gives it */
    int subnet_bits; /* the GID's leading bits that its neighbours share */
    int position;    /* among all ports of the host, by name */
    bool roce_v2;
    int mtu; /* the active one, as enum ibv_mtu */
    size_t max_message;
    double gbits;      /* the link's rate */
    int distance;      /* topo_nic_distance */
    int numa_node;     /* or -1 */
    char problem[256]; /* why it cannot be used, and the fix; empty if it can */
};

/* Every port of every device, usable or not; the caller frees the array. A host without RDMA has
 * none, which is no error. */
vb_status verbs_list_ports(const struct settings *settings, const struct topo *topo,
                           struct verbs_port **ports, size_t *count);

/* The ports that a rank stripes over: those that deliver most, on the kind of fabric where the host
 * has most. All but the nearest ports count as half as fast. Ports that differ from the best only
 * in speed, and have at least half of it, join them. */
struct verbs_rails {
    struct verbs_port own; /* its pool goes near this one; ranks take equal ports in turn */
    struct verbs_port ports[RAILS_MAX];
    size_t count;
};
/* It warns if a much faster port is left unused. If there is none, the error gives each port's
 * problem, and *has_device tells whether the host has any that VERBENA_IB_HCA allows. */
vb_status verbs_choose_rails(const struct settings *settings, const struct topo *topo,
                             struct verbs_rails *rails, bool *has_device);
/* The same choice from a list: the rank's own port or NULL, and whether a port is a rail. */
const struct verbs_port *verbs_best_port(const struct verbs_port *ports, size_t count,
                                         int64_t rank);
bool verbs_is_rail(const struct verbs_port *ports, size_t count, const struct verbs_port *own,
                   size_t index);

/* Brings the port's state and address up to date, by its number. An error is its problem. */
vb_status verbs_inspect_port(struct ibv_context *context, int gid_index, struct verbs_port *port);
/* Such as "InfiniBand" or "RoCE v2 over IPv4". Ports reach each other only on the same. */
const char *verbs_fabric(const struct verbs_port *port);
/* "mlx5_0:1" */
struct short_text verbs_port_name(const struct verbs_port *port);
