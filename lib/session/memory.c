#include "session/memory.h"

#include "base/log.h"
#include "engine/work.h"
#include "gpu/gpu.h"
#include "mem/host.h"

static struct session_memory *as_memory(struct pool_owner *owner)
{
    return container_of(owner, struct session_memory, owner);
}

static struct pool_work look_at_work(struct pool_owner *owner)
{
    struct engine *engine = as_memory(owner)->engine;
    lock_acquire(&engine->lock);
    struct pool_work work = {engine->serials, engine->serials, engine->callbacks_due != 0};
    if (!list_empty(&engine->pending))
        work.ended = container_of(engine->pending.next, vb_work, pending_node)->serial - 1;
    lock_release(&engine->lock);
    return work;
}

static void on_exhausted(struct pool_owner *owner, vb_pool *part)
{
    dump_on_exhaustion(&as_memory(owner)->dumps, part);
}

static void set_limit(vb_pool *pool, const struct settings *settings, size_t limit, size_t share)
{
    double fraction = settings->pool_fragmentation_fraction;
    size_t split_cap = (size_t)(fraction * (double)(limit ? limit : share));
    pool_set_limit(pool, limit, fraction > 0 ? MAX(split_cap, 1) : 0);
}

/* 0 for no limit. */
static size_t fraction_of(const struct settings *settings, size_t share)
{
    double fraction = settings->pool_fraction;
    return fraction > 0 ? MAX((size_t)(fraction * (double)share), 1) : 0;
}

static bool preallocates(const struct settings *settings)
{
    return settings->pool_preallocate && (settings->pool_limit || settings->pool_fraction > 0);
}

vb_status memory_preallocate(struct session_memory *memory)
{
    if (!preallocates(memory->engine->settings) || memory->preallocated)
        return VB_OK;
    memory->preallocated = true;
    return WITHIN(pool_preallocate(memory->engine->pool), "VERBENA_POOL_PREALLOCATE");
}

vb_status memory_open(struct session_memory *memory, struct engine *engine, int numa_node)
{
    const struct settings *settings = engine->settings;
    if (settings->pool_preallocate && !preallocates(settings))
        log_warn("VERBENA_POOL_PREALLOCATE needs VERBENA_POOL_LIMIT or VERBENA_POOL_FRACTION; "
                 "the pool grows on demand");
    struct pool_options options = {.numa_node = numa_node,
                                   .huge_pages = settings->huge_pages,
                                   .retained_bytes =
                                       preallocates(settings) ? 0 : settings->pool_retained_bytes,
                                   .timestamps = settings->pool_timestamps,
                                   .lists_holders = settings->report_allocations,
                                   .wait_ms = settings->pool_wait_ms,
                                   .may_block = work_may_block};
    TRY(pool_create(&options, &engine->pool));
    struct metrics_page *page = engine->meter.page;
    *memory = (struct session_memory){{look_at_work, on_exhausted},
                                      engine,
                                      numa_node,
                                      {.path = settings->memory_dump, .member = &page->member}};
    pool_publish(engine->pool, page->pools);
    pool_set_owner(engine->pool, &memory->owner);
    if (!settings->pool_limit)
        return VB_OK;
    set_limit(engine->pool, settings, settings->pool_limit, 0);
    /* Where the limit is known, a running job does not wait while a joiner's pool is made. */
    return memory_preallocate(memory);
}

/* Ranks on one kernel share the host's memory. Those that see each other's Unix sockets are taken
 * to be in one container, and to share its cgroup's. */
static size_t share_of_memory(const struct roster *roster)
{
    const Verbena__MemberInfo *own = roster->members[roster->rank];
    size_t on_machine = 0, in_container = 0;
    for (int rank = 0; rank < roster->size; rank++) {
        on_machine += roster->members[rank]->machine == own->machine;
        in_container += roster->members[rank]->host == own->host;
    }
    struct host_memory memory = host_memory_read(NULL);
    /* An unknown total is SIZE_MAX, which does not survive the trip through a double. */
    return MIN(MIN(memory.physical / MAX(on_machine, 1), memory.total / MAX(in_container, 1)),
               SIZE_MAX / 2);
}

void memory_set_limit(struct session_memory *memory)
{
    const struct settings *settings = memory->engine->settings;
    /* A preallocated pool keeps its first limit: to populate more would stall a running job. */
    if (settings->pool_limit || memory->preallocated)
        return;
    size_t share = share_of_memory(memory->engine->roster);
    set_limit(memory->engine->pool, settings, fraction_of(settings, share), share);
}

/* As in TensorFlow, the fraction is of the whole device, however many processes share it. */
vb_status memory_add_gpu(struct engine *engine, struct gpu *gpu)
{
    const struct settings *settings = engine->settings;
    size_t whole = gpu_info(gpu)->memory_bytes;
    TRY(pool_add_gpu(engine->pool, gpu, settings->pool_retained_bytes));
    set_limit(pool_part(engine->pool, MEMORY_DEVICE), settings,
              (size_t)settings->device_pool_limit ?: fraction_of(settings, whole), whole);
    return VB_OK;
}

void memory_close(struct session_memory *memory)
{
    if (!memory->engine)
        return;
    vb_pool *pool = memory->engine->pool;
    pool_set_owner(pool, NULL);
    pool_publish(pool, NULL);
    dump_at_finalize(&memory->dumps, pool);
    pool_retire(pool);
}
