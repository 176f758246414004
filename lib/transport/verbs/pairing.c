/* Rails may be isolated from each other, so two ports are joined only if they share a subnet. If no
 * two do, the network must be routed. Isolated rails may also share an address range, as InfiniBand
 * fabrics with the default prefix do. So ports in the same position on their hosts go together
 * first, and other pairs are tried only when none of those works. */
#include "transport/verbs/pairing.h"

#include <string.h>

#include "transport/verbs/gid.h"

struct matching {
    const struct qp_info_list *left, *right;
    bool ethernet, routed;
};

bool qp_same_subnet(const struct qp_info *one, const struct qp_info *other, bool ethernet)
{
    return gid_same_subnet(one->gid, other->gid, MIN(one->subnet_bits, other->subnet_bits),
                           ethernet);
}

static bool can_reach(const struct matching *matching, const struct qp_info *one,
                      const struct qp_info *other)
{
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
                    !(any_position || one->position == other->position) ||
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

unsigned pair_rails(const struct qp_info_list *own, const struct qp_info_list *theirs,
                    bool ethernet, struct rail_pair pairs[RAILS_MAX])
{
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): both ends have the same bytes */
    bool swapped = memcmp(own, theirs, sizeof *own) > 0;
    struct matching matching = {swapped ? theirs : own, swapped ? own : theirs, ethernet};
    matching.routed = is_routed(&matching);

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
    return count;
}
