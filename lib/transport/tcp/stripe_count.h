/* Over how many connections to stripe. Clouds cap each flow well below the link, and nothing says
 * so. A sender whose data waits in the kernel therefore tries twice as many connections, and keeps
 * them if they deliver more. Otherwise it goes back, and waits ever longer before the next trial.
 */
#pragma once

#include "config/resolved.h" /* TCP_STRIPES_MAX */

/* What the connections in use have done, over some time. */
struct flow_sample {
    uint64_t bytes_per_ms; /* while they had data under way */
    bool has_backlog;
};

struct stripe_count {
    unsigned wanted; /* start it at 1, which is the link's own socket */
    bool is_trial;
    bool has_settled; /* a sample has passed since `wanted` changed */
    uint64_t rate_before_trial;
    unsigned failed_trials, samples_to_skip;
};

void stripe_count_learn(struct stripe_count *count, struct flow_sample sample);

/* The kernel's counts for each connection, at the start of a sample. Zero it to start. */
struct flow_meter {
    int64_t next_look;
    uint64_t bytes_acked[TCP_STRIPES_MAX], busy_us[TCP_STRIPES_MAX];
};

/* Whether it is worth the system calls of flow_meter_read. */
bool flow_meter_is_due(struct flow_meter *meter);
/* False until the sample is long enough. The first after the sockets have changed means nothing. */
bool flow_meter_read(struct flow_meter *meter, const int *sockets, unsigned count,
                     struct flow_sample *sample);
