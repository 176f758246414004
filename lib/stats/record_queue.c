#include "stats/record_queue.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/heap.h"

#define BACKLOG (RING_RECORDS / 4)
#define ORDINARY_RECORDS (RING_RECORDS - 64)
/* The producer holds the session's lock, so this must stay well below a heartbeat timeout. */
#define PATIENCE (250 * MILLISECOND)
#define NAP (200 * MICROSECOND)

vb_status ring_create(struct ring *ring, sem_t *doorbell)
{
    if (!(ring->records = heap_calloc(RING_RECORDS, sizeof *ring->records)))
        return VB_ERR_NOMEM;
    /* Takes the page faults now, and not inside operations. */
    explicit_bzero(ring->records, RING_RECORDS * sizeof *ring->records);
    ring->doorbell = doorbell;
    ring->stuck_at = SIZE_MAX;
    return VB_OK;
}

void ring_free(struct ring *ring)
{
    free(ring->records);
}

static size_t await_consumer(struct ring *ring, size_t tail)
{
    struct timespec nap = clock_timespec(NAP);
    for (int64_t deadline = clock_now() + PATIENCE; ring->tail == tail && clock_now() < deadline;)
        nanosleep(&nap, NULL);
    ring->stuck_at = tail;
    return ring->tail;
}

bool ring_make_room(struct ring *ring, bool essential)
{
    size_t head = ring->head, tail = ring->tail;
    if (head - tail < BACKLOG) {
        ring->checkpoint = tail + BACKLOG;
        return true;
    }
    if (tail != ring->stuck_at) {
        sem_post(ring->doorbell);
        if (head - tail >= ORDINARY_RECORDS)
            tail = await_consumer(ring, tail);
    }
    ring->checkpoint = MIN(head + BACKLOG, tail + ORDINARY_RECORDS);
    bool fits = head - tail < (essential ? RING_RECORDS : ORDINARY_RECORDS);
    ring->dropped += !fits;
    return fits;
}
