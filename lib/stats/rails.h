/* A rank's RDMA ports, as the live metrics and the step statistics show them. */
#pragma once

#include <stdint.h>

#include "verbena.h"

#define STATS_RAILS_MAX 8
#define RAIL_STATES (VB_RAIL_DOWN + 1)

/* As vb_rail, but it never grows. */
struct rail_metrics {
    char name[80]; /* empty: there is no such rail, nor any after it */
    uint64_t state, sent_bytes, failures;
};

/* Declares `rail`, and goes through an array of STATS_RAILS_MAX. */
#define for_each_rail(rail, rails)                                                                 \
    for (const struct rail_metrics *rail = (rails); /* NOLINT: declares a name */                  \
         (rail) < (rails) + STATS_RAILS_MAX && (rail)->name[0]; (rail)++)

static inline const char *rail_state_name(uint64_t state)
{
    static const char *const names[RAIL_STATES] = {
        [VB_RAIL_UP] = "up", [VB_RAIL_AVOIDED] = "avoided", [VB_RAIL_DOWN] = "down"};
    return state < RAIL_STATES ? names[state] : "unknown";
}
