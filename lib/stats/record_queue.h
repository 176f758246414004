/* A queue of records from one producer at a time to one consumer at a time, without a lock. */
#pragma once

#include <semaphore.h>
#include <stdatomic.h>

#include "stats/record.h"

#define RING_RECORDS 8192

struct ring {
    struct record *records;
    atomic_size_t head; /* its release publishes the records before it */
    size_t checkpoint;  /* where the producer next looks at the tail */
    size_t stuck_at;    /* the tail at which the producer gave up waiting */
    sem_t *doorbell;    /* posted when there is a backlog */
    _Atomic uint64_t dropped;

    char apart[CACHE_LINE];
    atomic_size_t tail; /* its release gives back the records before it */
};

vb_status ring_create(struct ring *ring, sem_t *doorbell);
void ring_free(struct ring *ring);

bool ring_make_room(struct ring *ring, bool essential);

/* The record to fill, or NULL if it must be dropped. A full ring holds the producer up only while
 * the consumer keeps moving. Some room is kept for essential records. */
static inline struct record *ring_claim(struct ring *ring, bool essential)
{
    size_t head = atomic_load_explicit(&ring->head, memory_order_relaxed);
    if (unlikely(head >= ring->checkpoint) && !ring_make_room(ring, essential))
        return NULL;
    return &ring->records[head % RING_RECORDS];
}

static inline void ring_publish(struct ring *ring)
{
    size_t head = atomic_load_explicit(&ring->head, memory_order_relaxed);
    atomic_store_explicit(&ring->head, head + 1, memory_order_release);
}

static inline size_t ring_head(struct ring *ring)
{
    return atomic_load_explicit(&ring->head, memory_order_acquire);
}

/* The oldest record before that head, or NULL. */
static inline const struct record *ring_peek(struct ring *ring, size_t head)
{
    size_t tail = atomic_load_explicit(&ring->tail, memory_order_relaxed);
    return tail == head ? NULL : &ring->records[tail % RING_RECORDS];
}

static inline void ring_pop(struct ring *ring)
{
    size_t tail = atomic_load_explicit(&ring->tail, memory_order_relaxed);
    atomic_store_explicit(&ring->tail, tail + 1, memory_order_release);
}
