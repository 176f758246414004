/* The public calls that make subgroups. */
#include <stdlib.h>

#include "base/heap.h"
#include "session/communicator.h"

/* The members are ranks of `parent`, and are overwritten. */
static vb_status make_subgroup(vb_comm *parent, uint64_t id, int *members, int size,
                               vb_comm **subgroup)
{
    struct session *session = parent->session;
    vb_comm *made = NULL;
    lock_acquire(&session->lock);
    vb_status status = group_check_current(parent);
    for (int i = 0; status == VB_OK && i < size; i++)
        members[i] = parent->members[members[i]];
    list_for_each (other, &session->groups, vb_comm, node)
        if (status == VB_OK && other->id == id)
            status = FAIL(VB_ERR_INVALID, "these ranks have a subgroup with this tag already");
    if (status == VB_OK)
        status = group_create(session, &made);
    if (status == VB_OK)
        status = group_fill(made, id, members, size);
    if (status == VB_OK) {
        *subgroup = made;
    } else if (made) {
        group_destroy(made);
        session->handles--;
    }
    lock_release(&session->lock);
    return status;
}

/* ---- By list ---- */

static vb_status check_ranks(const vb_comm *comm, const int *ranks, int count, bool *listed)
{
    for (int i = 0; i < count; i++) {
        TRY(group_check_rank(comm, "", ranks[i]));
        if (listed[ranks[i]])
            return FAIL(VB_ERR_INVALID, "rank %d is listed twice", ranks[i]);
        listed[ranks[i]] = true;
    }
    return listed[comm->rank] ? VB_OK
                              : FAIL(VB_ERR_INVALID, "this rank, %d, is not listed", comm->rank);
}

vb_status vb_subgroup(vb_comm *comm, const int *ranks, int count, uint64_t tag, vb_comm **subgroup)
{
    TRY(WITHIN(group_check(comm), "vb_subgroup"));
    if (!ranks || !subgroup)
        return FAIL(VB_ERR_INVALID, "vb_subgroup: %s is NULL", ranks ? "subgroup" : "ranks");
    bool *listed = heap_calloc(comm->size, sizeof *listed);
    int *members = heap_calloc(comm->size, sizeof *members);
    vb_status status = listed && members ? check_ranks(comm, ranks, count, listed) : VB_ERR_NOMEM;
    if (status == VB_OK) {
        uint64_t id = hash_mix(hash_mix(comm->id, UINT64_MAX), tag);
        for (int i = 0; i < count; i++)
            id = hash_mix(id, members[i] = ranks[i]);
        status = make_subgroup(comm, id, members, count, subgroup);
    }
    free(members);
    free(listed);
    return WITHIN(status, "vb_subgroup");
}

/* ---- By colour ---- */

struct applicant {
    int color, key, rank;
};

static int compare_applicants(const void *one, const void *other)
{
    const struct applicant *a = one, *b = other;
    return COMPARE(a->key, b->key) ?: a->rank - b->rank;
}

static vb_status gather_applicants(vb_comm *comm, struct applicant own, struct applicant *all)
{
    struct operation operation = {
        .call = {.kind = COLLECTIVE_ALLGATHER,
                 .form = CALL_SPLIT,
                 .dtype = VB_U8,
                 .count = sizeof own},
        .in = {.base = (char *)&own, .blocks = 1},
        .out = {.base = (char *)all, .blocks = comm->size},
        .element_size = 1,
    };
    TRY(operation_check(comm, &operation, NULL));
    return work_submit(comm, &operation, NULL);
}

static vb_status split(vb_comm *comm, int color, int key, struct applicant *all, int *members,
                       vb_comm **subgroup)
{
    TRY(gather_applicants(comm, (struct applicant){color, key, comm->rank}, all));
    uint64_t id = hash_mix(hash_mix(~comm->id, ++comm->splits), color);
    if (color == VB_NO_COLOR) {
        *subgroup = NULL;
        return VB_OK;
    }
    int size = 0;
    qsort(all, comm->size, sizeof *all, compare_applicants);
    for (int i = 0; i < comm->size; i++)
        if (all[i].color == color)
            members[size++] = all[i].rank;
    return WITHIN(make_subgroup(comm, id, members, size, subgroup), "vb_split");
}

vb_status vb_split(vb_comm *comm, int color, int key, vb_comm **subgroup)
{
    TRY(WITHIN(group_check(comm), "vb_split"));
    if (!subgroup)
        return FAIL(VB_ERR_INVALID, "vb_split: subgroup is NULL");
    if (color < VB_NO_COLOR)
        return FAIL(VB_ERR_INVALID, "vb_split: colour %d is negative, and not VB_NO_COLOR", color);
    struct applicant *all = heap_calloc(comm->size, sizeof *all);
    int *members = heap_calloc(comm->size, sizeof *members);
    vb_status status = all && members ? split(comm, color, key, all, members, subgroup)
                                      : FAIL_WITHIN(VB_ERR_NOMEM, "vb_split");
    free(members);
    free(all);
    return status;
}
