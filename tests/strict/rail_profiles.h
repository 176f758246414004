/* Profiles for ranks whose rails each have a subnet of their own. */
#pragma once

#include <stdio.h>

#include "tests/strict/strict.h"

static inline struct profile one_rail(int rank)
{
    struct profile profile = {.max_inline = 64};
    snprintf(profile.gids[0].address, sizeof profile.spare.address, "::ffff:203.0.113.%d",
             1 + rank);
    return profile;
}

static inline struct profile two_rails(int rank)
{
    struct profile profile = one_rail(rank);
    snprintf(profile.spare.address, sizeof profile.spare.address, "::ffff:198.51.100.%d", 1 + rank);
    return profile;
}

static inline struct profile two_devices(int rank)
{
    struct profile profile = {.lid = 1 + rank, .spare_apart = true};
    snprintf(profile.gids[0].address, sizeof profile.spare.address, "fe80::%d", 1 + rank);
    snprintf(profile.spare.address, sizeof profile.spare.address, "fec0::%d", 1 + rank);
    return profile;
}

/* Too few queue pairs for a wide link. */
static inline struct profile narrow(struct profile profile)
{
    profile.max_qp = 8;
    return profile;
}
