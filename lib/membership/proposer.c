/* The members of a generation choose the next one by single-decree Paxos. The value to agree on is
 * the list of the new members.
 *
 *     proposer                             acceptor, in each member and each joiner
 *        | -- Prepare: ballot, generation -> |  ends that generation, and promises the ballot
 *        | <- Response: BUSY --------------- |
 *        | <- Response: READY or LEAVING --- |  once its application calls vb_reform
 *        |                                   |
 *        |  waits for all that are alive,    |
 *        |  and lists the READY ones         |
 *        |                                   |
 *        | -- propose: the next generation ->|  accepts it
 *        | <- Response --------------------- |
 *        | -- decided ---------------------->|  connects to the new coordinator
 *
 * The promise and the acceptance each need a quorum of the old members. Any two quorums overlap, so
 * a generation can never have two successors. Joiners only report their status, and have no vote.
 * If an acceptor has accepted a proposal from an earlier proposer, which may have died since, then
 * that proposal may have been chosen, and it is proposed again unchanged.
 *
 * These things differ from the textbook:
 *
 *   - The proposer does not go on as soon as it has a quorum. It waits, within limits, for every
 *     member that may be alive, since a member that is not READY by then is left out.
 *   - A rank that has proof of a member's death votes for it too (vote.h). A closed or silent
 *     connection is no proof: it only ends the wait for that member.
 *   - Newcomers count only once their generation has run (has_quorum).
 *   - With etcd, a compare-and-swap there takes the place of the acceptance, and members that have
 *     lost their leases do not count.
 *
 * This file decides when to lead, whom to wait for, what to propose, and when that is chosen.
 * quorum.c carries the messages, and acceptor.c is the other end. */
#include "membership/proposer.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/heap.h"
#include "base/log.h"
#include "base/message.h"
#include "bootstrap/failure.h"
#include "control/heartbeat.h"
#include "membership/membership.h"
#include "membership/vote.h"

/* Before it proposes, a rank waits this long for each rank below it, so that there is mostly just
 * one proposer. */
#define TURN (10 * MILLISECOND)
#define TURNS_MAX 200
#define JOINER_PATIENCE_MS 5000
#define NAMED_MAX 6

/* ---- Who is still waited for ---- */

/* Whether the cause of the last failure blames that rank of the latest generation. */
static bool is_suspect(const struct membership *membership, int rank)
{
    const struct control *control = membership->control;
    bool is_blamed = rank == control->evicted;
    for (size_t i = 0; i < control->suspect_count; i++)
        is_blamed |= control->suspects[i] == rank;
    return is_blamed && membership->roster->generation == membership->latest;
}

/* After a failed join, a member may still be getting ready, unless it has used up its time for
 * that. After any other timeout, the stuck rank has been waited for once already. */
int64_t proposer_patience_ms(const struct membership *membership, int rank)
{
    const struct settings *settings = membership->settings;
    bool timed_out = membership->control->status == VB_ERR_TIMEOUT;
    if (!membership->control->joined && !(timed_out && is_suspect(membership, rank)))
        return MAX(settings->timeout_ms, settings->join_timeout_ms);
    return timed_out ? MIN(settings->timeout_ms, settings->heartbeat_timeout_ms)
                     : settings->timeout_ms;
}

static bool has_failed_call(const struct participant *participant)
{
    return participant->reach != REACH_UNKNOWN && participant->reach != REACH_ANSWERS;
}

/* A member that answers is alive. It gets the patience above to call vb_reform. To reach etcd it
 * gets two leases: one for an outage that the proposer has outlasted, and one to notice that it is
 * over. A member that has not answered gets two heartbeat intervals if it is thought to be lost,
 * and otherwise the heartbeat timeout. */
static bool awaits_member(const struct participant *member, int64_t now)
{
    const struct membership *membership = member->quorum->membership;
    const struct settings *settings = membership->settings;
    int64_t start = membership->proposer.start;
    if (member->gone || has_failed_call(member))
        return false;
    if (member->reach == REACH_UNKNOWN)
        return now < member->first_call + 2 * heartbeat_interval(settings) ||
               (!is_suspect(membership, member->rank) &&
                now < clock_add_ms(start, settings->heartbeat_timeout_ms));
    if (member->status == ACCEPTOR_FENCED)
        return now <
               clock_add_ms(MAX(member->status_since, start), 2 * registry_lease_ms(settings));
    return member->status == ACCEPTOR_BUSY &&
           now < clock_add_ms(start, proposer_patience_ms(membership, member->rank));
}

static bool awaits_joiner(const struct participant *joiner, int64_t now)
{
    int64_t patience_ms =
        MIN(joiner->quorum->membership->settings->heartbeat_timeout_ms, JOINER_PATIENCE_MS);
    return joiner->reach == REACH_UNKNOWN && now < clock_add_ms(joiner->first_call, patience_ms);
}

static bool is_ready(const struct participant *participant)
{
    return participant_answers(participant) && !participant->gone &&
           participant->status == ACCEPTOR_READY;
}

/* ---- The quorum ---- */

/* Whether the member counts toward the quorum of the present phase. A promise does not count if the
 * member has accepted a ballot whose value the proposer has not learnt, as happens when the member
 * is dead: that value might have been chosen. */
static bool has_voted(const struct participant *member)
{
    const struct quorum *quorum = member->quorum;
    return quorum->proposal
               ? member->accepted == quorum->ballot
               : member->promised == quorum->ballot && member->accepted <= quorum->earlier_ballot;
}

static bool has_quorum_among(const struct quorum *quorum, int ranks)
{
    int size = 0, votes = 0;
    bool with_first = true;
    for (const struct participant *member = quorum->members; member < quorum->members + ranks;
         member++) {
        if (!has_voted(member) &&
            registry_has_lost(&quorum->membership->registry, member->info->id))
            continue;
        if (!size++)
            with_first = has_voted(member);
        votes += has_voted(member);
    }
    return is_quorum(votes, with_first, size);
}

/* A generation that has run is succeeded by a quorum of all its members, and one that has not by a
 * quorum without its newcomers. Only rank 0 can say for sure that it has not. A proposer that does
 * not know needs both, and so overlaps with any other. */
static bool has_quorum(const struct quorum *quorum)
{
    bool never_runs = !quorum->ran && quorum->members[0].promised;
    return (never_runs || has_quorum_among(quorum, (int)quorum->generation->n_members)) &&
           (quorum->ran || has_quorum_among(quorum, generation_count_voters(quorum->generation)));
}

/* ---- Counting ---- */

struct count {
    int voters;                             /* the ranks from there on are newcomers */
    int awaited, answering, votes;          /* members */
    int absent, stuck, exited, unreachable; /* the same */
    int ready_voters, lost_voters, blamed_newcomers;
    int yet_to_vote; /* members that answer, and whose vote in this phase is on its way */
    int may_return;  /* voters that have not left, and show no sign of having died */
    int kept;        /* members that go on */
    int awaited_joiners, ready_joiners;
    bool superseded;
};

/* A newcomer's failure to join is its own, so it gets a second try only if the first failed for
 * another reason. If nothing explains the failure, that takes all newcomers. */
static bool is_kept(const struct participant *member, const struct count *count)
{
    const struct quorum *quorum = member->quorum;
    bool is_explained =
        count->absent || count->blamed_newcomers || quorum->excused ||
        (int64_t)quorum->generation->n_members < quorum->membership->settings->min_ranks;
    return is_ready(member) && (member->rank < count->voters ||
                                (is_explained && !is_suspect(quorum->membership, member->rank)));
}

static struct count count_responses(const struct quorum *quorum, int64_t now)
{
    const Verbena__Generation *last = quorum->generation;
    struct count count = {quorum->ran ? (int)last->n_members : generation_count_voters(last)};
    list_for_each (each, &quorum->everyone, struct participant, node) {
        if (each->rank < 0) {
            count.awaited_joiners += awaits_joiner(each, now);
            count.ready_joiners += is_ready(each);
            continue;
        }
        bool is_voter = each->rank < count.voters, leaves = each->status == ACCEPTOR_LEAVING;
        count.awaited += awaits_member(each, now);
        count.answering += participant_answers(each);
        count.votes += has_voted(each);
        count.yet_to_vote += participant_answers(each) && !has_voted(each);
        count.stuck += participant_answers(each) && !is_ready(each) && !leaves;
        count.absent += !is_ready(each);
        count.exited += each->reach == REACH_EXITED;
        count.unreachable += each->reach == REACH_NO_PATH;
        count.may_return += is_voter && !leaves && !each->gone && each->reach != REACH_EXITED;
        count.ready_voters += is_voter && is_ready(each);
        count.lost_voters += is_voter && !is_ready(each) && !(leaves && quorum->ran);
        count.blamed_newcomers += !is_voter && is_suspect(quorum->membership, each->rank);
        count.superseded |= each->superseded;
    }
    /* Newcomers have none of the job's state, and cannot go on by themselves. */
    for (size_t rank = 0; count.ready_voters && rank < last->n_members; rank++)
        count.kept += is_kept(&quorum->members[rank], &count);
    return count;
}

/* ---- Drawing up the next generation ---- */

/* Makes vb_reform fail on all ranks, with the last error. */
static vb_status abort_vote(struct quorum *quorum, vb_status status)
{
    struct kept_error reason = keep_error();
    Verbena__Failure failure = failure_of(status, reason.text);
    quorum_send(quorum, VERBENA__PAXOS_MESSAGE__KIND_ABORT, &failure);
    restore_error(&reason);
    return status;
}

/* After a failure the survivors go on without joiners if they reach the minimum. A joiner needs the
 * application's state first, which the survivors can hand over at a later vb_admit. */
static int room_for_joiners(const struct quorum *quorum, const struct count *count)
{
    const struct settings *settings = quorum->membership->settings;
    bool wanted = (quorum->ran && !quorum->saw_failure && !count->lost_voters) ||
                  count->kept < settings->min_ranks;
    return wanted && count->kept ? (int)MAX(settings->max_ranks - count->kept, 0) : 0;
}

/* A restart is spent on a failure of a generation that ran, or on the loss of a member that has
 * run. A second failure while re-forming is part of the first, and a preemption or a lease that ran
 * out is only a pause. */
static bool spends_restart(const struct quorum *quorum, const struct count *count)
{
    if (!quorum->ran)
        return count->lost_voters && !quorum->generation->after_failure;
    return count->lost_voters || (quorum->saw_failure && !quorum->excused);
}

/* Lists the members and the lost ranks of the next generation. Their previous ranks refer to the
 * last generation that ran. If this one failed before all had joined it, the application never saw
 * it, so its previous ranks and its lost ranks carry over. */
static void assign_ranks(const struct quorum *quorum, const struct count *count,
                         Verbena__Generation *next)
{
    const Verbena__Generation *last = quorum->generation;
    bool ran = quorum->ran;
    int room = room_for_joiners(quorum, count);
    for (size_t i = 0; !ran && i < last->n_lost; i++)
        next->lost[next->n_lost++] = last->lost[i];
    list_for_each (participant, &quorum->everyone, struct participant, node) {
        Verbena__MemberInfo *listed = &participant->listed;
        *listed = *participant->info;
        if (ran || participant->rank < 0)
            listed->previous_rank = participant->rank;
        if (participant->rank >= 0 ? count->kept && is_kept(participant, count)
                                   : is_ready(participant) && room-- > 0)
            next->members[next->n_members++] = listed;
        else if (listed->previous_rank >= 0)
            next->lost[next->n_lost++] = listed;
    }
}

static int compare_previous_ranks(const void *one, const void *other)
{
    int32_t first = (*(Verbena__MemberInfo *const *)one)->previous_rank;
    int32_t second = (*(Verbena__MemberInfo *const *)other)->previous_rank;
    return (first > second) - (first < second); /* a peer may claim any rank, so no subtraction */
}

static vb_status compose(struct quorum *quorum, const struct count *count)
{
    const Verbena__Generation *last = quorum->generation;
    Verbena__Generation next = *last;
    next.number++;
    next.after_failure =
        count->lost_voters || (quorum->ran ? quorum->saw_failure : last->after_failure);
    next.restarts += spends_restart(quorum, count);
    next.n_members = next.n_lost = 0;
    int64_t limit = quorum->membership->settings->max_restarts;
    if (limit >= 0 && next.restarts > limit)
        return abort_vote(quorum, membership_fail_for_restarts(quorum->membership));

    size_t most = last->n_members + last->n_lost + count->ready_joiners;
    if (!(next.members = heap_calloc(2 * most, sizeof(Verbena__MemberInfo *))))
        return VB_ERR_NOMEM;
    next.lost = next.members + most;
    assign_ranks(quorum, count, &next);
    qsort(next.lost, next.n_lost, sizeof(Verbena__MemberInfo *), compare_previous_ranks);
    vb_status status = generation_copy(&next, &quorum->proposal);
    free(next.members);
    return status;
}

/* Has the rendezvous server refuse joiners that did not answer. Otherwise each vb_admit would wait
 * for them again. */
static void dismiss_unreachable_joiners(struct quorum *quorum, int64_t now)
{
    list_for_each (participant, &quorum->everyone, struct participant, node)
        if (participant->rank < 0 && !participant_answers(participant) &&
            !awaits_joiner(participant, now))
            rendezvous_client_dismiss(quorum->membership->rendezvous, participant->info->id);
}

/* ---- The steps. VB_PENDING means that something is missing, and the last error says what. ---- */

static struct short_text name_of(const struct participant *member)
{
    struct roster roster = {.members = member->quorum->generation->members};
    return roster_name(&roster, member->rank);
}

static vb_status lack_quorum(const struct quorum *quorum, const struct count *count)
{
    struct membership *membership = quorum->membership;
    bool uses_etcd = settings_use_etcd(membership->settings);
    int size = (int)quorum->generation->n_members;
    if (count->superseded)
        return FAIL(VB_ERR_EVICTED, "the job has gone on without %s",
                    name_of(&quorum->members[quorum->rank]).text);
    /* The coordinator gave up on this rank, and all the others have exited since. */
    if (membership->control->status == VB_ERR_EVICTED && count->exited == size - 1 &&
        !quorum->proposal && !uses_etcd)
        return FAIL(VB_ERR_EVICTED, "%s", membership->control->cause);
    /* Those that stay may have decided without this rank, and finished. If a firewall only makes it
     * look so, they do not need its vote: where one side lacks a quorum, the other has it. */
    if (membership->change.leaving && quorum->ran && !count->may_return && !count->yet_to_vote &&
        !uses_etcd)
        return FAIL(VB_ERR_EVICTED, "all ranks that were to stay have exited");
    if (uses_etcd && !membership->registry.wants_members) {
        membership->registry.wants_members = true;
        registry_hurry(&membership->registry);
    }
    char names[KIB] = "";
    for (int rank = 0, named = 0; rank < size && named < NAMED_MAX; rank++)
        if (!has_voted(&quorum->members[rank]))
            text_append(names, sizeof names, "%s%s", named++ ? ", " : "",
                        name_of(&quorum->members[rank]).text);
    return FAIL(VB_PENDING,
                "only %d of the %d ranks have voted, and it takes more than half, or half with "
                "rank 0; the others, such as %s, may be running on beyond reach%s",
                count->votes, size, names,
                uses_etcd ? ", since they still hold leases in etcd"
                          : ". With VERBENA_RDZV_BACKEND=etcd, any number can re-form");
}

/* A generation below the minimum is proposed only to let go of ranks that leave or are left out. It
 * never runs: its members vote again once joiners have come, and then need no votes from those.
 *
 * An empty generation ends the job, so it must not evict a paused rank that has the job's state. */
static vb_status propose(struct quorum *quorum, const struct count *count)
{
    struct membership *membership = quorum->membership;
    const struct settings *settings = membership->settings;
    int size = count->kept + MIN(count->ready_joiners, room_for_joiners(quorum, count));
    if (quorum->earlier) {
        quorum->proposal = quorum->earlier;
        quorum->earlier = NULL;
    } else if (!count->kept && quorum->rank >= count->voters) {
        /* If it waited, its lease would keep the job from starting anew. */
        return FAIL(VB_ERR_PEER, "this rank cannot join, since no rank that has the job's state is "
                                 "ready to go on");
    } else if (!count->kept && count->may_return) {
        return FAIL(VB_PENDING, "none of the ranks that stay is ready to go on");
    } else if (count->kept && size < settings->min_ranks &&
               count->kept == count->answering - count->stuck) {
        return FAIL(VB_PENDING,
                    "the group is down to %d of the %" PRId64
                    " ranks that it needs (min_replicas times nproc_per_node)",
                    size, settings->min_ranks);
    } else {
        TRY(compose(quorum, count));
    }
    if (settings_use_etcd(settings)) {
        membership->registry.proposal = quorum->proposal;
        registry_hurry(&membership->registry);
    } else {
        quorum_send(quorum, VERBENA__PAXOS_MESSAGE__KIND_PROPOSE, quorum->proposal);
    }
    return VB_OK;
}

static bool next_members_have_exited(const struct quorum *quorum)
{
    list_for_each (each, &quorum->everyone, struct participant, node)
        if (each->rank >= 0 && generation_find(quorum->proposal, each->info->id) >= 0 &&
            !each->gone && each->reach != REACH_EXITED)
            return false;
    return true;
}

/* A proposer that leaves takes its vote with it. So it learns the decision only from a rank that
 * stays, which it calls again once that has hung up on the news. It tells the newcomers
 * before those, since nobody else would tell them again after a reset. Those that stay may also
 * hear the news, finish and exit before that call, and then nobody needs the vote. */
static vb_status decide(struct quorum *quorum)
{
    const Verbena__Generation *next = quorum->proposal;
    if (!next->n_members || (quorum->is_chosen && next_members_have_exited(quorum)) ||
        generation_find(next, quorum->membership->id) >= 0) {
        membership_learn(quorum->membership, next);
        return VB_OK;
    }
    bool awaits_newcomer = false;
    quorum->is_chosen = true;
    list_for_each (joiner, &quorum->everyone, struct participant, node) {
        if (joiner->rank >= 0 || joiner->has_heard || has_failed_call(joiner) ||
            generation_find(next, joiner->info->id) < 0)
            continue;
        quorum_tell_decision(joiner);
        awaits_newcomer = true;
    }
    for (size_t rank = 0; !awaits_newcomer && rank < quorum->generation->n_members; rank++)
        if (generation_find(next, quorum->members[rank].info->id) >= 0)
            quorum_tell_decision(&quorum->members[rank]);
    return FAIL(VB_PENDING, "no rank that stays has heard of the next generation");
}

/* Takes the next step if it can; VB_OK means to look again later. A value from an earlier ballot is
 * proposed unchanged, so for that the proposer needs only a quorum, and waits for nobody else. */
static vb_status lead(struct quorum *quorum, int64_t now)
{
    struct membership *membership = quorum->membership;
    if (membership->registry.proposal)
        return VB_OK;
    TRY(quorum_keep_connected(quorum));
    struct count count = count_responses(quorum, now);
    bool is_quorate = has_quorum(quorum);
    if (quorum->proposal && is_quorate)
        return decide(quorum);
    quorum->was_cut_off |= !is_quorate && count.unreachable;
    if (count.awaited && !(quorum->earlier && is_quorate))
        return VB_OK;
    bool has_recovered = is_quorate && quorum->was_cut_off;
    quorum->was_cut_off = !is_quorate;
    if (!is_quorate)
        return lack_quorum(quorum, &count);
    /* The network may have just healed, and the first to answer must not outrun the rest. */
    if (has_recovered && !quorum->earlier) {
        quorum_call_again(quorum);
        return quorum_keep_connected(quorum);
    }
    if (count.awaited_joiners && !quorum->earlier &&
        count.ready_joiners < room_for_joiners(quorum, &count))
        return VB_OK;
    if (!participant_answers(&quorum->members[quorum->rank]))
        return FAIL(VB_PENDING, "this rank cannot reach its own port, at %s",
                    membership->info->address);
    TRY(propose(quorum, &count));
    dismiss_unreachable_joiners(quorum, now);
    return VB_OK;
}

/* ---- Taking turns ---- */

/* The rank that was lost takes no turn, and those that leave come last. */
static int64_t next_turn(const struct membership *membership, int64_t now)
{
    int turns = generation_find(membership->latest, membership->id),
        evicted = membership->control->evicted;
    turns += membership->change.leaving ? (int)membership->latest->n_members : 0;
    return now + MIN(turns - (evicted >= 0 && evicted < turns), TURNS_MAX) * TURN;
}

void proposer_stop(struct membership *membership)
{
    membership->registry.proposal = NULL;
    membership->registry.wants_members = false;
    quorum_close(&membership->proposer.quorum);
}

void proposer_start(struct membership *membership)
{
    struct proposer *proposer = &membership->proposer;
    proposer->start = loop_now(membership->loop);
    proposer->turn = next_turn(membership, proposer->start);
    proposer->warning = proposer->start + SECOND;
    proposer->round = 0;
}

static vb_status open_round(struct membership *membership)
{
    struct proposer *proposer = &membership->proposer;
    const Verbena__Generation *latest = membership->latest;
    struct vote own = vote_enter(membership->detector.own, latest->number);
    proposer->round = MAX(proposer->round, ballot_round(own.promised)) + 1;
    if (proposer->round > BALLOT_ROUNDS)
        return FAIL(VB_ERR_PEER, "the ranks cannot agree who leads the vote: some reach each other "
                                 "and some do not; check the network");
    log_info("proposing a successor to generation %" PRIu64 ", round %u", latest->number,
             proposer->round);
    return quorum_open(membership,
                       ballot_of(proposer->round, generation_find(latest, membership->id)),
                       &proposer->quorum);
}

/* Waits while another rank leads the vote, and leads it if none has by this rank's turn. */
static vb_status take_turn(struct membership *membership, int64_t now)
{
    struct proposer *proposer = &membership->proposer;
    if (registry_is_fenced(&membership->registry)) {
        proposer_stop(membership);
        proposer->start = now;
        return FAIL(VB_PENDING, "this rank has no lease in etcd%s%s",
                    membership->registry.problem[0] ? ": " : "", membership->registry.problem);
    }
    if (proposer->quorum && proposer->quorum->rival) {
        /* A random pause that grows, or else two proposers that cannot reach each other would keep
         * outbidding each other. */
        proposer->round = MAX(proposer->round, ballot_round(proposer->quorum->rival));
        proposer->turn =
            now + TURN +
            (int64_t)(hash_mix(membership->id, now) % (20 * TURN * MIN(proposer->round, 100)));
        proposer_stop(membership);
    }
    if (proposer->quorum)
        return lead(proposer->quorum, now);
    if (acceptor_has_leader(membership))
        proposer->turn = NEVER;
    else if (proposer->turn == NEVER)
        proposer->turn = next_turn(membership, now);
    if (now < proposer->turn)
        return VB_OK;
    TRY(open_round(membership));
    return lead(proposer->quorum, now);
}

vb_status proposer_advance(struct membership *membership, int64_t now)
{
    struct proposer *proposer = &membership->proposer;
    vb_status status = take_turn(membership, now);
    struct quorum *quorum = proposer->quorum;
    if (status != VB_PENDING)
        return status;
    if (now >= proposer->warning && !(quorum && quorum->proposal)) {
        log_warn("waiting to re-form: %s", vb_last_error());
        proposer->warning = NEVER;
    }
    status = membership_check_deadline(membership, now);
    /* A newcomer's patience is its own. */
    if (status != VB_OK && quorum &&
        (quorum->ran || quorum->rank < generation_count_voters(quorum->generation)))
        return abort_vote(quorum, status);
    return status;
}

/* A rank that misses the decision has to lead a round of its own to learn it, and a joiner cannot
 * even do that. So the proposer keeps its connections until all have read it. */
void proposer_announce(struct membership *membership)
{
    struct proposer *proposer = &membership->proposer;
    struct quorum *quorum = proposer->quorum;
    if (!quorum)
        return;
    quorum_announce(quorum);
    proposer->quorum = NULL;
    proposer_stop(membership);
    quorum_close(&proposer->announcing);
    proposer->announcing = quorum;
}
