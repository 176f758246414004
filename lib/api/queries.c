/* The public calls that tell about a group. */
#include <string.h>

#include "base/heap.h"
#include "session/communicator.h"
#include "session/routes.h"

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
    return comm ? (int64_t)comm->session->links.generation : -1;
}

/* `sized` is one of the structs that start with their size. */
static vb_status check_query(const vb_comm *comm, const size_t *sized, const char *function)
{
    TRY(WITHIN(group_check(comm), "%s", function));
    if (!sized || *sized <= sizeof *sized)
        return FAIL(VB_ERR_INVALID, "%s: pass a struct whose `size` is set to its sizeof",
                    function);
    return VB_OK;
}

static void describe_member(const Verbena__MemberInfo *info, const char *transport,
                            vb_member *member)
{
    vb_member known = {member->size, info->id,  info->host_name,
                       transport,    info->pid, info->previous_rank};
    memcpy(member, &known, MIN(member->size, sizeof known));
}

vb_status vb_get_member(const vb_comm *comm, int rank, vb_member *member)
{
    TRY(check_query(comm, (size_t *)member, "vb_get_member"));
    TRY(WITHIN(group_check_rank(comm, "", rank), "vb_get_member"));
    TRY(WITHIN(group_check_current(comm), "vb_get_member"));
    struct session *session = comm->session;
    int peer = comm->members[rank];
    lock_acquire(&session->lock);
    describe_member(session->roster.members[peer],
                    rank == comm->rank ? "self" : transport_names[routes_transport(session, peer)],
                    member);
    lock_release(&session->lock);
    return VB_OK;
}

int vb_lost_count(const vb_comm *comm)
{
    return comm ? (int)comm->session->roster.generation->n_lost : -1;
}

vb_status vb_get_lost(const vb_comm *comm, int index, vb_member *member)
{
    TRY(check_query(comm, (size_t *)member, "vb_get_lost"));
    if (index < 0 || index >= vb_lost_count(comm))
        return FAIL(VB_ERR_INVALID, "vb_get_lost: there is no index %d among the %d lost members",
                    index, vb_lost_count(comm));
    describe_member(comm->session->roster.generation->lost[index], "", member);
    return VB_OK;
}

int vb_restarts(const vb_comm *comm)
{
    return comm ? (int)comm->session->roster.generation->restarts : -1;
}

vb_status vb_get_counters(vb_comm *comm, vb_counters *counters)
{
    TRY(check_query(comm, (size_t *)counters, "vb_get_counters"));
    struct session *session = comm->session;
    lock_acquire(&session->lock);
    vb_counters known = session->counters;
    lock_release(&session->lock);

    struct pool_usage usage = pool_usage(session->pool);
    known.size = counters->size;
    known.registrations = session->context.registrations;
    known.heap_allocations = heap_allocation_count();
    known.pool_bytes = usage.region_bytes;
    known.pool_bytes_in_use = usage.bytes_in_use;
    known.scratch_bytes = usage.scratch_bytes;
    memcpy(counters, &known, MIN(counters->size, sizeof known));
    return VB_OK;
}
