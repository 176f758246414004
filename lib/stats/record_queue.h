/* A queue of records from one producer at a time to one consumer at a time, without a lock. */
#pragma once

#include <semaphore.h>
#include <stdatomic.h>

#include "stats/record.h"

#define QUEUE_RECORDS 8192

struct record_queue {
    struct record *records;
    atomic_size_t head; /* its release publishes the records before it */
    size_t checkpoint;  /* where the producer next looks at the tail */
    size_t stuck_at;    /* the tail at which the producer gave up waiting */
    sem_t *wakeup;      /* posted when there is a backlog */
    _Atomic uint64_t dropped;

    char apart[CACHE_LINE];
    atomic_size_t tail; /* its release gives back the records before it */
};

vb_status record_queue_create(struct record_queue *queue, sem_t *wakeup);
void record_queue_free(struct record_queue *queue);

bool record_queue_make_room(struct record_queue *queue, bool essential);

/* The record to fill, or NULL if it must be dropped. A full queue holds the producer up only while
 * the consumer keeps moving. Some room is kept for essential records. */
static inline struct record *record_queue_claim(struct record_queue *queue, bool essential)
{
    size_t head = atomic_load_explicit(&queue->head, memory_order_relaxed);
    if (unlikely(head >= queue->checkpoint) && !record_queue_make_room(queue, essential))
        return NULL;
    return &queue->records[head % QUEUE_RECORDS];
}

static inline void record_queue_publish(struct record_queue *queue)
{
    size_t head = atomic_load_explicit(&queue->head, memory_order_relaxed);
    atomic_store_explicit(&queue->head, head + 1, memory_order_release);
}

static inline size_t record_queue_head(struct record_queue *queue)
{
    return atomic_load_explicit(&queue->head, memory_order_acquire);
}

/* The oldest record before that head, or NULL. */
static inline const struct record *record_queue_peek(struct record_queue *queue, size_t head)
{
    size_t tail = atomic_load_explicit(&queue->tail, memory_order_relaxed);
    return tail == head ? NULL : &queue->records[tail % QUEUE_RECORDS];
}

static inline void record_queue_pop(struct record_queue *queue)
{
    size_t tail = atomic_load_explicit(&queue->tail, memory_order_relaxed);
    atomic_store_explicit(&queue->tail, tail + 1, memory_order_release);
}
