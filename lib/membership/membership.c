/* Every event only records what it has learnt, and asks for a review. The review then takes the
 * steps that have become possible, so no step runs inside another. */
#include "membership/membership.h"

#include <inttypes.h>

#include "base/log.h"
#include "base/message.h"
#include "control/heartbeat.h"
#include "membership/vote.h"

/* How often a rank in vb_reform looks at its deadlines. */
#define LOOK_INTERVAL (50 * MILLISECOND)

static bool is_adopted(const struct membership *membership)
{
    return membership->latest && membership->latest == membership->roster->generation;
}

static bool may_run(const struct membership *membership, const Verbena__Generation *generation)
{
    return (int64_t)generation->n_members >= membership->settings->min_ranks;
}

static bool has_given_up(const struct membership *membership)
{
    return membership->change.outcome != VB_OK && membership->change.outcome != VB_PENDING;
}

void membership_review_soon(struct membership *membership)
{
    loop_set_timer(membership->loop, &membership->review_timer, 0);
}

Verbena__Response__Status membership_status(const struct membership *membership)
{
    if (membership->change.leaving || has_given_up(membership))
        return ACCEPTOR_LEAVING;
    if (membership->change.outcome != VB_PENDING)
        return ACCEPTOR_BUSY;
    return registry_is_fenced(&membership->registry) ? ACCEPTOR_FENCED : ACCEPTOR_READY;
}

/* ---- The end of a change ---- */

static void conclude(struct membership *membership, vb_status outcome)
{
    struct change *change = &membership->change;
    change->outcome = outcome;
    if (outcome != VB_OK)
        text_copy(change->problem, sizeof change->problem, vb_last_error());
    membership_review_soon(membership);
    membership->concluded(membership->owner);
}

void membership_give_up(struct membership *membership, vb_status status)
{
    if (membership->change.outcome != VB_PENDING)
        return;
    conclude(membership, status);
    if (status == VB_ERR_ABORTED && membership->latest)
        membership_end(membership, FATE_STOPPED);
}

/* With the last error. */
static void evict(struct membership *membership, vb_status status)
{
    if (membership->change.outcome == VB_ERR_EVICTED || membership->change.outcome == status)
        return;
    conclude(membership, status);
    if (membership->roster->generation)
        control_report(membership->control, status);
}

/* A member enrols in etcd as soon as it has a generation. But only rank 0 does so before the first
 * generation runs, since it can store that only while nobody is enrolled. */
static void follow_in_etcd(struct membership *membership)
{
    if (membership->registry.client &&
        (membership->latest->number || membership->control->joined || membership->registry.own))
        registry_follow(&membership->registry, membership->latest);
}

void membership_learn(struct membership *membership, const Verbena__Generation *generation)
{
    const Verbena__Generation *last = membership->latest;
    const struct roster *roster = membership->roster;
    int rank = generation_find(generation, membership->id);
    bool is_first = !last;
    bool is_news =
        is_first ? rank >= 0 : generation->job == last->job && generation->number > last->number;
    Verbena__Generation *copy = is_news ? message_copy(generation) : NULL;
    if (!copy)
        return;
    if (!is_adopted(membership))
        message_free(&membership->latest);
    message_free(&membership->acceptor.accepted);
    membership->latest = copy;
    membership->change.after_failure = false;
    membership->registry.founding = false;
    follow_in_etcd(membership);
    proposer_announce(membership);
    membership_review_soon(membership);
    if (rank < 0) {
        error_set("the job has gone on to generation %" PRIu64 " without %s", copy->number,
                  roster->generation ? roster_name(roster, roster->rank).text : "this rank");
        if (roster->generation && !membership->control->joined)
            error_set("%s, since %s", vb_last_error(), membership->control->cause);
        evict(membership, VB_ERR_EVICTED);
        return;
    }
    failure_detector_publish(&membership->detector, copy, rank);
    if (membership->rendezvous && is_first)
        rendezvous_client_claim(membership->rendezvous);
    if (membership->change.outcome != VB_PENDING)
        return;
    if (may_run(membership, copy))
        conclude(membership, VB_OK);
    else
        proposer_start(membership);
}

/* ---- Coming in ---- */

vb_status membership_introduce(struct membership *membership,
                               const struct rendezvous_addresses *addresses,
                               Verbena__MemberInfo *info)
{
    message_free(&membership->info);
    membership->info = info;
    membership->addresses = *addresses;
    membership->roster->store_host = addresses->store;
    info->id = membership->id;
    info->previous_rank = VB_NEWCOMER;
    info->liveness_fd = membership->detector.fd;
    if (!info->problem[0] &&
        (membership->settings->world_size > 1 || membership->settings->elastic))
        TRY(control_listener_open(&membership->listener, membership->loop, &addresses->listen,
                                  &info->control_port));
    struct liveness_page *page = membership->detector.own;
    text_copy(page->address, sizeof page->address, info->address);
    page->port = (int)info->control_port;
    return VB_OK;
}

/* A first generation is taken only through confirm_first_generation. */
static void on_rendezvous_news(void *membership, const Verbena__Generation *heard)
{
    if (heard && heard->number)
        membership_learn(membership, heard);
    membership_review_soon(membership);
}

void membership_join(struct membership *membership, struct worker *worker)
{
    const struct settings *settings = membership->settings;
    struct rendezvous_context context = {settings,
                                         membership->loop,
                                         worker,
                                         &membership->addresses,
                                         membership->info,
                                         &membership->detector,
                                         &membership->latest,
                                         membership->registry.problem,
                                         on_rendezvous_news,
                                         membership};
    membership->change.outcome = VB_PENDING;
    vb_status status = rendezvous_client_open(&context, &membership->rendezvous);
    if (status != VB_OK)
        conclude(membership, status);
    if (status != VB_OK || !settings_use_etcd(settings))
        return;
    if (!settings->job_id[0])
        log_warn("VERBENA_JOB_ID is not set, so any other job without one in this etcd counts "
                 "as the same job");
    registry_open(&membership->registry, membership->rendezvous);
}

/* Takes the first generation from the rendezvous server, after two last checks that no old group is
 * still running: the predecessor must not have voted meanwhile, and with etcd, rank 0 must be the
 * first to store a generation. */
static vb_status confirm_first_generation(struct membership *membership)
{
    struct rendezvous_client *client = membership->rendezvous;
    struct registry *registry = &membership->registry;
    struct liveness_page *predecessor = membership->detector.predecessor;
    if (client->predecessor.size && vote_seal(predecessor) && !client->predecessor.voted)
        return FAIL(VB_ERR_PEER, "the job's survivors re-formed just as it was to be restarted");
    if (registry->client && !registry->own &&
        generation_find(client->first_generation, membership->id) == 0) {
        registry->founding = true;
        registry_follow(registry, client->first_generation);
    }
    if (registry->founding)
        return VB_OK;
    if (client->met_at.length)
        membership->roster->store_host = client->met_at;
    membership_learn(membership, client->first_generation);
    return membership->latest ? VB_OK : VB_ERR_NOMEM;
}

static vb_status await_first_generation(struct membership *membership)
{
    const struct rendezvous_client *client = membership->rendezvous;
    if (client->first_generation)
        TRY(confirm_first_generation(membership));
    return membership->latest || client->status == VB_OK
               ? VB_OK
               : FAIL(client->status, "%s", client->problem);
}

vb_status membership_adopt(struct membership *membership)
{
    if (has_given_up(membership))
        return FAIL(membership->change.outcome, "%s", membership->change.problem);
    roster_take(membership->roster, membership->latest, membership->id);
    log_configure(membership->settings->debug, membership->roster->rank);
    return VB_OK;
}

static bool on_generation_runs(void *owner)
{
    struct membership *membership = owner;
    const struct roster *roster = membership->roster;
    membership->change.deadline = NEVER;
    follow_in_etcd(membership);
    liveness_poll_start(&membership->liveness_poll);
    /* All have met, and the port is free for the program or its next vb_init. */
    if (membership->rendezvous && !membership->settings->elastic)
        rendezvous_server_close(&membership->rendezvous->server);
    return vote_note_run(membership->detector.own, roster->generation->number, roster->rank == 0);
}

static void warn_of_equal_hosts(const struct membership *membership)
{
    const struct roster *roster = membership->roster;
    int beside_rank_0 = 0;
    for (int rank = 0; rank < roster->size; rank++)
        beside_rank_0 += roster->members[rank]->host == roster->members[0]->host;
    if (roster->rank == 0 && roster->size - beside_rank_0 >= membership->settings->min_ranks &&
        !is_quorum(roster->size - beside_rank_0, false, roster->size))
        log_warn("%s has %d of the job's %d ranks, so the others cannot re-form if it is lost "
                 "whole; use more hosts, or VERBENA_RDZV_BACKEND=etcd",
                 roster->members[0]->host_name, beside_rank_0, roster->size);
}

void membership_open_generation(struct membership *membership)
{
    const struct roster *roster = membership->roster;
    control_listener_admit_early_ranks(&membership->listener);
    liveness_poll_start(&membership->liveness_poll);
    int vanished = failure_detector_watch(&membership->detector, roster);
    if (roster->generation->number && vanished >= 0)
        control_report_death(membership->control, vanished);
    /* A proposer may have called to end this generation before this rank had adopted it. Its
     * Prepare had no effect then, so the generation is ended now. */
    if (vote_enter(membership->detector.own, roster->generation->number).promised)
        control_report(membership->control,
                       FAIL(VB_ERR_PEER, "generation %" PRIu64 " failed before %s had joined it",
                            roster->generation->number, roster_name(roster, roster->rank).text));
    if (!roster->generation->number && membership->settings->elastic &&
        !settings_use_etcd(membership->settings))
        warn_of_equal_hosts(membership);
}

/* ---- Going on ---- */

/* A job of one has no control listener, and nobody to ask. */
static vb_status reform_alone(struct membership *membership)
{
    Verbena__Generation *next;
    if (membership->change.leaving)
        return FAIL(VB_ERR_EVICTED, "the job's only rank has left");
    TRY(generation_copy(membership->latest, &next));
    next->number++;
    next->restarts++;
    next->members[0]->previous_rank = 0;
    membership_learn(membership, next);
    message_free(&next);
    return is_adopted(membership) ? VB_ERR_NOMEM : VB_OK;
}

vb_status membership_fail_for_restarts(const struct membership *membership)
{
    return FAIL(VB_ERR_ABORTED,
                "the job has no restart left of its %" PRId64
                " (max_restarts, or VERBENA_MAX_RESTARTS): %s",
                membership->settings->max_restarts, membership->control->cause);
}

vb_status membership_check_deadline(struct membership *membership, int64_t now)
{
    int64_t *deadline = &membership->change.deadline,
            timeout_ms = membership->settings->join_timeout_ms;
    *deadline = MIN(*deadline, clock_add_ms(now, timeout_ms));
    if (now < *deadline)
        return VB_OK;
    return FAIL(VB_ERR_TIMEOUT,
                "no new generation within %" PRId64 " ms (VERBENA_JOIN_TIMEOUT_MS): %s; the last "
                "ended because %s",
                timeout_ms, vb_last_error(), membership->control->cause);
}

static vb_status check_allowed(struct membership *membership)
{
    const struct settings *settings = membership->settings;
    const Verbena__Generation *last = membership->latest;
    /* A rank that all can reach to vote, but not to join, would be chosen again for ever. */
    if (!membership->control->joined && generation_count_voters(last) == (int)last->n_members) {
        error_set("its ranks can vote, but cannot all reach rank 0");
        return membership_check_deadline(membership, loop_now(membership->loop));
    }
    /* The proposer checks the limit too, but this needs no quorum. */
    if (membership->change.after_failure && membership->control->joined &&
        !membership->control->excused && membership->control->status != VB_ERR_EVICTED &&
        settings->max_restarts >= 0 && last->restarts >= settings->max_restarts)
        return membership_fail_for_restarts(membership);
    return VB_OK;
}

void membership_reform(struct membership *membership, bool after_failure, bool leaving)
{
    struct change *change = &membership->change;
    if (change->outcome == VB_ERR_EVICTED)
        return;
    if (has_given_up(membership)) /* the application tries again */
        change->deadline = NEVER;
    change->outcome = VB_OK;
    if (!is_adopted(membership) && may_run(membership, membership->latest))
        return;
    change->outcome = VB_PENDING;
    change->after_failure = after_failure;
    change->leaving = leaving;
    proposer_start(membership);
    membership_review_soon(membership);
    vb_status status = check_allowed(membership);
    if (status == VB_OK && !membership->info->control_port)
        status = reform_alone(membership);
    if (status != VB_OK)
        membership_give_up(membership, status);
}

/* A first generation has no state to lose, and its error is best shown at once. A newcomer that has
 * timed out by itself has waited long enough. */
bool membership_may_retry(const struct membership *membership, vb_status status)
{
    const struct roster *roster = membership->roster;
    bool is_tired = membership->control->timed_out &&
                    roster->rank >= generation_count_voters(roster->generation);
    return (status == VB_ERR_PEER || status == VB_ERR_TIMEOUT || status == VB_ERR_EVICTED) &&
           !has_given_up(membership) && membership->latest->number && !is_tired;
}

bool membership_expects_latecomers(const struct membership *membership)
{
    const struct coordinator *coordinator = &membership->control->coordinator;
    const struct rendezvous_client *client = membership->rendezvous;
    return (coordinator->ranks && coordinator->joined < membership->roster->size) ||
           (client && client->server && rendezvous_server_expects_latecomers(client->server));
}

Verbena__MemberInfo *membership_next_joiner(const struct membership *membership)
{
    const Verbena__Queue *queue = rendezvous_client_queue(membership->rendezvous);
    if (!queue || membership->roster->size >= membership->settings->max_ranks)
        return NULL;
    /* The server may still list a joiner that has just been taken in. */
    for (size_t i = 0; i < queue->n_joiners; i++)
        if (generation_find(membership->roster->generation, queue->joiners[i]->id) < 0)
            return queue->joiners[i];
    return NULL;
}

void membership_end(struct membership *membership, enum member_fate fate)
{
    membership->detector.own->fate = fate;
    if (membership->rendezvous && fate != FATE_LEFT)
        rendezvous_client_finish(membership->rendezvous,
                                 fate == FATE_STOPPED ? VB_ERR_ABORTED : VB_OK);
}

bool membership_has_failed(const struct membership *membership)
{
    return membership->roster->generation && membership->control->state >= CONTROL_FAILING &&
           membership->change.outcome != VB_PENDING;
}

/* ---- Events ---- */

static void on_called(void *owner, struct connection *connection, bool is_proposer)
{
    struct membership *membership = owner;
    if (!is_proposer) {
        membership->status_asked(membership->owner, connection);
        return;
    }
    acceptor_add_proposer(membership, connection);
    liveness_poll_start(&membership->liveness_poll);
}

static enum poll_need check_neighbours(void *owner)
{
    struct membership *membership = owner;
    for (int rank; (rank = failure_detector_next_loss(&membership->detector)) >= 0;) {
        control_report_death(membership->control, rank);
        acceptor_respond_to_all(membership);
    }
    if (!membership->detector.count)
        return POLL_NEVER;
    if (!list_empty(&membership->acceptor.proposers))
        return POLL_ALWAYS;
    /* The neighbours need the processor to get ready, and a death shows on its sockets too. */
    return membership->control->state == CONTROL_JOINING ? POLL_SLOWLY : POLL_DURING_WAITS;
}

/* The patience is the proposer's, for a member that answers but does not call vb_reform. */
static void beat_for_launcher(const struct membership *membership)
{
    const struct settings *settings = membership->settings;
    vb_status cause = membership->control->status;
    int64_t patience_ms = cause == VB_ERR_EVICTED
                              ? MIN(settings->timeout_ms, settings->heartbeat_timeout_ms)
                              : proposer_patience_ms(membership, membership->roster->rank);
    membership->detector.own->blamed =
        cause == VB_ERR_EVICTED || (cause == VB_ERR_TIMEOUT && !membership->control->timed_out);
    liveness_beat(membership->detector.own, settings->heartbeat_timeout_ms,
                  membership_has_failed(membership) ? patience_ms : 0);
    if (membership->detector.own->notice == NOTICE_LEAVE_NOW &&
        membership->control->state == CONTROL_RUNNING) {
        const struct roster *roster = membership->roster;
        membership->control->excused = true;
        control_report(membership->control,
                       FAIL(VB_ERR_PEER, "%s is leaving, since its launcher was told to end",
                            roster_name(roster, roster->rank).text));
    }
}

/* Another group may take the job over once this member's lease has run out, so it stops first. */
static void check_fence(struct membership *membership)
{
    const struct roster *roster = membership->roster;
    if (!is_adopted(membership) || membership->control->state >= CONTROL_LEAVING ||
        !registry_is_fenced(&membership->registry))
        return;
    membership->control->excused = true;
    control_report(
        membership->control,
        FAIL(VB_ERR_PEER,
             "%s has not reached etcd in time, and has lost its lease of %" PRId64
             " s (VERBENA_HEARTBEAT_TIMEOUT_MS), so the job may have been started afresh",
             roster_name(roster, roster->rank).text,
             registry_lease_ms(membership->settings) / 1000));
}

static void review(struct timer *timer, int64_t now)
{
    struct membership *membership = container_of(timer, struct membership, review_timer);
    struct registry *registry = &membership->registry;
    struct change *change = &membership->change;
    check_fence(membership);
    if (registry->status != VB_OK)
        evict(membership, FAIL(registry->status, "%s", registry->problem));

    if (change->outcome == VB_PENDING) {
        vb_status status = membership->latest ? proposer_advance(membership, now)
                                              : await_first_generation(membership);
        if (status != VB_OK)
            membership_give_up(membership, status);
    }
    if (membership->acceptor.status != membership_status(membership))
        acceptor_respond_to_all(membership);

    int64_t turn = membership->proposer.turn;
    if (change->outcome != VB_PENDING)
        proposer_stop(membership);
    else if (membership->latest && !timer_is_set(&membership->loop->timers, timer))
        loop_set_timer(membership->loop, timer,
                       MIN(now + LOOK_INTERVAL, turn > now ? turn : NEVER));
}

/* Since this timer never stops, a much longer gap on the loop's clock is a pause of the process. */
static void on_beat_timer(struct timer *timer, int64_t now)
{
    struct membership *membership = container_of(timer, struct membership, beat_timer);
    int64_t interval = heartbeat_interval(membership->settings);
    membership->loop->clock.gap_max = interval + interval / 4 + 2 * MILLISECOND;
    loop_set_timer(membership->loop, timer, now + interval);
    check_fence(membership);
    control_beat(membership->control);
    acceptor_beat(membership);
    beat_for_launcher(membership);
    quorum_beat(membership->proposer.quorum);
    quorum_beat(membership->proposer.announcing);
    if (!membership->rendezvous)
        return;
    rendezvous_client_beat(membership->rendezvous);
    /* The job may have gone on, and none of the members that this rank knows be left to say so. */
    const struct quorum *quorum = membership->proposer.quorum;
    if (quorum && quorum->was_cut_off && !quorum->is_chosen)
        rendezvous_client_claim(membership->rendezvous);
}

/* ---- Opening and closing ---- */

vb_status membership_init(struct membership *membership)
{
    membership->listener = (struct control_listener){
        .settings = membership->settings,
        .roster = membership->roster,
        .coordinator = &membership->control->coordinator,
        .called = on_called,
        .owner = membership,
    };
    membership->control->gate = (struct run_gate){on_generation_runs, membership};
    membership->liveness_poll =
        (struct liveness_poll){membership->loop, check_neighbours, membership};
    membership->change.deadline = NEVER;
    list_init(&membership->listener.early_ranks);
    list_init(&membership->acceptor.proposers);
    membership->beat_timer.expired = on_beat_timer;
    membership->review_timer.expired = review;
    loop_set_timer(membership->loop, &membership->beat_timer, 0);
    membership->initialized = true;
    return failure_detector_open(&membership->detector, membership->settings, membership->id);
}

void membership_close(struct membership *membership)
{
    if (!membership->initialized)
        return;
    proposer_stop(membership);
    quorum_close(&membership->proposer.announcing);
    registry_close(&membership->registry);
    rendezvous_client_close(&membership->rendezvous);
    acceptor_close(&membership->acceptor);
    control_listener_close(&membership->listener);
    failure_detector_close(&membership->detector);
    if (!is_adopted(membership))
        message_free(&membership->latest);
    message_free(&membership->info);
}
