/* Which region or registered range holds an address, and its registration. Thread-safe. */
#pragma once

#include <pthread.h>

#include "mem/pool_span.h"

struct span_table {
    struct pool_span *items; /* by address */
    size_t count, capacity;
};

struct spans {
    /* Shared by all who add or remove a span, while they call the registrar; exclusive to change
     * the registrar. So its exclusive holder may read the tables without `lock`. */
    pthread_rwlock_t registrar_lock;
    struct pool_registrar registrar;

    pthread_mutex_t lock; /* on the rest; never held across the registrar or the kernel's paging */
    struct span_table regions, ranges;
    uint32_t last_id;
};

void spans_init(struct spans *spans);
/* Once the registrar is dropped and the regions are closed. */
void spans_destroy(struct spans *spans);

vb_status spans_set_registrar(struct spans *spans, const struct pool_registrar *registrar);
/* Detaches everything, and forgets the ranges. */
void spans_drop_registrar(struct spans *spans);

/* Attaches a region or a range, and lists it. On success it owns the region. */
vb_status spans_add(struct spans *spans, struct pool_span span);
/* With `discard`, the pages go even where peers map them. */
void spans_close_region(struct spans *spans, const void *base, bool discard);
vb_status spans_remove_range(struct spans *spans, const void *base);

bool spans_find(struct spans *spans, const void *ptr, size_t bytes, struct pool_span *span);
bool spans_has_region(struct spans *spans, uint32_t id);
