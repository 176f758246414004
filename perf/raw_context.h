/* A set of transports that belongs to a benchmark, with its own pool, loops and links. Through it a
 * benchmark times a transport with nothing above it. The job's group serves only to swap addresses
 * and to learn that a rank was lost. */
#pragma once

#include "base/error.h"
#include "bootstrap/roster.h"
#include "transport/links.h"
#include "transport/verbs/verbs.h"

struct raw_context {
    struct settings settings;
    struct lock lock; /* guards the transports and the links against the link thread */
    struct loop engine_loop, link_loop;
    vb_counters counters;
    struct transport_context context;
    struct transport *transports[TRANSPORT_COUNT]; /* by kind; NULL where unused */
    struct verbs_nic nic;

    /* Set by raw_context_connect. */
    vb_comm *comm;
    struct roster roster;
    bool oversubscribed;
    struct links links;
    pthread_t link_thread;
    bool link_thread_started, stopping, halted;

    /* The first fault of a transport. */
    vb_status fault;
    bool fault_is_the_peers;
    struct kept_error fault_text;
};

/* The config is the one that vb_init got, and may be NULL. Close the context in any case. */
vb_status raw_context_open(struct raw_context *raw, const vb_config *config);
/* Safe on a zeroed one. Close it after the group, so that a peer learns why this rank failed before
 * it sees the links break. */
void raw_context_close(struct raw_context *raw);

/* For a benchmark that has no peers: opens only the RDMA device. */
vb_status raw_context_open_device(struct raw_context *raw);
/* Collective, in its place: makes each rank reachable by the transport that the group uses. */
vb_status raw_context_connect(struct raw_context *raw, vb_comm *comm);

/* ---- With the lock ---- */

/* The transports forget their requests, and no peer writes this rank's memory any more. */
void raw_context_halt(struct raw_context *raw);
/* Gives the group's failure, if it has one. This costs a few microseconds. */
vb_status raw_context_check_group(struct raw_context *raw);
/* Words the last error for a transport's fault. */
vb_status raw_context_explain_fault(struct raw_context *raw);
