/* Every algorithm and collective through the checker, and within its bounds. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "base/names.h"
#include "sched/cut.h"
#include "sched/team.h"
#include "tests/sched/checker.h"
#include "tests/sched/layouts.h"

#define CHUNK (512 * KIB)

/* Criterion's own assertions report every success to the runner, which is slow in a sweep. */
#define REQUIRE(condition, outcome)                                                                \
    do {                                                                                           \
        if (!(condition))                                                                          \
            cr_assert_fail("%s: %s", #condition, (outcome).text);                                  \
    } while (0)

#define DRAW_FROM(seed, choices) ((choices)[draw(seed, COUNT_OF(choices))])

static struct scenario scenario_of(vb_algo algo, enum collective collective,
                                   const struct layout *layout, size_t count)
{
    return (struct scenario){.algo = algo,
                             .plan = {.collective = collective,
                                      .layout = layout,
                                      .count = count,
                                      .element_size = 4,
                                      .partial_size = 4,
                                      .chunk_bytes = CHUNK}};
}

/* The elements in all blocks, or in all of an alltoall's that leave their rank. */
static size_t total_count(const struct scenario *scenario)
{
    const struct plan *plan = &scenario->plan;
    size_t size = plan->layout->size, total = 0;

    if (plan->collective == COLLECTIVE_ALLTOALL && !scenario->sent)
        return size * (size - 1) * plan->count;
    for (size_t pair = 0; scenario->sent && pair < size * size; pair++)
        total += pair / size == pair % size ? 0 : scenario->sent[pair];
    for (size_t block = 0; !scenario->sent && block < size; block++)
        total += block_count(plan, (int)block);
    return total;
}

static size_t doubling_messages(int members)
{
    size_t core = (size_t)1 << log2_down(members);
    return core * log2_down(members) + 2 * (members - core);
}

/* The most elements that all ranks together may send: the least that any algorithm could, except
 * where one spends bytes to save hops. */
static size_t traffic_bound(const struct scenario *scenario)
{
    const struct plan *plan = &scenario->plan;
    size_t size = plan->layout->size, hosts = plan->layout->hosts, others = size - 1;
    bool is_small = plan_bytes(plan) <= (plan->for_gpus ? MIB : 128 * KIB);
    bool is_bundled =
        scenario->algo == VB_ALGO_TREE && size * plan_bytes(plan) <= plan->chunk_bytes;

    switch (plan->collective) {
    case COLLECTIVE_ALLREDUCE:
        if (scenario->algo == VB_ALGO_DOUBLING)
            return doubling_messages((int)size) * plan->count;
        if (scenario->algo == VB_ALGO_LOCAL && is_small)
            return size * others * plan->count;
        if (scenario->algo == VB_ALGO_HIERARCHICAL && plan_bytes(plan) <= hosts * 64 * KIB)
            return (2 * (size - hosts) + doubling_messages((int)hosts)) * plan->count;
        return 2 * others * plan->count;
    case COLLECTIVE_REDUCE: /* direct's owners pass on their results */
        if (size > 2 && (scenario->algo == VB_ALGO_DIRECT || scenario->algo == VB_ALGO_LOCAL))
            return size * plan->count;
        return others * plan->count;
    case COLLECTIVE_BROADCAST:
        return others * plan->count;
    case COLLECTIVE_REDUCE_SCATTER:
    case COLLECTIVE_ALLGATHER:
        return others * total_count(scenario);
    case COLLECTIVE_GATHER:
    case COLLECTIVE_SCATTER:
        return (is_bundled ? log2_up((int)size) : 1) *
               (total_count(scenario) - block_count(plan, plan->root));
    case COLLECTIVE_ALLTOALL:
        if (scenario->algo == VB_ALGO_DOUBLING && !scenario->sent &&
            size * plan_bytes(plan) <= plan->chunk_bytes)
            return size * log2_up((int)size) * (size / 2) * plan->count;
        return total_count(scenario);
    default:
        return 0;
    }
}

static size_t scratch_bound(const struct plan *plan)
{
    size_t chunk = round_up(plan->chunk_bytes, CACHE_LINE);
    size_t on_nic = 4 * plan->window_bytes;
    size_t lines = 2 * (size_t)plan->layout->size * CACHE_LINE;
    if (plan->collective == COLLECTIVE_ALLTOALL)
        return plan->window_bytes ? MAX(8 * chunk, on_nic) + 4 * lines : 8 * chunk + lines;
    if (plan->window_bytes)
        return MIN(12 * chunk, 6 * chunk + on_nic);
    return (plan_is(plan, REDUCTIONS) ? 4 : 2) * chunk;
}

static struct outcome require_right(const struct scenario *scenario)
{
    const struct plan *plan = &scenario->plan;
    size_t size = plan->layout->size;
    size_t block_bytes = round_up(plan->count * plan_width(plan), CACHE_LINE);
    struct outcome outcome = check(scenario);

    REQUIRE(outcome.fault == FAULT_NONE, outcome);
    REQUIRE(outcome.elements_sent <= traffic_bound(scenario), outcome);
    REQUIRE(outcome.most_scratch_bytes <= scratch_bound(plan), outcome);
    REQUIRE(scenario->sent || outcome.most_scratch_bytes <= 2 * size * block_bytes, outcome);
    /* On a NIC, two batches of six lanes may be under way, in place of one of two. */
    REQUIRE(outcome.most_steps_in_round <= (plan->window_bytes ? 6 : 1) * (6 * size + 8), outcome);
    return outcome;
}

/* ---- A seeded sweep ---- */

static struct layout *draw_layout(vb_algo algo, int size, uint64_t *seed)
{
    int hosts = algo == VB_ALGO_LOCAL ? 1 : 1 + (int)draw(seed, size);
    if (algo == VB_ALGO_HIERARCHICAL && size > 2)
        hosts = 2 + (int)draw(seed, MIN(size - 2, draw(seed, 2) ? 4 : size));

    struct layout *layout = draw(seed, 3) ? layout_shuffled(size, hosts, seed)
                                          : layout_regular(size, (int)divide_up(size, hosts));
    layout->oversubscribed = draw(seed, 4) == 0;
    return layout;
}

/* Around what matters: nothing, the ranks, the buffered limit, and some chunks. */
static size_t draw_count(const struct plan *plan, uint64_t *seed)
{
    size_t size = plan->layout->size, width = plan_width(plan), chunk = plan->chunk_bytes / width;
    size_t slices = plan_has_blocks(plan) || size > 16 ? 1 : size;
    size_t counts[] = {0,
                       1 + draw(seed, size),
                       MIN(STEP_BUFFERED_BYTES / width + draw(seed, 2), 4 * chunk),
                       draw(seed, chunk / size + 2),
                       draw(seed, chunk + 1),
                       slices * chunk + draw(seed, 2),
                       draw(seed, 3 * slices * chunk),
                       draw(seed, (size > 16 ? 3 : 7) * slices * chunk),
                       draw(seed, (size > 8 ? 3 : 40) * slices * chunk)};
    return DRAW_FROM(seed, counts);
}

static size_t *draw_uneven_counts(struct scenario *scenario, uint64_t *seed)
{
    struct plan *plan = &scenario->plan;
    size_t size = plan->layout->size;
    bool by_pair = plan->collective == COLLECTIVE_ALLTOALL, is_symmetric = draw(seed, 2);
    size_t *counts = calloc(size * size, sizeof *counts);
    cr_assert(counts);

    plan->count = 0;
    for (size_t i = 0; i < (by_pair ? size * size : size); i++) {
        size_t mirror = i % size * size + i / size;
        counts[i] = by_pair && is_symmetric && mirror < i ? counts[mirror] : draw_count(plan, seed);
        plan->count = by_pair ? 0 : MAX(plan->count, counts[i]);
    }
    if (by_pair)
        scenario->sent = scenario->expected = counts;
    else
        plan->counts = counts;
    return counts;
}

static bool check_a_drawn_case(vb_algo algo, enum collective collective, int size, uint64_t *seed)
{
    static const size_t chunks[] = {64, 100, 2 * KIB, 4100, 64 * KIB, CHUNK, CHUNK};
    static const size_t windows[] = {300, 8 * KIB, 470 * KIB, 2 * MIB, 16 * MIB};
    static const size_t widths[][2] = {{1, 1}, {2, 2}, {2, 4}, {2, 4}, {4, 4}, {8, 8}};
    struct layout *layout = draw_layout(algo, size, seed);
    struct scenario scenario = scenario_of(algo, collective, layout, 0);
    struct plan *plan = &scenario.plan;
    const size_t *width = DRAW_FROM(seed, widths);
    size_t *counts = NULL;

    plan->root = (int)draw(seed, size);
    plan->element_size = width[0];
    plan->partial_size = width[1];
    plan->chunk_bytes = DRAW_FROM(seed, chunks);
    plan->window_bytes = algo != VB_ALGO_LOCAL && draw(seed, 2) ? DRAW_FROM(seed, windows) : 0;
    plan->deterministic = algo == VB_ALGO_DIRECT || algo == VB_ALGO_LOCAL;
    if (collective == COLLECTIVE_BARRIER)
        plan->element_size = plan->partial_size = 0;
    else if (plan_has_blocks(plan) && draw(seed, 2))
        counts = draw_uneven_counts(&scenario, seed);
    else
        plan->count = draw_count(plan, seed);
    scenario.in_place = draw(seed, 3);
    scenario.private_output = draw(seed, 3);
    plan->for_gpus = draw(seed, 4) == 0;
    scenario.seed = *seed;

    bool is_covered = sched_covers(algo, plan);
    if (is_covered)
        require_right(&scenario);
    free(counts);
    free(layout);
    return is_covered;
}

static void sweep(vb_algo algo)
{
    uint64_t seed = algo;
    size_t cases = 0;

    for (int size = 1; size <= 64; size++)
        for (enum collective collective = 0; collective < COLLECTIVE_COUNT; collective++)
            for (int i = 0; i < (size <= 10 ? 100 : size <= 20 ? 10 : 2); i++)
                cases += check_a_drawn_case(algo, collective, size, &seed);
    cr_assert_gt(cases, 3000);
}

Test(sweep, ring)
{
    sweep(VB_ALGO_RING);
}

Test(sweep, tree)
{
    sweep(VB_ALGO_TREE);
}

Test(sweep, doubling)
{
    sweep(VB_ALGO_DOUBLING);
}

Test(sweep, direct)
{
    sweep(VB_ALGO_DIRECT);
}

Test(sweep, local)
{
    sweep(VB_ALGO_LOCAL);
}

Test(sweep, hierarchical)
{
    sweep(VB_ALGO_HIERARCHICAL);
}

/* ---- Extremes ---- */

Test(algorithms, work_on_thousands_of_ranks)
{
    static const struct {
        vb_algo algo;
        enum collective collective;
        int size;
        size_t count;
    } cases[] = {
        {VB_ALGO_TREE, COLLECTIVE_ALLREDUCE, 4096, 100000},
        {VB_ALGO_TREE, COLLECTIVE_ALLREDUCE, 3001, 100000},
        {VB_ALGO_TREE, COLLECTIVE_REDUCE, 4095, 1000},
        {VB_ALGO_TREE, COLLECTIVE_BROADCAST, 1025, 1000},
        {VB_ALGO_TREE, COLLECTIVE_GATHER, 4096, 3},
        {VB_ALGO_TREE, COLLECTIVE_SCATTER, 3001, 3},
        {VB_ALGO_DOUBLING, COLLECTIVE_ALLREDUCE, 4096, 1000},
        {VB_ALGO_DOUBLING, COLLECTIVE_ALLREDUCE, 3001, 1000},
        {VB_ALGO_DOUBLING, COLLECTIVE_BARRIER, 3001, 0},
        {VB_ALGO_DOUBLING, COLLECTIVE_ALLGATHER, 300, 3},
        {VB_ALGO_DOUBLING, COLLECTIVE_ALLTOALL, 300, 3},
        {VB_ALGO_RING, COLLECTIVE_ALLREDUCE, 257, 1000000},
        {VB_ALGO_RING, COLLECTIVE_BROADCAST, 4096, 100000},
        {VB_ALGO_DIRECT, COLLECTIVE_ALLREDUCE, 4096, 20000},
        {VB_ALGO_DIRECT, COLLECTIVE_ALLTOALL, 257, 1000},
        {VB_ALGO_HIERARCHICAL, COLLECTIVE_ALLREDUCE, 4096, 20000},
        {VB_ALGO_HIERARCHICAL, COLLECTIVE_ALLREDUCE, 515, 4000000},
        {VB_ALGO_HIERARCHICAL, COLLECTIVE_BARRIER, 4093, 0},
    };

    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct layout *layout = layout_regular(cases[i].size, 8);
        struct scenario scenario =
            scenario_of(cases[i].algo, cases[i].collective, layout, cases[i].count);
        scenario.plan.root = cases[i].size / 3;
        scenario.in_place = SOME_RANKS;
        require_right(&scenario);
        free(layout);
    }
}

/* Calls `verify` for every algorithm and collective, on one host for local and pairs otherwise. */
static void for_all(int size, size_t count, void (*verify)(struct scenario *scenario))
{
    for (vb_algo algo = VB_ALGO_RING; algo < ALGO_COUNT; algo++) {
        struct layout *layout = layout_regular(size, algo == VB_ALGO_LOCAL ? size : 2);
        for (enum collective collective = 0; collective < COLLECTIVE_COUNT; collective++) {
            size_t own_count = collective == COLLECTIVE_BARRIER ? 0 : count;
            struct scenario scenario = scenario_of(algo, collective, layout, own_count);
            if (sched_covers(algo, &scenario.plan))
                verify(&scenario);
        }
        free(layout);
    }
}

static void verify_huge(struct scenario *scenario)
{
    scenario->plan.element_size = scenario->plan.partial_size = 1;
    scenario->plan.chunk_bytes = 64 * MIB;
    if (scenario->algo == VB_ALGO_LOCAL) /* its pieces are short, so it has many */
        scenario->plan.count = MIN(scenario->plan.count, 2 * GIB + 4099);
    require_right(scenario);
}

Test(algorithms, place_elements_past_2_to_the_31)
{
    for_all(3, 13 * GIB + 7, verify_huge);
}

static void verify_long(struct scenario *scenario)
{
    struct plan *plan = &scenario->plan;
    size_t size = plan->layout->size, counts[64];

    plan->chunk_bytes = 2 * STEP_BUFFERED_BYTES;
    plan->count *= plan_has_blocks(plan) ? 1 : size;
    plan->root = (int)size / 2;
    scenario->in_place = scenario->private_output = SOME_RANKS;
    scenario->seed = size;
    require_right(scenario);

    if (!plan_has_blocks(plan) || plan->collective == COLLECTIVE_ALLTOALL)
        return;
    for (size_t block = 0; block < size; block++)
        counts[block] = block % 3 == 1 ? plan->count : block;
    plan->counts = counts;
    require_right(scenario);
}

Test(algorithms, run_for_more_rounds_than_the_send_window)
{
    static const int sizes[] = {2, 3, 4, 5, 8, 11, STEP_SEND_WINDOW + 3};
    size_t chunk = 2 * STEP_BUFFERED_BYTES / 4;

    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        for_all(sizes[i], (STEP_SEND_WINDOW + 8) * chunk, verify_long);
}

static void verify_long_on_nic(struct scenario *scenario)
{
    scenario->plan.window_bytes = scenario->algo == VB_ALGO_LOCAL ? 0 : 2 * MIB;
    verify_long(scenario);
}

Test(algorithms, run_the_deepest_pipelines_for_more_rounds_than_the_send_window)
{
    static const int sizes[] = {2, 3, 4, 5, 11};
    size_t chunk = 2 * STEP_BUFFERED_BYTES / 4;

    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        for_all(sizes[i], 8 * STEP_SEND_WINDOW * chunk, verify_long_on_nic);
}

static void verify_any_root(struct scenario *scenario)
{
    scenario->in_place = SOME_RANKS;
    for (int root = 0; root < scenario->plan.layout->size; root++) {
        scenario->plan.root = root;
        require_right(scenario);
    }
}

Test(algorithms, take_any_root)
{
    for (int size = 1; size <= 9; size++) {
        for_all(size, 5, verify_any_root);
        for_all(size, 200000, verify_any_root);
    }
}

/* ---- Economy ---- */

static void verify_smooth(struct scenario *scenario)
{
    bool is_allreduce = scenario->plan.collective == COLLECTIVE_ALLREDUCE;
    if (scenario->plan.collective == COLLECTIVE_BARRIER)
        return;

    scenario->in_place = is_allreduce && scenario->algo != VB_ALGO_DOUBLING ? EVERY_RANK : NO_RANK;
    struct outcome outcome = require_right(scenario);
    REQUIRE(outcome.staging_copies == 0, outcome);
    REQUIRE(outcome.shortest_message_bytes >= 16 * KIB, outcome);
    REQUIRE(outcome.empty_rounds <= outcome.rounds / 3, outcome);
}

Test(algorithms, large_operations_have_no_staging_copy_and_no_short_message)
{
    for (int size = 2; size <= 9; size++) {
        for_all(size, MIB / 4, verify_smooth);
        for_all(size, 4 * MIB + 1, verify_smooth);
    }
}

struct tally {
    struct step_sink sink;
    size_t steps[STEP_REDUCE + 1];
};

static void count_step(struct step_sink *sink, const struct step *step)
{
    container_of(sink, struct tally, sink)->steps[step->kind]++;
}

Test(algorithms, on_a_nic_every_middle_round_of_an_allreduce_reduces_and_receives)
{
    static const vb_algo algos[] = {VB_ALGO_RING, VB_ALGO_DIRECT, VB_ALGO_HIERARCHICAL};

    for (int hosts = 2; hosts <= 9; hosts++) {
        for (size_t i = 0; i < COUNT_OF(algos); i++) {
            int per_host = algos[i] == VB_ALGO_HIERARCHICAL ? 2 : 1;
            struct layout *layout = layout_regular(hosts * per_host, per_host);
            struct plan plan = scenario_of(algos[i], COLLECTIVE_ALLREDUCE, layout, 64 * MIB).plan;
            plan.window_bytes = 2 * MIB;
            sched_prepare(algos[i], &plan);
            for (size_t round = plan.rounds / 4; round < plan.rounds * 3 / 4; round++) {
                struct tally tally = {{count_step}};
                plan.yield_round(&plan, round, &tally.sink);
                cr_assert(tally.steps[STEP_REDUCE] && tally.steps[STEP_RECV],
                          "%s on %d hosts, round %zu", algo_names[algos[i]], hosts, round);
            }
            free(layout);
        }
    }
}

static void verify_chain(struct scenario *scenario)
{
    struct outcome outcome = require_right(scenario);
    REQUIRE(abs(outcome.longest_path - outcome.claimed_path) <= 1, outcome);
}

Test(algorithms, tell_the_cost_model_their_true_chain)
{
    for (int size = 2; size <= 34; size++)
        for_all(size, 64, verify_chain);
}

Test(algorithms, no_rank_of_a_large_allreduce_sends_more_than_twice_the_buffer)
{
    static const vb_algo algos[] = {VB_ALGO_RING, VB_ALGO_TREE, VB_ALGO_DIRECT, VB_ALGO_LOCAL};

    for (int size = 2; size <= 33; size++) {
        struct layout *layout = layout_regular(size, size);
        for (size_t i = 0; i < COUNT_OF(algos); i++) {
            struct scenario scenario = scenario_of(algos[i], COLLECTIVE_ALLREDUCE, layout, MIB);
            struct outcome outcome = require_right(&scenario);
            REQUIRE(outcome.most_elements_sent <= 2 * MIB + MIB / 100, outcome);
        }
        free(layout);
    }
}

Test(algorithms, hierarchical_crosses_the_network_as_if_hosts_were_ranks)
{
    uint64_t seed = 1;
    struct layout *layout = layout_shuffled(23, 5, &seed);
    struct scenario scenario =
        scenario_of(VB_ALGO_HIERARCHICAL, COLLECTIVE_ALLREDUCE, layout, 4 * MIB);

    cr_assert_eq(require_right(&scenario).elements_between_hosts, 2 * 4 * (4 * MIB));
    scenario.plan.collective = COLLECTIVE_BROADCAST;
    cr_assert_eq(require_right(&scenario).elements_between_hosts, 4 * (4 * MIB));
    scenario.plan.count = 1000;
    scenario.plan.collective = COLLECTIVE_ALLGATHER;
    cr_assert_eq(require_right(&scenario).elements_between_hosts, 4 * 23 * 1000);
    scenario.plan.collective = COLLECTIVE_REDUCE_SCATTER;
    cr_assert_eq(require_right(&scenario).elements_between_hosts, 4 * 23 * 1000);
    free(layout);
}

Test(algorithms, a_small_deterministic_allreduce_needs_few_links)
{
    struct layout *layout = layout_regular(500, 4);
    struct scenario scenario = scenario_of(VB_ALGO_DIRECT, COLLECTIVE_ALLREDUCE, layout, 1000);
    scenario.plan.deterministic = true;
    cr_assert_eq(require_right(&scenario).links, 2 * 499);
    free(layout);
}

Test(algorithms, a_small_alltoall_sends_to_log_n_ranks)
{
    for (int size = 2; size <= 70; size++) {
        struct layout *layout = layout_regular(size, 1);
        struct scenario scenario = scenario_of(VB_ALGO_DOUBLING, COLLECTIVE_ALLTOALL, layout, 5);
        scenario.in_place = SOME_RANKS;
        struct outcome outcome = require_right(&scenario);
        REQUIRE(outcome.links == (size_t)size * log2_up(size), outcome);
        REQUIRE(outcome.messages == outcome.links, outcome);
        free(layout);
    }
}

Test(algorithms, a_tiny_allreduce_of_two_is_one_round_of_two_steps)
{
    struct layout *layout = layout_regular(2, 2);
    struct scenario scenario = scenario_of(VB_ALGO_LOCAL, COLLECTIVE_ALLREDUCE, layout, 2);
    scenario.in_place = scenario.private_output = EVERY_RANK;

    struct outcome outcome = require_right(&scenario);
    cr_assert_eq(outcome.rounds, 2);
    cr_assert_eq(outcome.most_steps_in_round, 2);
    cr_assert_eq(outcome.most_scratch_bytes, 0);
    free(layout);
}

Test(algorithms, an_uneven_alltoall_shows_any_disagreement_in_the_first_message)
{
    static const size_t counts[] = {0, 1, 256, 257, CHUNK / 4, CHUNK / 2, CHUNK};
    struct layout *layout = layout_regular(3, 1);

    for (size_t i = 0; i < COUNT_OF(counts) * COUNT_OF(counts); i++) {
        size_t sent[9] = {9, 9000, 9, 9000, 9, 0, 9, 9, 9};
        size_t expected[9] = {9, 9000, 9, 9000, 9, 0, 9, 9, 9};
        sent[5] = counts[i / COUNT_OF(counts)];
        expected[5] = counts[i % COUNT_OF(counts)];
        struct scenario scenario = scenario_of(VB_ALGO_DIRECT, COLLECTIVE_ALLTOALL, layout, 0);
        scenario.sent = sent;
        scenario.expected = expected;

        struct outcome outcome = check(&scenario);
        bool agree = sent[5] == expected[5];
        REQUIRE(outcome.fault == (agree ? FAULT_NONE : FAULT_MISMATCH), outcome);
        REQUIRE(agree || strstr(outcome.text, "rank 2, after 1 rounds: expects"), outcome);
    }
    free(layout);
}
