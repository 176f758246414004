#include "session/communicator.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/heap.h"
#include "session/layout.h"

static void place_self(vb_comm *comm)
{
    const struct roster *roster = &comm->session->roster;
    for (int rank = 0; rank < comm->size; rank++) {
        if (comm->members[rank] == roster->rank) {
            comm->rank = rank;
            comm->local_rank = comm->local_size;
        }
        comm->local_size +=
            roster->members[comm->members[rank]]->host == roster->members[roster->rank]->host;
    }
}

static vb_status make_parts(vb_comm *comm, const int *members)
{
    comm->members = heap_calloc(comm->size, sizeof *comm->members);
    comm->channels = heap_calloc((size_t)comm->size * LANE_COUNT, sizeof(struct channel *));
    if (!comm->members || !comm->channels)
        return VB_ERR_NOMEM;
    for (int rank = 0; rank < comm->size; rank++)
        comm->members[rank] = members ? members[rank] : rank;
    place_self(comm);
    TRY(layout_create(&comm->session->roster, comm->members, comm->size, &comm->layout));
    collective_init(comm);
    TRY(fusion_create(comm));
    return run_create(comm);
}

vb_status group_create(struct session *session, vb_comm **made)
{
    vb_comm *comm = heap_calloc(1, sizeof *comm);
    if (!comm)
        return VB_ERR_NOMEM;
    comm->session = session;
    comm->outdated = true;
    list_init(&comm->busy_node);
    list_append(&session->groups, &comm->node);
    session->handles++;
    *made = comm;
    return VB_OK;
}

vb_status group_fill(vb_comm *comm, uint64_t id, const int *members, int size)
{
    if (comm->size)
        memset(&comm->rank, 0, sizeof *comm - offsetof(vb_comm, rank));
    comm->outdated = false;
    comm->size = size;
    comm->id = comm->history.call_hash = id;
    list_init(&comm->collectives);
    list_init(&comm->busy_node);
    mail_init(&comm->mailbox);
    run_init(&comm->run);
    vb_status status = make_parts(comm, members);
    if (status != VB_OK)
        group_retire(comm);
    return status;
}

static uint64_t channel_id(const vb_comm *comm, enum lane lane)
{
    return hash_mix(comm->id, lane);
}

static void close_channels(vb_comm *comm)
{
    mail_close(comm);
    for (int rank = 0; rank < comm->size; rank++) {
        struct link *link = links_peek(&comm->session->links, comm->members[rank]);
        for (int lane = 0; link && lane < LANE_COUNT; lane++)
            link->transport->ops->channel_close(link, channel_id(comm, lane));
    }
    engine_flush(&comm->session->engine);
}

void group_retire(vb_comm *comm)
{
    if (comm->outdated)
        return;
    comm->outdated = true;
    mail_free(comm);
    fusion_free(&comm->fusion);
    schedule_cache_free(&comm->schedules);
    run_free(&comm->run);
    layout_free(&comm->layout);
    list_remove(&comm->busy_node);
    free(comm->channels);
    free(comm->members);
    /* What a call reads before it learns that the group is outdated. */
    comm->fusion = (struct fusion){0};
    run_init(&comm->run);
}

void group_destroy(vb_comm *comm)
{
    if (comm->finalized && !comm->outdated && !comm->session->engine.halted)
        close_channels(comm);
    group_retire(comm);
    list_remove(&comm->node);
    free(comm);
}

struct channel *group_open_channel(vb_comm *comm, int rank, enum lane lane)
{
    struct session *session = comm->session;
    struct link *link =
        session_sound(session) ? links_get(&session->links, comm->members[rank]) : NULL;
    if (!link)
        return NULL;
    struct channel **channel = &comm->channels[rank * LANE_COUNT + lane];
    vb_status status = link->transport->ops->channel_open(link, channel_id(comm, lane), channel);
    if (status != VB_OK)
        link_fault(link, status);
    return *channel;
}

vb_status vb_finalize(vb_comm *comm)
{
    TRY(WITHIN(group_check(comm), "vb_finalize"));
    TRY(WITHIN(work_may_block(), "vb_finalize"));
    struct session *session = comm->session;
    lock_acquire(&session->lock);
    engine_wait(&session->engine, &comm->unfinished, NEVER, NULL);

    if (--session->handles == 0) {
        session->membership.finalizing = true;
        /* A rank that still waits for this one in a collective learns of it as a mismatch. */
        history_add(&comm->history, &(struct call){.kind = CALL_FINALIZE}, NULL);
        return WITHIN(session_close(session), "vb_finalize");
    }
    comm->finalized = true;
    if (comm == session->world)
        session->world = NULL;
    /* After a fault the transports may hold its requests, so it stays until the session ends. */
    if (comm->outdated || (list_empty(&comm->busy_node) && session_sound(session))) {
        group_destroy(comm);
        engine_nudge(&session->engine);
    }
    lock_release(&session->lock);
    return VB_OK;
}

vb_status vb_abort(vb_comm *comm, const char *reason)
{
    TRY(WITHIN(group_check(comm), "vb_abort"));
    struct session *session = comm->session;
    lock_acquire(&session->lock);
    error_set("%s called vb_abort%s%s", roster_name(&session->roster, session->roster.rank).text,
              reason ? ": " : "", reason ? reason : "");
    control_report(&session->control, VB_ERR_ABORTED);
    session->failure_told = true;
    /* The caller may exit next, so let the word get out. Another thread may finalize meanwhile. */
    session->holders++;
    while (session->control.state == CONTROL_FAILING && !session->service_stopping)
        signal_wait(&session->engine.changed, &session->lock,
                    session->control.root_cause_timer.due);
    session_let_go(session);
    return VB_OK;
}
