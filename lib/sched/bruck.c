/* Bruck's alltoall: small blocks travel in bundles, over log2(size) links in place of size - 1.
 *
 * A block that must go d ranks ahead makes one hop for each bit of d. It keeps place d in the
 * bundle of every rank that it passes. So in round k a rank sends the blocks whose place has bit k
 * to the rank 2^k ahead, and fills those places from the rank 2^k behind. For six ranks:
 *
 *     place           0  1  2  3  4  5
 *     1 rank ahead       x     x     x
 *     2 ranks ahead         x  x
 *     4 ranks ahead               x  x
 *
 * In the end, place d has the block from the rank d behind. The price is that a rank copies and
 * sends half of all blocks in every round.
 */
#include "sched/algorithms.h"
#include "sched/bundle.h"

/* Scratch has the bundle, then the message that leaves, and then the one that arrives. At most half
 * of the places have any one bit. */
static struct data blocks_at(const struct plan *plan, int start, int blocks)
{
    return (struct data){{PLACE_SCRATCH, FORM_FINAL, 0, start * plan_bytes(plan)},
                         blocks * plan->count};
}

/* Copies the places that have this bit to a message, or back. Gives their number. */
static int copy_runs(const struct plan *plan, int bit, int message_start, bool packs,
                     struct step_sink *sink)
{
    int size = plan->layout->size, blocks = 0;
    for (int place = bit; place < size; place += 2 * bit) {
        int run = MIN(bit, size - place);
        struct data kept = blocks_at(plan, place, run);
        struct data moved = blocks_at(plan, message_start + blocks, run);
        yield_copy(sink, packs ? kept : moved, packs ? moved : kept);
        blocks += run;
    }
    return blocks;
}

static void hand_over(const struct plan *plan, struct step_sink *sink)
{
    int size = plan->layout->size;
    yield_keep(sink, plan, whole_block(plan, plan->rank));
    for (int place = 1; place < size; place++)
        yield_copy(sink, blocks_at(plan, place, 1),
                   last_use(output(plan, whole_block(plan, wrap(plan->rank - place, size)))));
}

static void bruck_round(const struct plan *plan, size_t round, struct step_sink *sink)
{
    int size = plan->layout->size, bit = 1 << round;
    int leaving = size, arriving = size + size / 2;

    if (round == 0)
        bundle_pack(plan, sink);
    int blocks = copy_runs(plan, bit, leaving, true, sink);
    yield_send(sink, blocks_at(plan, leaving, blocks), wrap(plan->rank + bit, size));
    yield_recv(sink, wrap(plan->rank - bit, size), blocks_at(plan, arriving, blocks));
    copy_runs(plan, bit, arriving, false, sink);
    if (round + 1 == plan->rounds)
        hand_over(plan, sink);
}

void bruck_prepare(struct plan *plan)
{
    int hops = log2_up(plan->layout->size);
    plan->rounds = hops;
    plan->chunks = 1;
    plan->scratch_bytes = 2 * bundle_bytes(plan);
    plan->path = path_anywhere(plan, hops);
    plan->yield_round = bruck_round;
}
