/* Decides when a link needs another set of queue pairs, and which rails it may have.
 *
 * A port that goes down raises an event, and a queue pair that breaks fails a completion. But a
 * path that drops everything shows only as work that does not complete, which the NIC reports after
 * half a minute. So the link thread looks at all links on a tick. It need not know which rail is at
 * fault, or whether any is: the probes of reconnect.c find that out.
 *
 * All times follow from VERBENA_IB_FAILOVER_MS, called the silence here. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/heap.h"
#include "base/log.h"
#include "transport/verbs/failover.h"

#define TICKS_IN_SILENCE 4
#define PAUSE_DOUBLINGS 6 /* from half the silence */
/* After so many changes that have not helped, a rail is to blame though it answers probes: it may
 * drop only long messages. */
#define FRUITLESS_MAX 1
#define NIC_TIMEOUT_UNIT 4096 /* nanoseconds */

/* A link widens after this much traffic. Every few wide links double it, so that memory grows only
 * with the logarithm of the traffic, and the busiest links still get their turn. */
#define WIDENING_BYTES MIB
#define WIDE_LINKS_PER_DOUBLING 8
#define PACKET_WORTH (4 * KIB)

static int64_t silence_of(const struct verbs *verbs)
{
    return verbs->transport.context->settings->ib_failover_ms * MILLISECOND;
}

/* As long as the NIC itself would have tried. */
static int64_t patience_without_rails(const struct verbs *verbs)
{
    const struct settings *settings = verbs->transport.context->settings;
    if (!verbs_fails_over(verbs))
        return 0;
    if (!settings->ib_timeout)
        return NEVER;
    return MAX((settings->ib_retry_count + 1) * NIC_TIMEOUT_UNIT << settings->ib_timeout,
               2 * silence_of(verbs));
}

/* ---- Widening ---- */

uint64_t health_traffic(const struct verbs_link *link)
{
    return link->large_bytes + (uint64_t)link->packets_filled * PACKET_WORTH;
}

bool health_deserves_width(const struct verbs_link *link, uint64_t traffic)
{
    const struct verbs *verbs = verbs_of(link);
    return !link->set->is_wide && !link->set->socket && traffic >= link->widens_at &&
           traffic >> MIN(verbs->wide_links / WIDE_LINKS_PER_DOUBLING, 63) >= WIDENING_BYTES &&
           verbs_can_widen(verbs);
}

void health_consider_widening(struct verbs_link *link)
{
    if (!link->exchange && health_deserves_width(link, health_traffic(link)))
        reconnect_request(link);
}

/* ---- A link's trouble ---- */

/* The last error is the cause. */
static void note_trouble(struct verbs_link *link, vb_status status)
{
    if (link->troubled_since)
        return;
    link->troubled_since = clock_now();
    link->trouble_status = status;
    link->trouble = strdup(vb_last_error());
    log_info("reconnecting to rank %d: %s", link->protocol.link.peer, vb_last_error());
}

static void end_trouble(struct verbs_link *link)
{
    free(link->trouble);
    link->trouble = NULL;
    link->troubled_since = 0;
    link->fruitless_changes = 0;
}

static void blame(struct verbs_link *link, const struct queue_pair *qp)
{
    link->blamed_rails |= 1U << rail_index(verbs_of(link), qp->rail);
}

void health_lose_set(struct qp_set *set, const struct queue_pair *qp, vb_status status)
{
    struct verbs_link *link = set->link;
    if (!verbs_fails_over(verbs_of(link)) && set == link->set) {
        verbs_link_fail(link, status);
        return;
    }
    if (set->is_broken)
        return;
    set->is_broken = set->is_holding = true;
    if (set != link->set)
        return;
    if (qp)
        blame(link, qp);
    note_trouble(link, status);
    if (!link->exchange)
        reconnect_request(link);
}

static bool has_lost_its_port(const struct queue_pair *qp)
{
    const struct verbs_port *port = &qp->rail->port;
    if (qp->rail->health == RAIL_DOWN)
        error_set("%s: %s", verbs_port_name(port).text, port->problem);
    else if (qp->own.lid != port->lid || memcmp(qp->own.gid, port->gid, sizeof port->gid) != 0)
        error_set("%s has a new address", verbs_port_name(port).text);
    else
        return false;
    return true;
}

/* A transfer may be slow and not stuck, and a change starts it afresh. So each that has not helped
 * doubles the patience. */
static bool is_stuck(const struct verbs_link *link, const struct queue_pair *qp)
{
    if (qp->quiet_ticks <= (unsigned)TICKS_IN_SILENCE << MIN(link->fruitless_changes, 16))
        return false;
    bool ethernet = qp->rail->port.ethernet;
    error_set("%s (%s) gets no answer from %s; the usual causes are a cable or switch that has "
              "failed, and an MTU that a switch does not carry",
              verbs_port_name(&qp->rail->port).text, qp_info_text(&qp->own, ethernet).text,
              qp_info_text(&qp->theirs, ethernet).text);
    return true;
}

/* A rail that answers probes and yet delivers nothing is most likely congested, and leaving it
 * would crowd the others. So it gets as long as the NIC would give it. */
static bool is_hopeless(const struct verbs_link *link)
{
    return link->fruitless_changes >= FRUITLESS_MAX &&
           clock_now() - link->troubled_since >= patience_without_rails(verbs_of(link));
}

bool health_needs_change(struct verbs_link *link)
{
    const struct qp_set *set = link->set;
    bool needs = set->is_broken;
    for (unsigned i = 0; !set->socket && i < set->qp_count; i++) {
        const struct queue_pair *qp = &set->qps[i];
        if (has_lost_its_port(qp)) {
            note_trouble(link, VB_ERR_SYSTEM);
            needs = true;
        } else if (is_stuck(link, qp)) {
            note_trouble(link, VB_ERR_PEER);
            needs = true;
            if (is_hopeless(link))
                blame(link, qp);
        }
    }
    if (needs && !link->troubled_since)
        note_trouble(link, FAIL(VB_ERR_SYSTEM, "the link has no queue pair that works"));
    return needs;
}

bool health_is_impatient(const struct verbs_link *link)
{
    return link->troubled_since && clock_now() - link->troubled_since >= silence_of(verbs_of(link));
}

/* ---- The rails that a link does without ---- */

static bool uses_rail(const struct qp_set *set, const struct rail *rail)
{
    for (unsigned i = 0; i < set->qp_count; i++)
        if (set->qps[i].rail == rail)
            return true;
    return false;
}

static bool pause_is_over(const struct absence *absence, const struct rail *rail)
{
    return clock_now() >= MAX(absence->since, rail->returned_at) + absence->pause;
}

/* A message on its way may lie in device memory, so no device joins that has not been tested. */
enum rail_health health_of_rail(const struct verbs_link *link, unsigned index)
{
    const struct verbs *verbs = verbs_of(link);
    const struct rail *rail = &verbs->rails[index];
    const struct absence *absence = &link->absences[index];
    bool is_blamed = link->blamed_rails & 1U << index;
    if (rail_is_resting(rail) ||
        (verbs->gpu_method && !rail->device->reaches_gpu && !uses_rail(link->set, rail)))
        return RAIL_DOWN;
    if (!is_blamed && (!absence->is_missed || pause_is_over(absence, rail)))
        return rail->health;
    return link->fruitless_changes > FRUITLESS_MAX ? RAIL_DOWN : MAX(rail->health, RAIL_SUSPECT);
}

/* Ports that look joined may not be, as between hosts that are cabled in a ring, and a port that is
 * left over may reach one whose counterpart cannot. So every other exchange that finds no rail
 * tries another pairing. But hosts that are alike keep one that has carried a packet: a crossed one
 * may work too, and be slower. */
unsigned health_choose_shift(const struct verbs_link *link)
{
    unsigned own = verbs_of(link)->rail_count, most = MAX(own, link->their_rail_count);
    if (link->failed_pairings % 2 == 0 || (own == link->their_rail_count && link->packets_arrived))
        return link->shift;
    return (link->shift + 1 + link->failed_pairings / 2 % most) % (most + 1);
}

/* The pause doubles, unless the rail has since worked for as long as the longest one. */
static void begin_absence(const struct verbs *verbs, struct absence *absence)
{
    int64_t now = clock_now(), shortest = silence_of(verbs) / 2;
    int64_t longest = shortest << PAUSE_DOUBLINGS;
    bool is_repeated = absence->pause && (absence->is_missed || now < absence->since + longest);
    absence->pause = is_repeated ? MIN(2 * absence->pause, longest) : shortest;
    absence->since = now;
    absence->is_missed = true;
}

static void end_absence(struct absence *absence, struct rail *rail)
{
    if (absence->is_avoided && --rail->avoiding_links == 0)
        log_info("%s is in use again", verbs_port_name(&rail->port).text);
    if (absence->is_missed)
        absence->since = clock_now();
    absence->is_missed = absence->is_avoided = false;
}

/* The refusal is NULL if the rail has had its queue pairs. */
static void avoid(struct verbs_link *link, struct absence *absence, struct rail *rail,
                  const char *refusal)
{
    if (absence->is_avoided)
        return;
    absence->is_avoided = true;
    if (rail->avoiding_links++)
        return;
    rail->failures++;
    struct short_text name = verbs_port_name(&rail->port);
    int peer = link->protocol.link.peer;
    if (refusal)
        log_warn("going on without %s towards rank %d: %s", name.text, peer, refusal);
    else
        log_warn("going on without %s, which is up but does not reach rank %d; check the cables "
                 "and switches between them, and their MTU",
                 name.text, peer);
}

static void take_rail_outcome(struct verbs_link *link, unsigned index,
                              const struct exchange_outcome *outcome)
{
    struct verbs *verbs = verbs_of(link);
    struct rail *rail = &verbs->rails[index];
    struct absence *absence = &link->absences[index];
    bool was_offered = outcome->offer->ends[index].health == RAIL_UP;
    bool is_unopened = outcome->unopened_rails & 1U << index;
    bool has_failed = is_unopened || (outcome->failed_rails | link->blamed_rails) & 1U << index;
    if (outcome->passed_rails & 1U << index) {
        end_absence(absence, rail);
        return;
    }
    if (was_offered && !has_failed && !(outcome->postponed_rails & 1U << index)) {
        absence->is_missed = false; /* the peer has held it back, and will try again */
        return;
    }
    if (was_offered || !absence->is_missed)
        begin_absence(verbs, absence);
    /* If it goes on working, its probe was only late, or went to another of the peer's ports. */
    bool still_works = !is_unopened && outcome->keeps_set && uses_rail(link->set, rail);
    if (!has_failed || still_works || rail->health == RAIL_DOWN)
        return;
    avoid(link, absence, rail, is_unopened ? outcome->refusal : NULL);
    /* The links that must now postpone the rail get their turn before this one's next. */
    absence->since = MAX(absence->since, rail->rests_until);
}

vb_status health_take_outcome(struct verbs_link *link, const struct exchange_outcome *outcome)
{
    const struct verbs *verbs = verbs_of(link);
    for (unsigned i = 0; i < verbs->rail_count; i++)
        take_rail_outcome(link, i, outcome);
    link->blamed_rails = 0;
    link->shift = outcome->passed_rails ? outcome->offer->shift : link->shift;
    link->failed_pairings =
        outcome->passed_rails ? 0 : link->failed_pairings + (outcome->failed_rails != 0);
    if (outcome->passed_rails || outcome->takes_socket || !health_needs_change(link))
        return VB_OK;
    int64_t waited = clock_now() - link->troubled_since;
    if (waited < patience_without_rails(verbs))
        return VB_OK;
    return FAIL(link->trouble_status, "no rail has joined it to rank %d for %.1f s, and %s: %s%s%s",
                link->protocol.link.peer, (double)waited / SECOND,
                outcome->lacks_descriptors ? "`ulimit -n` leaves one of them no room for TCP"
                                           : "TCP is not allowed",
                link->trouble ?: "", *outcome->refusal ? "; then " : "", outcome->refusal);
}

void health_note_change(struct verbs_link *link, const struct qp_set *next)
{
    struct verbs *verbs = verbs_of(link);
    int peer = link->protocol.link.peer;
    /* The old set may have failed since the outcome. No exchange would come to lift that blame, and
     * the rail would never be tried again. */
    link->blamed_rails = 0;
    if (next->socket && !verbs->warned_of_socket)
        log_warn("using TCP in place of RDMA to rank %d, until a rail reaches it again", peer);
    verbs->warned_of_socket |= next->socket != NULL;
    log_info("the link to rank %d now has %u rails and %u queue pairs", peer, next->rail_count,
             next->socket ? 0 : next->qp_count);
}

/* The last change has not helped if the oldest packet or write that it sent again is still due. */
void health_note_resumption(struct verbs_link *link, uint32_t packets, uint32_t writes)
{
    if ((link->has_resent_packets && packets == link->resumed_packets) ||
        (link->has_resent_writes && writes == link->resumed_writes))
        link->fruitless_changes++;
    else
        end_trouble(link);
    link->resumed_packets = packets;
    link->resumed_writes = writes;
    link->has_resent_packets = packets != link->packets_filled;
    link->has_resent_writes = writes != link->writes_begun;
}

/* ---- Judging a link ---- */

static bool has_work_in_flight(const struct qp_set *set)
{
    for (unsigned i = 0; i < set->qp_count; i++)
        if (set->qps[i].posted != set->qps[i].retired)
            return true;
    return false;
}

static bool misses_ready_rail(const struct verbs_link *link)
{
    for (unsigned i = 0; i < verbs_of(link)->rail_count; i++)
        if (link->absences[i].is_missed && health_of_rail(link, i) == RAIL_UP)
            return true;
    return false;
}

/* A port may take thousands of narrow links with it. Those that are idle can wait. */
bool health_wants_exchange(struct verbs_link *link)
{
    const struct qp_set *set = link->set;
    bool is_idle = !set->is_wide && !link->protocol.waiting && !has_work_in_flight(set) &&
                   link->packets_posted == link->packets_filled;
    if (is_idle && !set->is_broken && !set->socket)
        return health_deserves_width(link, health_traffic(link));
    return health_needs_change(link) ||
           ((set->is_wide || set->socket) && misses_ready_rail(link)) ||
           health_deserves_width(link, health_traffic(link));
}

static void judge_link(struct verbs_link *link)
{
    if (link->is_started && !link->has_failed && !link->exchange && health_wants_exchange(link))
        reconnect_request(link);
}

static void judge_links(struct verbs *verbs)
{
    list_for_each (link, &verbs->links, struct verbs_link, node)
        judge_link(link);
}

static bool is_quiet(const struct queue_pair *qp)
{
    return qp->posted != qp->retired && qp->retired == qp->retired_at_tick;
}

static bool has_quiet_qp(const struct qp_set *set)
{
    for (unsigned i = 0; i < set->qp_count; i++)
        if (is_quiet(&set->qps[i]))
            return true;
    return false;
}

/* The last few sends are not signalled, so only a later work request can show that they arrived. */
static void watch_for_silence(struct qp_set *set, struct queue_pair *qp)
{
    qp->quiet_ticks = is_quiet(qp) ? qp->quiet_ticks + 1 : 0;
    qp->retired_at_tick = qp->retired;
    if (qp->quiet_ticks < 2 || qp->signalled != qp->retired || set->is_broken)
        return;
    vb_status status = qp_post_probe(qp, qp->id | ID_SEND | qp->posted, NULL);
    if (status == VB_OK)
        qp->signalled = ++qp->posted;
    else
        health_lose_set(set, qp, status);
}

static void tend_link(struct verbs_link *link)
{
    struct verbs *verbs = verbs_of(link);
    struct qp_set *set = link->set;
    bool is_well = !link->exchange;
    for (unsigned i = 0; !set->socket && i < set->qp_count; i++) {
        watch_for_silence(set, &set->qps[i]);
        is_well &= !set->qps[i].quiet_ticks;
    }
    if (link->troubled_since && is_well && !health_needs_change(link))
        end_trouble(link);
    /* One rail is all that a narrow link wants. */
    for (unsigned i = 0; !set->is_wide && !set->socket && i < verbs->rail_count; i++)
        if ((link->absences[i].is_missed || link->absences[i].is_avoided) &&
            pause_is_over(&link->absences[i], &verbs->rails[i]))
            end_absence(&link->absences[i], &verbs->rails[i]);
    if (set->is_holding || link->writes_posted != link->writes_begun)
        verbs_flush_leftovers(link);
    judge_link(link);
}

/* ---- Ports and devices ---- */

/* Whatever shows the problem names the port first. */
static void set_problem(struct verbs_port *port, const char *problem)
{
    struct short_text name = verbs_port_name(port);
    size_t length = strlen(name.text);
    bool has_name = strncmp(problem, name.text, length) == 0 && problem[length] == ' ';
    text_copy(port->problem, sizeof port->problem, has_name ? "it" : "");
    text_append(port->problem, sizeof port->problem, "%s", problem + (has_name ? length : 0));
}

static void mark_down(struct rail *rail, const char *problem)
{
    rail->may_have_changed = true;
    if (rail->health == RAIL_DOWN)
        return;
    rail->health = RAIL_DOWN;
    rail->was_lost = true;
    set_problem(&rail->port, problem);
    if (rail->avoiding_links)
        return;
    rail->failures++;
    log_warn("going on without %s: %s", verbs_port_name(&rail->port).text, rail->port.problem);
}

void health_lose_rail(struct rail *rail)
{
    struct verbs *verbs = rail->device->verbs;
    if (!verbs_fails_over(verbs)) {
        verbs_fault(verbs, VB_ERR_SYSTEM);
        return;
    }
    mark_down(rail, vb_last_error());
    judge_links(verbs);
}

void health_lose_device(struct verbs_device *device)
{
    struct verbs *verbs = device->verbs;
    if (!verbs_fails_over(verbs)) {
        verbs_fault(verbs, VB_ERR_SYSTEM);
        return;
    }
    for (struct rail *rail = verbs->rails; rail < verbs->rails + verbs->rail_count; rail++) {
        if (rail->device != device)
            continue;
        mark_down(rail, vb_last_error());
        for (size_t i = 0; i < verbs->set_count; i++)
            if (verbs->sets[i] && uses_rail(verbs->sets[i], rail))
                health_lose_set(verbs->sets[i], NULL, VB_ERR_SYSTEM);
    }
    device->abandoned = true;
}

bool health_has_lost_device(const struct qp_set *set)
{
    bool has_lost = false;
    for (unsigned i = 0; !set->socket && i < set->qp_count; i++) {
        struct verbs_device *device = set->qps[i].rail->device;
        if (!device->failed)
            verbs_read_events(device);
        has_lost |= device->failed;
    }
    return has_lost;
}

vb_status health_excuse(const struct qp_set *set, vb_status status)
{
    if (status == VB_OK)
        return VB_OK;
    struct kept_error cause = keep_error();
    bool is_excused = health_has_lost_device(set) && set->is_broken;
    restore_error(&cause);
    return is_excused ? VB_OK : status;
}

/* A port may be active for a while before it has its address, so no event can be waited for. */
static void review_port(struct verbs *verbs, struct rail *rail)
{
    if (rail->device->failed || (rail->health != RAIL_DOWN && !rail->may_have_changed))
        return;
    struct rail fresh = *rail;
    rail->may_have_changed = false;
    if (SLOW_COMMAND(verbs, verbs_refresh_port(&fresh)) != VB_OK) {
        mark_down(rail, vb_last_error());
        return;
    }
    if (rail->may_have_changed)
        return;
    rail->port = fresh.port;
    if (rail->health == RAIL_DOWN) {
        rail->health = RAIL_UP;
        rail->returned_at = clock_now();
        log_info("%s works again", verbs_port_name(&rail->port).text);
    }
}

/* ---- The link thread ---- */

bool health_enter_step(struct verbs *verbs)
{
    if (!verbs->serves)
        return false;
    /* The step may be slow, so the engine must hear now of what this loop has just taken in. */
    loop_wake(verbs->transport.context->engine_loop);
    verbs->in_background_step = true;
    return true;
}

void health_leave_step(struct verbs *verbs)
{
    verbs->in_background_step = false;
    signal_raise(&verbs->background_step_ended);
}

static void set_tick(struct verbs *verbs)
{
    if (verbs->serves && verbs_fails_over(verbs))
        loop_set_timer(verbs->transport.context->link_loop, &verbs->tick_timer,
                       clock_now() + silence_of(verbs) / TICKS_IN_SILENCE);
}

/* It takes the completions itself, since the application may be away from the library. */
static void on_tick(struct timer *timer, int64_t now)
{
    struct verbs *verbs = container_of(timer, struct verbs, tick_timer);
    if (!health_enter_step(verbs))
        return;
    for (unsigned i = 0; i < verbs->rail_count; i++)
        review_port(verbs, &verbs->rails[i]);
    bool is_drained = false;
    list_for_each (link, &verbs->links, struct verbs_link, node) {
        if (!verbs->serves || !link->is_started || link->has_failed)
            continue;
        if (!is_drained && has_quiet_qp(link->set)) {
            verbs_drain(verbs);
            is_drained = true;
        }
        tend_link(link);
    }
    health_leave_step(verbs);
    set_tick(verbs);
}

void health_start(struct verbs *verbs)
{
    for (struct rail *rail = verbs->rails; rail < verbs->rails + verbs->rail_count; rail++)
        rail->was_lost = rail->may_have_changed = false;
    verbs->tick_timer.expired = on_tick;
    verbs->step_timer.expired = reconnect_on_step_due;
    verbs->serves = verbs->transport.context->may_reconnect;
    set_tick(verbs);
}

void health_stop(struct verbs *verbs)
{
    struct transport_context *context = verbs->transport.context;
    if (!verbs->serves)
        return;
    verbs->serves = false;
    while (verbs->in_background_step)
        signal_wait(&verbs->background_step_ended, context->lock, NEVER);
    loop_set_timer(context->link_loop, &verbs->tick_timer, NEVER);
    loop_set_timer(context->link_loop, &verbs->step_timer, NEVER);
    for (unsigned i = 0; i < verbs->rail_count; i++)
        verbs->rails[i].avoiding_links = 0;
}
