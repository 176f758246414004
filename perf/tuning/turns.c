#include "perf/tuning/turns.h"

#include <math.h>

#include "base/error.h"

#define ITERATIONS_MAX 200

vb_status turns_open(vb_comm *comm, size_t max_bytes, struct turns_bench *shared)
{
    shared->options = (struct sweep_options){.max_bytes = max_bytes,
                                             .iterations = ITERATIONS_MAX,
                                             .percentiles = true,
                                             .batch = 1,
                                             .average = AVERAGE_MAX};
    shared->bench = (struct bench){comm, NULL, &shared->options};
    return bench_open(&shared->bench);
}

static vb_status time_turn(struct bench *bench, struct sweep_options *options, struct row row,
                           vb_algo algo, int iterations, double *microseconds)
{
    /* As training calls it. */
    enum placement placement =
        bench->operation == &swept_operations[COLLECTIVE_ALLREDUCE] ? IN_PLACE : OUT_OF_PLACE;
    options->algo = algo;
    options->iterations = iterations;
    options->warmups = iterations / 8;
    TRY(bench_measure(bench, &row, placement));
    *microseconds = row.results[placement].percentile_us[PERCENTILE_50];
    return VB_OK;
}

vb_status turns_run(struct turns_bench *shared, vb_comm *comm, const struct turns *turns,
                    double budget_us, double medians[ALGO_COUNT])
{
    struct bench bench = shared->bench;
    struct sweep_options *options = &shared->options;
    struct row row = {.count = turns->block_bytes / vb_dtype_size(turns->dtype),
                      .dtype = turns->dtype};
    bench.comm = comm;
    bench.operation = &swept_operations[turns->collective];
    options->synchronize = turns->synchronize;

    double times[ALGO_COUNT][TURNS], latest[ALGO_COUNT] = {0};
    double turn_us = budget_us / __builtin_popcount(turns->algos) / TURNS_CALLS_MIN;
    /* The first call makes links and touches memory, and the second shows how many fit a turn. */
    for (int probe = TURNS; probe < TURNS_CALLS_MIN; probe++)
        for_each_bit (algo, turns->algos)
            TRY(time_turn(&bench, options, row, algo, 1, &latest[algo]));
    for (int turn = 0; turn < TURNS; turn++) {
        for_each_bit (algo, turns->algos) {
            int iterations = (int)fmax(1, fmin(turn_us / latest[algo], ITERATIONS_MAX));
            TRY(time_turn(&bench, options, row, algo, iterations, &latest[algo]));
            times[algo][turn] = latest[algo];
        }
    }
    for_each_bit (algo, turns->algos) {
        double values[PERCENTILE_COUNT];
        percentiles_take(times[algo], TURNS, values);
        medians[algo] = values[PERCENTILE_50];
    }
    return VB_OK;
}
