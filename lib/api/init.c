/* The public calls that begin and end a rank's part in a job. */
#include "session/session.h"

const char *vb_version(void)
{
    return VB_VERSION;
}

vb_status vb_init(const vb_config *config, vb_comm **comm)
{
    if (!comm)
        return FAIL(VB_ERR_INVALID, "vb_init: comm is NULL");
    return WITHIN(session_open(config, comm), "vb_init");
}

vb_status vb_finalize(vb_comm *comm)
{
    TRY(WITHIN(handle_check(comm), "vb_finalize"));
    TRY(WITHIN(work_may_block(), "vb_finalize"));
    lock_acquire(&comm->engine->lock);
    if (comm->communicator)
        engine_wait_for_group(comm->engine, &comm->communicator->group);
    return WITHIN(session_finalize_handle(comm), "vb_finalize");
}

vb_status vb_abort(vb_comm *comm, const char *reason)
{
    TRY(WITHIN(handle_check(comm), "vb_abort"));
    struct engine *engine = comm->engine;
    lock_acquire(&engine->lock);
    if (!comm->communicator) { /* its generation has ended already */
        lock_release(&engine->lock);
        return VB_OK;
    }
    error_set("%s called vb_abort%s%s", roster_name(engine->roster, engine->roster->rank).text,
              reason ? ": " : "", reason ? reason : "");
    engine->cause_reported = true;
    control_plane_abort(&comm->session->control_plane);
    return VB_OK;
}
