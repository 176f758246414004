/* The public calls that tell about a group. */
#include <string.h>

#include "base/heap.h"
#include "session/session.h"

int vb_rank(const vb_comm *comm)
{
    return comm ? comm->rank : -1;
}

int vb_size(const vb_comm *comm)
{
    return comm ? comm->size : -1;
}

int vb_local_rank(const vb_comm *comm)
{
    return comm ? comm->local_rank : -1;
}

int vb_local_size(const vb_comm *comm)
{
    return comm ? comm->local_size : -1;
}

int64_t vb_generation(const vb_comm *comm)
{
    return comm ? comm->session->generation : -1;
}

vb_status vb_get_setting(const vb_comm *comm, const char *name, char *value, size_t capacity)
{
    TRY(WITHIN(handle_check(comm), "vb_get_setting"));
    return WITHIN(settings_spell(&comm->session->settings, name, value, capacity),
                  "vb_get_setting");
}

/* `sized` is one of the structs that start with their size. */
static vb_status check_query(const vb_comm *comm, const size_t *sized, const char *function)
{
    TRY(WITHIN(handle_check(comm), "%s", function));
    if (!sized || *sized <= sizeof *sized)
        return FAIL(VB_ERR_INVALID, "%s: pass a struct whose `size` is set to its sizeof",
                    function);
    return VB_OK;
}

/* The roster's own string could be freed at any time, by a vb_reform on another thread. */
static vb_status describe_member(struct session *session, const Verbena__MemberInfo *info,
                                 const char *transport, vb_member *member)
{
    const char *host = session_keep_host_name(session, info->host_name);
    if (!host)
        return VB_ERR_NOMEM;
    vb_member known = {member->size, info->id, host, transport, info->pid, info->previous_rank};
    memcpy(member, &known, MIN(member->size, sizeof known));
    return VB_OK;
}

static vb_status get_member(const vb_comm *comm, int rank, vb_member *member)
{
    struct session *session = comm->session;
    TRY(handle_check_rank(comm, "", rank));
    TRY(handle_check_current(comm));
    int peer = comm->communicator->group.members[rank];
    const char *transport =
        rank == comm->rank ? "self" : transport_names[routes_transport(&session->routes, peer)];
    return describe_member(session, session->roster.members[peer], transport, member);
}

vb_status vb_get_member(const vb_comm *comm, int rank, vb_member *member)
{
    TRY(check_query(comm, (size_t *)member, "vb_get_member"));
    lock_acquire(&comm->engine->lock);
    vb_status status = get_member(comm, rank, member);
    lock_release(&comm->engine->lock);
    return WITHIN(status, "vb_get_member");
}

int vb_lost_count(const vb_comm *comm)
{
    return comm ? comm->session->lost_count : -1;
}

static vb_status get_lost(struct session *session, int index, vb_member *member)
{
    if (index < 0 || index >= session->lost_count)
        return FAIL(VB_ERR_INVALID, "there is no index %d among the %d lost members", index,
                    (int)session->lost_count);
    return describe_member(session, session->roster.generation->lost[index], "", member);
}

vb_status vb_get_lost(const vb_comm *comm, int index, vb_member *member)
{
    TRY(check_query(comm, (size_t *)member, "vb_get_lost"));
    lock_acquire(&comm->engine->lock);
    vb_status status = get_lost(comm->session, index, member);
    lock_release(&comm->engine->lock);
    return WITHIN(status, "vb_get_lost");
}

int vb_restarts(const vb_comm *comm)
{
    return comm ? comm->session->restarts : -1;
}

vb_status vb_get_counters(vb_comm *comm, vb_counters *counters)
{
    TRY(check_query(comm, (size_t *)counters, "vb_get_counters"));
    struct engine *engine = comm->engine;
    lock_acquire(&engine->lock);
    vb_counters known = *engine->counters;
    lock_release(&engine->lock);

    struct pool_usage usage = pool_usage(engine->pool);
    known.size = counters->size;
    known.registrations = comm->session->routes.context.registrations;
    known.heap_allocations = heap_allocation_count();
    known.pool_bytes = usage.region_bytes;
    known.pool_bytes_in_use = usage.bytes_in_use;
    known.scratch_bytes = usage.scratch_bytes;
    vb_pool *device = pool_part(engine->pool, MEMORY_DEVICE);
    if (device) {
        usage = pool_usage(device);
        known.device_pool_bytes = usage.region_bytes;
        known.device_pool_bytes_in_use = usage.bytes_in_use;
        known.device_scratch_bytes = usage.scratch_bytes;
        known.scratch_bytes += pool_usage(pool_part(engine->pool, MEMORY_PINNED)).scratch_bytes;
    }
    memcpy(counters, &known, MIN(counters->size, sizeof known));
    return VB_OK;
}

int vb_rail_count(const vb_comm *comm)
{
    if (!comm)
        return -1;
    int count = 0;
    lock_acquire(&comm->engine->lock);
    while (routes_describe_rail(&comm->session->routes, count, &(vb_rail){0}))
        count++;
    lock_release(&comm->engine->lock);
    return count;
}

vb_status vb_get_rail(vb_comm *comm, int index, vb_rail *rail)
{
    TRY(check_query(comm, (size_t *)rail, "vb_get_rail"));
    vb_rail known;
    lock_acquire(&comm->engine->lock);
    bool exists = routes_describe_rail(&comm->session->routes, index, &known);
    lock_release(&comm->engine->lock);
    if (!exists)
        return FAIL(VB_ERR_INVALID, "vb_get_rail: there is no index %d among this rank's %d rails",
                    index, vb_rail_count(comm));
    known.size = rail->size;
    memcpy(rail, &known, MIN(rail->size, sizeof known));
    return VB_OK;
}
