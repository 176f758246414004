/* A raw link joins two ranks below the public API, by lanes of their transport: channels for sends,
 * or windows for reads and writes. Over verbs each lane is a queue pair. Both ranks make the same
 * calls. */
#pragma once

#include "base/error.h"
#include "perf/p2p/kind.h"
#include "session/communicator.h"
#include "transport/verbs/tuning.h"

/* Small messages take turns at the cache lines of this much memory, as perftest's do. */
#define RAW_LINK_CYCLE_BYTES (4 * KIB)

struct raw_link_spec {
    enum verb verb;
    bool ping_pong; /* for sends, it may change between measurements */
    size_t largest; /* message */
    int lanes;
    unsigned depth;
    bool own_queue_pairs; /* over verbs, sends leave the group's link alone too */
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
    struct session *session;
    int peer;
    struct raw_link_spec spec; /* with the depth that the transport gave */
    enum transport_kind transport;
    size_t half_bytes; /* the last one is spare */
    unsigned ring_mask;
    struct raw_lane *lanes;
    struct request signal; /* for an empty message on the first lane */

    unsigned idle_passes;
    int64_t idle_since;
};

/* Close it in any case. After a failure, that ends the generation, and keeps the last error. */
vb_status raw_link_open(struct raw_link *raw, vb_comm *comm, int peer,
                        const struct raw_link_spec *spec);
void raw_link_close(struct raw_link *raw, vb_status status);

/* Through the public API, so without the session's lock. It sleeps for as long as the peer takes.
 * Up to 1 KiB. */
vb_status peer_swap(vb_comm *comm, int peer, const void *mine, void *theirs, size_t bytes);

/* With the lock, for each pass of a waiting loop. Lets other threads in, and fails if the
 * generation has. */
vb_status raw_link_check(struct raw_link *raw);
/* In its place, for a pass that found nothing. It also fails after VERBENA_TIMEOUT_MS of those. */
vb_status raw_link_idle(struct raw_link *raw);

static inline void raw_link_moved(struct raw_link *raw)
{
    raw->idle_passes = 0;
}
