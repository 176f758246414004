#include "stats/recorder.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/thread.h"

/* How long records outside a step may wait for the file. */
#define FLUSH_PERIOD (250 * MILLISECOND)

/* ---- Consuming ---- */

static void take_allocations(struct recorder *recorder, size_t head, uint64_t until)
{
    const struct record *record;
    while ((record = record_queue_peek(&recorder->allocations, head)) && record->ticks <= until) {
        /* The pool's lock does not guard the step, so the order of events gives it. */
        struct record in_step = *record;
        in_step.step = recorder->writer.current.step;
        stats_writer_take(&recorder->writer, &in_step);
        record_queue_pop(&recorder->allocations);
    }
}

/* With the writer's lock held. */
static void take_records(struct recorder *recorder)
{
    struct stats_writer *writer = &recorder->writer;
    /* An allocation comes after the beginning of its step, and before the end. With the heads read
     * in this order, none is taken without the first, or left behind by the second. */
    size_t begun = record_queue_head(&recorder->allocations),
           head = record_queue_head(&recorder->records);
    size_t allocations = record_queue_head(&recorder->allocations);
    tick_scale_update(&writer->scale);
    stats_writer_count_dropped(writer, atomic_exchange(&recorder->records.dropped, 0) +
                                           atomic_exchange(&recorder->allocations.dropped, 0));

    for (const struct record *record; (record = record_queue_peek(&recorder->records, head));) {
        take_allocations(recorder, allocations, record->ticks);
        stats_writer_take(writer, record);
        record_queue_pop(&recorder->records);
    }
    if (recorder->allocations.tail < begun)
        take_allocations(recorder, begun, UINT64_MAX);
}

void recorder_drain(struct recorder *recorder)
{
    pthread_mutex_lock(&recorder->writer_lock);
    take_records(recorder);
    stats_writer_flush(&recorder->writer);
    pthread_mutex_unlock(&recorder->writer_lock);
}

static void *write_in_background(void *argument)
{
    struct recorder *recorder = argument;
    while (!recorder->stopping) {
        struct timespec until = clock_timespec(clock_now() + FLUSH_PERIOD);
        sem_clockwait(&recorder->wakeup, CLOCK_MONOTONIC, &until);
        recorder_drain(recorder);
    }
    return NULL;
}

vb_status recorder_last_step(struct recorder *recorder, vb_stats_message message, void **data,
                             size_t *bytes)
{
    if (!recorder->threads)
        return FAIL(VB_ERR_INVALID,
                    "nothing is recorded; set VERBENA_TRACE_LEVEL or VERBENA_STEP_STATS");
    pthread_mutex_lock(&recorder->writer_lock);
    take_records(recorder);
    vb_status status = stats_writer_last_step(&recorder->writer, message, data, bytes);
    pthread_mutex_unlock(&recorder->writer_lock);
    return status;
}

/* ---- Producing ---- */

static void on_allocation(void *context, enum memory_kind memory, int64_t bytes)
{
    struct recorder *recorder = context;
    bool on_device = memory == MEMORY_DEVICE;
    struct pool_gauge *gauge = on_device ? &recorder->device : &recorder->host;
    uint64_t in_use = gauge->in_use + bytes, peak = MAX(in_use, gauge->peak);
    atomic_store_explicit(&gauge->in_use, in_use, memory_order_relaxed);
    atomic_store_explicit(&gauge->peak, peak, memory_order_relaxed);
    if (!recorder_takes(recorder, THREAD_ALLOCATIONS) || !recorder->active)
        return;
    pthread_mutex_lock(&recorder->allocations_lock);
    struct record *record = record_queue_claim(&recorder->allocations, false);
    if (record) {
        *record = (struct record){RECORD_ALLOCATION, ticks_now(),
                                  .allocation = {bytes, recorder_pool_levels(recorder), on_device}};
        record_queue_publish(&recorder->allocations);
    }
    pthread_mutex_unlock(&recorder->allocations_lock);
}

static void put(struct recorder *recorder, struct record event)
{
    struct record *record = record_queue_claim(&recorder->records, true);
    if (!record)
        return;
    *record = event;
    record->ticks = ticks_now();
    record->step = recorder->step;
    record_queue_publish(&recorder->records);
}

void recorder_set_place(struct recorder *recorder, const struct rank_place *place)
{
    recorder->place = *place;
    put(recorder, (struct record){RECORD_PLACE, .place = *place});
}

void recorder_add_rail(struct recorder *recorder, int index, const struct rail_metrics *totals)
{
    put(recorder, (struct record){RECORD_RAIL, .rail = {index, *totals}});
}

void recorder_add_departure(struct recorder *recorder, uint64_t member)
{
    if (recorder->threads)
        put(recorder, (struct record){RECORD_DEPARTURE, .departed = member});
}

vb_status recorder_begin_step(struct recorder *recorder, uint64_t number,
                              const vb_counters *counters)
{
    if (recorder->in_step)
        return FAIL(VB_ERR_INVALID,
                    "step %" PRIu64 " has not ended, and steps do not nest; call vb_step_end first",
                    recorder->step.number);
    if (recorder->active) {
        recorder->active = false;
        put(recorder, (struct record){RECORD_RESTART});
    }
    recorder->in_step = true;
    recorder->step = (struct step_mark){number, true};
    if (recorder->threads && number % recorder->period == 0) {
        put(recorder, (struct record){RECORD_BEGIN, .counters = *counters});
        recorder->active = true;
    }
    return VB_OK;
}

static void stop_recording(struct recorder *recorder, const vb_counters *counters)
{
    if (!recorder->active)
        return;
    recorder->active = false;
    put(recorder, (struct record){RECORD_END, .counters = *counters});
}

vb_status recorder_end_step(struct recorder *recorder, const vb_counters *counters)
{
    if (!recorder->in_step)
        return FAIL(VB_ERR_INVALID, "no step has begun; call vb_step_begin first");
    recorder->in_step = false;
    stop_recording(recorder, counters);
    return VB_OK;
}

void recorder_end_run(struct recorder *recorder, const vb_counters *counters)
{
    if (!recorder->step.marked)
        stop_recording(recorder, counters);
}

/* ---- Making and ending ---- */

static unsigned threads_of(const struct settings *settings)
{
    unsigned software = 1U << THREAD_OPERATIONS;
    unsigned hardware = 1U << THREAD_TRANSFERS | 1U << THREAD_COUNTERS;
    switch (settings->trace_level) {
    case TRACE_SOFTWARE:
        return software;
    case TRACE_HARDWARE:
        return hardware;
    case TRACE_FULL:
        return software | hardware | 1U << THREAD_ALLOCATIONS;
    default:
        return settings->step_stats[0] ? software : 0;
    }
}

static vb_status start(struct recorder *recorder, const struct settings *settings, uint64_t member,
                       const char *port_folders)
{
    pthread_mutex_init(&recorder->writer_lock, NULL);
    sem_init(&recorder->wakeup, 0, 0);
    TRY(stats_writer_open(&recorder->writer, settings, member, recorder->threads, port_folders));
    TRY(record_queue_create(&recorder->records, &recorder->wakeup));
    if (recorder_takes(recorder, THREAD_ALLOCATIONS))
        TRY(record_queue_create(&recorder->allocations, &recorder->wakeup));
    TRY(thread_start(&recorder->thread, "vb-stats", write_in_background, recorder));
    recorder->thread_started = true;
    recorder->active = true; /* until the program marks a step */
    pool_observe(recorder->pool, on_allocation, recorder);
    return VB_OK;
}

vb_status recorder_create(const struct settings *settings, uint64_t member, vb_pool *pool,
                          const char *port_folders, struct recorder **made)
{
    struct recorder *recorder = heap_calloc(1, sizeof *recorder);
    if (!recorder)
        return VB_ERR_NOMEM;
    recorder->threads = threads_of(settings);
    recorder->period = MAX(settings->timeline_step, 1);
    recorder->pool = pool;
    recorder->allocations_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    vb_status status = recorder->threads ? start(recorder, settings, member, port_folders) : VB_OK;
    if (status == VB_OK)
        *made = recorder;
    else
        recorder_destroy(recorder);
    return status;
}

void recorder_destroy(struct recorder *recorder)
{
    if (recorder->thread_started) {
        pool_observe(recorder->pool, NULL, NULL);
        recorder->stopping = true;
        sem_post(&recorder->wakeup);
        pthread_join(recorder->thread, NULL);
        recorder_drain(recorder);
    }
    if (recorder->threads) {
        stats_writer_close(&recorder->writer);
        record_queue_free(&recorder->records);
        record_queue_free(&recorder->allocations);
        sem_destroy(&recorder->wakeup);
        pthread_mutex_destroy(&recorder->writer_lock);
    }
    free(recorder);
}
