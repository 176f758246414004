/* What this rank's groups and rails are doing, for `verbena status`. */
#pragma once

#include "proto/membership.pb-c.h"
#include "session/communicator.h"
#include "session/routes.h"

#define ACTIVITIES_MAX 64

struct activities {
    Verbena__Report report; /* only its activities and rails are set */
    Verbena__Activity *messages[ACTIVITIES_MAX];
    struct activity {
        Verbena__Activity message;
        char call[CALL_TEXT_MAX];
    } entries[ACTIVITIES_MAX];
    Verbena__Rail rails[STATS_RAILS_MAX], *rail_list[STATS_RAILS_MAX];
};

/* It points into the groups, so use it before the engine's lock is released, and then free it. NULL
 * if memory has run out. */
struct activities *activities_describe(struct communicators *communicators,
                                       const struct routes *routes);
