/* A session is what one vb_init makes, and what its groups share: pool, links, control connection
 * and engine. One lock guards all of it but the pool. */
#pragma once

#include "engine/engine.h"
#include "membership/membership.h"
#include "reduce/reduce.h"
#include "sched/tuning.h"
#include "transport/links.h"
#include "transport/verbs/verbs.h"

/* What this rank found out about RDMA before the rendezvous. */
struct rdma_survey {
    struct verbs_nic nic;
    int members;                  /* of the last generation */
    bool registers;               /* the pool, which it does from the first peer on verbs */
    bool warned;                  /* of a fallback */
    char problem[ERROR_TEXT_MAX]; /* empty if the port works, or was not wanted */
};

struct session {
    struct lock lock;
    unsigned fork_depth;
    int handles; /* groups that the application has not finalized */
    int holders; /* the open session, and each Work handle; the last frees this struct */
    struct list groups;
    vb_comm *world; /* the handle that vb_init gave, until it is finalized */
    struct engine engine;
    vb_counters counters;

    vb_pool *pool;
    const struct reduce_kernels *kernels;
    struct executor *executor;
    size_t cache_bytes;
    int numa_node; /* the pool's; -1 for none */

    struct transport_context context;
    struct transport *transports[TRANSPORT_COUNT]; /* by kind; NULL where unused */
    struct links links;
    struct rdma_survey survey;

    struct loop service_loop;
    pthread_t service_thread;
    bool service_started, service_stopping;
    bool failure_told;   /* some call has returned it */
    bool reformed_early; /* by a vb_admit that failed, for the vb_reform that follows */

    struct control control;
    struct roster roster;
    struct membership membership;
    struct settings settings;
    struct tuning tuning;
    struct recorder *recorder;
    uint64_t member_id;
};

static inline bool session_sound(const struct session *session)
{
    return likely(session->control.state < CONTROL_FAILING);
}

/* Ends the generation with the last error, which is about this rank. */
void session_fail(struct session *session, vb_status status);
/* With the lock held, which these release. Closing first waits for the other ranks to leave. */
vb_status session_close(struct session *session);
void session_let_go(struct session *session);
