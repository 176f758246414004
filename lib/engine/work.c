#include "engine/work.h"

#include <string.h>

#include "gpu/gpu.h"

/* Early enough that a peer which has finalized is noticed within a second. */
#define FIRST_ALARM_MS 250

struct async_work {
    vb_work work;
    struct operation operation;
    char name[CALL_NAME_MAX];
    bool had_callback;
    size_t *arrays; /* counts and pointers */
    size_t capacity;
};
_Static_assert(sizeof(size_t) == sizeof(void *), "one array holds both");

static struct async_work *as_async(vb_work *work)
{
    return container_of(work, struct async_work, work);
}

/* ---- Handles ---- */

static const void *copy_array(size_t **next, const void *array, size_t count)
{
    if (!array)
        return NULL;
    void *copy = memcpy(*next, array, count * sizeof **next);
    *next += count;
    return copy;
}

static void copy_arrays(size_t **next, struct buffer *buffer)
{
    buffer->list = copy_array(next, buffer->list, buffer->blocks);
    buffer->counts = copy_array(next, buffer->counts, buffer->blocks);
}

static vb_status copy_operation(struct async_work *async, const struct operation *operation,
                                int ranks)
{
    struct operation *copy = &async->operation;
    *copy = *operation;
    copy->ready = NULL;
    if (operation->name) {
        text_copy(async->name, sizeof async->name, operation->name);
        copy->name = async->name;
    }
    if (!operation->in.counts && !operation->out.counts && !operation->in.list &&
        !operation->out.list)
        return VB_OK;

    size_t needed = 2 * (operation->in.blocks + operation->out.blocks) + ranks;
    if (needed > async->capacity) {
        size_t *arrays = heap_resize(async->arrays, needed, sizeof *arrays);
        if (!arrays)
            return VB_ERR_NOMEM;
        async->arrays = arrays;
        async->capacity = needed;
    }
    size_t *next = async->arrays;
    copy->counts = copy_array(&next, operation->counts, ranks);
    copy_arrays(&next, &copy->in);
    copy_arrays(&next, &copy->out);
    return VB_OK;
}

vb_status work_create(struct engine *engine, const struct operation *operation, int ranks,
                      vb_work **work)
{
    if (list_empty(&engine->spares)) {
        struct async_work *fresh = heap_calloc(1, sizeof *fresh);
        if (!fresh)
            return VB_ERR_NOMEM;
        list_append(&engine->spares, &fresh->work.pending_node);
    }
    struct async_work *async =
        container_of(engine->spares.next, struct async_work, work.pending_node);
    TRY(copy_operation(async, operation, ranks));
    list_remove(&async->work.pending_node);
    async->had_callback = false;
    async->work.operation = &async->operation;
    engine->holders++;
    *work = &async->work;
    return VB_OK;
}

static void recycle(vb_work *work)
{
    cause_release(&work->cause);
    list_prepend(&work->engine->spares, &work->pending_node);
}

void work_release(vb_work *work)
{
    work->released = true;
    if (!work->unfinished)
        recycle(work);
    engine_release(work->engine);
}

void work_free_spares(struct engine *engine)
{
    list_for_each (async, &engine->spares, struct async_work, work.pending_node) {
        free(async->arrays);
        free(async);
    }
}

/* The host polls, since a stream of the library's that waited for this event would hold up the work
 * of other groups, and could not be drained. */
bool work_poll_stream(vb_work *work)
{
    vb_status status = gpu_event_poll(work->ready);
    if (status == VB_OK)
        gpu_event_release(&work->ready);
    else if (status == VB_PENDING)
        work->engine->awaits_stream = true;
    else
        engine_fail(work->engine, status);
    return status == VB_OK;
}

/* ---- Deadlines ---- */

void work_start_clock(vb_work *work, int64_t now)
{
    int64_t timeout_ms = work->operation->timeout_ms;
    if (work->clock_start == NEVER) {
        work->clock_start = now;
        work->deadline = clock_add_ms(now, timeout_ms);
        work_note_pending(work, now);
    }
    int64_t alarm = clock_add_ms(now, MIN(timeout_ms / 2, FIRST_ALARM_MS));
    if (!timer_is_set(&work->engine->timers, &work->alarm) || alarm < work->alarm.due)
        work_set_alarm(work, alarm);
}

static void move_deadline(vb_work *work, int64_t now)
{
    work->deadline = clock_add_ms(now, work->operation->timeout_ms);
    work->inquired = false;
    work->seen_sequence = work->group->history.sequence;
}

void work_set_timeout(vb_work *work, int64_t timeout_ms)
{
    struct engine *engine = work->engine;
    int64_t now = clock_now(), next_timer = timers_next(&engine->timers);
    as_async(work)->operation.timeout_ms = timeout_ms;
    work->follows_queue = true;
    move_deadline(work, now);
    work_start_clock(work, now);
    if (timers_next(&engine->timers) < next_timer)
        engine_nudge(engine);
}

void work_follow_queue(vb_work *work, int64_t now)
{
    if (work->follows_queue && work->seen_sequence != work->group->history.sequence)
        move_deadline(work, now);
}

void work_report_timeout(vb_work *work, const char *reason)
{
    const struct roster *roster = work->engine->roster;
    char call[CALL_TEXT_MAX];
    call_describe(&work->operation->call, work->operation->name, call);
    error_set("%s waited %lld ms (VERBENA_TIMEOUT_MS, or opts.timeout_ms) for %s: %s",
              roster_name(roster, roster->rank).text, (long long)work->operation->timeout_ms, call,
              reason);
    engine_report(work->engine, VB_ERR_TIMEOUT);
}

/* ---- Ending ---- */

static void finish(vb_work *work)
{
    work->unfinished = 0;
    if (unlikely(work->none_finished))
        *work->none_finished = 0;
    work->group->unfinished--;
    signal_raise(&work->engine->changed);
    if (work->released)
        recycle(work);
}

static inline void account(vb_work *work)
{
    struct engine *engine = work->engine;
    const struct timing *timing = timing_is_on(&work->timing) ? &work->timing : NULL;
    enum metered_kind kind = metered_kind_of(work->operation);
    engine->counters->operations += work->status == VB_OK;
    if (work->metered.since || unlikely(work->status != VB_OK))
        meter_add(&engine->meter, kind, &work->metered, timing, work->status);
    else
        meter_add_quick(&engine->meter, kind, timing);
    if (timing && timing->recorded)
        recording_add_operation(&engine->recording, work->group, work->operation,
                                &work->operation->call, timing, work->status);
}

void work_end(vb_work *work)
{
    struct engine *engine = work->engine;
    account(work);
    timers_cancel(&engine->timers, &work->alarm);
    if (unlikely(work->operation->registrations))
        registrations_free(work->operation->registrations);
    if (engine->awaited == work)
        engine->awaited = NULL;
    list_remove(&work->node);
    list_remove(&work->pending_node);
    if (work->callback)
        list_append(&engine->callbacks, &work->pending_node);
    else
        finish(work);
}

void work_fail(vb_work *work, vb_status status, struct cause *cause)
{
    work->status = status;
    work->cause = cause;
    if (work->ready)
        gpu_event_release(&work->ready);
    work_end(work);
}

static vb_status explain(struct engine *engine, const struct operation *operation, vb_status status,
                         const struct cause *cause)
{
    char call[CALL_TEXT_MAX];
    call_describe(&operation->call, operation->name, call);
    engine->cause_reported |= cause == engine->cause;
    return FAIL(status, "%s: %s", call,
                cause ? cause->text : "the heap had no room for the reason");
}

vb_status work_result(const vb_work *work)
{
    return likely(work->status == VB_OK)
               ? VB_OK
               : explain(work->engine, work->operation, work->status, work->cause);
}

vb_status work_refuse(struct engine *engine, const struct operation *operation)
{
    engine->meter.page->operations[metered_kind_of(operation)].failures++;
    return explain(engine, operation, engine->status, engine->cause);
}

/* ---- Callbacks ---- */

/* A library that dlopen may load pays a call for each read of a thread's own variable, so the count
 * for the whole process comes first. */
static atomic_uint callbacks_running;
static __thread bool in_callback;
static atomic_size_t callbacks_due; /* the sum of all engines' */

bool work_has_callbacks_anywhere(void)
{
    return callbacks_due != 0;
}

bool work_in_callback(void)
{
    return unlikely(atomic_load_explicit(&callbacks_running, memory_order_relaxed)) && in_callback;
}

vb_status work_may_block(void)
{
    return work_in_callback() ? FAIL(VB_ERR_INVALID, "a completion callback must not block")
                              : VB_OK;
}

/* It releases the lock. */
static void call_back(vb_work *work, vb_callback callback, void *context)
{
    vb_status status = work_result(work);
    lock_release(&work->engine->lock);
    bool nested = in_callback;
    in_callback = true;
    callbacks_running++;
    callback(status, context);
    callbacks_running--;
    in_callback = nested;
}

void work_run_callbacks(struct engine *engine)
{
    vb_work *work;
    while ((work = list_first(&engine->callbacks, vb_work, pending_node))) {
        list_remove(&work->pending_node);
        call_back(work, work->callback, work->callback_context);
        lock_acquire(&engine->lock);
        engine->callbacks_due--;
        callbacks_due--;
        finish(work);
    }
}

vb_status work_set_callback(vb_work *work, vb_callback callback, void *context)
{
    struct engine *engine = work->engine;
    if (as_async(work)->had_callback) {
        lock_release(&engine->lock);
        return FAIL(VB_ERR_INVALID, "the Work has a callback already");
    }
    as_async(work)->had_callback = true;
    if (!work->unfinished) {
        call_back(work, callback, context);
        return VB_OK;
    }
    work->callback = callback;
    work->callback_context = context;
    engine->callbacks_due++;
    callbacks_due++;
    lock_release(&engine->lock);
    return VB_OK;
}
