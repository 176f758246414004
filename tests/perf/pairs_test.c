#include <stdlib.h>

#include "perf/pairs/blame.h"
#include "perf/pairs/rounds.h"
#include "tests/perf/command.h"

#define RANKS_MAX 12

static int sites[RANKS_MAX];
static float bandwidths[RANKS_MAX * RANKS_MAX];
static struct readings readings = {0, sites, bandwidths};

/* All pairs run at 19 to 21. */
static void make_cluster(int ranks, int ranks_at_site)
{
    readings.ranks = ranks;
    for (int rank = 0; rank < ranks; rank++)
        sites[rank] = rank - rank % ranks_at_site;
    for (int i = 0; i < ranks * ranks; i++)
        bandwidths[i] = (float)(19 + i * 7 % 3);
}

static void set_bandwidth(int from, int to, float bandwidth)
{
    bandwidths[from * readings.ranks + to] = bandwidth;
}

static void slow_sender(int rank, float bandwidth)
{
    for (int peer = 0; peer < readings.ranks; peer++)
        if (sites[peer] != sites[rank])
            set_bandwidth(rank, peer, bandwidth);
}

static void expect_findings(double threshold, int slow, unsigned blamed_mask)
{
    struct findings findings;
    cr_assert_eq(blame_assign(&readings, threshold, &findings), VB_OK);
    unsigned blamed = 0;
    for (int site = 0; site < readings.ranks; site++)
        blamed |= (unsigned)findings.sites[site].blamed << site;
    cr_expect(findings.slow == slow && blamed == blamed_mask,
              "%d ranks: %d slow and 0x%x blamed, not %d and 0x%x", readings.ranks, findings.slow,
              blamed, slow, blamed_mask);
    free(findings.sites);
}

Test(blame, an_even_cluster_has_no_fault)
{
    make_cluster(8, 1);
    expect_findings(0, 0, 0);
    expect_findings(18, 0, 0);
}

Test(blame, a_port_that_is_slow_one_way_is_named_from_three_ranks_on)
{
    for (int ranks = 3; ranks <= RANKS_MAX; ranks++) {
        make_cluster(ranks, 1);
        slow_sender(1, 5);
        expect_findings(0, ranks - 1, 1 << 1);
    }
}

Test(blame, several_slow_ports_are_named_and_their_partners_are_not)
{
    make_cluster(6, 1);
    slow_sender(0, 5);
    slow_sender(2, 9);
    slow_sender(5, 1);
    expect_findings(15, 12, 1 << 0 | 1 << 2 | 1 << 5);
}

Test(blame, ranks_that_share_a_port_are_named_once)
{
    make_cluster(8, 2);
    slow_sender(4, 5);
    slow_sender(5, 5);
    expect_findings(0, 12, 1 << 4);
}

Test(blame, one_slow_pair_blames_neither_end)
{
    make_cluster(5, 1);
    set_bandwidth(3, 1, 2);
    expect_findings(0, 1, 0);
    make_cluster(2, 1);
    set_bandwidth(0, 1, 2);
    expect_findings(10, 1, 0);
}

Test(blame, a_fabric_that_is_slow_throughout_blames_no_port)
{
    make_cluster(6, 1);
    expect_findings(50, 15, 0);
}

Test(blame, pairs_of_another_transport_are_left_out)
{
    make_cluster(3, 1);
    for (int i = 0; i < 9; i++)
        bandwidths[i] = NAN;
    expect_findings(10, 0, 0);
}

Test(pairs, each_rank_meets_each_other_once)
{
    for (int ranks = 2; ranks <= RANKS_MAX; ranks++) {
        for (int rank = 0; rank < ranks; rank++) {
            unsigned met = 1U << rank;
            for (int round = 0; round < pairs_rounds(ranks); round++) {
                int peer = pairs_partner(ranks, round, rank);
                if (peer < 0)
                    continue;
                cr_assert_eq(pairs_partner(ranks, round, peer), rank);
                cr_assert_not(met & 1U << peer);
                met |= 1U << peer;
            }
            cr_assert_eq(met, (1U << ranks) - 1);
        }
    }
}

Test(pairs, every_pair_is_measured_on_its_transport)
{
    for (int serial = 0; serial < 2; serial++) {
        json_t *document = output_as_json(
            run_script(0,
                       "VERBENA_TRANSPORT=shm,tcp verbena run -n %d sh -c "
                       "'VERBENA_HOST_ID=$((RANK / 2)) verbena perf pairs -n 3 -r 1 --json %s'",
                       4 - serial, serial ? "--serial" : ""));
        json_t *pairs = json_object_get(document, "pairs"), *pair;
        size_t index;
        cr_expect_eq(json_array_size(pairs), serial ? 3 : 6);
        json_array_foreach(pairs, index, pair)
        {
            int a = (int)number_at(json_object_get(pair, "a"), "rank");
            int b = (int)number_at(json_object_get(pair, "b"), "rank");
            cr_expect_str_eq(json_string_value(json_object_get(pair, "transport")),
                             a / 2 == b / 2 ? "shm" : "tcp");
            cr_expect(number_at(pair, "a_to_b") > 0 && number_at(pair, "b_to_a") > 0 &&
                      number_at(pair, "latency_us") > 0);
        }
        json_decref(document);
    }
}

Test(pairs, a_threshold_sets_the_exit_status)
{
    struct shell *shell = run_script(3, "verbena perf pairs --np 3 -n 2 -r 1 -s 4K --min-bw 1e6");
    expect_output(shell, "3 of 3 pairs below 1e+06 GB/s", 1);
    expect_output(shell, "slow pair: rank ", 3);
    expect_output(shell, "a>b (GB/s)", 1);
    expect_output(shell, "  slow\n", 3);
    shell = run_script(0, "verbena perf pairs --np 2 -n 2 -r 1 --min-bw 1e-9");
    expect_output(shell, "\n    0 ", 1);
    expect_output(shell, "  slow\n", 0);
    shell = run_script(1, "verbena perf pairs");
    expect_output(shell, "the job has 1; use --np", 1);
}
