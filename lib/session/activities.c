#include "session/activities.h"

#include "session/rail_metrics.h"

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
    if (group->name[0])
        text_append(activity->call, sizeof activity->call, " in \"%s\"", group->name);
    message->call = activity->call;
    message->collective = call_is_collective(&operation->call);
    int peer = message->collective ? runner_awaited_peer(&communicator->collectives.runner)
                                   : operation->call.peer;
    if (peer >= 0)
        message->awaited = group->members[peer];
    if (work->clock_start != NEVER)
        message->waited_ms = (clock_now() - work->clock_start) / MILLISECOND;
}

static void describe_rails(const struct routes *routes, struct activities *activities)
{
    activities->report.rails = activities->rail_list;
    activities->report.n_rails = rail_metrics_update(routes);
    for (size_t i = 0; i < activities->report.n_rails; i++) {
        struct rail_metrics *rail = &routes->engine->meter.page->rails[i];
        Verbena__Rail *message = activities->rail_list[i] = &activities->rails[i];
        verbena__rail__init(message);
        message->name = rail->name;
        message->state = rail->state;
        message->sent_bytes = rail->sent_bytes;
        message->failures = rail->failures;
    }
}

struct activities *activities_describe(struct communicators *communicators,
                                       const struct routes *routes)
{
    struct activities *activities = heap_calloc(1, sizeof *activities);
    if (!activities)
        return NULL;
    Verbena__Report *report = &activities->report;
    report->activities = activities->messages;
    list_for_each (communicator, &communicators->all, struct communicator, node) {
        if (report->n_activities == ACTIVITIES_MAX)
            break;
        struct activity *activity = &activities->entries[report->n_activities];
        describe(communicator, communicator->group.id == world_id(communicators->engine->roster),
                 activity);
        activities->messages[report->n_activities++] = &activity->message;
    }
    describe_rails(routes, activities);
    return activities;
}
