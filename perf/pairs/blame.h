/* From the bandwidths of all pairs of ranks, which are slow and whose fault that is. */
#pragma once

#include <math.h>

#include "base/util.h"
#include "verbena.h"

/* A site is a host's port, which several ranks may share. */
struct readings {
    int ranks;
    const int *sites;        /* by rank: the lowest rank at the same site */
    const float *bandwidths; /* [from * ranks + to]; NAN where the pair is not to be judged */
};

struct site_record {
    int slow, pairs; /* with other sites, apart from those that were blamed before it */
    bool blamed;
};

struct findings {
    int pairs, slow;
    double typical, floor;
    struct site_record *sites; /* by site; release it with free() */
};

/* A pair counts with its worse direction. */
static inline double pair_bandwidth(const struct readings *readings, int one, int other)
{
    return MIN(readings->bandwidths[one * readings->ranks + other],
               readings->bandwidths[other * readings->ranks + one]);
}

/* Declares both ranks, for each pair that is to be judged. */
#define for_each_pair(readings, one, other)                                                        \
    for (int one = 0; (one) < (readings)->ranks; (one)++) /* NOLINT: declares names */             \
        for (int other = (one) + 1; (other) < (readings)->ranks; (other)++) /* NOLINT */           \
            if (!isnan(pair_bandwidth(readings, one, other)))

/* A threshold of 0 is none. */
vb_status blame_assign(const struct readings *readings, double threshold,
                       struct findings *findings);
