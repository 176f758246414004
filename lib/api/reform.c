/* The public calls that change a job's members. */
#include "base/error.h"
#include "session/communicator.h"
#include "session/generation.h"

static vb_status check_world(const vb_comm *comm)
{
    TRY(group_check(comm));
    TRY(work_may_block());
    return comm == comm->session->world
               ? VB_OK
               : FAIL(VB_ERR_INVALID, "it takes the handle that vb_init gave, and no subgroup");
}

static vb_status change_members(struct session *session, bool after_failure, bool leaving)
{
    generation_wind_up(session);
    TRY(membership_reform(&session->membership, after_failure, leaving));
    return generation_enter(session);
}

static vb_status reform(struct session *session)
{
    bool done_already = session->reformed_early && session_sound(session);
    session->reformed_early = false;
    if (done_already)
        return VB_OK;
    if (session->membership.detector.own->fate == FATE_LEFT)
        return FAIL(VB_ERR_INVALID, "this rank has left the job");
    error_set("%s called vb_reform", roster_name(&session->roster, session->roster.rank).text);
    control_report(&session->control, VB_ERR_ABORTED);
    return change_members(session, true, false);
}

vb_status vb_reform(vb_comm *comm)
{
    TRY(WITHIN(check_world(comm), "vb_reform"));
    lock_acquire(&comm->session->lock);
    vb_status status = reform(comm->session);
    lock_release(&comm->session->lock);
    return WITHIN(status, "vb_reform");
}

/* Whether any rank leaves, or knows of one that waits. */
static vb_status agree_on_change(vb_comm *comm, bool leaving, bool *changes)
{
    struct session *session = comm->session;
    lock_acquire(&session->lock);
    session->reformed_early = false;
    *changes = leaving || membership_next_joiner(&session->membership);
    lock_release(&session->lock);
    vb_opts opts = VB_OPTS_INIT;
    opts.name = "vb_admit";
    return vb_allreduce(comm, changes, changes, 1, VB_BOOL, VB_BOR, &opts, NULL);
}

/* All ranks leave the generation first, as they do to finalize, so that none takes the closing of
 * the links for a failure. */
static vb_status change_as_agreed(struct session *session, bool leaving)
{
    control_leave(&session->control);
    bool failed = generation_await(session, CONTROL_LEAVING) != VB_OK;
    return change_members(session, failed, leaving);
}

/* A failure may have ended the call on some ranks, which are then in vb_reform. For all to go on
 * from the same place, those that got through report it too. */
static vb_status count_newcomers(struct session *session, int *joined)
{
    const struct roster *roster = &session->roster;
    session->reformed_early = roster->generation->after_failure;
    if (session->reformed_early)
        return FAIL(VB_ERR_PEER, "a rank failed while the members changed; call vb_reform");
    for (int rank = 0; rank < roster->size; rank++)
        *joined += roster->members[rank]->previous_rank == VB_NEWCOMER;
    return VB_OK;
}

static vb_status admit(vb_comm *comm, int *joined)
{
    bool changes;
    TRY(check_world(comm));
    TRY(agree_on_change(comm, false, &changes));
    if (!changes)
        return VB_OK;
    lock_acquire(&comm->session->lock);
    vb_status status = change_as_agreed(comm->session, false);
    if (status == VB_OK)
        status = count_newcomers(comm->session, joined);
    lock_release(&comm->session->lock);
    return status;
}

vb_status vb_admit(vb_comm *comm, int *joined)
{
    int count = 0;
    TRY(WITHIN(admit(comm, &count), "vb_admit"));
    if (joined)
        *joined = count;
    return VB_OK;
}

static vb_status leave(vb_comm *comm)
{
    bool changes;
    TRY(check_world(comm));
    TRY(agree_on_change(comm, true, &changes));
    struct session *session = comm->session;
    lock_acquire(&session->lock);
    vb_status status = change_as_agreed(session, true);
    if (status == VB_ERR_EVICTED) {
        membership_end(&session->membership, FATE_LEFT);
        text_copy(session->control.cause, sizeof session->control.cause,
                  "this rank has left the job");
    }
    lock_release(&session->lock);
    return status == VB_ERR_EVICTED ? VB_OK : status;
}

vb_status vb_leave(vb_comm *comm)
{
    return WITHIN(leave(comm), "vb_leave");
}
