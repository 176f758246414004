/* Sizes go from small to large, so that if time runs out, only the largest are left to the model.
 * Whatever steers the ranks is first agreed among them. */
#include "perf/tuning/measure.h"

#include <math.h>

#include "base/clock.h"
#include "base/error.h"
#include "perf/collectives/options.h"
#include "perf/tuning/turns.h"
#include "sched/tuning_file.h"

#define FIRST_BLOCK_BYTES 16
/* A size stands for the class that it starts, and for the one below. */
#define SIZE_FACTOR 4
/* The winner at the size before stays, unless it takes this many times as long as another. */
#define MARGIN 1.05
#define LINK_BYTES (4 * MIB)
#define LINKS_SHARE 0.05 /* of the time */

/* One collective and type, through the sizes. */
struct series {
    enum collective collective;
    bool wide;
    vb_algo winner;
    size_t last_bytes; /* the largest block that was measured */
    double least_us;   /* what that would have taken, with the fewest iterations */
};

struct tuner {
    const struct measure_options *options;
    vb_comm *comm;
    struct turns_bench shared;
    struct tuned_group *group;
    struct layout layout; /* only its size and hosts */
    int64_t deadline;
};

static vb_status agree_on_time_left(struct tuner *tuner, double *microseconds)
{
    *microseconds = (double)(tuner->deadline - clock_now()) / MICROSECOND;
    return vb_allreduce(tuner->comm, microseconds, microseconds, 1, VB_F64, VB_MIN, NULL, NULL);
}

/* ---- The group's shape, and its links ---- */

#define NO_PAIR INT64_MAX

/* Also gives the first pair of ranks on each transport, as lower * size + higher. */
static vb_status find_shape(vb_comm *comm, struct tuned_group *group,
                            int64_t pairs[TRANSPORT_COUNT])
{
    int rank = vb_rank(comm), ranks = vb_size(comm), leads_host = 1;
    for (int transport = 0; transport < TRANSPORT_COUNT; transport++)
        pairs[transport] = NO_PAIR;
    for (int peer = 0; peer < rank; peer++) {
        vb_member member = {sizeof member};
        TRY(vb_get_member(comm, peer, &member));
        int transport = name_find(transport_names, member.transport);
        pairs[transport] = MIN(pairs[transport], (int64_t)peer * ranks + rank);
        leads_host &= transport != TRANSPORT_SHM;
    }
    TRY(vb_allreduce(comm, pairs, pairs, TRANSPORT_COUNT, VB_I64, VB_MIN, NULL, NULL));
    TRY(vb_allreduce(comm, &leads_host, &group->hosts, 1, VB_I32, VB_SUM, NULL, NULL));
    group->ranks = ranks;
    group->transport = pairs[TRANSPORT_TCP] != NO_PAIR     ? TRANSPORT_TCP
                       : pairs[TRANSPORT_VERBS] != NO_PAIR ? TRANSPORT_VERBS
                                                           : TRANSPORT_SHM;
    return VB_OK;
}

/* From microseconds to nanoseconds, or from those to picoseconds, within what a file may hold. */
static uint64_t as_cost(double thousands)
{
    return llround(fmin(fmax(1000 * thousands, 1), (double)TUNING_COST_MAX));
}

/* In a stream of small broadcasts each costs a rank one overhead, and in a stream of large ones the
 * bytes' time. A barrier of two is one hop. Its latency keeps the sender's overhead, which every
 * hop of a chain pays, and leaves out the receiver's. */
static vb_status time_pair(struct tuner *tuner, vb_comm *two, struct link_cost *link)
{
    size_t bytes = MIN(LINK_BYTES, tuner->options->max_bytes);
    double budget_us = tuner->options->seconds * 1e6 * LINKS_SHARE / 3;
    double small[ALGO_COUNT] = {0}, large[ALGO_COUNT] = {0}, barrier[ALGO_COUNT] = {0};
    struct turns turns = {COLLECTIVE_BROADCAST, VB_F32, FIRST_BLOCK_BYTES, 1U << VB_ALGO_RING};
    TRY(turns_run(&tuner->shared, two, &turns, budget_us, small));
    turns.block_bytes = bytes;
    TRY(turns_run(&tuner->shared, two, &turns, budget_us, large));
    turns = (struct turns){COLLECTIVE_BARRIER, VB_F32, 0, 1U << VB_ALGO_DOUBLING};
    TRY(turns_run(&tuner->shared, two, &turns, budget_us, barrier));

    double overhead = fmin(small[VB_ALGO_RING], barrier[VB_ALGO_DOUBLING] / 2);
    *link = (struct link_cost){
        .latency_ns = as_cost(barrier[VB_ALGO_DOUBLING] - overhead),
        .overhead_ns = as_cost(overhead),
        .ps_per_byte = as_cost(large[VB_ALGO_RING] * 1000 / (double)bytes),
    };
    return VB_OK;
}

static vb_status measure_link(struct tuner *tuner, int64_t pair, struct link_cost *link)
{
    vb_comm *world = tuner->comm, *two;
    int rank = vb_rank(world), one = (int)(pair / vb_size(world)), other = pair % vb_size(world);
    TRY(vb_split(world, rank == one || rank == other ? 0 : VB_NO_COLOR, rank, &two));
    if (two) {
        vb_status status = time_pair(tuner, two, link);
        vb_status closed = vb_finalize(two);
        TRY(status != VB_OK ? status : closed);
    }
    return vb_broadcast(world, link, sizeof *link, VB_U8, one, NULL, NULL);
}

/* ---- The algorithms ---- */

/* No bit is set if there is nothing to choose at this size. */
static unsigned candidates(const struct tuner *tuner, const struct series *series, size_t bytes)
{
    struct plan plan = {.collective = series->collective,
                        .layout = &tuner->layout,
                        .count = bytes,
                        .element_size = 1,
                        .deterministic = tuner->options->deterministic};
    size_t blocks = plan_has_blocks(&plan) ? tuner->layout.size : 1;
    if (bytes * blocks > tuner->options->max_bytes ||
        (series->wide && !plan_is(&plan, REDUCTIONS)) ||
        (series->collective == COLLECTIVE_BARRIER && bytes > FIRST_BLOCK_BYTES))
        return 0;
    unsigned algos = 0;
    for (vb_algo algo = 0; algo < ALGO_COUNT; algo++)
        algos |= (unsigned)(sched_covers(algo, &plan) && sched_is_advisable(algo, &plan)) << algo;
    return __builtin_popcount(algos) > 1 ? algos : 0;
}

static void print_heading(const struct tuner *tuner)
{
    FILE *table = tuner->options->table;
    fprintf(table,
            "# ranks: %d, hosts: %d, transport: %s\n"
            "# Median times in us. Those of an operation with a root include a barrier.\n"
            "#%-14s %-8s %10s",
            tuner->group->ranks, tuner->group->hosts, transport_names[tuner->group->transport], "",
            "type", "block (B)");
    for (vb_algo algo = VB_ALGO_RING; algo < ALGO_COUNT; algo++)
        fprintf(table, " %12s", algo_names[algo]);
    fputs("  choice\n", table);
}

static void print_row(FILE *table, const struct turns *turns, const double *times, vb_algo winner)
{
    fprintf(table, "%-15s %-8s %10zu", collective_names[turns->collective],
            sweep_dtype_name(turns->dtype), turns->block_bytes);
    for (vb_algo algo = VB_ALGO_RING; algo < ALGO_COUNT; algo++) {
        if (turns->algos >> algo & 1)
            fprintf(table, " %12.2f", times[algo]);
        else
            fprintf(table, " %12s", "-");
    }
    fprintf(table, "  %s\n", algo_names[winner]);
    fflush(table);
}

/* The model takes over above the largest size, so the rule that says so moves up each time. */
static void record_winner(struct tuned_group *group, struct series *series, size_t bytes,
                          vb_algo winner)
{
    struct rule *rules = group->rules[series->collective][series->wide];
    int size_class = size_class_of(bytes);
    rules[series->last_bytes ? size_class - 1 : 0] =
        winner == series->winner ? (struct rule){0} : (struct rule){true, winner};
    if (series->collective != COLLECTIVE_BARRIER)
        rules[size_class + 1] = (struct rule){true, VB_ALGO_AUTO};
    series->winner = winner;
    series->last_bytes = bytes;
}

static vb_status measure_size(struct tuner *tuner, struct series *series, size_t bytes,
                              double budget_us)
{
    struct turns turns = {series->collective, series->wide ? VB_BF16 : VB_F32,
                          series->collective == COLLECTIVE_BARRIER ? 0 : bytes,
                          candidates(tuner, series, bytes),
                          swept_operations[series->collective].root != NO_ROOT};
    double times[ALGO_COUNT] = {0};
    TRY(turns_run(&tuner->shared, tuner->comm, &turns, budget_us, times));

    vb_algo winner = __builtin_ctz(turns.algos);
    series->least_us = 0;
    for_each_bit (algo, turns.algos) {
        winner = times[algo] < times[winner] ? algo : winner;
        series->least_us += TURNS_CALLS_MIN * times[algo];
    }
    if (turns.algos >> series->winner & 1 && times[series->winner] < MARGIN * times[winner])
        winner = series->winner;
    record_winner(tuner->group, series, bytes, winner);
    if (tuner->options->table)
        print_row(tuner->options->table, &turns, times, winner);
    return VB_OK;
}

static vb_status measure_algorithms(struct tuner *tuner)
{
    struct series all[2 * COLLECTIVE_COUNT];
    size_t max_bytes = tuner->options->max_bytes, rows_left = 0, skipped = 0;
    for (size_t i = 0; i < COUNT_OF(all); i++) {
        all[i] = (struct series){.collective = i / 2, .wide = i % 2};
        for (size_t bytes = FIRST_BLOCK_BYTES; bytes <= max_bytes; bytes *= SIZE_FACTOR)
            rows_left += candidates(tuner, &all[i], bytes) != 0;
    }

    for (size_t bytes = FIRST_BLOCK_BYTES; bytes <= max_bytes; bytes *= SIZE_FACTOR) {
        for (struct series *series = all; series < all + COUNT_OF(all); series++) {
            if (!candidates(tuner, series, bytes))
                continue;
            double left_us;
            TRY(agree_on_time_left(tuner, &left_us));
            /* Time only shrinks, so a series that is skipped once has ended. Half of it is kept for
             * the large sizes, which cannot be cut short. */
            if (left_us > SIZE_FACTOR * series->least_us)
                TRY(measure_size(tuner, series, bytes, left_us / 2 / (double)rows_left));
            else
                skipped++;
            rows_left--;
        }
    }
    if (skipped && tuner->options->table)
        fprintf(tuner->options->table,
                "# Time ran out. Rows left to the model: %zu; raise --seconds for them.\n",
                skipped);
    return VB_OK;
}

static vb_status measure_all(struct tuner *tuner, struct tuning *tuning)
{
    int64_t pairs[TRANSPORT_COUNT];
    TRY(find_shape(tuner->comm, tuner->group, pairs));
    tuner->layout = (struct layout){tuner->group->ranks, tuner->group->hosts};
    for (int transport = 0; transport < TRANSPORT_COUNT; transport++) {
        tuning->has_link[transport] = pairs[transport] != NO_PAIR;
        if (tuning->has_link[transport])
            TRY(measure_link(tuner, pairs[transport], &tuning->links[transport]));
    }
    if (tuner->options->table)
        print_heading(tuner);
    return measure_algorithms(tuner);
}

vb_status tuning_measure(vb_comm *comm, const struct measure_options *options,
                         struct tuning *tuning)
{
    *tuning = (struct tuning){.group_count = 1};
    struct tuner tuner = {
        .options = options,
        .comm = comm,
        .group = &tuning->groups[0],
        .deadline = clock_now() + (int64_t)(options->seconds * SECOND),
    };
    vb_status status = turns_open(comm, options->max_bytes, &tuner.shared);
    if (status == VB_OK)
        status = measure_all(&tuner, tuning);
    vb_status closed = bench_close(&tuner.shared.bench);
    return status != VB_OK ? status : closed;
}
