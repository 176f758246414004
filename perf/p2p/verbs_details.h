/* What a benchmark may change about new queue pairs, and learn about them. */
#pragma once

#include "transport/transport.h"
#include "transport/verbs/ports.h"

struct verbs_tuning {
    int mtu;          /* the most to use, in bytes; 0: the port's */
    int inline_bytes; /* the most to use; -1: what the library would choose */
};

struct verbs_address {
    uint8_t gid[16];
    unsigned lid, qp_number, first_psn;
};

/* What the two ends of a queue pair have settled on. */
struct verbs_path {
    struct verbs_address own, theirs;
    int mtu, inline_bytes, reads;
};

/* The index of the port's best GID with an IPv6 address. */
vb_status verbs_find_ipv6_gid(const struct verbs_port *port, int *index);

/* For the links and windows that are made from now on. */
void verbs_tune(struct transport *transport, const struct verbs_tuning *tuning);
/* A device may grant more inline data than it was asked for. This makes the link use no more. */
void verbs_limit_inline(struct link *link, int inline_bytes);
/* The ports of a rank's rails, and of a connected link, the primary first; then NULL. */
const struct verbs_port *verbs_rail_port(struct transport *transport, unsigned index);
const struct verbs_port *verbs_link_port(const struct link *link, unsigned index);
/* Of the primary queue pair, once it is connected. */
struct verbs_path verbs_path_of(const struct link *link);
