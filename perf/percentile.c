#include "perf/percentile.h"

#include <stdlib.h>

#include "base/util.h"

const struct percentile percentiles[] = {{"p50", 50}, {"p90", 90}, {"p99", 99}, {"max", 100}};

static int compare_doubles(const void *left, const void *right)
{
    return COMPARE(*(const double *)left, *(const double *)right);
}

void percentiles_take(double *samples, size_t count, double *values)
{
    qsort(samples, count, sizeof *samples, compare_doubles);
    for (int i = 0; i < PERCENTILE_COUNT; i++)
        values[i] = samples[divide_up(count * percentiles[i].percent, 100) - 1];
}
