/* A raw link joins two ranks below the public API, by lanes of their transport: channels for sends,
 * or windows for reads and writes. Over verbs each lane is a queue pair. Both ranks make the same
 * calls. */
#pragma once

#include "base/error.h"
#include "perf/p2p/kind.h"
#include "perf/p2p/verbs_details.h"
#include "perf/raw_context.h"
#include "perf/windows/window.h"

/* Small messages take turns at the cache lines of this much memory, as perftest's do. */
#define RAW_LINK_CYCLE_BYTES (4 * KIB)

struct raw_link_spec {
    enum verb verb;
    bool ping_pong; /* for sends, it may change between measurements */
    size_t largest; /* message */
    int lanes;
    unsigned depth;
};

/* The requests of one direction, as a ring. */
struct flow {
    struct request *requests;
    uint64_t started, finished;
};

struct raw_lane {
    char *out, *in; /* the halves of one buffer, which is what a window exposes */
    struct link *link;
    struct channel *channel;
    struct window *window;
    struct flow sends, receives; /* a window's transfers count as sends */
    int64_t *start_times;        /* a ring, for the side that times */
};

struct raw_link {
    vb_comm *comm;
    struct raw_context *context;
    int peer;
    struct raw_link_spec spec; /* with the depth that the transport gave */
    enum transport_kind transport;
    size_t half_bytes; /* the last one is spare */
    unsigned index_mask;
    struct raw_lane *lanes;
    struct request signal; /* for an empty message on the first lane */

    unsigned idle_passes;
    int64_t idle_since, next_group_check;
};

/* Once for each peer. Close it in any case. After a failure, that ends the generation, and keeps
 * the last error. */
vb_status raw_link_open(struct raw_link *raw, struct raw_context *context, int peer,
                        const struct raw_link_spec *spec);
void raw_link_close(struct raw_link *raw, vb_status status);

/* Through the public API, so without the context's lock. It sleeps for as long as the peer takes.
 */
vb_status peer_swap(vb_comm *comm, int peer, const void *mine, void *theirs, size_t bytes);

/* With the lock, for each pass of a waiting loop. Lets other threads in, and fails if a
 * transport has. */
vb_status raw_link_check(struct raw_link *raw);
/* In its place, for a pass that found nothing. It also fails if the group has, or after
 * VERBENA_TIMEOUT_MS of such passes. */
vb_status raw_link_idle(struct raw_link *raw);

static inline void raw_link_moved(struct raw_link *raw)
{
    raw->idle_passes = 0;
}
