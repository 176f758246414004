/* Who is waiting for whom. */
#include <string.h>

#include "tools/status/survey.h"

const Verbena__Activity *contact_operation(const struct contact *contact)
{
    const Verbena__Activity *longest = NULL;
    for (size_t i = 0; contact->report && i < contact->report->n_activities; i++) {
        const Verbena__Activity *activity = contact->report->activities[i];
        if (activity->call[0] && (!longest || activity->waited_ms > longest->waited_ms))
            longest = activity;
    }
    return longest;
}

static bool is_in_group(const Verbena__Activity *activity, int rank)
{
    for (size_t i = 0; i < activity->n_members; i++)
        if (activity->members[i] == rank)
            return true;
    return !activity->n_members;
}

/* A rank that gave no answer, or has yet to enter the generation or the group, is behind too. */
static bool is_behind(const struct contact *other, const Verbena__Activity *activity)
{
    const Verbena__Report *report = other->report;
    if (!report || !report->generation || report->generation->number != other->generation)
        return true;
    for (size_t i = 0; i < report->n_activities; i++)
        if (report->activities[i]->group == activity->group)
            return report->activities[i]->sequence < activity->sequence;
    return true;
}

/* Where all have started the operation, it is the peer of the next message that is awaited. */
static void mark_for_operation(const struct job_view *job, int index,
                               const Verbena__Activity *activity, bool *awaited)
{
    bool any_behind = false;
    for (int i = 0; activity->collective && i < job->members; i++)
        if (i != index && is_in_group(activity, job->contacts[i]->rank) &&
            is_behind(job->contacts[i], activity))
            any_behind = awaited[i] = true;
    for (int i = 0; !any_behind && i < job->members; i++)
        awaited[i] |= job->contacts[i]->rank == activity->awaited;
}

void job_find_awaited(const struct job_view *job, int index, bool *awaited)
{
    memset(awaited, 0, job->members * sizeof *awaited);
    const Verbena__Report *report = job->contacts[index]->report;
    if (!report || index >= job->members)
        return;
    for (size_t i = 0; i < report->n_activities; i++)
        if (report->activities[i]->call[0])
            mark_for_operation(job, index, report->activities[i], awaited);
    /* These two wait until all others have come as far. */
    if (report->state != VERBENA__REPORT__STATE__FINALIZING &&
        report->state != VERBENA__REPORT__STATE__REFORMING)
        return;
    for (int i = 0; i < job->members; i++)
        awaited[i] |= !job->contacts[i]->report || job->contacts[i]->report->state != report->state;
}
