/* Tracks a member's steps, and passes its records from the data path to the writer.
 *
 * The data path fills a queue and goes on. The records are encoded by whoever ends the step, or by
 * a thread of the recorder's if many gather or no step is marked. Neither holds the engine's lock.
 */
#pragma once

#include <pthread.h>

#include "mem/pool.h"
#include "stats/format.h"
#include "stats/record_queue.h"
#include "stats/writer.h"

struct pool_gauge {
    _Atomic uint64_t in_use, peak;
};

struct recorder {
    atomic_bool active; /* whether an operation that is called now is recorded */
    unsigned threads;   /* a bit for each enum stats_thread that is recorded; 0: nothing ever is */

    /* Under the engine's lock. */
    struct step_mark step; /* the latest that began */
    bool in_step;
    uint64_t period;
    struct rank_place place;
    struct record_queue records;

    vb_pool *pool;
    struct pool_gauge host, device;   /* each is written under the lock of its part of the pool */
    pthread_mutex_t allocations_lock; /* makes its holder that queue's producer */
    struct record_queue allocations;

    pthread_mutex_t writer_lock; /* also makes its holder the queues' consumer */
    struct stats_writer writer;
    sem_t wakeup;
    pthread_t thread;
    bool thread_started;
    atomic_bool stopping;
};

/* The folders are as for sampler_open. The pool must have had no allocation. */
vb_status recorder_create(const struct settings *settings, uint64_t member, vb_pool *pool,
                          const char *port_folders, struct recorder **recorder);
/* Writes what is left. */
void recorder_destroy(struct recorder *recorder);

static inline bool recorder_is_active(const struct recorder *recorder)
{
    return unlikely(atomic_load_explicit(&recorder->active, memory_order_relaxed));
}

static inline bool recorder_takes(const struct recorder *recorder, enum stats_thread thread)
{
    return recorder->threads & 1U << thread;
}

static inline struct pool_level pool_gauge_read(const struct pool_gauge *gauge)
{
    return (struct pool_level){atomic_load_explicit(&gauge->in_use, memory_order_relaxed),
                               atomic_load_explicit(&gauge->peak, memory_order_relaxed)};
}

static inline struct pool_levels recorder_pool_levels(const struct recorder *recorder)
{
    return (struct pool_levels){pool_gauge_read(&recorder->host),
                                pool_gauge_read(&recorder->device)};
}

/* With the engine's lock held. */
void recorder_set_place(struct recorder *recorder, const struct rank_place *place);
void recorder_add_rail(struct recorder *recorder, int index, const struct rail_metrics *totals);
void recorder_add_departure(struct recorder *recorder, uint64_t member);
vb_status recorder_begin_step(struct recorder *recorder, uint64_t number,
                              const vb_counters *counters);
vb_status recorder_end_step(struct recorder *recorder, const vb_counters *counters);
void recorder_end_run(struct recorder *recorder, const vb_counters *counters);

/* Without it. When the first returns, every step that has ended is in the file. */
void recorder_drain(struct recorder *recorder);
vb_status recorder_last_step(struct recorder *recorder, vb_stats_message message, void **data,
                             size_t *bytes);
