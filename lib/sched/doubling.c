/* Doubling: what each rank knows doubles with every hop. That takes about log2(size) hops of one
 * message each, so it suits the smallest operations.
 *
 * In an allreduce, ranks swap their sums with a partner 1, 2, 4 ... places away. Both add the two,
 * the lower rank's first, so both get the same bits. That needs a power of two of them, the core.
 * Each extra rank hands its input to a neighbour at the start, and is told the result. For six:
 *
 *     hand in    0 <- 1   2 <- 3
 *     swap       0 <-> 2   4 <-> 5        the core is 0, 2, 4 and 5
 *     swap       0 <-> 4   2 <-> 5
 *     hand out   0 -> 1   2 -> 3
 *
 * Barrier and allgather need no pairs. Each rank tells the one 1, 2, 4 ... places before it all
 * that it has heard, round the circle: that is dissemination. An allgather too large to bundle
 * would gain nothing by it, and takes the ring.
 *
 * An alltoall of small, even blocks is in bruck.c. Any other goes direct.
 */
#include "sched/algorithms.h"
#include "sched/bundle.h"

static int core_size(int members)
{
    return 1 << log2_down(members);
}

int doubling_hops(int members)
{
    /* The critical path both starts and ends at an extra rank only if most of the core is
     * paired. */
    int core = core_size(members), extras = members - core;
    return log2_down(core) + (extras > 0) + (2 * extras > core);
}

void doubling_allreduce(const struct plan *plan, const struct team *team, struct data mine,
                        struct data result, struct step_sink *sink)
{
    int core = core_size(team->size), extras = team->size - core, me = team->me;
    bool is_paired = me < 2 * extras;

    if (is_paired && me % 2) {
        yield_send(sink, mine, team_rank(team, me - 1));
        yield_recv(sink, team_rank(team, me - 1), result);
        return;
    }

    struct data sum = mine;
    size_t slot = 0;
    if (is_paired) {
        sum = scratch(plan, slot++, FORM_PARTIAL, mine.count);
        yield_reduce(sink, mine, message(team_rank(team, me + 1), mine.slice.form), sum);
        result.last_use = false;
    }

    int place = is_paired ? me / 2 : me - extras;
    for (int distance = 1; distance < core; distance *= 2) {
        int other = place ^ distance;
        int partner = team_rank(team, other < extras ? 2 * other : other + extras);
        bool has_added = distance > 1 || other < extras;
        struct data theirs = message(partner, has_added ? FORM_PARTIAL : mine.slice.form);
        struct data both = scratch(plan, slot++ % DOUBLING_SLOTS, FORM_PARTIAL, mine.count);
        if (2 * distance == core)
            both = result;

        yield_send(sink, sum, partner);
        if (place < other)
            yield_reduce(sink, sum, theirs, both);
        else
            yield_reduce(sink, theirs, sum, both);
        sum = both;
    }

    if (is_paired)
        yield_send(sink, result, team_rank(team, me + 1));
}

/* Two ranks in place would each wait to overwrite what the other has yet to read. Between hosts
 * neither reads the other's buffer. */
static bool needs_stash(const struct plan *plan, size_t count)
{
    return plan->in_place && plan->layout->size == 2 && plan->layout->hosts == 1 &&
           !is_buffered(plan, count);
}

static void allreduce_round(const struct plan *plan, size_t chunk, struct step_sink *sink)
{
    struct team all = team_of_all(plan);
    struct piece piece = chunk_of(plan, chunk);
    struct data mine = input(plan, piece);

    if (needs_stash(plan, piece.count))
        mine = yield_stash(sink, plan, mine, chunk % DOUBLING_SLOTS);
    doubling_allreduce(plan, &all, mine, last_use(output(plan, piece)), sink);
}

void doubling_barrier(const struct team *team, struct step_sink *sink)
{
    for (int distance = 1; distance < team->size; distance *= 2) {
        yield_send(sink, nothing(), team_rank(team, wrap(team->me - distance, team->size)));
        yield_recv(sink, team_rank(team, wrap(team->me + distance, team->size)), nothing());
    }
}

static void barrier_round(const struct plan *plan, size_t round, struct step_sink *sink)
{
    struct team all = team_of_all(plan);
    doubling_barrier(&all, sink);
}

static void allgather_round(const struct plan *plan, size_t round, struct step_sink *sink)
{
    int size = plan->layout->size;
    struct piece mine = whole_block(plan, plan->rank);

    yield_copy(sink, input(plan, mine), bundle(plan, 0, 1));
    for (int known = 1; known < size; known *= 2) {
        int news = MIN(known, size - known);
        yield_send(sink, bundle(plan, 0, news), wrap(plan->rank - known, size));
        yield_recv(sink, wrap(plan->rank + known, size), bundle(plan, known, news));
    }
    yield_keep(sink, plan, mine);
    bundle_unpack(plan, sink);
}

void doubling_prepare(struct plan *plan)
{
    int size = plan->layout->size;

    if (plan->collective == COLLECTIVE_ALLREDUCE) {
        cut_chunks(plan, plan->chunk_bytes);
        bool needs_slots = size > 2 || needs_stash(plan, plan->piece_max);
        plan->rounds = plan->chunks;
        plan->scratch_bytes = needs_slots ? DOUBLING_SLOTS * plan->slot_bytes : 0;
        plan->path = path_in_tree(plan, 1, doubling_hops(size));
        plan->yield_round = allreduce_round;
    } else if (plan->collective == COLLECTIVE_ALLTOALL) {
        (!plan->counts && bundle_fits(plan) ? bruck_prepare : direct_prepare)(plan);
    } else if (plan->collective == COLLECTIVE_BARRIER || bundle_fits(plan)) {
        bool gathers = plan->collective == COLLECTIVE_ALLGATHER;
        plan->rounds = plan->chunks = 1;
        plan->scratch_bytes = gathers ? bundle_bytes(plan) : 0;
        plan->path = path_anywhere(plan, log2_up(size));
        plan->yield_round = gathers ? allgather_round : barrier_round;
    } else {
        ring_prepare(plan);
    }
}
