#include "engine/diagnosis.h"

#define STALL_TIME SECOND
#define INQUIRY_INTERVAL (2 * SECOND)
#define INQUIRY_PATIENCE_MS 1000
/* With less, a healthy rank would be named for not answering. A short deadline waits this out. */
#define INQUIRY_PATIENCE_MIN (100 * MILLISECOND)

void diagnosis_init(struct diagnosis *diagnosis, struct engine *engine, struct group *group,
                    int (*awaited_peer)(const void *runner), const void *runner)
{
    diagnosis->engine = engine;
    diagnosis->group = group;
    diagnosis->awaited_peer = awaited_peer;
    diagnosis->runner = runner;
}

static struct short_text member_name(const struct diagnosis *diagnosis, int rank)
{
    return roster_name(diagnosis->engine->roster, diagnosis->group->members[rank]);
}

static void inquire(struct diagnosis *diagnosis, int64_t now, int64_t patience_ms, bool urgent)
{
    struct engine *engine = diagnosis->engine;
    const struct group *group = diagnosis->group;
    diagnosis->last_inquiry = now;
    diagnosis->unanswered = engine->roster->size > 1;
    engine->hooks->inquire(engine->owner, &(struct inquiry_request){group, group->history.sequence,
                                                                    patience_ms, urgent});
}

/* ---- Mismatches ---- */

/* For when the coordinator finds no two calls that differ. */
static void report_mismatch(const struct diagnosis *diagnosis)
{
    const struct group *group = diagnosis->group;
    const struct operation *operation = group_first_collective(group)->operation;
    int peer = diagnosis->mismatched_peer;
    char call[CALL_TEXT_MAX];
    call_describe(&operation->call, operation->name, call);
    if (operation->call.kind == COLLECTIVE_ALLTOALL && operation->call.form == CALL_UNEVEN)
        error_set(
            "ranks disagree on the counts of %s: %s expects %zu elements from %s and sends it "
            "%zu, which is not what that rank passed",
            call, member_name(diagnosis, group->rank).text, operation->out.counts[peer],
            member_name(diagnosis, peer).text, operation->in.counts[peer]);
    else
        error_set(
            "ranks disagree on the group's collective number %llu or an earlier one: %s called "
            "%s, and got a message of another call from %s",
            (unsigned long long)group->history.sequence, member_name(diagnosis, group->rank).text,
            call, member_name(diagnosis, peer).text);
    engine_report(diagnosis->engine, VB_ERR_MISMATCH);
}

void diagnosis_mismatch(struct diagnosis *diagnosis, int peer)
{
    if (diagnosis->mismatched)
        return;
    diagnosis->mismatched = true;
    diagnosis->mismatched_peer = peer;
    int64_t now = clock_now();
    inquire(diagnosis, now, INQUIRY_PATIENCE_MS, true);
    work_set_alarm(group_first_collective(diagnosis->group), now + INQUIRY_INTERVAL);
}

void diagnosis_take_finding(struct diagnosis *diagnosis, uint64_t sequence, const char *absentees)
{
    diagnosis->unanswered = false;
    diagnosis->finding_sequence = sequence;
    text_copy(diagnosis->absentees, sizeof diagnosis->absentees, absentees);
    if (diagnosis->mismatched && sequence == diagnosis->group->history.sequence &&
        engine_is_healthy(diagnosis->engine))
        report_mismatch(diagnosis);
}

/* ---- Deadlines ---- */

static void report_timeout(const struct diagnosis *diagnosis, vb_work *work)
{
    char text[ERROR_TEXT_MAX] = "";
    const struct operation *running = group_first_collective(diagnosis->group)->operation;
    if (work->operation != running) {
        char earlier[CALL_TEXT_MAX];
        call_describe(&running->call, running->name, earlier);
        text_append(text, sizeof text, "it is queued behind %s; ", earlier);
    }
    bool found = diagnosis->finding_sequence == diagnosis->group->history.sequence;
    int peer = diagnosis->awaited_peer(diagnosis->runner);
    if (group_awaits_stream(diagnosis->group))
        text_append(text, sizeof text, STREAM_IS_BEHIND);
    else if (found && diagnosis->absentees[0])
        text_append(text, sizeof text, "%s", diagnosis->absentees);
    else if (diagnosis->unanswered && diagnosis->engine->links->in_action)
        /* The link thread, which would hand the answer over, is in a device command. */
        text_append(text, sizeof text, "this rank's RDMA device is still setting up a link");
    else if (diagnosis->unanswered)
        text_append(text, sizeof text, "%s does not answer: it is stopped, or cut off",
                    roster_name(diagnosis->engine->roster, 0).text);
    else if (peer >= 0)
        text_append(text, sizeof text, "%sthe next message is with %s",
                    found ? "all ranks have started that, and " : "",
                    member_name(diagnosis, peer).text);
    else
        text_append(text, sizeof text, "this rank was still at work");
    work_report_timeout(work, text);
}

/* A last inquiry starts this long before the deadline, so that the error can name ranks on time. */
static int64_t last_inquiry_time(const vb_work *work)
{
    return work->deadline - MIN(work->operation->timeout_ms / 2, INQUIRY_PATIENCE_MS) * MILLISECOND;
}

/* Each of these three gives the time of the next alarm. */

static int64_t on_stall(struct diagnosis *diagnosis, const vb_work *work, int64_t now)
{
    if (now < work->clock_start + STALL_TIME)
        return work->clock_start + STALL_TIME;
    if (now - diagnosis->last_inquiry >= STALL_TIME && !diagnosis->mismatched)
        inquire(diagnosis, now, INQUIRY_PATIENCE_MS, false);
    return now + INQUIRY_INTERVAL;
}

static int64_t near_deadline(struct diagnosis *diagnosis, vb_work *work, int64_t now)
{
    int64_t patience = MAX((work->deadline - now) / 2, INQUIRY_PATIENCE_MIN);
    if (!work->inquired && (!diagnosis->unanswered || now - diagnosis->last_inquiry > patience))
        inquire(diagnosis, now, patience / MILLISECOND, true);
    work->inquired = true;
    return work->deadline;
}

static int64_t at_deadline(struct diagnosis *diagnosis, vb_work *work, int64_t now)
{
    if (diagnosis->unanswered && now - diagnosis->last_inquiry < 2 * INQUIRY_PATIENCE_MIN)
        return now + MILLISECOND;
    report_timeout(diagnosis, work);
    return NEVER;
}

void diagnosis_on_alarm(struct timer *alarm, int64_t now)
{
    vb_work *work = container_of(alarm, vb_work, alarm);
    struct diagnosis *diagnosis = work->context;
    if (!engine_is_healthy(diagnosis->engine))
        return;
    work_follow_queue(work, now);
    if (diagnosis->mismatched && work == group_first_collective(diagnosis->group)) {
        if (now >= diagnosis->last_inquiry + INQUIRY_INTERVAL || now >= work->deadline)
            report_mismatch(diagnosis);
        else
            work_set_alarm(work, MIN(diagnosis->last_inquiry + INQUIRY_INTERVAL, work->deadline));
    } else if (now < last_inquiry_time(work)) {
        int64_t next = on_stall(diagnosis, work, now);
        work_set_alarm(work, MIN(next, last_inquiry_time(work)));
    } else if (now < work->deadline || !work->inquired) {
        work_set_alarm(work, near_deadline(diagnosis, work, now));
    } else {
        work_set_alarm(work, at_deadline(diagnosis, work, now));
    }
}
