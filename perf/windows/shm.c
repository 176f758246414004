/* Windows on mapped memory. A rank writes only its own, so they can only be read. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "perf/windows/window.h"
#include "transport/shm/link.h"

struct shm_window {
    struct window window;
    struct shm_link *link;
    char *own;
    const void *theirs;
    size_t bytes;
};

static struct shm_window *as_window(struct window *window)
{
    return container_of(window, struct shm_window, window);
}

static vb_status shm_window_open(struct link *base, const struct window_spec *spec,
                                 struct window **opened, struct endpoint_info *own)
{
    struct shm_link *link = container_of(base, struct shm_link, link);
    struct pool_span span;
    struct location location;
    if (!pool_find_region(base->transport->context->pool, spec->base, spec->bytes, &span))
        return FAIL(VB_ERR_INVALID, "a window must lie in the pool");
    TRY(shm_export(link, &span, spec->base, &location));
    struct shm_window *window = heap_calloc(1, sizeof *window);
    if (!window)
        return VB_ERR_NOMEM;
    *window = (struct shm_window){{&shm_windows, spec->depth}, link, spec->base, NULL, spec->bytes};
    memcpy(own->bytes, &location, sizeof location);
    *opened = &window->window;
    return VB_OK;
}

static vb_status shm_window_connect(struct window *base, const struct endpoint_info *theirs)
{
    struct shm_window *window = as_window(base);
    struct location location;
    memcpy(&location, theirs->bytes, sizeof location);
    return shm_resolve(window->link, location, window->bytes, &window->theirs);
}

static void shm_window_start(struct window *base, const struct transfer *transfer)
{
    struct shm_window *window = as_window(base);
    memcpy(window->own + transfer->to, (const char *)window->theirs + transfer->from,
           transfer->bytes);
    base->finished++;
}

static vb_status shm_window_advance(struct window *base)
{
    if (shm_reads_are_void(as_window(base)->link))
        return FAIL(VB_ERR_PEER, "it gave its window up");
    return VB_OK;
}

static void shm_window_close(struct window *base)
{
    free(as_window(base));
}

const struct window_ops shm_windows = {
    .open = shm_window_open,
    .connect = shm_window_connect,
    .start = shm_window_start,
    .advance = shm_window_advance,
    .close = shm_window_close,
};
