/* The cost model, and what it chooses. */
#include <criterion/criterion.h>
#include <stdlib.h>

#include "base/names.h"
#include "tests/sched/checker.h"
#include "tests/sched/layouts.h"

static struct plan plan_of(enum collective collective, const struct layout *layout, size_t bytes)
{
    return (struct plan){.collective = collective,
                         .layout = layout,
                         .count = collective == COLLECTIVE_BARRIER ? 0 : bytes / 4,
                         .element_size = 4,
                         .partial_size = 4,
                         .chunk_bytes = 512 * KIB};
}

static vb_algo choice(enum collective collective, int size, int per_host, size_t bytes)
{
    struct layout *layout = layout_regular(size, per_host);
    struct plan plan = plan_of(collective, layout, bytes);
    struct costs costs = sched_default_costs((struct interconnect){true});
    vb_algo algo = sched_choose(&plan, &costs);
    free(layout);
    return algo;
}

Test(choose, local_on_one_host)
{
    for (enum collective collective = 0; collective < COLLECTIVE_COUNT; collective++)
        for (int size = 1; size <= 32; size++)
            for (size_t bytes = 4; bytes <= GIB; bytes *= 64)
                cr_assert_eq(choice(collective, size, size, bytes), VB_ALGO_LOCAL);
}

Test(choose, follows_size_and_scale)
{
    cr_expect_eq(choice(COLLECTIVE_ALLREDUCE, 64, 1, 8), VB_ALGO_DOUBLING);
    cr_expect_eq(choice(COLLECTIVE_ALLREDUCE, 512, 1, 2 * MIB), VB_ALGO_TREE);
    cr_expect_eq(choice(COLLECTIVE_ALLREDUCE, 4, 1, 64 * MIB), VB_ALGO_RING);
    cr_expect_eq(choice(COLLECTIVE_ALLREDUCE, 64, 8, 32 * KIB), VB_ALGO_HIERARCHICAL);
    cr_expect_eq(choice(COLLECTIVE_BROADCAST, 64, 1, 8), VB_ALGO_TREE);
    cr_expect_eq(choice(COLLECTIVE_BROADCAST, 64, 1, 64 * MIB), VB_ALGO_RING);
    cr_expect_eq(choice(COLLECTIVE_ALLGATHER, 512, 1, 8), VB_ALGO_DOUBLING);
    cr_expect_eq(choice(COLLECTIVE_ALLTOALL, 512, 1, 8), VB_ALGO_DOUBLING);
    cr_expect_eq(choice(COLLECTIVE_ALLTOALL, 16384, 8, 32), VB_ALGO_DOUBLING);
    cr_expect_eq(choice(COLLECTIVE_ALLTOALL, 512, 1, KIB), VB_ALGO_DIRECT);
    cr_expect_eq(choice(COLLECTIVE_ALLTOALL, 4, 1, 8), VB_ALGO_DIRECT);
}

Test(choose, covers_the_plan_and_is_the_same_on_every_rank)
{
    uint64_t seed = 7;

    for (int i = 0; i < 2000; i++) {
        int size = 1 + (int)draw(&seed, 80);
        struct layout *layout = layout_shuffled(size, 1 + (int)draw(&seed, size), &seed);
        struct costs costs = sched_default_costs((struct interconnect){draw(&seed, 2)});
        struct plan plan = plan_of(i % COLLECTIVE_COUNT, layout, (size_t)1 << draw(&seed, 40));
        plan.deterministic = draw(&seed, 2);
        vb_algo algo = sched_choose(&plan, &costs);

        size_t own_counts[80] = {draw(&seed, MIB)};
        plan.rank = (int)draw(&seed, size);
        plan.root = (int)draw(&seed, size);
        plan.in_place = plan.private_output = true;
        if (plan.collective == COLLECTIVE_ALLTOALL)
            plan.counts = plan.out_counts = own_counts;
        cr_assert(sched_covers(algo, &plan) && sched_choose(&plan, &costs) == algo);
        free(layout);
    }
}

Test(choose, only_direct_and_local_cover_a_deterministic_reduction)
{
    for (int per_host = 2; per_host <= 4; per_host += 2) {
        struct layout *layout = layout_regular(4, per_host);
        struct plan plan = plan_of(COLLECTIVE_ALLREDUCE, layout, KIB);
        plan.deterministic = true;
        for (vb_algo algo = VB_ALGO_AUTO; algo <= ALGO_COUNT; algo++)
            cr_assert_eq(sched_covers(algo, &plan),
                         algo == VB_ALGO_DIRECT || (algo == VB_ALGO_LOCAL && per_host == 4));
        plan.collective = COLLECTIVE_BROADCAST;
        cr_assert(sched_covers(VB_ALGO_RING, &plan));
        free(layout);
    }
}

Test(choose, small_operations_on_hundreds_of_ranks_need_few_links)
{
    struct costs costs = sched_default_costs((struct interconnect){true});

    for (int per_host = 1; per_host <= 200; per_host *= 14) {
        struct layout *layout = layout_regular(196, per_host);
        for (enum collective collective = 0; collective < COLLECTIVE_COUNT; collective++) {
            struct scenario scenario = {.plan = plan_of(collective, layout, 64)};
            scenario.algo = sched_choose(&scenario.plan, &costs);
            struct outcome outcome = check(&scenario);
            cr_assert_eq(outcome.fault, FAULT_NONE, "%s", outcome.text);
            cr_assert(outcome.links <= 196 * 16, "%s", outcome.text);
        }
        free(layout);
    }
}

Test(choose, a_large_allreduce_in_place_makes_no_staging_copy)
{
    for (int i = 0; i < 9 * 9 * 2; i++) {
        struct layout *layout = layout_regular(1 + i % 9, 1 + i / 9 % 9);
        struct costs costs = sched_default_costs((struct interconnect){i < 9 * 9});
        /* The choice may have been made for anything in the size class. */
        struct scenario scenario = {.plan = plan_of(COLLECTIVE_ALLREDUCE, layout, MIB / 2 + 4),
                                    .in_place = EVERY_RANK};
        layout->oversubscribed = i % 2;
        scenario.algo = sched_choose(&scenario.plan, &costs);
        scenario.plan.count = MIB / 4;

        struct outcome outcome = check(&scenario);
        cr_assert(outcome.fault == FAULT_NONE && outcome.staging_copies == 0, "%s", outcome.text);
        free(layout);
    }
}

static void expect_near(uint64_t predicted, uint64_t formula)
{
    cr_expect(predicted > formula * 95 / 100 && predicted < formula * 105 / 100,
              "predicted %zu ns, against %zu", (size_t)predicted, (size_t)formula);
}

Test(cost, agrees_with_the_formulas)
{
    struct costs costs = {.network = {.latency_ns = 10000, .ps_per_byte = 1000}};
    struct layout *layout = layout_regular(16, 1);
    struct plan plan = plan_of(COLLECTIVE_ALLREDUCE, layout, 4);

    expect_near(sched_predict_ns(VB_ALGO_DOUBLING, &plan, &costs), 4 * 10000);
    expect_near(sched_predict_ns(VB_ALGO_RING, &plan, &costs), 30 * 10000);

    plan.count = GIB / 4;
    expect_near(sched_predict_ns(VB_ALGO_DOUBLING, &plan, &costs), 4 * GIB);
    expect_near(sched_predict_ns(VB_ALGO_RING, &plan, &costs), 30 * GIB / 16);
    expect_near(sched_predict_ns(VB_ALGO_DIRECT, &plan, &costs), 30 * GIB / 16);
    expect_near(sched_predict_ns(VB_ALGO_TREE, &plan, &costs), 2 * GIB);

    /* A half type's partial sums are twice as wide, on 14 of the ring's 30 hops. */
    plan.count = GIB / 2;
    plan.element_size = 2;
    expect_near(sched_predict_ns(VB_ALGO_RING, &plan, &costs), 44 * GIB / 16);
    expect_near(sched_predict_ns(VB_ALGO_DIRECT, &plan, &costs), 30 * GIB / 16);
    free(layout);
}

Test(cost, the_ranks_of_a_host_share_its_nic)
{
    struct costs costs = {.network = {.ps_per_byte = 1000}};
    struct layout *layout = layout_regular(32, 16);
    struct plan plan = plan_of(COLLECTIVE_ALLTOALL, layout, MIB);

    expect_near(sched_predict_ns(VB_ALGO_DIRECT, &plan, &costs), MIB * 16 * 16);
    plan = plan_of(COLLECTIVE_ALLREDUCE, layout, GIB);
    expect_near(sched_predict_ns(VB_ALGO_RING, &plan, &costs), 62 * GIB / 32);
    free(layout);
}

Test(cost, takes_the_rate_and_the_number_of_nics)
{
    struct layout *layout = layout_regular(32, 16);
    struct plan plan = plan_of(COLLECTIVE_ALLTOALL, layout, 64 * MIB);
    struct costs costs =
        sched_default_costs((struct interconnect){true, .mbits = 25000, .nics = 4});

    cr_expect_eq(costs.network.ps_per_byte, 340);
    expect_near(sched_predict_ns(VB_ALGO_DIRECT, &plan, &costs), 64 * MIB * 16 * 4 * 340 / 1000);
    /* One rank of each host sends all of the ring's data, through its own NIC. */
    plan = plan_of(COLLECTIVE_ALLREDUCE, layout, GIB);
    expect_near(sched_predict_ns(VB_ALGO_RING, &plan, &costs), 62 * GIB / 32 * 340 / 1000);
    free(layout);
}

/* Beyond some size, an algorithm may hand over to other steps that are really quicker, as Bruck's
 * alltoall does to the direct one. Prices are compared only among steps of one kind. */
static void expect_rising_prices(vb_algo algo, struct plan plan, const struct costs *costs)
{
    struct plan smaller = {0};
    uint64_t smaller_price = 0;
    for (plan.count = 1; plan_bytes(&plan) <= GIB; plan.count *= 2) {
        uint64_t price = sched_predict_ns(algo, &plan, costs);
        sched_prepare(algo, &plan);
        if (plan.yield_round == smaller.yield_round && price < smaller_price)
            cr_expect_fail("%s by %s, %d ranks on %d hosts, window %zu: %zu bytes take %zu ns, and "
                           "half as many %zu ns",
                           collective_names[plan.collective], algo_names[algo], plan.layout->size,
                           plan.layout->hosts, plan.window_bytes, plan_bytes(&plan), (size_t)price,
                           (size_t)smaller_price);
        smaller = plan;
        smaller_price = price;
    }
}

static void expect_rising_prices_on(int size, int per_host, unsigned collectives)
{
    static const struct interconnect networks[] = {{false}, {true, 100000}, {true, 400000}};
    struct layout *layout = layout_regular(size, per_host);
    for (size_t i = 0; i < COUNT_OF(networks); i++) {
        struct costs costs = sched_default_costs(networks[i]);
        for (enum collective collective = 0; collective < COLLECTIVE_COUNT; collective++) {
            struct plan plan = plan_of(collective, layout, 0);
            plan.window_bytes = sched_window_bytes(layout, networks[i], &costs);
            for (vb_algo algo = 0; algo < ALGO_COUNT; algo++)
                if (plan_is(&plan, collectives) && sched_covers(algo, &plan) &&
                    (algo != VB_ALGO_DIRECT || sched_is_advisable(algo, &plan))) /* slow to price */
                    expect_rising_prices(algo, plan, &costs);
        }
    }
    free(layout);
}

Test(cost, no_price_falls_as_the_size_doubles)
{
    unsigned all = ~COLLECTIVE_BIT(BARRIER);
    expect_rising_prices_on(2, 1, all);
    expect_rising_prices_on(3, 1, all);
    expect_rising_prices_on(8, 8, all);
    expect_rising_prices_on(23, 7, all);
    expect_rising_prices_on(64, 1, all);
    expect_rising_prices_on(64, 8, all);
    expect_rising_prices_on(16384, 1, REDUCTIONS | COLLECTIVE_BIT(BROADCAST));
    expect_rising_prices_on(16384, 8, REDUCTIONS | COLLECTIVE_BIT(BROADCAST));
}

static size_t window_of(int per_host, struct interconnect network, uint64_t latency_ns)
{
    struct layout *layout = layout_regular(4, per_host);
    struct costs costs = sched_default_costs(network);
    costs.network.latency_ns = latency_ns;
    size_t bytes = sched_window_bytes(layout, network, &costs);
    free(layout);
    return bytes;
}

Test(cost, the_window_follows_rate_and_latency)
{
    expect_near(window_of(1, (struct interconnect){true, 100000}, 2000), 470000);
    expect_near(window_of(1, (struct interconnect){true, 400000}, 2000), 4 * 470000);
    expect_near(window_of(1, (struct interconnect){true, 400000}, 12000), 8 * 470000);
    cr_expect_eq(window_of(1, (struct interconnect){true, UINT32_MAX}, 1000000), 16 * MIB);
    cr_expect_eq(window_of(1, (struct interconnect){false}, 2000), 0);
    cr_expect_eq(window_of(4, (struct interconnect){true, 400000}, 2000), 0);
}
