/* A bad port is slow with whoever it talks to, and makes each good one look slow once. So the site
 * with the greatest share of slow pairs is blamed and set aside, and the rest are judged again. */
#include "perf/pairs/blame.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/heap.h"

/* Without a threshold, a pair is slow below this share of the typical one. */
#define SLOW_SHARE 0.7

static int compare_floats(const void *left, const void *right)
{
    return COMPARE(*(const float *)left, *(const float *)right);
}

/* The upper quartile, as one bad site of three spoils two pairs of three, and so the median. */
static vb_status find_typical(const struct readings *readings, struct findings *findings)
{
    float *bandwidths =
        heap_calloc((size_t)readings->ranks * readings->ranks / 2 + 1, sizeof *bandwidths);
    if (!bandwidths)
        return VB_ERR_NOMEM;
    for_each_pair (readings, one, other)
        bandwidths[findings->pairs++] = (float)pair_bandwidth(readings, one, other);
    qsort(bandwidths, findings->pairs, sizeof *bandwidths, compare_floats);
    findings->typical = bandwidths[findings->pairs * 3 / 4];
    free(bandwidths);
    return VB_OK;
}

/* Whether one site is the cause of the slowness. That takes two slow partners, and a good
 * pair elsewhere to show that the fabric can do better. */
static bool blame_worst(const struct readings *readings, struct findings *findings, int *partners)
{
    enum { NONE = -1, SEVERAL = -2 };
    struct site_record *sites = findings->sites;
    int good = 0;
    for (int site = 0; site < readings->ranks; site++) {
        partners[site] = NONE;
        if (!sites[site].blamed)
            sites[site] = (struct site_record){0};
    }
    for_each_pair (readings, one, other) {
        int ends[] = {readings->sites[one], readings->sites[other]};
        if (ends[0] == ends[1] || sites[ends[0]].blamed || sites[ends[1]].blamed)
            continue;
        bool slow = pair_bandwidth(readings, one, other) < findings->floor;
        good += !slow;
        for (int end = 0; end < 2; end++) {
            int *partner = &partners[ends[end]];
            sites[ends[end]].pairs++;
            sites[ends[end]].slow += slow;
            if (slow)
                *partner = *partner == NONE || *partner == ends[!end] ? ends[!end] : SEVERAL;
        }
    }
    struct site_record *worst = NULL;
    double worst_share = 0.5;
    for (int site = 0; site < readings->ranks; site++) {
        struct site_record *record = &sites[site];
        if (partners[site] == SEVERAL && good > record->pairs - record->slow &&
            (double)record->slow / record->pairs > worst_share) {
            worst = record;
            worst_share = (double)record->slow / record->pairs;
        }
    }
    if (worst)
        worst->blamed = true;
    return worst != NULL;
}

vb_status blame_assign(const struct readings *readings, double threshold, struct findings *findings)
{
    struct findings found = {0};
    TRY(find_typical(readings, &found));
    found.floor = threshold > 0 ? threshold : SLOW_SHARE * found.typical;
    for_each_pair (readings, one, other)
        found.slow += pair_bandwidth(readings, one, other) < found.floor;

    int *partners = heap_calloc(readings->ranks, sizeof *partners);
    found.sites = partners ? heap_calloc(readings->ranks, sizeof *found.sites) : NULL;
    while (found.sites && blame_worst(readings, &found, partners))
        continue;
    free(partners);
    if (!found.sites)
        return VB_ERR_NOMEM;
    *findings = found;
    return VB_OK;
}
