/* Tells a peer which channels have changed, so that it need not poll each of thousands.
 *
 * A rank has one log for each link, in its own memory. It adds a channel's id after it has
 * published or released a message there. It never waits for the reader, so a reader that falls far
 * behind loses entries. That reader is told so, and then looks at every channel. */
#pragma once

#include <stdatomic.h>

#include "base/util.h"

#define CHANGE_LOG_ENTRIES 1024

struct change_log {
    _Atomic uint64_t count; /* of all entries ever added */
    _Atomic uint64_t ids[CHANGE_LOG_ENTRIES];
};

static inline void change_log_add(struct change_log *log, uint64_t id)
{
    uint64_t count = atomic_load_explicit(&log->count, memory_order_relaxed);
    atomic_store_explicit(&log->ids[count % CHANGE_LOG_ENTRIES], id, memory_order_release);
    atomic_store_explicit(&log->count, count + 1, memory_order_release);
}

enum change_log_result { CHANGE_LOG_EMPTY, CHANGE_LOG_ENTRY, CHANGE_LOG_OVERRUN };

/* Reads the entry at *position, and moves that on. After an overrun it moves to the log's end. */
static inline enum change_log_result change_log_read(const struct change_log *log,
                                                     uint64_t *position, uint64_t *id)
{
    if (atomic_load_explicit(&log->count, memory_order_acquire) == *position)
        return CHANGE_LOG_EMPTY;
    *id = atomic_load_explicit(&log->ids[*position % CHANGE_LOG_ENTRIES], memory_order_acquire);
    /* Read again, since the writer may have reused the entry meanwhile. */
    uint64_t count = atomic_load_explicit(&log->count, memory_order_acquire);
    bool overrun = count - *position >= CHANGE_LOG_ENTRIES;
    *position = overrun ? count : *position + 1;
    return overrun ? CHANGE_LOG_OVERRUN : CHANGE_LOG_ENTRY;
}
