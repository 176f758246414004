/* Choosing the next generation: one decree of Paxos among the members of the last.
 *
 *     convener                          each member, and each applicant
 *        | -- Prepare: the generation -> |  ends it, and promises
 *        | <- Response ----------------- |  again when its application calls vb_reform
 *        |    waits for all that live    |
 *        | -- propose ------------------>|  accepts
 *        | <- Response ----------------- |
 *        | -- decided ------------------>|  joins the new rank 0's hub
 *
 * Both steps need a quorum of the members, so two generations can never follow one. A member also
 * votes for those whose death it has witnessed. A closed or silent connection only ends the wait
 * for a rank, and is no vote. If the convener dies, the next takes up whatever a member has
 * accepted. With etcd, a compare-and-swap there takes the place of both quorums.
 *
 * This file decides: whom to wait for, what to propose, and when it is chosen. attendance.c carries
 * its messages, and voter.c is the other end. */
#include "membership/proposer.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/log.h"
#include "base/message.h"
#include "bootstrap/failure.h"
#include "control/heartbeat.h"
#include "membership/quorum.h"
#include "membership/registry.h"
#include "membership/rendezvous_client.h"
#include "membership/vote.h"

#define JOINER_PATIENCE_MS 5000
#define NAMED_MAX 6

/* ---- Who is still waited for ---- */

static bool is_suspect(const struct control *control, int rank)
{
    for (size_t i = 0; i < control->suspect_count; i++)
        if (control->suspects[i] == rank)
            return true;
    return rank == control->evicted;
}

/* One that answers is alive, and gets time to call vb_reform. One that has not answered gets two
 * heartbeats if it is thought to be lost, and otherwise the heartbeat timeout. */
static bool awaits_member(const struct attendee *member, const struct sitting *sitting, int64_t now)
{
    const struct membership *membership = member->attendance->membership;
    const struct settings *settings = membership->settings;
    const struct control *control = membership->control;
    if (member->gone || (member->answers && member->status != ACCEPTOR_BUSY))
        return false;
    if (member->answers) {
        /* After a timeout, a rank that is stuck has had its time already. */
        int64_t patience_ms = control->status == VB_ERR_TIMEOUT
                                  ? MIN(settings->timeout_ms, settings->heartbeat_timeout_ms)
                                  : settings->timeout_ms;
        return now < clock_add_ms(sitting->start, patience_ms);
    }
    if (member->broke)
        return false;
    return now < member->first_call + 2 * heartbeat_interval(settings) ||
           (!is_suspect(control, member->rank) &&
            now < clock_add_ms(sitting->start, settings->heartbeat_timeout_ms));
}

static bool awaits_joiner(const struct attendee *joiner, int64_t now)
{
    int64_t patience_ms =
        MIN(joiner->attendance->membership->settings->heartbeat_timeout_ms, JOINER_PATIENCE_MS);
    return !joiner->answers && !joiner->broke &&
           now < clock_add_ms(joiner->first_call, patience_ms);
}

static bool is_ready(const struct attendee *attendee)
{
    return attendee->answers && !attendee->gone && attendee->status == ACCEPTOR_READY;
}

static bool is_leaving(const struct attendee *attendee)
{
    return attendee->status == ACCEPTOR_LEAVING;
}

/* ---- Counting ---- */

struct count {
    int awaited, ready, lost; /* members */
    int awaited_joiners, ready_joiners;
    int votes;
    bool has_quorum, superseded;
};

/* A promise is no use if the member had accepted something that nobody can tell. */
static bool has_voted(const struct attendee *member)
{
    const struct attendance *attendance = member->attendance;
    return attendance->proposal ? member->accepted == attendance->ballot
                                : member->promised == attendance->ballot &&
                                      member->accepted <= attendance->earlier_ballot;
}

static struct count count_heads(const struct attendance *attendance, const struct sitting *sitting)
{
    struct count count = {0};
    int64_t now = clock_now();
    list_for_each (attendee, &attendance->everyone, struct attendee, node) {
        if (attendee->rank < 0) {
            count.awaited_joiners += awaits_joiner(attendee, now);
            count.ready_joiners += is_ready(attendee);
            continue;
        }
        count.awaited += awaits_member(attendee, sitting, now);
        count.ready += is_ready(attendee);
        count.lost += !is_ready(attendee) && !is_leaving(attendee);
        count.votes += has_voted(attendee);
        count.superseded |= attendee->superseded;
    }
    count.has_quorum = settings_use_etcd(attendance->membership->settings) ||
                       is_quorum(count.votes, has_voted(attendance->members),
                                 (int)attendance->generation->n_members);
    return count;
}

/* ---- Drawing up the next generation ---- */

/* Ends everyone's wait with the last error. */
static vb_status abort_vote(struct attendance *attendance, vb_status status)
{
    struct kept_error reason = keep_error();
    Verbena__Failure failure = failure_of(status, reason.text);
    attendance_tell(attendance, VERBENA__PAXOS_MESSAGE__KIND_ABORT, &failure);
    restore_error(&reason);
    return status;
}

static bool follows_failure(const struct attendance *attendance, const struct count *count)
{
    return attendance->saw_failure || count->lost;
}

/* After a failure the survivors go on alone if they can: a newcomer needs the state first. */
static int room_for_joiners(const struct attendance *attendance, const struct count *count)
{
    const struct settings *settings = attendance->membership->settings;
    bool wanted = !follows_failure(attendance, count) || count->ready < settings->min_ranks;
    return wanted && count->ready ? (int)MAX(settings->max_ranks - count->ready, 0) : 0;
}

/* A generation that never ran is passed over: the application has not seen it. */
static void seat_everyone(const struct attendance *attendance, int room, Verbena__Generation *next,
                          int *previous_ranks, Verbena__MemberInfo *lost)
{
    const Verbena__Generation *last = attendance->generation;
    bool ran = attendance->saw_it_run;
    for (size_t i = 0; !ran && i < last->n_lost; i++)
        next->lost[next->n_lost++] = last->lost[i];
    list_for_each (attendee, &attendance->everyone, struct attendee, node) {
        int previous = ran || attendee->rank < 0 ? attendee->rank : attendee->info->previous_rank;
        if (is_ready(attendee) && (attendee->rank >= 0 || room-- > 0)) {
            previous_ranks[next->n_members] = previous;
            next->members[next->n_members++] = attendee->info;
        } else if (previous >= 0) {
            *lost = *attendee->info;
            lost->previous_rank = previous;
            next->lost[next->n_lost++] = lost++;
        }
    }
}

static int compare_previous_ranks(const void *one, const void *other)
{
    return (*(Verbena__MemberInfo *const *)one)->previous_rank -
           (*(Verbena__MemberInfo *const *)other)->previous_rank;
}

static vb_status compose(struct attendance *attendance, const struct count *count)
{
    const Verbena__Generation *last = attendance->generation;
    Verbena__Generation next = *last;
    bool failed = follows_failure(attendance, count);
    next.number++;
    next.after_failure = failed;
    /* A second failure while re-forming is part of the first. */
    next.restarts += failed && (attendance->saw_it_run || !last->after_failure);
    next.n_members = next.n_lost = 0;
    int64_t limit = attendance->membership->settings->max_restarts;
    if (limit >= 0 && next.restarts > limit)
        return abort_vote(attendance, membership_fail_for_restarts(attendance->membership));

    size_t most = last->n_members + last->n_lost + count->ready_joiners;
    next.members = heap_calloc(most, sizeof(Verbena__MemberInfo *));
    next.lost = heap_calloc(most, sizeof(Verbena__MemberInfo *));
    int *previous_ranks = heap_calloc(most, sizeof *previous_ranks);
    Verbena__MemberInfo *lost = heap_calloc(most, sizeof *lost);
    vb_status status = VB_ERR_NOMEM;
    if (next.members && next.lost && previous_ranks && lost) {
        seat_everyone(attendance, room_for_joiners(attendance, count), &next, previous_ranks, lost);
        qsort(next.lost, next.n_lost, sizeof(Verbena__MemberInfo *), compare_previous_ranks);
        status = generation_copy(next, previous_ranks, &attendance->proposal);
    }
    free(lost);
    free(previous_ranks);
    free(next.lost);
    free(next.members);
    return status;
}

/* Otherwise each vb_admit would wait for them again. */
static void dismiss_unreachable_joiners(struct attendance *attendance)
{
    int64_t now = clock_now();
    list_for_each (attendee, &attendance->everyone, struct attendee, node)
        if (attendee->rank < 0 && !attendee->answers && !awaits_joiner(attendee, now))
            rendezvous_client_dismiss(attendance->membership->rendezvous, attendee->info->id);
}

/* ---- The steps. VB_PENDING means that something is missing, and the last error says what. ---- */

static vb_status lack_quorum(const struct attendance *attendance, const struct count *count)
{
    const struct roster *roster = attendance->membership->roster;
    if (count->superseded)
        return FAIL(VB_ERR_EVICTED, "the job has gone on without %s",
                    roster_name(roster, roster->rank).text);
    char names[KIB] = "";
    for (int rank = 0, named = 0; rank < roster->size && named < NAMED_MAX; rank++)
        if (!has_voted(&attendance->members[rank]))
            text_append(names, sizeof names, "%s%s", named++ ? ", " : "",
                        roster_name(roster, rank).text);
    return FAIL(VB_PENDING,
                "only %d of the %d ranks have voted, and it takes more than half, or half with "
                "rank 0; the others, such as %s, may be running on beyond reach. With "
                "VERBENA_RDZV_BACKEND=etcd, any number can re-form",
                count->votes, roster->size, names);
}

static vb_status propose(struct attendance *attendance, const struct count *count)
{
    const struct settings *settings = attendance->membership->settings;
    int room = room_for_joiners(attendance, count);
    int size = count->ready + MIN(count->ready_joiners, room);
    if (attendance->earlier) {
        attendance->proposal = attendance->earlier;
        attendance->earlier = NULL;
    } else if (count->ready && size < settings->min_ranks) {
        return FAIL(VB_PENDING,
                    "the group is down to %d of the %" PRId64
                    " ranks that it needs (min_replicas times nproc_per_node)",
                    size, settings->min_ranks);
    } else {
        TRY(compose(attendance, count));
        dismiss_unreachable_joiners(attendance);
    }
    if (!settings_use_etcd(settings))
        attendance_tell(attendance, VERBENA__PAXOS_MESSAGE__KIND_PROPOSE, attendance->proposal);
    return VB_OK;
}

static vb_status decide(struct attendance *attendance)
{
    struct membership *membership = attendance->membership;
    if (settings_use_etcd(membership->settings)) {
        vb_status status =
            registry_decide(membership->settings, membership->lock, &attendance->proposal);
        TRY(status == VB_ERR_PEER ? VB_PENDING : status);
    }
    attendance_tell(attendance, VERBENA__PAXOS_MESSAGE__KIND_DECIDED, attendance->proposal);
    acceptor_learn(membership, attendance->proposal);
    return VB_OK;
}

/* ---- The sitting ---- */

bool sitting_was_paused(struct sitting *sitting, const struct settings *settings)
{
    int64_t gap = clock_now() - sitting->last_look;
    bool paused = gap > MAX(2 * heartbeat_interval(settings), 5 * REFORM_LOOK_INTERVAL);
    sitting->last_look += gap;
    if (paused) {
        sitting->start += gap;
        sitting->deadline = clock_add_ms(sitting->deadline, gap / MILLISECOND);
    }
    return paused;
}

/* Takes the next step, if it can; VB_OK means to look again. What an earlier ballot may have
 * decided must be proposed again as it is, so that waits for nobody beyond the quorum. */
static vb_status advance(struct attendance *attendance, const struct sitting *sitting)
{
    struct count count = count_heads(attendance, sitting);
    if (attendance->proposal && count.has_quorum)
        return decide(attendance);
    if (count.awaited && !(attendance->earlier && count.has_quorum))
        return VB_OK;
    if (!count.has_quorum)
        return lack_quorum(attendance, &count);
    if (count.awaited_joiners && !attendance->earlier &&
        count.ready_joiners < room_for_joiners(attendance, &count))
        return VB_OK;
    if (!attendance->members[attendance->membership->roster->rank].answers)
        return FAIL(VB_PENDING, "this rank cannot reach its own port, at %s",
                    attendance->membership->info->address);
    TRY(propose(attendance, &count));
    return settings_use_etcd(attendance->membership->settings) ? decide(attendance) : VB_OK;
}

static vb_status fail_for_deadline(const struct membership *membership)
{
    return FAIL(VB_ERR_TIMEOUT,
                "no new generation within %" PRId64 " ms (VERBENA_JOIN_TIMEOUT_MS): %s; the last "
                "ended because %s",
                membership->settings->join_timeout_ms, vb_last_error(), membership->control->cause);
}

static vb_status sit(struct attendance *attendance, struct sitting *sitting)
{
    struct membership *membership = attendance->membership;
    int64_t warning = clock_now() + SECOND;
    while (membership->acceptor.adopted && !attendance->rival) {
        /* The others have given up on it meanwhile, so what it knows of them is stale. */
        if (sitting_was_paused(sitting, membership->settings))
            return VB_OK;
        TRY(attendance_tend(attendance));
        vb_status status = advance(attendance, sitting);
        sitting->last_look = clock_now(); /* etcd may take a while */
        if (status == VB_PENDING) {
            sitting->deadline =
                MIN(sitting->deadline, clock_after_ms(membership->settings->join_timeout_ms));
            if (clock_now() >= sitting->deadline)
                return abort_vote(attendance, fail_for_deadline(membership));
            if (clock_now() >= warning && !attendance->proposal) {
                log_warn("waiting to re-form: %s", vb_last_error());
                warning = NEVER;
            }
        } else if (status != VB_OK) {
            return status;
        }
        if (membership->acceptor.adopted)
            signal_wait(membership->changed, membership->lock, clock_now() + REFORM_LOOK_INTERVAL);
    }
    /* Whoever misses the decision has to convene to learn it. */
    for (int64_t end = clock_now() + SECOND; !attendance_flushed(attendance) && clock_now() < end;)
        signal_wait(membership->changed, membership->lock, clock_now() + MILLISECOND);
    return VB_OK;
}

vb_status convene(struct membership *membership, struct sitting *sitting)
{
    const struct roster *roster = membership->roster;
    struct vote own = vote_enter(membership->detector.own, roster->generation->number);
    sitting->round = MAX(sitting->round, ballot_round(own.promised)) + 1;
    if (sitting->round > BALLOT_ROUNDS)
        return FAIL(VB_ERR_PEER, "the ranks cannot agree who convenes them: some reach each other "
                                 "and some do not; check the network");
    struct attendance attendance;
    TRY(attendance_open(&attendance, membership, ballot_of(sitting->round, roster->rank)));
    log_info("convening generation %" PRIu64 ", round %u", roster->generation->number,
             sitting->round);
    vb_status status = sit(&attendance, sitting);
    sitting->round = MAX(sitting->round, ballot_round(attendance.rival));
    attendance_close(&attendance);
    return status;
}
