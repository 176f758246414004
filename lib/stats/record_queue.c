#include "stats/record_queue.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/heap.h"

#define BACKLOG (QUEUE_RECORDS / 4)
#define ORDINARY_RECORDS (QUEUE_RECORDS - 64)
/* The producer holds the engine's lock, so its wait for room stalls every operation. */
#define PATIENCE (250 * MILLISECOND)
#define POLL_INTERVAL (200 * MICROSECOND)

vb_status record_queue_create(struct record_queue *queue, sem_t *wakeup)
{
    if (!(queue->records = heap_calloc(QUEUE_RECORDS, sizeof *queue->records)))
        return VB_ERR_NOMEM;
    /* Takes the page faults now, and not inside operations. */
    explicit_bzero(queue->records, QUEUE_RECORDS * sizeof *queue->records);
    queue->wakeup = wakeup;
    queue->stuck_at = SIZE_MAX;
    return VB_OK;
}

void record_queue_free(struct record_queue *queue)
{
    free(queue->records);
}

static size_t await_consumer(struct record_queue *queue, size_t tail)
{
    struct timespec interval = clock_timespec(POLL_INTERVAL);
    for (int64_t deadline = clock_now() + PATIENCE; queue->tail == tail && clock_now() < deadline;)
        nanosleep(&interval, NULL);
    queue->stuck_at = tail;
    return queue->tail;
}

bool record_queue_make_room(struct record_queue *queue, bool essential)
{
    size_t head = queue->head, tail = queue->tail;
    if (head - tail < BACKLOG) {
        queue->checkpoint = tail + BACKLOG;
        return true;
    }
    if (tail != queue->stuck_at) {
        sem_post(queue->wakeup);
        if (head - tail >= ORDINARY_RECORDS)
            tail = await_consumer(queue, tail);
    }
    queue->checkpoint = MIN(head + BACKLOG, tail + ORDINARY_RECORDS);
    bool fits = head - tail < (essential ? QUEUE_RECORDS : ORDINARY_RECORDS);
    queue->dropped += !fits;
    return fits;
}
