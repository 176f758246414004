/* A mutex whose holder may busy-poll: it can see that other threads wait, and yield to them. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "base/util.h"

struct lock {
    pthread_mutex_t mutex;
    atomic_uint arrivals, admissions; /* of threads that found it taken */
};

/* A condition variable for such a lock. */
struct signal {
    atomic_uint count;
    unsigned waiters;
};

void lock_init(struct lock *lock);
void lock_acquire_slowly(struct lock *lock);
void lock_admit_waiters(struct lock *lock);

static inline void lock_acquire(struct lock *lock)
{
    if (unlikely(pthread_mutex_trylock(&lock->mutex)))
        lock_acquire_slowly(lock);
}

static inline void lock_release(struct lock *lock)
{
    pthread_mutex_unlock(&lock->mutex);
}

/* Gives the threads that wait for the lock their turn, and takes it back. */
static inline void lock_share(struct lock *lock)
{
    if (unlikely(atomic_load_explicit(&lock->arrivals, memory_order_relaxed) !=
                 atomic_load_explicit(&lock->admissions, memory_order_relaxed)))
        lock_admit_waiters(lock);
}

/* As a condition variable's, but a woken thread queues for the lock where lock_share sees it. */
void signal_wait(struct signal *signal, struct lock *lock, int64_t deadline);
void signal_wake_waiters(struct signal *signal);

static inline void signal_raise(struct signal *signal)
{
    if (unlikely(signal->waiters))
        signal_wake_waiters(signal);
}
