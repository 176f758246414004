#include "session/status_report.h"

#include <stdlib.h>

#include "membership/rendezvous_client.h"
#include "session/communicator.h"

#define GROUPS_MAX 64

struct activity {
    Verbena__Activity message;
    char call[CALL_TEXT_MAX];
};

static Verbena__Report__State state_of(const struct session *session)
{
    const struct acceptor *acceptor = &session->membership.acceptor;
    if (!session->roster.generation)
        return VERBENA__REPORT__STATE__WAITING;
    switch (session->control.state) {
    case CONTROL_RUNNING:
        return VERBENA__REPORT__STATE__RUNNING;
    case CONTROL_JOINING:
        return session->roster.generation->number ? VERBENA__REPORT__STATE__REFORMING
                                                  : VERBENA__REPORT__STATE__WAITING;
    case CONTROL_LEAVING:
    case CONTROL_LEFT:
        return session->handles ? VERBENA__REPORT__STATE__REFORMING
                                : VERBENA__REPORT__STATE__FINALIZING;
    default:
        return acceptor->status == ACCEPTOR_READY ? VERBENA__REPORT__STATE__REFORMING
                                                  : VERBENA__REPORT__STATE__FAILED;
    }
}

/* The running collective, or else the oldest send or receive. */
static const vb_work *foremost_work(vb_comm *comm)
{
    if (!list_empty(&comm->collectives))
        return group_first_collective(comm);
    list_for_each (work, &comm->session->engine.pending, vb_work, pending_node)
        if (work->comm == comm)
            return work;
    return NULL;
}

static void describe(vb_comm *comm, struct activity *activity)
{
    Verbena__Activity *message = &activity->message;
    verbena__activity__init(message);
    message->group = comm->id;
    message->members = comm->members;
    message->n_members = comm == comm->session->world ? 0 : comm->size;
    message->sequence = comm->history.sequence;
    message->pending = comm->unfinished;
    message->awaited = -1;
    const vb_work *work = foremost_work(comm);
    if (!work)
        return;

    const struct operation *operation = work->operation;
    call_describe(&operation->call, operation->name, activity->call);
    message->call = activity->call;
    message->collective = call_is_collective(&operation->call);
    int peer = message->collective ? run_awaited_peer(&comm->run) : operation->call.peer;
    if (peer >= 0)
        message->awaited = comm->members[peer];
    if (work->deadline != NEVER)
        message->waited_ms = (clock_now() - work->deadline) / MILLISECOND + operation->timeout_ms;
}

void report_send(struct membership *membership, struct connection *asker)
{
    struct session *session = container_of(membership, struct session, membership);
    struct activity *activities = calloc(GROUPS_MAX, sizeof *activities);
    if (!activities)
        return;
    Verbena__Activity *pointers[GROUPS_MAX];
    Verbena__Report report = VERBENA__REPORT__INIT;
    report.state = state_of(session);
    report.job_name = session->settings.job_id;
    report.info = membership->info;
    report.generation = session->roster.generation;
    report.cause = session_sound(session) ? "" : session->control.cause;
    report.activities = pointers;
    if (membership->rendezvous && membership->rendezvous->queue)
        report.joiners = membership->rendezvous->queue->n_joiners;
    list_for_each (comm, &session->groups, vb_comm, node) {
        if (comm->outdated || report.n_activities == GROUPS_MAX)
            continue;
        describe(comm, &activities[report.n_activities]);
        pointers[report.n_activities] = &activities[report.n_activities].message;
        report.n_activities++;
    }
    connection_send(asker, &report.base);
    free(activities);
}
