/* What the programs here share. Each is one rank, which ends at its first failure. bench.c stands
 * alone, since it is built for MPI too. */
#pragma once

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <verbena.h>

#include "base/clock.h"
#include "base/util.h"

static inline void must(vb_status status)
{
    if (status != VB_OK)
        errx(EXIT_FAILURE, "%s", vb_last_error());
}

static inline int compare_doubles(const void *left, const void *right)
{
    return COMPARE(*(const double *)left, *(const double *)right);
}

/* Leaves the values sorted. */
static inline double median(double *values, size_t count)
{
    qsort(values, count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

/* A line of smaps_rollup. Its proportional sizes, "Pss:" and the like, count a page that several
 * ranks map only once over all of them. */
static inline double memory_kib(const char *label)
{
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    if (!file)
        err(EXIT_FAILURE, "cannot open /proc/self/smaps_rollup");
    double kib = -1;
    for (char line[256]; fgets(line, sizeof line, file);)
        if (strncmp(line, label, strlen(label)) == 0)
            kib = strtod(line + strlen(label), NULL);
    fclose(file);
    return kib;
}
