/* Times and checks messages of one size on a raw link. Both ranks call this, and get the same. */
#pragma once

#include "perf/p2p/raw_link.h"
#include "perf/percentile.h"

struct traffic {
    size_t bytes;
    int iterations; /* on each lane */
    int seconds;    /* in place of iterations, unless 0 */
    /* A client writes, reads or sends, and in a ping-pong goes first. A stream may have two. */
    bool client, peer_is_client;
    bool samples_stream; /* time each message of a stream too */
    /* If not NULL, gets a ping-pong's samples, on both ranks. */
    struct samples *samples;
};

/* In microseconds, and in the order of their messages. The caller frees them. */
struct samples {
    double *values;
    size_t count;
};

/* In microseconds. */
struct spread {
    double least, mean, deviation, p999;
    double percentile[PERCENTILE_COUNT];
};

struct outcome {
    uint64_t messages;      /* of one client, over all lanes */
    double rate, peak_rate; /* messages a second, over both directions */
    struct spread times;    /* of a latency test's iterations, or a stream's messages */
    uint64_t wrong;         /* bytes */
};

vb_status traffic_measure(struct raw_link *raw, const struct traffic *traffic,
                          struct outcome *outcome);

/* What a stream had started and finished by some time. */
struct mark {
    int64_t time;
    uint64_t started, finished;
};
/* The best rate, a second, of messages that both started and finished between two marks. */
double traffic_peak_rate(const struct mark *marks, size_t count);
