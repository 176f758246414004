#include "session/generation.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/log.h"
#include "session/communicator.h"
#include "session/layout.h"
#include "session/memory.h"
#include "session/placement.h"
#include "session/routes.h"

/* A rank that all can reach for the vote, but not for the join, would be chosen again for ever. */
#define JOINS_MAX 8

/* ---- What the lower layers tell the session ---- */

void generation_on_fault(void *owner, vb_status status, int peer)
{
    struct session *session = owner;
    const struct roster *roster = &session->roster;
    if (peer < 0) {
        session_fail(session, status);
    } else if (session->control.state != CONTROL_LEAVING) { /* when links close as they should */
        error_prefix("%s was lost to %s", roster_name(roster, peer).text,
                     roster_name(roster, roster->rank).text);
        control_report(&session->control, status);
    }
}

static void on_control_changed(void *owner)
{
    struct session *session = owner;
    engine_nudge(&session->engine);
    signal_raise(&session->engine.changed);
}

static vb_comm *find_group(struct session *session, uint64_t id)
{
    list_for_each (comm, &session->groups, vb_comm, node)
        if (comm->id == id && !comm->outdated)
            return comm;
    return NULL;
}

static void on_question(void *owner, const struct question *question)
{
    struct session *session = owner;
    /* Too large for the stack. Not through heap.h: a slow step is still a steady one. */
    struct call_history *history = calloc(1, sizeof *history);
    if (!history)
        return;
    vb_comm *comm = find_group(session, question->group);
    if (comm)
        history_recall(&comm->history, question->sequence, history);
    control_answer(&session->control, question, comm ? history : NULL);
    free(history);
}

static void on_finding(void *owner, uint64_t group, uint64_t sequence, const char *absentees)
{
    vb_comm *comm = find_group(owner, group);
    if (comm)
        diagnosis_take_finding(comm, sequence, absentees);
}

static void on_relayed(void *owner, int from_rank, const void *data, size_t bytes)
{
    session_fail(owner, FAIL(VB_ERR_PEER, "got an unexpected message from rank %d", from_rank));
}

const struct control_handler generation_control_handler = {on_control_changed, on_question,
                                                           on_finding, on_relayed};

/* ---- Ending ---- */

vb_status generation_await(struct session *session, enum control_state passing)
{
    struct control *control = &session->control;
    /* The control connection has the deadlines. */
    while (control->state == passing || control->state == CONTROL_FAILING)
        signal_wait(&session->engine.changed, &session->lock, NEVER);
    return control->state == CONTROL_FAILED ? FAIL(control->status, "%s", control->cause) : VB_OK;
}

void generation_wind_up(struct session *session)
{
    generation_await(session, CONTROL_FAILING);
    if (session->control.state == CONTROL_LEFT) {
        error_set("the job's members changed while it was pending");
        control_dissolve(&session->control);
    }
    session->failure_told = true;
    engine_drain(&session->engine);
    engine_halt(&session->engine);
}

/* A rank that was dropped may wake, and read this one's old rings and beacon. So the scratch that
 * holds them is given up, and never reused. */
static void clear_away(struct session *session)
{
    generation_wind_up(session);
    control_close(&session->control);
    list_for_each (comm, &session->groups, vb_comm, node) {
        if (comm->finalized)
            group_destroy(comm);
        else
            group_retire(comm);
    }
    engine_forget_transports(&session->engine);
    routes_drop(session);
    pool_drop_scratch(session->pool);
}

/* ---- Beginning ---- */

static vb_status get_ready(struct session *session)
{
    const struct roster *roster = &session->roster;
    unsigned in_use = 0;
    TRY(routes_settle(session, &in_use));
    TRY(links_serve(&session->links, roster->generation->job, roster->generation->number,
                    roster->rank, roster->size, &routes_handler, session));
    memory_settle(session);
    layout_follow_ring_order(roster, session->settings.ring_order);
    placement_log(session);
    TRY(engine_start(&session->engine, in_use));
    return group_fill(session->world, hash_mix(roster->generation->job, roster->generation->number),
                      NULL, roster->size);
}

static vb_status join(struct session *session)
{
    if (session->roster.generation)
        clear_away(session);
    TRY(membership_adopt(&session->membership));
    session->failure_told = false;
    vb_status readiness = get_ready(session);
    if (readiness != VB_OK) {
        links_stop(&session->links);
        error_prefix("%s", roster_name(&session->roster, session->roster.rank).text);
    }
    struct kept_error problem = keep_error();
    control_join(&session->control);
    membership_open_generation(&session->membership);
    restore_error(&problem);
    control_ready(&session->control, readiness);
    vb_status status = generation_await(session, CONTROL_JOINING);
    /* A faster rank's first operation may have failed already; this rank's will say so. */
    return session->control.joined ? VB_OK : status;
}

vb_status generation_enter(struct session *session)
{
    for (int joins = 1;; joins++) {
        vb_status status = join(session);
        const Verbena__Generation *generation = session->roster.generation;
        if (status == VB_OK && generation->number)
            log_info("generation %" PRIu64 " has %d ranks", generation->number,
                     session->roster.size);
        if ((status != VB_ERR_PEER && status != VB_ERR_TIMEOUT) || !generation->number ||
            joins == JOINS_MAX)
            return status;
        log_info("re-forming again: %s", vb_last_error());
        generation_wind_up(session);
        TRY(membership_reform(&session->membership, true, false));
    }
}
