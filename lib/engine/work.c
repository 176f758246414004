#include "engine/work.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/heap.h"
#include "coll/fast_path.h"
#include "session/communicator.h"
#include "stats/recorder.h"

/* Asynchronous Work, with its own copy of all that the caller passed. */
struct kept_work {
    vb_work work;
    struct operation operation;
    char name[CALL_NAME_MAX];
    bool had_callback;
    size_t *arrays; /* counts and pointers */
    size_t capacity;
};
_Static_assert(sizeof(size_t) == sizeof(void *), "one array holds both");

/* A library that dlopen may load pays a call for each read of a thread's own variable, so the count
 * for the whole process comes first. */
static atomic_uint callbacks_running;
static __thread bool in_callback;

static struct kept_work *as_kept(vb_work *work)
{
    return container_of(work, struct kept_work, work);
}

vb_status work_may_block(void)
{
    return unlikely(atomic_load_explicit(&callbacks_running, memory_order_relaxed)) && in_callback
               ? FAIL(VB_ERR_INVALID, "a completion callback must not block")
               : VB_OK;
}

/* ---- Ending ---- */

static vb_status explain(struct session *session, const struct operation *operation,
                         vb_status status, const char *problem)
{
    char call[CALL_TEXT_MAX];
    call_describe(&operation->call, operation->name, call);
    session->failure_told |= !problem[0] && !session_sound(session);
    return FAIL(status, "%s: %s", call, problem[0] ? problem : session->control.cause);
}

static vb_status result(vb_work *work)
{
    if (likely(work->status == VB_OK))
        return VB_OK;
    return explain(work->session, work->operation, work->status, work->problem);
}

static void finish(vb_work *work)
{
    work->unfinished = 0;
    work->comm->unfinished--;
    signal_raise(&work->session->engine.changed);
    if (work->orphan)
        list_prepend(&work->session->engine.spares, &work->pending_node);
}

void work_end(vb_work *work, vb_status status)
{
    work->status = status;
    work->session->counters.operations += status == VB_OK;
    if (timing_is_on(&work->timing))
        recording_add_operation(work->comm, work->operation, &work->operation->call, &work->timing,
                                status);
    if (unlikely(work->operation->call.form == CALL_FUSIBLE))
        fusion_count(work->comm, -1);
    list_remove(&work->node);
    list_remove(&work->pending_node);
    if (work->callback)
        list_append(&work->session->engine.callbacks, &work->pending_node);
    else
        finish(work);
}

/* Releases the lock meanwhile. */
static void call_back(vb_work *work, vb_callback callback, void *context)
{
    vb_status status = result(work);
    lock_release(&work->session->lock);
    bool nested = in_callback;
    in_callback = true;
    callbacks_running++;
    callback(status, context);
    callbacks_running--;
    in_callback = nested;
}

void work_run_callbacks(struct session *session)
{
    vb_work *work;
    while ((work = list_first(&session->engine.callbacks, vb_work, pending_node))) {
        list_remove(&work->pending_node);
        call_back(work, work->callback, work->callback_context);
        lock_acquire(&session->lock);
        finish(work);
    }
}

/* ---- Starting ---- */

/* Here and below, the timing is NULL unless the operation is recorded. */
static inline void begin(vb_work *work, vb_comm *comm, const struct operation *operation,
                         const struct timing *timing)
{
    work->timing.called = 0;
    if (unlikely(timing))
        work->timing = *timing;
    work->operation = operation;
    work->session = comm->session;
    work->comm = comm;
    work->serial = ++comm->session->engine.serials;
    work->unfinished = 1;
    work->orphan = false;
    work->deadline = work->alarm = NEVER;
    work->callback = NULL;
    work->problem[0] = '\0';
    comm->unfinished++;
    list_append(&comm->session->engine.pending, &work->pending_node);
    list_enlist(&comm->session->engine.busy_groups, &comm->busy_node);
    if (likely(call_is_collective(&operation->call)))
        list_append(&comm->collectives, &work->node);
    else
        mail_submit(comm, work);
}

static const void *keep_array(size_t **next, const void *array, size_t count)
{
    if (!array)
        return NULL;
    void *copy = memcpy(*next, array, count * sizeof **next);
    *next += count;
    return copy;
}

static void keep_buffer(size_t **next, struct buffer *buffer)
{
    buffer->list = keep_array(next, buffer->list, buffer->blocks);
    buffer->counts = keep_array(next, buffer->counts, buffer->blocks);
}

static vb_status keep_operation(struct kept_work *kept, const struct operation *operation,
                                int ranks)
{
    struct operation *copy = &kept->operation;
    *copy = *operation;
    if (operation->name) {
        text_copy(kept->name, sizeof kept->name, operation->name);
        copy->name = kept->name;
    }
    if (!operation->in.counts && !operation->out.counts && !operation->in.list &&
        !operation->out.list)
        return VB_OK;

    size_t needed = 2 * (operation->in.blocks + operation->out.blocks) + ranks;
    if (needed > kept->capacity) {
        size_t *arrays = heap_resize(kept->arrays, needed, sizeof *arrays);
        if (!arrays)
            return VB_ERR_NOMEM;
        kept->arrays = arrays;
        kept->capacity = needed;
    }
    size_t *next = kept->arrays;
    copy->counts = keep_array(&next, operation->counts, ranks);
    keep_buffer(&next, &copy->in);
    keep_buffer(&next, &copy->out);
    return VB_OK;
}

static vb_status start_async(vb_comm *comm, const struct operation *operation,
                             const struct timing *timing, vb_work **handle)
{
    struct engine *engine = &comm->session->engine;
    if (list_empty(&engine->spares)) {
        struct kept_work *fresh = heap_calloc(1, sizeof *fresh);
        if (!fresh)
            return VB_ERR_NOMEM;
        list_append(&engine->spares, &fresh->work.pending_node);
    }
    struct kept_work *kept = container_of(engine->spares.next, struct kept_work, work.pending_node);
    TRY(keep_operation(kept, operation, comm->size));
    list_remove(&kept->work.pending_node);
    kept->had_callback = false;

    /* Behind another collective, it can wait until the driver gets there. */
    bool waits_its_turn = call_is_collective(&operation->call) && !list_empty(&comm->collectives);
    int64_t next_alarm = engine->next_alarm;
    begin(&kept->work, comm, &kept->operation, timing);
    diagnosis_start_clock(&kept->work, clock_now());
    if (operation->call.form == CALL_FUSIBLE)
        fusion_count(comm, 1);
    if (!waits_its_turn || engine->next_alarm != next_alarm || fusion_should_close(comm, operation))
        engine_nudge(engine);
    comm->session->holders++;
    *handle = &kept->work;
    return VB_OK;
}

static vb_status run_blocking(vb_comm *comm, const struct operation *operation,
                              const struct timing *timing, bool running)
{
    vb_work work;
    begin(&work, comm, operation, timing);
    if (running)
        collective_time(comm, &work);
    engine_wait(&comm->session->engine, &work.unfinished, NEVER, &work);
    return result(&work);
}

__attribute__((noinline)) static vb_status queue(vb_comm *comm, struct operation *operation,
                                                 const struct timing *timing, vb_work **handle)
{
    struct session *session = comm->session;
    if (handle)
        fusion_mark(comm, operation);
    if (operation->call.form == CALL_FUSIBLE && comm->fusion.full && !in_callback)
        engine_wait(&session->engine, &comm->fusion.full, NEVER, NULL);
    TRY(group_check_current(comm));
    if (call_is_collective(&operation->call))
        collective_resolve(comm, operation);
    if (session->control.state == CONTROL_FAILED) {
        if (timing)
            recording_add_operation(comm, operation, &operation->call, timing,
                                    session->control.status);
        return explain(session, operation, session->control.status, "");
    }
    bool is_mail = !call_is_collective(&operation->call);
    vb_status status = is_mail ? mail_admit(comm, operation) : VB_OK;
    if (status == VB_OK && !handle)
        return run_blocking(comm, operation, timing, false);
    if (status == VB_OK)
        status = start_async(comm, operation, timing, handle);
    return WITHIN(status, "%s", call_kind_name(&operation->call));
}

static inline vb_status submit(vb_comm *comm, struct operation *operation, struct timing *timing,
                               vb_work **handle)
{
    struct lock *lock = &comm->session->lock;
    lock_acquire(lock);
    lock_share(lock); /* a tight loop of calls would starve the other threads */
    if (timing) {
        timing->step = comm->session->recorder->step;
        timing->transfers = recorder_takes(comm->session->recorder, THREAD_TRANSFERS);
    }
    enum fast_path_outcome outcome = handle   ? FAST_PATH_DECLINED
                                     : timing ? fast_path_run_timed(comm, operation, timing)
                                              : fast_path_run(comm, operation);
    vb_status status = outcome == FAST_PATH_FINISHED ? VB_OK
                       : outcome == FAST_PATH_HANDED_OVER
                           ? run_blocking(comm, operation, timing, true)
                           : queue(comm, operation, timing, handle);
    lock_release(lock);
    return status;
}

__attribute__((noinline)) static vb_status submit_timed(vb_comm *comm, struct operation *operation,
                                                        vb_work **handle)
{
    return submit(comm, operation, &(struct timing){.called = ticks_now()}, handle);
}

vb_status work_submit(vb_comm *comm, struct operation *operation, vb_work **handle)
{
    if (!handle)
        TRY(work_may_block());
    return recorder_is_active(comm->session->recorder) ? submit_timed(comm, operation, handle)
                                                       : submit(comm, operation, NULL, handle);
}

void work_free_spares(struct engine *engine)
{
    list_for_each (kept, &engine->spares, struct kept_work, work.pending_node) {
        free(kept->arrays);
        free(kept);
    }
}

/* ---- The public side ---- */

static vb_status check_and_lock(vb_work *work, const char *function)
{
    if (!work)
        return FAIL(VB_ERR_INVALID, "%s: the Work is NULL", function);
    if (work->session->fork_depth != fd_fork_depth)
        return FAIL(VB_ERR_INVALID, "%s: the Work belongs to the process that forked this one",
                    function);
    lock_acquire(&work->session->lock);
    return VB_OK;
}

static vb_status await(vb_work *work, int64_t until)
{
    if (work->unfinished) {
        TRY(work_may_block());
        engine_wait(&work->session->engine, &work->unfinished, until, NULL);
    }
    return work->unfinished ? VB_PENDING : result(work);
}

static void release_and_unlock(vb_work *work)
{
    work->orphan = true;
    if (!work->unfinished)
        list_prepend(&work->session->engine.spares, &work->pending_node);
    session_let_go(work->session);
}

vb_status vb_wait(vb_work *work)
{
    TRY(check_and_lock(work, "vb_wait"));
    vb_status status = await(work, NEVER);
    if (work->unfinished)
        lock_release(&work->session->lock);
    else
        release_and_unlock(work);
    return status;
}

vb_status vb_wait_for(vb_work *work, int64_t timeout_ms)
{
    if (timeout_ms <= 0)
        return vb_test(work);
    TRY(check_and_lock(work, "vb_wait_for"));
    vb_status status = await(work, clock_after_ms(timeout_ms));
    lock_release(&work->session->lock);
    return status;
}

vb_status vb_test(vb_work *work)
{
    TRY(check_and_lock(work, "vb_test"));
    vb_status status = work->unfinished ? VB_PENDING : result(work);
    lock_release(&work->session->lock);
    return status;
}

void vb_work_release(vb_work *work)
{
    if (work && check_and_lock(work, "vb_work_release") == VB_OK)
        release_and_unlock(work);
}

vb_status vb_on_done(vb_work *work, vb_callback callback, void *context)
{
    if (!callback)
        return FAIL(VB_ERR_INVALID, "vb_on_done: the callback is NULL");
    TRY(check_and_lock(work, "vb_on_done"));
    if (as_kept(work)->had_callback) {
        lock_release(&work->session->lock);
        return FAIL(VB_ERR_INVALID, "vb_on_done: the Work has a callback already");
    }
    as_kept(work)->had_callback = true;
    if (!work->unfinished) {
        call_back(work, callback, context);
        return VB_OK;
    }
    work->callback = callback;
    work->callback_context = context;
    lock_release(&work->session->lock);
    return VB_OK;
}
