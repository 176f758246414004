/* The binomial tree: small rooted operations in log2(size) hops.
 *
 * Nodes are numbered from the root. A node's parent is its number less its lowest set bit, so the
 * number of ranks that have a broadcast doubles with each hop:
 *
 *     0 --+-- 4 --+-- 6 ----- 7
 *         |       +-- 5
 *         +-- 2 ----- 3
 *         +-- 1
 *
 * A subtree is a run of numbers. So gather and scatter lay its blocks end to end in scratch, and
 * move that bundle as one message. Blocks too large to bundle go straight to or from the root.
 */
#include "sched/algorithms.h"
#include "sched/bundle.h"

#define REDUCE_SLOTS 2

struct node {
    const struct team *team;
    int root; /* the member that is node 0 */
    int number;
    int span; /* its children are at 1, 2, 4 ... after it, short of this */
};

static struct node own_node(const struct team *team, int root)
{
    int number = wrap(team->me - root, team->size);
    int span = number ? MIN(number & -number, team->size - number) : team->size;
    return (struct node){team, root, number, span};
}

/* The rank of the node `distance` after this one. */
static int rank_at(const struct node *node, int distance)
{
    return team_rank(node->team, wrap(node->root + node->number + distance, node->team->size));
}

static int parent_rank(const struct node *node)
{
    return rank_at(node, -(node->number & -node->number));
}

/* The distance to the child with the largest subtree, which is served first. 0 for a leaf. */
static int farthest_child(const struct node *node)
{
    return (1 << log2_up(node->span)) / 2;
}

static int child_span(const struct node *node, int child)
{
    return MIN(child, node->span - child);
}

void binomial_broadcast(const struct team *team, int root, struct data data, struct step_sink *sink)
{
    struct node node = own_node(team, root);

    if (node.number > 0)
        yield_recv(sink, parent_rank(&node), last_use_if(data.last_use && node.span == 1, data));
    for (int child = farthest_child(&node); child > 0; child /= 2)
        yield_send(sink, data, rank_at(&node, child));
}

static void broadcast_round(const struct plan *plan, size_t chunk, struct step_sink *sink)
{
    struct team all = team_of_all(plan);
    binomial_broadcast(&all, plan->root, last_use(output(plan, chunk_of(plan, chunk))), sink);
}

static void reduce_round(const struct plan *plan, size_t chunk, struct step_sink *sink)
{
    struct team all = team_of_all(plan);
    struct node node = own_node(&all, plan->root);
    struct piece piece = chunk_of(plan, chunk);
    struct data sum = input(plan, piece);

    if (node.span > 1) {
        struct fold fold;
        sum = partial(plan, chunk % REDUCE_SLOTS, piece);
        fold_begin(&fold, sink, sum);
        fold_add(&fold, input(plan, piece));
        for (int child = 1; child < node.span; child *= 2) {
            enum form form = child_span(&node, child) == 1 ? FORM_RAW : FORM_PARTIAL;
            fold_add(&fold, message(rank_at(&node, child), form));
        }
        fold_end(&fold, node.number > 0 ? sum : last_use(output(plan, piece)));
    }
    if (node.number > 0)
        yield_send(sink, sum, parent_rank(&node));
}

/* Where a child's subtree lies in this node's bundle. */
static struct data child_bundle(const struct plan *plan, const struct node *node, int child)
{
    return bundle(plan, child, child_span(node, child));
}

static void gather_round(const struct plan *plan, size_t round, struct step_sink *sink)
{
    struct team all = team_of_all(plan);
    struct node node = own_node(&all, plan->root);
    struct piece mine = whole_block(plan, plan->rank);

    if (node.span == 1) {
        yield_send(sink, input(plan, mine), parent_rank(&node));
        return;
    }
    for (int child = 1; child < node.span; child *= 2)
        yield_recv(sink, rank_at(&node, child), child_bundle(plan, &node, child));
    if (node.number > 0) {
        yield_copy(sink, input(plan, mine), bundle(plan, 0, 1));
        yield_send(sink, bundle(plan, 0, node.span), parent_rank(&node));
    } else {
        yield_keep(sink, plan, mine);
        bundle_unpack(plan, sink);
    }
}

static void scatter_round(const struct plan *plan, size_t round, struct step_sink *sink)
{
    struct team all = team_of_all(plan);
    struct node node = own_node(&all, plan->root);
    struct piece mine = whole_block(plan, plan->rank);

    if (node.span == 1) {
        yield_recv(sink, parent_rank(&node), last_use(output(plan, mine)));
        return;
    }
    if (node.number > 0)
        yield_recv(sink, parent_rank(&node), bundle(plan, 0, node.span));
    else
        bundle_pack(plan, sink);
    for (int child = farthest_child(&node); child > 0; child /= 2)
        yield_send(sink, child_bundle(plan, &node, child), rank_at(&node, child));
    if (node.number > 0)
        yield_copy(sink, bundle(plan, 0, 1), last_use(output(plan, mine)));
    else
        yield_keep(sink, plan, mine);
}

void binomial_prepare(struct plan *plan)
{
    if (plan_has_blocks(plan) && !bundle_fits(plan)) {
        direct_prepare(plan);
        return;
    }

    cut_chunks(plan, plan->chunk_bytes);
    plan->rounds = plan->chunks;
    plan->path = path_in_tree(plan, 1, log2_down(plan->layout->size));
    if (plan->collective == COLLECTIVE_BROADCAST) {
        plan->scratch_bytes = 0;
        /* A root is busy sending for as long as the tree takes, unless its children pull. */
        plan->path.fill = plan->layout->hosts == 1 ? plan->path.hops - 1 : 0;
        plan->yield_round = broadcast_round;
    } else if (plan->collective == COLLECTIVE_REDUCE) {
        plan->scratch_bytes = slots_in_turn(plan, REDUCE_SLOTS);
        plan->yield_round = reduce_round;
    } else {
        plan->scratch_bytes = bundle_bytes(plan);
        plan->yield_round = plan->collective == COLLECTIVE_GATHER ? gather_round : scatter_round;
    }
}
