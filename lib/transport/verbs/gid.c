/* A RoCE port has a GID for each address of its interface and each version of RoCE. Entries come
 * and go with the addresses, so the table has holes, and an index means nothing on another host. */
#include "transport/verbs/gid.h"

#include <errno.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <string.h>

#include "base/error.h"

/* A site-local InfiniBand prefix is fec0:0:FLID:SUBNET, where routers forward the floating LID. */
#define FLID_OFFSET 4
#define SUBNET_BITS 64
#define IPV4_SUBNET_BITS (96 + 24) /* where no interface tells */

enum reach { REACH_NONE, REACH_LINK_IPV6, REACH_LINK_IPV4, REACH_IPV6, REACH_IPV4 };

static enum reach gid_reach(const union ibv_gid *gid)
{
    struct in6_addr address;
    memcpy(&address, gid->raw, sizeof address);
    if (IN6_IS_ADDR_V4MAPPED(&address))
        return gid->raw[12] == 169 && gid->raw[13] == 254 ? REACH_LINK_IPV4 : REACH_IPV4;
    /* Some drivers show an empty entry as a bare prefix. */
    if (!gid->global.interface_id)
        return REACH_NONE;
    return IN6_IS_ADDR_LINKLOCAL(&address) ? REACH_LINK_IPV6 : REACH_IPV6;
}

int gid_grade(const struct ibv_gid_entry *entry, bool ethernet)
{
    if (!ethernet)
        return 2 * REACH_IPV4 + 1;
    return (int)gid_reach(&entry->gid) + (entry->gid_type == IBV_GID_TYPE_ROCE_V2 ? REACH_IPV4 : 0);
}

bool gid_grade_is_configured(int grade)
{
    return grade >= REACH_IPV4 + REACH_IPV6;
}

uint16_t gid_router_lid(const uint8_t gid[16])
{
    static const uint8_t site_local[FLID_OFFSET] = {0xfe, 0xc0};
    return memcmp(gid, site_local, FLID_OFFSET) ? 0 : gid[FLID_OFFSET] << 8 | gid[FLID_OFFSET + 1];
}

bool gid_same_subnet(const uint8_t one[16], const uint8_t other[16], unsigned bits, bool ethernet)
{
    /* Each leaf switch has a floating LID of its own, and a port may have none. */
    if (!ethernet && (gid_router_lid(one) || gid_router_lid(other)))
        return memcmp(one + FLID_OFFSET + 2, other + FLID_OFFSET + 2, 2) == 0;
    for (unsigned bit = 0; bit < MIN(bits, 128); bit++)
        if ((one[bit / 8] ^ other[bit / 8]) & 0x80 >> bit % 8)
            return false;
    return true;
}

static const uint8_t *address_bytes(const struct sockaddr *address, bool ipv4)
{
    return ipv4 ? (const uint8_t *)&((const struct sockaddr_in *)address)->sin_addr
                : ((const struct sockaddr_in6 *)address)->sin6_addr.s6_addr;
}

/* The length of its prefix on an interface of this network namespace, or 0 if none has it. */
static int own_prefix_bits(const struct ifaddrs *interfaces, const union ibv_gid *gid)
{
    bool ipv4 = IN6_IS_ADDR_V4MAPPED((const struct in6_addr *)gid->raw);
    size_t start = ipv4 ? 12 : 0, length = sizeof gid->raw - start;
    for (; interfaces; interfaces = interfaces->ifa_next) {
        const struct sockaddr *own = interfaces->ifa_addr;
        if (!own || own->sa_family != (ipv4 ? AF_INET : AF_INET6) ||
            memcmp(address_bytes(own, ipv4), gid->raw + start, length) != 0)
            continue;
        int bits = 8 * (int)start;
        for (size_t i = 0; i < length; i++)
            bits += __builtin_popcount(address_bytes(interfaces->ifa_netmask, ipv4)[i]);
        return bits;
    }
    return 0;
}

int gid_subnet_bits(const union ibv_gid *gid, bool ethernet)
{
    struct ifaddrs *interfaces;
    int bits = 0;
    if (ethernet && getifaddrs(&interfaces) == 0) {
        bits = own_prefix_bits(interfaces, gid);
        freeifaddrs(interfaces);
    }
    return bits ? bits : gid->global.subnet_prefix ? SUBNET_BITS : IPV4_SUBNET_BITS;
}

/* A hole has no reach. So has an entry whose interface is gone, or in another namespace. */
static vb_status read_entry(struct ibv_context *context, int port, int index,
                            struct ibv_gid_entry *entry)
{
    errno = ibv_query_gid_ex(context, port, index, entry, 0);
    if (errno == ENODATA || errno == ENODEV)
        *entry = (struct ibv_gid_entry){0};
    else if (errno)
        return FAIL(VB_ERR_SYSTEM, "cannot read GID %d: %m; see the kernel's log", index);
    return VB_OK;
}

/* More is better, and 0 is a hole. Containers that share a device see each other's GIDs, which
 * vanish with their owners. So of equal entries, one with an address of this namespace wins. */
static int merit_of(const struct ibv_gid_entry *entry, bool ethernet,
                    const struct ifaddrs *interfaces)
{
    if (!gid_reach(&entry->gid))
        return 0;
    if (!ethernet)
        return gid_router_lid(entry->gid.raw) ? 2 : 1;
    return 2 * gid_grade(entry, ethernet) + (own_prefix_bits(interfaces, &entry->gid) > 0);
}

static vb_status find_best(struct ibv_context *context, int port, int length, bool ethernet,
                           struct ibv_gid_entry *best)
{
    struct ifaddrs *interfaces;
    if (!ethernet || getifaddrs(&interfaces))
        interfaces = NULL;
    int best_merit = 0;
    vb_status status = VB_OK;
    for (int index = 0; index < length && status == VB_OK; index++) {
        struct ibv_gid_entry candidate;
        status = read_entry(context, port, index, &candidate);
        int merit = status == VB_OK ? merit_of(&candidate, ethernet, interfaces) : 0;
        if (merit > best_merit) {
            *best = candidate;
            best_merit = merit;
        }
    }
    if (interfaces)
        freeifaddrs(interfaces);
    if (status != VB_OK || best_merit)
        return status;
    return FAIL(VB_ERR_SYSTEM, "it has no usable GID; %s",
                ethernet ? "give its network interface an IP address" : "check the subnet manager");
}

vb_status gid_choose(struct ibv_context *context, int port, const struct ibv_port_attr *attributes,
                     int wanted, struct ibv_gid_entry *entry)
{
    bool ethernet = attributes->link_layer == IBV_LINK_LAYER_ETHERNET;
    struct ibv_gid_entry candidate = {0}, best;
    if (wanted >= 0 && wanted < attributes->gid_tbl_len)
        TRY(read_entry(context, port, wanted, &candidate));
    if (gid_reach(&candidate.gid)) {
        *entry = candidate;
        return VB_OK;
    }

    TRY(find_best(context, port, attributes->gid_tbl_len, ethernet, &best));
    if (wanted >= 0 && ethernet)
        return FAIL(VB_ERR_INVALID,
                    "it has no GID at VERBENA_IB_GID_INDEX=%d; unset that to use GID %u", wanted,
                    best.gid_index);
    *entry = best;
    return VB_OK;
}
