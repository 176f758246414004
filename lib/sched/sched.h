/* Algorithms: pure functions from a plan and a round's number to that round's steps. */
#pragma once

#include "sched/plan.h"

/* What a message and a byte cost. Integers, so that every rank prices alike. */
struct link_cost {
    uint64_t latency_ns;  /* until a message's first byte arrives */
    uint64_t overhead_ns; /* of a rank's own time, for each message */
    uint64_t ps_per_byte;
};

struct costs {
    struct link_cost local, network;
    uint64_t reduce_ps_per_byte; /* for each input */
    size_t rendezvous_bytes;     /* a longer message between hosts awaits a CTS and an ACK; or 0 */
    int threads;                 /* that share a large step; 0 counts as 1 */
    int nics;                    /* among which a host's ranks are divided; 0 counts as 1 */
};

/* What joins a group's hosts. A NIC stands for all the rails that a rank stripes over. */
struct interconnect {
    bool rdma;
    uint32_t mbits; /* of the slowest NIC; 0 if that is unknown */
    int nics;       /* on the host that has the fewest */
};

/* Rough figures for mapped memory, and for the network. */
struct costs sched_default_costs(struct interconnect network);
size_t sched_default_chunk_bytes(const struct layout *layout);
/* For a plan's window_bytes. */
size_t sched_window_bytes(const struct layout *layout, struct interconnect network,
                          const struct costs *costs);

/* These three read only the part of the plan that all ranks share. In deterministic mode only
 * direct and local cover a reduction. */
bool sched_covers(vb_algo algo, const struct plan *plan);
/* False where it would take too many links, or make a copy that a large operation must not. */
bool sched_is_advisable(vb_algo algo, const struct plan *plan);
/* The cheapest algorithm that covers the plan. It is slow next to a small operation, so cache it.
 * Apart from speed, the answer holds for any count, counts and root. */
vb_algo sched_choose(const struct plan *plan, const struct costs *costs);
/* The algorithm that links every rank to every other. */
static inline vb_algo sched_all_links_algo(const struct layout *layout)
{
    return layout->hosts == 1 ? VB_ALGO_LOCAL : VB_ALGO_DIRECT;
}
/* What the cost model expects of an algorithm that covers the plan, with even counts. */
uint64_t sched_predict_ns(vb_algo algo, const struct plan *plan, const struct costs *costs);

/* Fills in the rest of the plan, for an algorithm that covers it. A group of one has local steps
 * only. With more ranks there are messages even for a count of 0, so that a mismatch shows. */
void sched_prepare(vb_algo algo, struct plan *plan);
