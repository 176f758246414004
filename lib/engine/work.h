/* An operation in flight. A blocking call keeps its Work on the stack. All functions need the
 * engine's lock, unless they say otherwise. */
#pragma once

#include "engine/engine.h"
#include "engine/group.h"
#include "engine/operation.h"

struct vb_work {
    const struct operation *operation;
    struct engine *engine;
    struct group *group;      /* until it has finished */
    struct list node;         /* in one of the group's lists, until it ends */
    struct list pending_node; /* in one of the engine's lists */
    size_t unfinished;        /* 1 until it has ended and its callback has run */
    size_t *none_finished;    /* while vb_wait_any waits for it: set to 0 along with `unfinished` */
    bool listed;              /* the caller's own mark, to find a Work that an array has twice */
    uint64_t serial;
    bool released; /* it has no handle, and is reused when it finishes */
    vb_callback callback;
    void *callback_context;
    struct gpu_event *ready; /* on the caller's stream; NULL once it has fired, or without one */

    vb_status status;
    struct cause *cause; /* of a failure; NULL if there was no memory for it */

    /* Whoever runs the operation sets the alarm's callback and its context. The first alarm comes
     * well before the deadline, and the callback sets the next. */
    struct timer alarm;
    void *context;
    int64_t clock_start, deadline; /* NEVER until the clock starts */
    bool inquired;                 /* for the last time before its deadline */
    bool follows_queue;            /* its deadline moves on as the collectives before it end */
    uint64_t seen_sequence;        /* the group's, when the deadline last moved */

    struct timing timing;
    struct metered metered;
};

/* Work for an asynchronous call, with its own copy of all that the caller passed. Its handle holds
 * the engine. work_begin must follow. */
vb_status work_create(struct engine *engine, const struct operation *operation, int ranks,
                      vb_work **work);
/* Gives up the handle, and releases the lock. */
void work_release(vb_work *work);
void work_free_spares(struct engine *engine);

/* The Work has its `operation` and `ready`. The timing is NULL unless it is timed. */
static inline void work_begin(vb_work *work, struct engine *engine, struct group *group,
                              const struct timing *timing)
{
    work->timing.called = 0;
    work->metered.since = 0;
    if (unlikely(timing))
        work->timing = *timing;
    work->engine = engine;
    work->group = group;
    work->serial = ++engine->serials;
    work->unfinished = 1;
    work->none_finished = NULL;
    work->released = work->inquired = work->follows_queue = false;
    work->callback = NULL;
    work->status = VB_OK;
    work->cause = NULL;
    work->alarm = (struct timer){0};
    work->clock_start = work->deadline = NEVER;
    group->unfinished++;
    list_append(&engine->pending, &work->pending_node);
    list_append(call_is_collective(&work->operation->call) ? &group->collectives : &group->messages,
                &work->node);
}

bool work_poll_stream(vb_work *work);
/* Whether the caller's stream has produced the input, and is done with the output. */
static inline bool work_is_ready(vb_work *work)
{
    return likely(!work->ready) || work_poll_stream(work);
}
#define STREAM_IS_BEHIND "the caller's CUDA stream is still busy with earlier work"

/* From now on, the live metrics show its age. */
static inline void work_note_pending(vb_work *work, int64_t now)
{
    meter_note_pending(&work->engine->meter, metered_kind_of(work->operation), &work->metered, now);
}

/* Sets the deadline, unless it is set, and makes sure that an alarm comes soon. */
void work_start_clock(vb_work *work, int64_t now);
/* As vb_set_timeout, for asynchronous Work that has not ended. */
void work_set_timeout(vb_work *work, int64_t timeout_ms);
/* At a collective's alarm. So the deadline moves a little late, and the queue pays nothing. */
void work_follow_queue(vb_work *work, int64_t now);
static inline void work_set_alarm(vb_work *work, int64_t time)
{
    timers_set(&work->engine->timers, &work->alarm, time);
}
/* Ends the generation. The reason says what the Work was waiting for. */
void work_report_timeout(vb_work *work, const char *reason);

void work_end(vb_work *work);
/* It takes over the caller's hold on the cause. */
void work_fail(vb_work *work, vb_status status, struct cause *cause);
/* Of finished Work. A failure becomes the last error. */
vb_status work_result(const vb_work *work);
/* For an operation that cannot start, since the generation has failed. */
vb_status work_refuse(struct engine *engine, const struct operation *operation);

/* As vb_on_done. It releases the lock. */
vb_status work_set_callback(vb_work *work, vb_callback callback, void *context);
void work_run_callbacks(struct engine *engine);
/* These need no lock. The first tells whether a callback of any session has yet to return. */
bool work_has_callbacks_anywhere(void);
/* A wait inside a completion callback could never end. */
bool work_in_callback(void);
vb_status work_may_block(void);

static inline vb_work *group_first_collective(const struct group *group)
{
    return container_of(group->collectives.next, vb_work, node);
}

static inline bool group_awaits_stream(const struct group *group)
{
    return !list_empty(&group->collectives) && group_first_collective(group)->ready;
}
