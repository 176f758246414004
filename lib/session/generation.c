#include "session/generation.h"

#include <inttypes.h>

#include "base/log.h"
#include "session/layout.h"
#include "session/placement.h"

/* ---- Ending ---- */

/* Ends all Work, and fences the links. */
static void end_generation(struct session *session)
{
    struct control_plane *plane = &session->control_plane;
    struct engine *engine = session->engine;
    lock_acquire(&plane->lock);
    control_plane_await(plane, CONTROL_FAILING);
    if (plane->control.state == CONTROL_LEFT) {
        error_set("the job's members changed while it was pending");
        control_dissolve(&plane->control);
    }
    lock_release(&plane->lock);

    lock_acquire(&engine->lock);
    engine->cause_reported = true;
    engine_drain(engine);
    lock_release(&engine->lock);
}

static vb_status choose_next(struct session *session, bool after_failure, bool leaving)
{
    struct control_plane *plane = &session->control_plane;
    end_generation(session);
    lock_acquire(&plane->lock);
    membership_reform(&plane->membership, after_failure, leaving);
    vb_status status = control_plane_await_change(plane);
    lock_release(&plane->lock);
    return status;
}

/* ---- Beginning ---- */

static void publish(struct session *session)
{
    const struct roster *roster = &session->roster;
    const Verbena__Generation *generation = roster->generation;
    session->generation = (int64_t)generation->number;
    session->restarts = (int)generation->restarts;
    session->lost_count = (int)generation->n_lost;
    struct member_identity *member = &session->engine->meter.page->member;
    member->run = generation->job;
    member->generation = generation->number;
    member->restarts = generation->restarts;
    member->rank = roster->rank;
    member->size = roster->size;
    recording_set_place(
        &session->engine->recording,
        (struct rank_place){generation->job, generation->number, roster->rank, roster->size});
}

/* Takes the new roster, and starts the heartbeats. The other ranks allow little time for this, so
 * nothing slow may come before it. The engine's lock is held. */
static vb_status adopt(struct session *session)
{
    struct control_plane *plane = &session->control_plane;
    communicator_destroy_all(&session->communicators);
    p2p_destroy(&session->p2p);
    struct cause *cause = cause_create();
    if (!cause)
        return VB_ERR_NOMEM;

    lock_acquire(&plane->lock);
    control_close(&plane->control);
    control_plane_drop_events(plane);
    vb_status status = membership_adopt(&plane->membership);
    if (status == VB_OK) {
        layout_follow_ring_order(&session->roster, session->settings.ring_order);
        publish(session);
        engine_restart(session->engine, cause);
        control_join(&plane->control);
        membership_open_generation(&plane->membership);
    } else {
        cause_release(&cause);
    }
    lock_release(&plane->lock);
    return status;
}

static void choose_threads(struct session *session)
{
    struct engine *engine = session->engine;
    const struct routes *routes = &session->routes;
    session->thread_resources.rails = routes->survey.registers ? routes->survey.nic.rails : 0;
    struct exec_threads threads =
        threads_choose(&session->settings, &session->roster, &session->thread_resources,
                       &engine->callers, session->worker_cpus);
    log_info("threads that may copy and reduce: %d", threads.count);
    exec_set_threads(engine->executor, threads);
}

/* This may take long. The engine's lock is held, and released for the slow parts. */
static vb_status prepare_data_plane(struct session *session)
{
    struct engine *engine = session->engine;
    const struct roster *roster = &session->roster;
    for (size_t i = 0; session->settings.step_stats_limit && i < roster->generation->n_lost; i++)
        recorder_add_departure(engine->recording.recorder, roster->generation->lost[i]->id);
    routes_end_generation(&session->routes);
    lock_release(&engine->lock);
    /* A rank that was dropped may wake, and read this one's old rings and status word. So the
     * scratch that holds them is given up, and never reused. */
    pool_drop_scratch(engine->pool);
    memory_set_limit(&session->memory);
    lock_acquire(&engine->lock);
    TRY(routes_begin_generation(&session->routes));
    placement_log(&session->routes, session->memory.numa_node);
    choose_threads(session);
    TRY(background_start(&session->background, engine));
    TRY(p2p_create(engine, &session->p2p));
    return communicator_create(&session->communicators, session->world, world_id(roster), NULL,
                               roster->size);
}

static vb_status join(struct session *session)
{
    struct control_plane *plane = &session->control_plane;
    struct engine *engine = session->engine;
    lock_acquire(&engine->lock);
    vb_status status = adopt(session);
    if (status != VB_OK) {
        lock_release(&engine->lock);
        return status;
    }
    vb_status readiness = prepare_data_plane(session);
    if (readiness != VB_OK) {
        links_stop(engine->links);
        error_prefix("%s", roster_name(&session->roster, session->roster.rank).text);
    }
    lock_release(&engine->lock);

    lock_acquire(&plane->lock);
    control_ready(&plane->control, readiness);
    status = control_plane_await(plane, CONTROL_JOINING);
    /* A faster rank's first operation may have failed already; this rank's will say so. */
    if (plane->control.joined)
        status = VB_OK;
    lock_release(&plane->lock);
    return status;
}

vb_status generation_enter(struct session *session)
{
    struct control_plane *plane = &session->control_plane;
    for (;;) {
        vb_status status = join(session);
        int64_t number = session->generation;
        if (status == VB_OK && number)
            log_info("generation %" PRId64 " has %d ranks", number, session->roster.size);
        lock_acquire(&plane->lock);
        bool retries = membership_may_retry(&plane->membership, status);
        lock_release(&plane->lock);
        if (!retries)
            return status;
        log_info("re-forming again: %s", vb_last_error());
        TRY(choose_next(session, true, false));
    }
}

vb_status generation_change(struct session *session, bool after_failure, bool leaving)
{
    TRY(choose_next(session, after_failure, leaving));
    return generation_enter(session);
}
