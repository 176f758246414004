/* Timers, kept in order of time. Setting one allocates nothing, and so cannot fail. */
#pragma once

#include "base/clock.h"
#include "base/util.h"

/* Zero it, and set `expired`. */
struct timer {
    /* The timer is no longer set when this runs. It may set, cancel or free any timer. */
    void (*expired)(struct timer *timer, int64_t now);
    int64_t due;
    struct timer *child, *sibling;
    struct timer *previous; /* its left sibling, or else its parent */
};

/* Zero it to start. */
struct timers {
    struct timer *first;
};

/* Sets or moves the timer. NEVER cancels it. */
void timers_set(struct timers *timers, struct timer *timer, int64_t due);
void timers_remove(struct timers *timers, struct timer *timer);
/* Runs the timers that are due, earliest first. */
void timers_run(struct timers *timers, int64_t now);

static inline bool timer_is_set(const struct timers *timers, const struct timer *timer)
{
    return timer->previous || timers->first == timer;
}

/* Does nothing if it is not set. */
static inline void timers_cancel(struct timers *timers, struct timer *timer)
{
    if (timer_is_set(timers, timer))
        timers_remove(timers, timer);
}

static inline int64_t timers_next(const struct timers *timers)
{
    return timers->first ? timers->first->due : NEVER;
}
