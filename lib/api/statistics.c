/* The public calls on steps, and on the names that statistics show. */
#include "base/printable.h"
#include "session/rail_metrics.h"
#include "session/session.h"

/* The number is NULL at a step's end. */
static vb_status mark_step(vb_comm *comm, const uint64_t *number)
{
    TRY(handle_check(comm));
    struct engine *engine = comm->engine;
    struct recorder *recorder = engine->recording.recorder;
    lock_acquire(&engine->lock);
    if (recorder->threads)
        recording_catch_up(&engine->recording);
    if (!number && recorder->active)
        rail_metrics_update(&comm->session->routes);
    /* The NIC's counters are read as the beginning is encoded. */
    bool drains = number ? recorder_takes(recorder, THREAD_COUNTERS) : recorder->active;
    vb_status status = number ? recorder_begin_step(recorder, *number, engine->counters)
                              : recorder_end_step(recorder, engine->counters);
    engine->meter.page->steps += !number && status == VB_OK;
    lock_release(&engine->lock);
    TRY(status);

    pool_set_step(engine->pool, number ? *number : 0);
    if (drains)
        recorder_drain(recorder);
    return VB_OK;
}

vb_status vb_step_begin(vb_comm *comm, uint64_t step)
{
    return WITHIN(mark_step(comm, &step), "vb_step_begin");
}

vb_status vb_step_end(vb_comm *comm)
{
    return WITHIN(mark_step(comm, NULL), "vb_step_end");
}

vb_status vb_set_group_name(vb_comm *comm, const char *name)
{
    TRY(WITHIN(handle_check(comm), "vb_set_group_name"));
    char printable[GROUP_NAME_MAX];
    printable_copy(printable, sizeof printable, name ?: "");
    lock_acquire(&comm->engine->lock);
    text_copy(comm->name, sizeof comm->name, printable);
    if (comm->communicator)
        text_copy(comm->communicator->group.name, GROUP_NAME_MAX, printable);
    lock_release(&comm->engine->lock);
    return VB_OK;
}

static vb_status get_step(vb_comm *comm, vb_stats_message message, void **data, size_t *bytes)
{
    TRY(handle_check(comm));
    if (message != VB_STATS_STEP_STATS && message != VB_STATS_RUN_METADATA)
        return FAIL(VB_ERR_INVALID,
                    "message %d is neither VB_STATS_STEP_STATS nor VB_STATS_RUN_METADATA", message);
    if (!data || !bytes)
        return FAIL(VB_ERR_INVALID, "%s is NULL", data ? "bytes" : "data");
    return recorder_last_step(comm->engine->recording.recorder, message, data, bytes);
}

vb_status vb_get_step_stats(vb_comm *comm, vb_stats_message message, void **data, size_t *bytes)
{
    return WITHIN(get_step(comm, message, data, bytes), "vb_get_step_stats");
}
