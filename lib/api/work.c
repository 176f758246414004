/* The public calls on Work. */
#include "engine/work.h"

#include "base/fd.h"
#include "p2p/p2p.h"

static vb_status check(const vb_work *work, const char *function)
{
    if (!work)
        return FAIL(VB_ERR_INVALID, "%s: the Work is NULL", function);
    if (work->engine->fork_depth != fd_fork_depth)
        return FAIL(VB_ERR_INVALID, "%s: the Work belongs to the process that forked this one",
                    function);
    return VB_OK;
}

static vb_status check_and_lock(vb_work *work, const char *function)
{
    TRY(check(work, function));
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

vb_status vb_set_timeout(vb_work *work, int64_t timeout_ms)
{
    if (timeout_ms <= 0)
        return FAIL(VB_ERR_INVALID, "vb_set_timeout: timeout_ms must be positive, and is %lld",
                    (long long)timeout_ms);
    TRY(check_and_lock(work, "vb_set_timeout"));
    if (!list_empty(&work->node))
        work_set_timeout(work, timeout_ms);
    lock_release(&work->engine->lock);
    return VB_OK;
}

vb_status vb_cancel(vb_work *work, const char *reason)
{
    TRY(check_and_lock(work, "vb_cancel"));
    bool ended = list_empty(&work->node) || p2p_cancel(work, reason);
    lock_release(&work->engine->lock);
    return ended ? VB_OK : VB_PENDING;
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

/* ---- Arrays of Work ---- */

static vb_status check_array(vb_work *const *works, size_t count, const char *function)
{
    if (!works && count)
        return FAIL(VB_ERR_INVALID, "%s: the array is NULL", function);
    for (size_t i = 0; i < count; i++) {
        if (works[i]) {
            TRY(check(works[i], function));
            works[i]->listed = false;
        }
    }
    for (size_t i = 0; i < count; i++) {
        if (works[i] && works[i]->listed)
            return FAIL(VB_ERR_INVALID, "%s: entry %zu is the same Work as an earlier one",
                        function, i);
        if (works[i])
            works[i]->listed = true;
    }
    return WITHIN(work_may_block(), "%s", function);
}

vb_status vb_wait_all(vb_work **works, size_t count)
{
    TRY(check_array(works, count, "vb_wait_all"));
    /* The first failure is released last, so that its error is the one that stays. */
    vb_work *first_failed = NULL;
    for (size_t i = 0; i < count; i++) {
        vb_work *work = works[i];
        if (!work)
            continue;
        works[i] = NULL;
        lock_acquire(&work->engine->lock);
        if (await(work, NEVER) == VB_OK || first_failed) {
            work_release(work);
        } else {
            first_failed = work;
            lock_release(&work->engine->lock);
        }
    }
    return first_failed ? vb_wait(first_failed) : VB_OK;
}

/* The oldest, so that a caller who refills the array starves no entry. `count` if there is none. */
static size_t find_finished(vb_work *const *works, size_t count)
{
    size_t found = count;
    for (size_t i = 0; i < count; i++)
        if (works[i] && !works[i]->unfinished &&
            (found == count || works[i]->serial < works[found]->serial))
            found = i;
    return found;
}

static void point_at(vb_work *const *works, size_t count, size_t *none_finished)
{
    for (size_t i = 0; i < count; i++)
        if (works[i])
            works[i]->none_finished = none_finished;
}

vb_status vb_wait_any(vb_work **works, size_t count, size_t *index)
{
    if (!index)
        return FAIL(VB_ERR_INVALID, "vb_wait_any: the index is NULL");
    *index = count;
    TRY(check_array(works, count, "vb_wait_any"));
    vb_work *last = NULL;
    size_t given = 0;
    for (size_t i = 0; i < count; i++) {
        if (!works[i])
            continue;
        if (last && works[i]->engine != last->engine)
            return FAIL(VB_ERR_INVALID,
                        "vb_wait_any: entry %zu belongs to another vb_init than those before it",
                        i);
        last = works[i];
        given++;
    }
    if (!last)
        return VB_OK;

    lock_acquire(&last->engine->lock);
    *index = find_finished(works, count);
    if (*index == count) {
        /* A cycle through one of several is no deadlock, since another may end the wait. */
        size_t none_finished = 1;
        point_at(works, count, &none_finished);
        engine_wait(last->engine,
                    &(struct wait_context){&none_finished, NEVER, given == 1 ? last : NULL});
        point_at(works, count, NULL);
        *index = find_finished(works, count);
    }
    vb_status status = work_result(works[*index]);
    work_release(works[*index]);
    works[*index] = NULL;
    return status;
}
