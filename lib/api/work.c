/* The public calls on Work. */
#include "engine/work.h"

#include "base/fd.h"

static vb_status check_and_lock(vb_work *work, const char *function)
{
    if (!work)
        return FAIL(VB_ERR_INVALID, "%s: the Work is NULL", function);
    if (work->engine->fork_depth != fd_fork_depth)
        return FAIL(VB_ERR_INVALID, "%s: the Work belongs to the process that forked this one",
                    function);
    lock_acquire(&work->engine->lock);
    return VB_OK;
}

static vb_status await(vb_work *work, int64_t until)
{
    if (work->unfinished) {
        TRY(work_may_block());
        engine_wait(work->engine,
                    &(struct wait_context){&work->unfinished, until, until == NEVER ? work : NULL});
    }
    return work->unfinished ? VB_PENDING : work_result(work);
}

vb_status vb_wait(vb_work *work)
{
    TRY(check_and_lock(work, "vb_wait"));
    vb_status status = await(work, NEVER);
    if (work->unfinished)
        lock_release(&work->engine->lock);
    else
        work_release(work);
    return status;
}

vb_status vb_wait_for(vb_work *work, int64_t timeout_ms)
{
    if (timeout_ms <= 0)
        return vb_test(work);
    TRY(check_and_lock(work, "vb_wait_for"));
    vb_status status = await(work, clock_after_ms(timeout_ms));
    lock_release(&work->engine->lock);
    return status;
}

vb_status vb_test(vb_work *work)
{
    TRY(check_and_lock(work, "vb_test"));
    if (work->unfinished && !work_in_callback())
        engine_test(work->engine, &work->unfinished);
    vb_status status = work->unfinished ? VB_PENDING : work_result(work);
    lock_release(&work->engine->lock);
    return status;
}

void vb_work_release(vb_work *work)
{
    if (work && check_and_lock(work, "vb_work_release") == VB_OK)
        work_release(work);
}

vb_status vb_on_done(vb_work *work, vb_callback callback, void *context)
{
    if (!callback)
        return FAIL(VB_ERR_INVALID, "vb_on_done: the callback is NULL");
    TRY(check_and_lock(work, "vb_on_done"));
    return WITHIN(work_set_callback(work, callback, context), "vb_on_done");
}
