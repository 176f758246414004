#include "session/activities.h"

static void describe(const struct communicator *communicator, bool is_world,
                     struct activity *activity)
{
    const struct group *group = &communicator->group;
    Verbena__Activity *message = &activity->message;
    verbena__activity__init(message);
    message->group = group->id;
    message->members = group->members;
    message->n_members = is_world ? 0 : group->size;
    message->sequence = group->history.sequence;
    message->pending = group->unfinished;
    message->awaited = -1;
    /* The running collective, or else the oldest send or receive. */
    const vb_work *work = list_first(&group->collectives, vb_work, node)
                              ?: list_first(&group->messages, vb_work, node);
    if (!work)
        return;

    const struct operation *operation = work->operation;
    call_describe(&operation->call, operation->name, activity->call);
    message->call = activity->call;
    message->collective = call_is_collective(&operation->call);
    int peer = message->collective ? runner_awaited_peer(&communicator->collectives.runner)
                                   : operation->call.peer;
    if (peer >= 0)
        message->awaited = group->members[peer];
    if (work->clock_start != NEVER)
        message->waited_ms = (clock_now() - work->clock_start) / MILLISECOND;
}

struct activities *activities_describe(struct communicators *communicators)
{
    struct activities *activities = heap_calloc(1, sizeof *activities);
    list_for_each (communicator, &communicators->all, struct communicator, node) {
        if (!activities || activities->count == ACTIVITIES_MAX)
            break;
        struct activity *activity = &activities->entries[activities->count];
        describe(communicator, communicator->group.id == world_id(communicators->engine->roster),
                 activity);
        activities->messages[activities->count++] = &activity->message;
    }
    return activities;
}
