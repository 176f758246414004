/* Rails may be isolated from each other, so two ports are joined only if they share a subnet. If no
 * two do, the network must be routed. So it must between ports that are each alone in a subnet with
 * their router, even beside a flat storage network.
 *
 * Isolated rails may also share an address range, as InfiniBand
 * fabrics with the default prefix do. So ports in the same position on their hosts go together
 * first, and other pairs are tried only when none of those works. */
#include "transport/verbs/pairing.h"

#include <arpa/inet.h>
#include <stdatomic.h>

#include "base/log.h"
#include "transport/verbs/gid.h"

/* An IPv4 /30 or an IPv6 /126 holds no more than the two ends of one cable. */
#define POINT_TO_POINT_BITS 126

struct matching {
    const struct qp_info_list *left, *right;
    bool ethernet, routed, routed_point_to_point;
    unsigned shift;
};

bool qp_same_subnet(const struct qp_info *one, const struct qp_info *other, bool ethernet)
{
    return gid_same_subnet(one->gid, other->gid, MIN(one->subnet_bits, other->subnet_bits),
                           ethernet);
}

bool qp_keys_match(const struct qp_info *one, const struct qp_info *other)
{
    return !one->pkey || !other->pkey ||
           (!((one->pkey ^ other->pkey) & PKEY_PARTITION) &&
            (one->pkey | other->pkey) & PKEY_FULL_MEMBER);
}

static bool is_point_to_point(const struct qp_info *end)
{
    return end->subnet_bits >= POINT_TO_POINT_BITS;
}

static bool can_reach(const struct matching *matching, const struct qp_info *one,
                      const struct qp_info *other)
{
    if (!qp_keys_match(one, other))
        return false;
    if (matching->routed_point_to_point && is_point_to_point(one) && is_point_to_point(other))
        return true;
    if (!matching->routed)
        return qp_same_subnet(one, other, matching->ethernet);
    return matching->ethernet || (gid_router_lid(one->gid) && gid_router_lid(other->gid));
}

static bool is_routed(const struct matching *matching)
{
    for (unsigned i = 0; i < matching->left->count; i++)
        for (unsigned j = 0; j < matching->right->count; j++)
            if (qp_same_subnet(&matching->left->ends[i], &matching->right->ends[j],
                               matching->ethernet))
                return false;
    return true;
}

/* Hosts that are cabled straight to each other have such subnets too, but then share one of them.
 * And a few such ports among many others are there for something else. */
static bool is_routed_point_to_point(const struct matching *matching)
{
    const struct qp_info_list *left = matching->left, *right = matching->right;
    unsigned on_left = 0, on_right = 0;
    for (unsigned j = 0; j < right->count; j++)
        on_right += is_point_to_point(&right->ends[j]);
    for (unsigned i = 0; i < left->count; i++) {
        on_left += is_point_to_point(&left->ends[i]);
        for (unsigned j = 0; is_point_to_point(&left->ends[i]) && j < right->count; j++)
            if (qp_same_subnet(&left->ends[i], &right->ends[j], matching->ethernet))
                return false;
    }
    return 2 * on_left >= left->count && 2 * on_right >= right->count;
}

static bool are_counterparts(const struct matching *matching, unsigned left, unsigned right)
{
    unsigned count = MAX(matching->left->count, matching->right->count);
    return matching->shift
               ? left == (right + matching->shift) % count
               : matching->left->ends[left].position == matching->right->ends[right].position;
}

/* Matches the ports that are no worse than `matched`, and keeps the pairs no worse than `kept`. */
static unsigned match(const struct matching *matching, enum rail_health matched,
                      enum rail_health kept, struct rail_pair *pairs)
{
    unsigned count = 0, left_taken = 0, right_taken = 0;
    for (int any_position = 0; any_position <= 1; any_position++) {
        for (unsigned i = 0; i < matching->left->count; i++) {
            for (unsigned j = 0; j < matching->right->count; j++) {
                const struct qp_info *one = &matching->left->ends[i];
                const struct qp_info *other = &matching->right->ends[j];
                enum rail_health health = MAX(one->health, other->health);
                if (left_taken & 1U << i || right_taken & 1U << j || health > matched ||
                    !(any_position || are_counterparts(matching, i, j)) ||
                    !can_reach(matching, one, other))
                    continue;
                left_taken |= 1U << i;
                right_taken |= 1U << j;
                if (health <= kept)
                    pairs[count++] = (struct rail_pair){i, j};
            }
        }
    }
    return count;
}

/* A port that works, and is no slower than those in use, but shares no subnet with the other host.
 */
static const struct qp_info *find_stranded(const struct qp_info_list *list,
                                           const struct qp_info_list *other, bool ethernet,
                                           unsigned paired)
{
    uint32_t mbits_in_use = 0;
    for_each_bit (i, paired)
        mbits_in_use = MAX(mbits_in_use, list->ends[i].mbits);
    for (unsigned i = 0; i < list->count; i++) {
        const struct qp_info *end = &list->ends[i];
        bool stranded = !(paired >> i & 1) && end->health == RAIL_UP && end->mbits >= mbits_in_use;
        for (unsigned j = 0; j < other->count; j++)
            stranded &= !qp_same_subnet(end, &other->ends[j], ethernet);
        if (stranded)
            return end;
    }
    return NULL;
}

/* Once in a process, since all its links are likely to be the same. */
static void warn_of_stranded(const struct qp_info_list *own, const struct qp_info_list *theirs,
                             bool ethernet, const struct rail_pair *pairs, unsigned count)
{
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    unsigned own_paired = 0, their_paired = 0;
    for (unsigned i = 0; i < count; i++) {
        own_paired |= 1U << pairs[i].own;
        their_paired |= 1U << pairs[i].theirs;
    }
    const struct qp_info *here = find_stranded(own, theirs, ethernet, own_paired);
    const struct qp_info *there = find_stranded(theirs, own, ethernet, their_paired);
    if (!here || !there || atomic_flag_test_and_set(&warned))
        return;
    char own_gid[INET6_ADDRSTRLEN], their_gid[INET6_ADDRSTRLEN];
    log_warn("the port at %s is left unused towards rank %d's at %s, since only other ports share "
             "a subnet; if the network routes between these, leave the others out with "
             "VERBENA_IB_HCA",
             inet_ntop(AF_INET6, here->gid, own_gid, sizeof own_gid), own->peer_rank,
             inet_ntop(AF_INET6, there->gid, their_gid, sizeof their_gid));
}

unsigned pair_rails(const struct qp_info_list *own, const struct qp_info_list *theirs,
                    bool ethernet, struct rail_pair pairs[RAILS_MAX])
{
    bool swapped = own->peer_rank < theirs->peer_rank; /* the lower rank is on the left */
    struct matching matching = {swapped ? theirs : own, swapped ? own : theirs, ethernet};
    matching.shift = matching.left->shift;
    matching.routed = is_routed(&matching);
    matching.routed_point_to_point = ethernet && is_routed_point_to_point(&matching);

    struct rail_pair found[RAILS_MAX];
    /* At first, a port whose counterpart is down stays unpaired: another may be on another fabric.
     */
    unsigned count = match(&matching, RAIL_DOWN, RAIL_UP, found);
    if (!count)
        count = match(&matching, RAIL_UP, RAIL_UP, found);
    if (!count)
        count = match(&matching, RAIL_SUSPECT, RAIL_SUSPECT, found);
    /* Taking turns spreads the small messages of a host's ranks over its rails. */
    for (unsigned i = 0; i < count; i++) {
        struct rail_pair pair = found[(i + MIN(own->peer_rank, theirs->peer_rank)) % count];
        pairs[i] = swapped ? (struct rail_pair){pair.theirs, pair.own} : pair;
    }
    if (count && !matching.routed)
        warn_of_stranded(own, theirs, ethernet, pairs, count);
    return count;
}
