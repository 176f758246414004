/* Ties the pool to its session, and has the public calls that reach it through a group. */
#include "session/memory.h"

#include <stdlib.h>

#include "base/heap.h"
#include "base/log.h"
#include "engine/work.h"
#include "mem/host.h"
#include "session/communicator.h"
#include "stats/dump.h"

struct owner {
    struct pool_owner base;
    struct session *session;
    struct dump_folder folder;
    bool preallocated;
};

static struct owner *as_owner(struct pool_owner *base)
{
    return container_of(base, struct owner, base);
}

/* Work counts as unfinished until its callback has returned. */
static bool has_callbacks(struct session *session)
{
    size_t unfinished = 0;
    list_for_each (comm, &session->groups, vb_comm, node)
        unfinished += comm->unfinished;
    list_for_each (work, &session->engine.pending, vb_work, pending_node)
        unfinished -= !work->callback;
    return unfinished != 0;
}

static struct pool_work look_at_work(struct pool_owner *base, bool for_callbacks)
{
    struct session *session = as_owner(base)->session;
    lock_acquire(&session->lock);
    const struct engine *engine = &session->engine;
    struct pool_work work = {engine->serials, engine->serials,
                             for_callbacks && has_callbacks(session)};
    if (!list_empty(&engine->pending))
        work.ended = container_of(engine->pending.next, vb_work, pending_node)->serial - 1;
    lock_release(&session->lock);
    return work;
}

static void on_exhausted(struct pool_owner *base)
{
    dump_on_exhaustion(&as_owner(base)->folder, as_owner(base)->session->pool);
}

static void set_limit(struct session *session, size_t limit, size_t share)
{
    double fraction = session->settings.pool_fragmentation_fraction;
    size_t split_cap = (size_t)(fraction * (double)(limit ? limit : share));
    pool_set_limit(session->pool, limit, fraction > 0 ? MAX(split_cap, 1) : 0);
}

static bool preallocates(const struct settings *settings)
{
    return settings->pool_preallocate && (settings->pool_limit || settings->pool_fraction > 0);
}

vb_status memory_preallocate(struct session *session)
{
    struct owner *owner = as_owner(pool_owner(session->pool));
    if (!preallocates(&session->settings) || owner->preallocated)
        return VB_OK;
    owner->preallocated = true;
    lock_release(&session->lock);
    vb_status status = pool_preallocate(session->pool);
    lock_acquire(&session->lock);
    return WITHIN(status, "VERBENA_POOL_PREALLOCATE");
}

vb_status memory_open(struct session *session)
{
    const struct settings *settings = &session->settings;
    if (settings->pool_preallocate && !preallocates(settings))
        log_warn("VERBENA_POOL_PREALLOCATE needs VERBENA_POOL_LIMIT or VERBENA_POOL_FRACTION; "
                 "the pool grows on demand");
    struct pool_options options = {.numa_node = session->numa_node,
                                   .huge_pages = settings->huge_pages,
                                   .retained_bytes =
                                       preallocates(settings) ? 0 : settings->pool_retained_bytes,
                                   .timestamps = settings->pool_timestamps,
                                   .lists_holders = settings->report_allocations,
                                   .wait_ms = settings->pool_wait_ms,
                                   .may_block = work_may_block};
    TRY(pool_create(&options, &session->pool));

    struct owner *owner = heap_calloc(1, sizeof *owner);
    if (!owner)
        return VB_ERR_NOMEM;
    *owner = (struct owner){{look_at_work, on_exhausted},
                            session,
                            {.path = settings->memory_dump, .member_id = &session->member_id}};
    pool_set_owner(session->pool, &owner->base);
    if (!settings->pool_limit)
        return VB_OK;
    set_limit(session, settings->pool_limit, 0);
    /* Where the limit is known, a running job does not wait while a newcomer's pool is made. */
    return memory_preallocate(session);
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

void memory_settle(struct session *session)
{
    const struct settings *settings = &session->settings;
    /* A preallocated pool keeps its first limit: to populate more would stall a running job. */
    if (settings->pool_limit || as_owner(pool_owner(session->pool))->preallocated)
        return;
    size_t share = share_of_memory(&session->roster), limit = 0;
    if (settings->pool_fraction > 0)
        limit = MAX((size_t)(settings->pool_fraction * (double)share), 1);
    set_limit(session, limit, share);
}

void memory_close(struct session *session)
{
    if (!session->pool)
        return;
    /* A thread that holds the pool may be inside look_at_work, and waiting for the lock. */
    lock_release(&session->lock);
    struct pool_owner *base = pool_set_owner(session->pool, NULL);
    if (base) {
        dump_at_finalize(&as_owner(base)->folder, session->pool);
        free(as_owner(base));
    }
    lock_acquire(&session->lock);
    pool_retire(session->pool);
}

vb_status vb_alloc(vb_comm *comm, size_t bytes, void **ptr)
{
    TRY(WITHIN(group_check(comm), "vb_alloc"));
    return WITHIN(vb_pool_alloc(comm->session->pool, bytes, ptr), "vb_alloc");
}

vb_status vb_alloc_named(vb_comm *comm, size_t bytes, const char *name, void **ptr)
{
    TRY(WITHIN(group_check(comm), "vb_alloc_named"));
    return WITHIN(vb_pool_alloc_named(comm->session->pool, bytes, name, ptr), "vb_alloc_named");
}

vb_status vb_free(vb_comm *comm, void *ptr)
{
    TRY(WITHIN(group_check(comm), "vb_free"));
    return WITHIN(vb_pool_free(comm->session->pool, ptr), "vb_free");
}

vb_status vb_register(vb_comm *comm, void *ptr, size_t bytes)
{
    TRY(WITHIN(group_check(comm), "vb_register"));
    return WITHIN(pool_register(comm->session->pool, ptr, bytes), "vb_register");
}

vb_status vb_deregister(vb_comm *comm, void *ptr)
{
    TRY(WITHIN(group_check(comm), "vb_deregister"));
    return WITHIN(pool_deregister(comm->session->pool, ptr), "vb_deregister");
}

vb_status vb_get_memory_dump(vb_comm *comm, void **data, size_t *bytes)
{
    TRY(WITHIN(group_check(comm), "vb_get_memory_dump"));
    if (!data || !bytes)
        return FAIL(VB_ERR_INVALID, "vb_get_memory_dump: %s is NULL", data ? "bytes" : "data");
    return WITHIN(dump_encode(comm->session->pool, data, bytes), "vb_get_memory_dump");
}

vb_status vb_dump_memory(vb_comm *comm, const char *path)
{
    TRY(WITHIN(group_check(comm), "vb_dump_memory"));
    vb_pool *pool = comm->session->pool;
    if (path)
        return WITHIN(dump_write(pool, path), "vb_dump_memory");
    return WITHIN(dump_on_request(&as_owner(pool_owner(pool))->folder, pool), "vb_dump_memory");
}

vb_status vb_pool_acquire(vb_comm *comm, vb_pool **pool)
{
    TRY(WITHIN(group_check(comm), "vb_pool_acquire"));
    if (!pool)
        return FAIL(VB_ERR_INVALID, "vb_pool_acquire: pool is NULL");
    pool_retain(comm->session->pool);
    *pool = comm->session->pool;
    return VB_OK;
}
