#include "mem/pool.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/heap.h"
#include "base/log.h"
#include "base/text.h"
#include "gpu/gpu.h"
#include "mem/pool_internal.h"

/* Scratch stays small: a chunk is always cut to size, and regions soon stop doubling. A GPU's
 * messages are larger, and its regions slower to make. */
#define SCRATCH_DOUBLING_END (8 * MIB)
#define GPU_SCRATCH_DOUBLING_END (32 * MIB)
/* Before a device that had no room for scratch is asked again. */
#define FULL_DEVICE_PAUSE SECOND

/* NOLINTBEGIN(bugprone-macro-parentheses): it declares `part` */
#define for_each_part(part, pool)                                                                  \
    for (vb_pool * part, *_Atomic *next = (pool)->parts;                                           \
         next < (pool)->parts + MEMORY_KIND_COUNT && (part = *next); next++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* A forked child touches nothing: the memory is its parent's too, and a lock may be held by a
 * thread that it does not have. */
static bool inherited(const vb_pool *pool)
{
    return unlikely(pool->fork_depth != fd_fork_depth);
}

static vb_status check_usable(const vb_pool *pool)
{
    if (unlikely(!pool))
        return FAIL(VB_ERR_INVALID, "the pool is NULL");
    if (inherited(pool))
        return FAIL(VB_ERR_INVALID, "the pool belongs to the parent: a forked child cannot use it");
    return VB_OK;
}

/* `host` is NULL for the host's own part. */
static vb_pool *create_part(const struct pool_options *options, vb_pool *host)
{
    vb_pool *part = heap_calloc(1, sizeof *part);
    if (!part)
        return NULL;
    part->options = *options;
    part->fork_depth = fd_fork_depth;
    part->tracker.memory = options->memory;
    part->host = host ?: part;
    struct arena_rules user_rules = {.split_cap = BFC_SPLIT_CAP,
                                     .doubling_end = SIZE_MAX,
                                     .retained_bytes = options->retained_bytes};
    struct arena_rules scratch_rules = {.split_cap = CHUNK_GRANULE,
                                        .doubling_end = options->gpu ? GPU_SCRATCH_DOUBLING_END
                                                                     : SCRATCH_DOUBLING_END,
                                        .keeps_regions = true};
    arena_init(&part->user, user_rules, &part->options, &part->host->spans, &part->tracker);
    arena_init(&part->scratch, scratch_rules, &part->options, &part->host->spans, NULL);
    return part;
}

vb_status pool_create(const struct pool_options *options, vb_pool **pool)
{
    fd_watch_forks();
    vb_pool *made = create_part(options, NULL);
    if (!made)
        return VB_ERR_NOMEM;
    made->references = 1;
    made->parts[MEMORY_HOST] = made;
    made->owner_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    made->owner_idle = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    spans_init(&made->spans);
    *pool = made;
    return VB_OK;
}

static void publish_part(vb_pool *part, struct pool_gauges *all)
{
    struct pool_gauges *gauges = all ? &all[part->options.memory] : NULL;
    pthread_mutex_lock(&part->user.lock);
    part->user.size_gauge = gauges ? &gauges->region_bytes : NULL;
    part->tracker.use_gauge = gauges ? &gauges->bytes_in_use : NULL;
    pthread_mutex_unlock(&part->user.lock);
    pthread_mutex_lock(&part->scratch.lock);
    part->scratch.size_gauge = gauges ? &gauges->scratch_bytes : NULL;
    pthread_mutex_unlock(&part->scratch.lock);
}

void pool_publish(vb_pool *pool, struct pool_gauges *gauges)
{
    pool->gauges = gauges;
    for_each_part (part, pool)
        publish_part(part, gauges);
}

vb_status pool_add_gpu(vb_pool *pool, struct gpu *gpu, size_t retained_bytes)
{
    struct pool_options options = pool->options;
    options.gpu = gpu;
    options.retained_bytes = retained_bytes;
    options.memory = MEMORY_PINNED;
    vb_pool *pinned = create_part(&options, pool);
    options.memory = MEMORY_DEVICE;
    vb_pool *device = pinned ? create_part(&options, pool) : NULL;
    if (!device) {
        free(pinned);
        return VB_ERR_NOMEM;
    }
    gpu_retain(gpu);
    publish_part(pinned, pool->gauges);
    publish_part(device, pool->gauges);
    pthread_mutex_lock(&pool->user.lock); /* against pool_set_step and pool_observe */
    device->tracker.step = pool->tracker.step;
    device->tracker.observer = pool->tracker.observer;
    device->tracker.observer_context = pool->tracker.observer_context;
    pool->parts[MEMORY_PINNED] = pinned;
    pool->parts[MEMORY_DEVICE] = device;
    pthread_mutex_unlock(&pool->user.lock);
    return VB_OK;
}

vb_pool *pool_part(vb_pool *pool, enum memory_kind kind)
{
    return pool->parts[kind];
}

enum memory_kind pool_memory(const vb_pool *part)
{
    return part->options.memory;
}

__attribute__((noinline)) static vb_pool *find_part(vb_pool *pool, const void *ptr)
{
    struct pool_span span;
    return spans_find(&pool->spans, ptr, 1, &span) ? pool->parts[span.memory] : pool;
}

static inline vb_pool *part_holding(vb_pool *pool, const void *ptr)
{
    return unlikely(pool->parts[MEMORY_DEVICE]) ? find_part(pool, ptr) : pool;
}

void pool_retain(vb_pool *pool)
{
    pool->references++;
}

void vb_pool_release(vb_pool *pool)
{
    if (!pool || inherited(pool) || --pool->references)
        return;
    pool_retire(pool);
    vb_pool *device = pool->parts[MEMORY_DEVICE];
    if (device && device->user.bfc.region_count)
        gpu_synchronize(device->options.gpu);
    for_each_part (part, pool) {
        arena_reset(&part->user);
        tracker_clear(&part->tracker);
    }
    if (device)
        gpu_release(device->options.gpu);
    spans_destroy(&pool->spans);
    free(device);
    free(pool->parts[MEMORY_PINNED]);
    free(pool);
}

void pool_set_limit(vb_pool *pool, size_t limit, size_t split_cap)
{
    arena_set_limit(&pool->user, limit, split_cap ? split_cap : BFC_SPLIT_CAP);
}

vb_status pool_preallocate(vb_pool *pool)
{
    return arena_fill(&pool->user);
}

vb_status pool_set_registrar(vb_pool *pool, const struct pool_registrar *registrar)
{
    TRY(check_usable(pool));
    return spans_set_registrar(&pool->spans, registrar);
}

void pool_retire(vb_pool *pool)
{
    if (inherited(pool))
        return;
    spans_drop_registrar(&pool->spans);
    for_each_part (part, pool)
        arena_reset(&part->scratch);
}

void pool_drop_scratch(vb_pool *pool)
{
    for_each_part (part, pool)
        (part == pool ? arena_reset : arena_free_all)(&part->scratch);
}

vb_status vb_pool_alloc_named(vb_pool *pool, size_t bytes, const char *name, void **ptr)
{
    TRY(check_usable(pool));
    if (!ptr)
        return FAIL(VB_ERR_INVALID, "the place for the allocated pointer is NULL");
    if (unlikely(pool->options.timestamps))
        owner_catch_up(pool);
    struct arena_request request = {bytes, name};
    if (bytes && unlikely(!arena_take(&pool->user, &request)))
        TRY(shortage_alloc(pool, &request));
    *ptr = (void *)request.address;
    return VB_OK;
}

vb_status vb_pool_alloc(vb_pool *pool, size_t bytes, void **ptr)
{
    return vb_pool_alloc_named(pool, bytes, NULL, ptr);
}

vb_status vb_pool_free(vb_pool *pool, void *ptr)
{
    TRY(check_usable(pool));
    if (!ptr)
        return VB_OK;
    pool = part_holding(pool, ptr);
    if (likely(!pool->options.timestamps))
        return arena_free(&pool->user, ptr, 0);
    struct pool_work work = owner_look_at_work(pool);
    return arena_free(&pool->user, ptr, work.ended < work.latest ? work.latest : 0);
}

static vb_status check_range(const void *ptr, size_t bytes)
{
    uintptr_t start = (uintptr_t)ptr, into_page = start % getpagesize();
    if (!ptr)
        return FAIL(VB_ERR_INVALID, "the pointer is NULL");
    if (!bytes)
        return FAIL(VB_ERR_INVALID, "the range is empty");
    /* With MS_ASYNC, msync only looks for gaps. */
    if (bytes > SIZE_MAX / 2 || start > UINTPTR_MAX - bytes ||
        msync((void *)(start - into_page), into_page + bytes, MS_ASYNC))
        return FAIL(VB_ERR_INVALID, "part of the range is not mapped");
    return VB_OK;
}

vb_status pool_register(vb_pool *pool, void *ptr, size_t bytes)
{
    TRY(check_usable(pool));
    vb_status status = check_range(ptr, bytes);
    struct pool_span range = {
        .base = ptr, .bytes = bytes, .fd = -1, .memory = MEMORY_HOST, .origin = SPAN_REGISTERED};
    if (status == VB_OK)
        status = spans_add(&pool->spans, range);
    if (status != VB_OK)
        return FAIL_WITHIN(status, "cannot register %zu bytes at %p", bytes, ptr);
    return VB_OK;
}

vb_status pool_register_device(vb_pool *pool, void *ptr, size_t bytes, uint64_t buffer_id)
{
    return spans_add(&pool->spans,
                     (struct pool_span){.base = ptr,
                                        .bytes = bytes,
                                        .gpu = pool->parts[MEMORY_DEVICE]->options.gpu,
                                        .buffer_id = buffer_id,
                                        .fd = -1,
                                        .memory = MEMORY_DEVICE,
                                        .origin = SPAN_REGISTERED});
}

bool pool_first_registered(vb_pool *pool, const void *ptr, size_t bytes, struct pool_span *range)
{
    return spans_first_range(&pool->spans, ptr, bytes, range);
}

vb_status pool_deregister(vb_pool *pool, void *ptr)
{
    TRY(check_usable(pool));
    return WITHIN(spans_remove_range(&pool->spans, ptr), "cannot deregister %p", ptr);
}

__attribute__((noinline)) static vb_status grow_scratch(vb_pool *pool, size_t bytes, void **ptr)
{
    struct arena_request request = {bytes};
    vb_status status = arena_alloc(&pool->scratch, &request);
    if (status != VB_OK) {
        shortage_explain(&pool->scratch, &request);
        return FAIL_WITHIN(status, "the library's scratch space");
    }
    *ptr = (void *)request.address;
    return VB_OK;
}

vb_status pool_scratch_alloc(vb_pool *pool, size_t bytes, void **ptr)
{
    TRY(check_usable(pool));
    void *taken = arena_take_plain(&pool->scratch, bytes);
    if (unlikely(!taken))
        return grow_scratch(pool, bytes, ptr);
    *ptr = taken;
    return VB_OK;
}

vb_status pool_scratch_alloc_of(vb_pool *pool, enum memory_kind wanted, size_t bytes,
                                struct memory_ref *scratch)
{
    scratch->kind = wanted;
    if (likely(wanted != MEMORY_DEVICE))
        return pool_scratch_alloc(pool->parts[wanted], bytes, &scratch->at);
    vb_pool *device = pool->parts[MEMORY_DEVICE];
    if ((scratch->at = arena_take_plain(&device->scratch, bytes)))
        return VB_OK;
    if (clock_now() >= device->full_until) {
        vb_status status = grow_scratch(device, bytes, &scratch->at);
        if (status != VB_ERR_NOMEM)
            return status;
        if (!atomic_exchange(&device->full_until, clock_now() + FULL_DEVICE_PAUSE))
            log_warn("using host memory as GPU scratch, which is slower: %s", vb_last_error());
    }
    scratch->kind = MEMORY_PINNED;
    return pool_scratch_alloc(pool->parts[MEMORY_PINNED], bytes, &scratch->at);
}

void pool_scratch_free(vb_pool *pool, void *ptr)
{
    if (ptr && !inherited(pool) &&
        arena_free_plain(&part_holding(pool, ptr)->scratch, ptr) != VB_OK)
        log_warn("the library's scratch space: %s", vb_last_error());
}

bool pool_find(vb_pool *pool, const void *ptr, size_t bytes, struct pool_span *span)
{
    return !inherited(pool) && spans_find(&pool->spans, ptr, bytes, span);
}

bool pool_has_region(vb_pool *pool, uint32_t id)
{
    return !inherited(pool) && spans_has_region(&pool->spans, id);
}

struct pool_usage pool_usage(vb_pool *pool)
{
    if (inherited(pool))
        return (struct pool_usage){0};
    struct pool_usage usage = {.scratch_bytes = arena_usage(&pool->scratch).region_bytes};
    pthread_mutex_lock(&pool->user.lock);
    usage.region_bytes = pool->user.bfc.region_bytes;
    usage.bytes_in_use = pool->tracker.bytes_in_use;
    usage.peak_bytes_in_use = pool->tracker.peak_bytes_in_use;
    usage.total_bytes = pool->tracker.total_bytes;
    usage.allocations = pool->tracker.allocations;
    pthread_mutex_unlock(&pool->user.lock);
    return usage;
}

void pool_set_step(vb_pool *pool, uint64_t step)
{
    pthread_mutex_lock(&pool->user.lock);
    pool->tracker.step = step;
    if (pool->parts[MEMORY_DEVICE])
        pool_set_step(pool->parts[MEMORY_DEVICE], step);
    pthread_mutex_unlock(&pool->user.lock);
}

bool pool_describe(vb_pool *pool, const void *ptr, struct pool_allocation *allocation)
{
    pool = part_holding(pool, ptr);
    pthread_mutex_lock(&pool->user.lock);
    const struct label *label = tracker_find(&pool->tracker, &pool->user.bfc, (uintptr_t)ptr);
    bool live = label && !label->freed_at_count;
    if (live) {
        allocation->base = (void *)label->address;
        allocation->id = label->action;
        allocation->requested_bytes = label->requested_bytes;
        allocation->allocated_bytes = label->bytes;
        text_copy(allocation->name, sizeof allocation->name, tracker_name(&pool->tracker, label));
    }
    pthread_mutex_unlock(&pool->user.lock);
    return live;
}

void pool_observe(vb_pool *pool, pool_observer *observer, void *context)
{
    pthread_mutex_lock(&pool->user.lock);
    pool->tracker.observer = observer;
    pool->tracker.observer_context = context;
    if (pool->parts[MEMORY_DEVICE])
        pool_observe(pool->parts[MEMORY_DEVICE], observer, context);
    pthread_mutex_unlock(&pool->user.lock);
}
