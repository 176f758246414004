/* The choice of a port's GID, and what a GID tells of its network. */
#pragma once

#include <infiniband/verbs.h>

#include "base/util.h"
#include "verbena.h"

/* Takes the entry at `wanted`, or for -1 the best of the table. One setting serves a host with both
 * kinds of port: on InfiniBand, an index that holds nothing counts as -1. */
vb_status gid_choose(struct ibv_context *context, int port, const struct ibv_port_attr *attributes,
                     int wanted, struct ibv_gid_entry *entry);

/* More is better: InfiniBand, then RoCE v2 and then v1, each by how far its address reaches. Ports
 * of one grade are on one kind of fabric. */
int gid_grade(const struct ibv_gid_entry *entry, bool ethernet);
/* InfiniBand, or RoCE v2 with an address that somebody has given it. */
bool gid_grade_is_configured(int grade);
/* How many of its leading bits name its subnet. */
int gid_subnet_bits(const union ibv_gid *gid, bool ethernet);
bool gid_same_subnet(const uint8_t one[16], const uint8_t other[16], unsigned bits, bool ethernet);
/* The LID by which other InfiniBand subnets reach it through their routers, or 0. */
uint16_t gid_router_lid(const uint8_t gid[16]);
