/* An operation in flight. A blocking call keeps its Work on the stack. */
#pragma once

#include "engine/operation.h"
#include "engine/recording.h"

struct vb_work {
    const struct operation *operation;
    struct session *session;
    vb_comm *comm;            /* until it ends */
    struct list node;         /* in the queue that it waits in */
    struct list pending_node; /* in the engine's lists */
    size_t unfinished;        /* 1 until it has ended and its callback has run */
    uint64_t serial;
    vb_status status;
    bool orphan; /* it has no handle, and is reused when it finishes */
    int64_t deadline, alarm;
    bool inquired; /* for the last time before its deadline */
    vb_callback callback;
    void *callback_context;
    struct timing timing;

    /* A send or receive. */
    uint64_t message; /* the number of its announcement, or 0 */
    int source;       /* whose announcement a receive has accepted */
    struct list held_node;
    size_t bytes, bytes_started;
    char problem[160]; /* empty: the error is the session's */
};

/* Runs a checked operation, or starts it if there is a handle to set. */
vb_status work_submit(vb_comm *comm, struct operation *operation, vb_work **handle);

/* With the lock held. */
void work_end(vb_work *work, vb_status status);
void work_run_callbacks(struct session *session);
void work_free_spares(struct engine *engine);

/* An error inside a completion callback, where the wait could never end. */
vb_status work_may_block(void);
