/* The pace of heartbeats, which is the same on every connection of the group. */
#pragma once

#include "base/clock.h"
#include "config/settings.h"

static inline int64_t heartbeat_interval(const struct settings *settings)
{
    return MIN(settings->heartbeat_timeout_ms, 4000) * MILLISECOND / 4;
}

/* Whether one is due. If so, it counts as sent now. */
static inline bool heartbeat_take_turn(int64_t *last_beat, const struct settings *settings,
                                       int64_t now)
{
    bool due = now >= *last_beat + heartbeat_interval(settings);
    if (due)
        *last_beat = now;
    return due;
}

/* Whether its sender was away for so long that the others may have given up on it. */
static inline bool heartbeat_is_overdue(int64_t last_beat, const struct settings *settings)
{
    return clock_now() > clock_add_ms(last_beat, settings->heartbeat_timeout_ms);
}
