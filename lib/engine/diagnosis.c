#include "engine/diagnosis.h"

#include "base/clock.h"
#include "session/communicator.h"

#define STALL_TIME SECOND
#define INQUIRY_INTERVAL (2 * SECOND)
#define INQUIRY_PATIENCE_MS 1000
/* With less, a healthy rank would be named for not answering. A short deadline waits this out. */
#define INQUIRY_PATIENCE_MIN (100 * MILLISECOND)

static bool is_collective(const vb_work *work)
{
    return call_is_collective(&work->operation->call);
}

/* A last inquiry starts this long before the deadline, so that the error can name names on time. */
static int64_t last_inquiry_time(const vb_work *work)
{
    return work->deadline - MIN(work->operation->timeout_ms / 2, INQUIRY_PATIENCE_MS) * MILLISECOND;
}

static void set_alarm(vb_work *work, int64_t time)
{
    work->alarm = time;
    work->session->engine.next_alarm = MIN(work->session->engine.next_alarm, time);
}

void diagnosis_start_clock(vb_work *work, int64_t now)
{
    work->inquired = false;
    work->deadline = clock_add_ms(now, work->operation->timeout_ms);
    if (work->alarm == NEVER)
        set_alarm(work, is_collective(work) ? MIN(now + STALL_TIME, last_inquiry_time(work))
                                            : work->deadline);
}

static struct short_text member_name(const vb_comm *comm, int rank)
{
    return roster_name(&comm->session->roster, comm->members[rank]);
}

static void inquire(vb_comm *comm, int64_t now, int64_t patience_ms, bool urgent)
{
    struct session *session = comm->session;
    comm->diagnosis.last_inquiry = now;
    comm->diagnosis.unanswered = session->roster.size > 1;
    control_inquire(&session->control, comm->id, comm->history.sequence,
                    comm->size == session->roster.size ? NULL : comm->members, comm->size,
                    patience_ms, urgent);
}

/* ---- Mismatches ---- */

/* For when the hub finds no two calls that differ. */
static void report_mismatch(vb_comm *comm)
{
    const struct operation *operation = group_first_collective(comm)->operation;
    int peer = comm->diagnosis.stranger;
    char call[CALL_TEXT_MAX];
    call_describe(&operation->call, operation->name, call);
    if (operation->call.kind == COLLECTIVE_ALLTOALL && operation->call.form == CALL_UNEVEN)
        error_set(
            "ranks disagree on the counts of %s: %s expects %zu elements from %s and sends it "
            "%zu, which is not what that rank passed",
            call, member_name(comm, comm->rank).text, operation->out.counts[peer],
            member_name(comm, peer).text, operation->in.counts[peer]);
    else
        error_set(
            "ranks disagree on the group's collective number %llu or an earlier one: %s called "
            "%s, and got a message of another call from %s",
            (unsigned long long)comm->history.sequence, member_name(comm, comm->rank).text, call,
            member_name(comm, peer).text);
    control_report(&comm->session->control, VB_ERR_MISMATCH);
}

void diagnosis_mismatch(vb_comm *comm, int peer)
{
    if (comm->diagnosis.mismatched)
        return;
    comm->diagnosis.mismatched = true;
    comm->diagnosis.stranger = peer;
    int64_t now = clock_now();
    inquire(comm, now, INQUIRY_PATIENCE_MS, true);
    set_alarm(group_first_collective(comm), now + INQUIRY_INTERVAL);
}

void diagnosis_take_finding(vb_comm *comm, uint64_t sequence, const char *absentees)
{
    struct diagnosis *diagnosis = &comm->diagnosis;
    diagnosis->unanswered = false;
    diagnosis->finding_sequence = sequence;
    text_copy(diagnosis->absentees, sizeof diagnosis->absentees, absentees);
    if (diagnosis->mismatched && sequence == comm->history.sequence && session_sound(comm->session))
        report_mismatch(comm);
}

/* ---- Deadlines ---- */

static void explain_wait(vb_work *work, char *text, size_t capacity)
{
    vb_comm *comm = work->comm;
    const struct call *call = &work->operation->call;
    const struct diagnosis *diagnosis = &comm->diagnosis;
    if (!is_collective(work)) {
        if (call->peer == VB_ANY_SOURCE)
            text_append(text, capacity, "no rank has sent it");
        else
            text_append(text, capacity, "%s has not %s it", member_name(comm, call->peer).text,
                        call->kind == CALL_SEND ? "received" : "sent");
        return;
    }
    const struct operation *running = group_first_collective(comm)->operation;
    if (work->operation != running) {
        char earlier[CALL_TEXT_MAX];
        call_describe(&running->call, running->name, earlier);
        text_append(text, capacity, "it is queued behind %s; ", earlier);
    }
    bool found = diagnosis->finding_sequence == comm->history.sequence;
    int peer = run_awaited_peer(&comm->run);
    if (found && diagnosis->absentees[0])
        text_append(text, capacity, "%s", diagnosis->absentees);
    else if (diagnosis->unanswered)
        text_append(text, capacity, "%s does not answer: it is stopped, or cut off",
                    roster_name(&comm->session->roster, 0).text);
    else if (peer >= 0)
        text_append(text, capacity, "%sthe next message is with %s",
                    found ? "all ranks have started that, and " : "", member_name(comm, peer).text);
    else
        text_append(text, capacity, "this rank was still at work");
}

static void report_timeout(vb_work *work)
{
    char call[CALL_TEXT_MAX], reason[ERROR_TEXT_MAX] = "";
    call_describe(&work->operation->call, work->operation->name, call);
    explain_wait(work, reason, sizeof reason);
    error_set("%s waited %lld ms (VERBENA_TIMEOUT_MS, or opts.timeout_ms) for %s: %s",
              member_name(work->comm, work->comm->rank).text,
              (long long)work->operation->timeout_ms, call, reason);
    control_report(&work->session->control, VB_ERR_TIMEOUT);
}

void diagnosis_sound_alarm(vb_work *work, int64_t now)
{
    vb_comm *comm = work->comm;
    if (comm->diagnosis.mismatched && is_collective(work) && work == group_first_collective(comm)) {
        report_mismatch(comm);
    } else if (is_collective(work) && now >= last_inquiry_time(work) && !work->inquired) {
        int64_t patience = MAX((work->deadline - now) / 2, INQUIRY_PATIENCE_MIN);
        if (!comm->diagnosis.unanswered || now - comm->diagnosis.last_inquiry > patience)
            inquire(comm, now, patience / MILLISECOND, true);
        work->inquired = true;
        work->alarm = work->deadline;
    } else if (now >= work->deadline) {
        if (is_collective(work) && comm->diagnosis.unanswered &&
            now - comm->diagnosis.last_inquiry < 2 * INQUIRY_PATIENCE_MIN)
            work->alarm = now + MILLISECOND;
        else
            report_timeout(work);
    } else {
        if (now - comm->diagnosis.last_inquiry >= STALL_TIME && !comm->diagnosis.mismatched)
            inquire(comm, now, INQUIRY_PATIENCE_MS, false);
        work->alarm = MIN(now + INQUIRY_INTERVAL, last_inquiry_time(work));
    }
}
