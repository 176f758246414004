#include "session/status_report.h"

#include <stdlib.h>

#include "session/communicator.h"

#define GROUPS_MAX 64

struct activity {
    Verbena__Activity message;
    char call[CALL_TEXT_MAX];
};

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

void report_send(void *owner)
{
    struct session *session = owner;
    struct activity *activities = calloc(GROUPS_MAX, sizeof *activities);
    if (!activities)
        return;
    Verbena__Activity *pointers[GROUPS_MAX];
    size_t count = 0;
    list_for_each (comm, &session->groups, vb_comm, node) {
        if (comm->outdated || count == GROUPS_MAX)
            continue;
        describe(comm, &activities[count]);
        pointers[count] = &activities[count].message;
        count++;
    }
    membership_report(&session->membership, pointers, count);
    free(activities);
}
