/* The exchange that moves a link to a new set of queue pairs. It serves a rail that has failed, one
 * that has returned, and a narrow link that needs to be wide.
 *
 * Either end begins it, or both do. The two take the same steps on their link threads, and tell
 * each other in notes, which travel over TCP. Each step needs the peer's note of the one before:
 *
 *   OFFERED     creates queue pairs on the rails that are up
 *   CONNECTED   connects those that pair with the peer's
 *   PROBED      has one full packet acknowledged on each, or gives up on its rail
 *   FENCED      destroys the old set, and says how many packets and writes have arrived
 *   (the end)   sends the rest of its own again, on the new set
 *
 * The old set carries on until the fence, and stays if the new one is no better. Both ends decide
 * that alike, from the two PROBED notes. Nothing arrives on the old set after the fence, so its
 * counts are final: no message is lost, and none is taken twice. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/heap.h"
#include "base/log.h"
#include "transport/links.h"
#include "transport/notes.h"
#include "transport/verbs/failover.h"

enum phase { OFFERED, CONNECTED, PROBED, FENCED };
enum socket_offer { SOCKET_FORBIDDEN, SOCKET_NO_ROOM, SOCKET_OFFERED };

struct report {
    uint32_t serial; /* on its link, from 0 */
    uint8_t phase;
    uint8_t rails;     /* CONNECTED and PROBED: a bit for each paired rail that has passed */
    uint8_t postponed; /* likewise, for those that this end has not tried */
    uint8_t needs_change, socket_offer, is_impatient;      /* PROBED */
    uint32_t packets_arrived, writes_arrived, writes_done; /* FENCED */
    uint64_t traffic;                                      /* OFFERED */
    struct qp_info_list offer;
    struct probe_target probe_targets[RAILS_MAX];
};

/* From the peer. */
struct queued_note {
    struct list node;
    struct report report;
    int socket;
};

struct exchange {
    struct verbs_link *link;
    struct report own; /* as last sent, but for `rails` while it probes */
    struct qp_set *next;
    bool tries_widening, has_lost_device;
    unsigned unopened_rails; /* of this rank's */
    char refusal[ERROR_TEXT_MAX];
    int64_t probes_until; /* 0 unless it is probing */
    struct timer probe_timer;
    int socket;
};

/* ---- Notes ---- */

void reconnect_request(struct verbs_link *link)
{
    struct verbs *verbs = verbs_of(link);
    if (!verbs->serves || !link->is_started || !list_empty(&link->reconnecting_node))
        return;
    list_append(&verbs->reconnecting_links, &link->reconnecting_node);
    loop_set_timer(context_of(link)->link_loop, &verbs->step_timer, clock_now());
}

static vb_status tell(struct exchange *exchange, enum phase phase)
{
    struct verbs_link *link = exchange->link;
    struct links *links = context_of(link)->links;
    int peer = link->protocol.link.peer;
    exchange->own.serial = link->notes_sent++;
    exchange->own.phase = phase;
    return notes_send(links, peer, &exchange->own, sizeof exchange->own,
                      phase == FENCED && link->set->socket && links->rank < peer);
}

static vb_status queue_note(struct verbs_link *link, const void *contents, size_t bytes,
                            int *socket)
{
    struct report report;
    if (!contents || bytes != sizeof report)
        return FAIL(VB_ERR_PEER, "it broke the protocol with a note of %zu bytes", bytes);
    memcpy(&report, contents, bytes);
    if (report.serial != link->notes_taken)
        return VB_OK; /* it has come before */
    struct queued_note *note = heap_calloc(1, sizeof *note);
    if (!note)
        return VB_ERR_NOMEM;
    *note = (struct queued_note){.report = report, .socket = *socket};
    *socket = -1;
    list_append(&link->notes, &note->node);
    link->notes_taken++;
    return VB_OK;
}

void reconnect_take_note(struct link *base, const void *contents, size_t bytes, int socket)
{
    struct verbs_link *link = as_verbs_link(base);
    if (!contents && link->exchange) {
        link->exchange->socket = socket;
    } else {
        vb_status status = queue_note(link, contents, bytes, &socket);
        if (status != VB_OK)
            verbs_link_fail(link, status);
        fd_close(&socket);
    }
    reconnect_request(link);
}

static void free_note(struct queued_note *note)
{
    list_remove(&note->node);
    fd_close(&note->socket);
    free(note);
}

/* ---- The steps ---- */

static void on_probes_due(struct timer *timer, int64_t now)
{
    reconnect_request(container_of(timer, struct exchange, probe_timer)->link);
}

static void end_exchange(struct verbs_link *link)
{
    struct exchange *exchange = link->exchange;
    loop_set_timer(context_of(link)->link_loop, &exchange->probe_timer, NEVER);
    fd_close(&exchange->socket);
    verbs_of(link)->sockets_offered -= exchange->own.socket_offer == SOCKET_OFFERED;
    if (exchange->tries_widening && !link->set->is_wide) {
        verbs_of(link)->wide_links--;
        link->widens_at = 2 * health_traffic(link);
    }
    free(exchange);
    link->exchange = NULL;
}

/* `theirs` is NULL if this end begins. */
static vb_status offer(struct verbs_link *link, const struct report *theirs)
{
    struct verbs *verbs = verbs_of(link);
    struct exchange *exchange = link->exchange = heap_calloc(1, sizeof *exchange);
    if (!exchange)
        return VB_ERR_NOMEM;
    *exchange = (struct exchange){.link = link, .probe_timer.expired = on_probes_due, .socket = -1};
    struct qp_info_list *list = &exchange->own.offer;
    uint64_t traffic = exchange->own.traffic = health_traffic(link);
    exchange->tries_widening =
        theirs ? theirs->offer.flows > 1 && health_deserves_width(link, theirs->traffic)
               : health_deserves_width(link, traffic);
    verbs->wide_links += exchange->tries_widening;
    TRY(qp_set_offer(link, link->set->is_wide || exchange->tries_widening, list, &exchange->next));
    for (unsigned rail = 0; rail < list->count && verbs->serves; rail++) {
        const struct verbs_device *device = verbs->rails[rail].device;
        exchange->own.probe_targets[rail] =
            (struct probe_target){(uintptr_t)device->probe_page, device->probe_mr->rkey};
        list->ends[rail].health = MAX(list->ends[rail].health, health_of_rail(link, rail));
        if (list->ends[rail].health != RAIL_DOWN &&
            qp_set_open_rail(exchange->next, rail, list) != VB_OK) {
            log_info("%s", vb_last_error());
            text_copy(exchange->refusal, sizeof exchange->refusal, vb_last_error());
            exchange->unopened_rails |= 1U << rail;
        }
    }
    return tell(exchange, OFFERED);
}

static vb_status connect_rails(struct exchange *exchange, const struct report *theirs)
{
    struct qp_set *next = exchange->next;
    TRY(qp_set_pair(next, &exchange->own.offer, &theirs->offer, &(bool){false}));
    if (exchange->link->set->is_wide && !next->is_wide)
        return FAIL(VB_ERR_PEER, "it broke the protocol by narrowing its link");
    for (unsigned rail = 0; rail < next->rail_count && verbs_of(exchange->link)->serves; rail++) {
        if (rail_is_resting(next->qps[rail].rail))
            exchange->own.postponed |= 1U << rail;
        else if (qp_set_connect_rail(next, rail) == VB_OK)
            exchange->own.rails |= 1U << rail;
        else
            log_info("%s", vb_last_error());
    }
    return tell(exchange, CONNECTED);
}

/* A port may take thousands of links with it. Their sockets must leave descriptors for the notes
 * that would bring them back, for the control plane and for the application. */
static enum socket_offer offer_socket(const struct exchange *exchange)
{
    struct verbs *verbs = verbs_of(exchange->link);
    const struct transport_context *context = verbs->transport.context;
    unsigned transports = context->settings->transports;
    if (!verbs_fails_over(verbs) || (transports && !(transports & 1U << TRANSPORT_TCP)))
        return SOCKET_FORBIDDEN;
    if (exchange->link->set->socket ||
        fd_has_room(context->link_loop->epoll_fd, verbs->sockets_offered + 1)) {
        verbs->sockets_offered++;
        return SOCKET_OFFERED;
    }
    if (!exchange->own.rails && exchange->own.is_impatient && !verbs->warned_of_descriptors) {
        log_warn("cannot use TCP in place of RDMA to rank %d, with three quarters of this rank's "
                 "descriptors in use; raise `ulimit -n`",
                 exchange->link->protocol.link.peer);
        verbs->warned_of_descriptors = true;
    }
    return SOCKET_NO_ROOM;
}

/* The memlock limit may refuse the new set's slots, which is fatal after the fence. So they are
 * pinned now, unless an SRQ has them, or the old set has as many of its own to give up. */
static void pin_or_postpone(struct exchange *exchange)
{
    struct verbs *verbs = verbs_of(exchange->link);
    struct qp_set *old = exchange->link->set, *next = exchange->next;
    struct report *own = &exchange->own;
    unsigned rails = 0; /* that would need slots of their own */
    for_each_bit (rail, own->rails)
        rails |= (unsigned)!next->qps[rail].reserved_srq << rail;
    if (!rails || (old->slots_mr && old->is_wide == next->is_wide) ||
        qp_set_pin_slots(next, &next->qps[__builtin_ctz(rails)]) == VB_OK)
        return;
    if (!exchange->unopened_rails)
        text_copy(exchange->refusal, sizeof exchange->refusal, vb_last_error());
    if (!verbs->warned_of_memlock)
        log_warn("the link to rank %d cannot have all its rails: %s",
                 exchange->link->protocol.link.peer, vb_last_error());
    verbs->warned_of_memlock = true;
    own->postponed |= rails;
    own->rails &= ~rails;
}

static vb_status await_probes(struct exchange *exchange)
{
    struct verbs_link *link = exchange->link;
    const struct qp_set *next = exchange->next;
    int64_t now = clock_now();
    verbs_drain(verbs_of(link));
    unsigned unanswered = 0, pending = 0;
    for (unsigned i = 0; i < next->qp_count; i++) {
        unanswered |= (unsigned)(next->qps[i].probe != PROBE_ANSWERED) << i % next->rail_count;
        pending += next->qps[i].probe == PROBE_PENDING;
    }
    if (pending && now < exchange->probes_until) {
        loop_set_timer(context_of(link)->link_loop, &exchange->probe_timer, now + MILLISECOND);
        return VB_OK;
    }
    exchange->probes_until = 0;
    exchange->own.rails &= ~unanswered;
    pin_or_postpone(exchange);
    exchange->own.needs_change = health_needs_change(link);
    exchange->own.is_impatient = health_is_impatient(link);
    exchange->own.socket_offer = offer_socket(exchange);
    return tell(exchange, PROBED);
}

static vb_status probe(struct exchange *exchange, const struct report *theirs)
{
    struct qp_set *next = exchange->next;
    exchange->own.rails &= theirs->rails;
    for (unsigned i = 0; i < next->qp_count; i++) {
        struct queue_pair *qp = &next->qps[i];
        if (exchange->own.rails & 1U << i % next->rail_count &&
            qp_post_probe(qp, qp->id | ID_PROBE, &theirs->probe_targets[qp->their_rail]) == VB_OK)
            qp->probe = PROBE_PENDING;
    }
    int64_t silence_ms = context_of(exchange->link)->settings->ib_failover_ms;
    exchange->probes_until = silence_ms ? clock_after_ms(divide_up(silence_ms, 2)) : NEVER;
    return await_probes(exchange);
}

/* The packets and writes that the peer may lack are all among the last so many. */
static void carry_over(const struct qp_set *old, struct qp_set *next)
{
    const struct verbs_link *link = old->link;
    for (uint32_t age = 1; old->send_slots && age <= old->depth; age++) {
        uint32_t packet = link->packets_filled - age, write = link->writes_begun - age;
        memcpy(send_slot(next, packet), send_slot(old, packet), old->slot_bytes);
        *write_of(next, write) = *write_of(old, write);
    }
}

static vb_status fence(struct exchange *exchange)
{
    struct verbs_link *link = exchange->link;
    struct qp_set *old = link->set, *next = exchange->next;
    bool is_pinned = next->socket || qp_set_pin_slots(next, next->qps) == VB_OK;
    qp_set_break(old);
    verbs_drain(verbs_of(link));
    qp_set_close(old);
    if (!is_pinned) /* the memlock limit may allow only one set at a time */
        qp_set_unpin_slots(old);
    TRY(qp_set_equip(next));
    exchange->has_lost_device = health_has_lost_device(old);
    if (link->has_failed)
        return VB_OK;

    carry_over(old, next);
    health_note_change(link, next);
    link->set = next;
    next->state = SET_IN_USE;
    next->awaits_counts = next->is_holding = true;
    exchange->own.packets_arrived = link->packets_arrived;
    exchange->own.writes_arrived = link->writes_arrived;
    exchange->own.writes_done = link->writes_done;
    vb_status status = tell(exchange, FENCED);
    qp_set_free(old);
    return status;
}

/* Turns bits for the paired rails into bits for this rank's. */
static unsigned own_rails(const struct qp_set *next, unsigned paired)
{
    unsigned rails = 0;
    for (unsigned i = 0; i < next->rail_count; i++)
        if (paired & 1U << i)
            rails |= 1U << rail_index(verbs_of(next->link), next->qps[i].rail);
    return rails;
}

static vb_status decide(struct exchange *exchange, const struct report *theirs)
{
    struct verbs_link *link = exchange->link;
    const struct report *own = &exchange->own;
    struct qp_set *next = exchange->next, *old = link->set;
    unsigned passed = own->rails & theirs->rails, count = __builtin_popcount(passed);
    bool is_needed = own->needs_change || theirs->needs_change;
    bool is_better = next->is_wide != old->is_wide ||
                     (next->is_wide ? count > old->rail_count : !old->rail_count);
    bool takes_rails = passed && (is_needed || is_better);
    enum socket_offer socket_offer = MIN(own->socket_offer, theirs->socket_offer);
    bool takes_socket = !passed && is_needed && socket_offer == SOCKET_OFFERED &&
                        (own->is_impatient || theirs->is_impatient || old->socket);
    TRY(health_take_outcome(
        link, &(struct exchange_outcome){
                  .offer = &own->offer,
                  .passed_rails = own_rails(next, passed),
                  .failed_rails = own_rails(next, ~(passed | own->postponed | theirs->postponed)),
                  .postponed_rails = own_rails(next, own->postponed),
                  .unopened_rails = exchange->unopened_rails,
                  .refusal = exchange->refusal,
                  .keeps_set = !is_needed && !takes_rails,
                  .takes_socket = takes_socket,
                  .lacks_descriptors = socket_offer == SOCKET_NO_ROOM,
              }));
    if (takes_rails) {
        qp_set_keep(next, passed);
        return fence(exchange);
    }
    qp_set_free(next);
    if (!takes_socket) {
        end_exchange(link);
        return VB_OK;
    }
    TRY(socket_qp_create(link, old->is_wide, &exchange->next));
    return fence(exchange);
}

/* A NIC acknowledges a write before its payload must be in memory, and the sender may then have
 * reused its buffer. A device that works has finished the write by the end of the fence. */
static vb_status resume(struct exchange *exchange, const struct report *theirs)
{
    struct verbs_link *link = exchange->link;
    if (exchange->has_lost_device && (int32_t)(theirs->writes_done - link->writes_arrived) > 0)
        return FAIL(VB_ERR_SYSTEM,
                    "its RDMA device failed after acknowledging data from rank %d, which may be "
                    "lost; see dmesg",
                    link->protocol.link.peer);
    if (link->set->socket) {
        int socket = exchange->socket;
        exchange->socket = -1;
        TRY(socket_qp_attach(link->set, socket));
    }
    end_exchange(link);
    TRY(verbs_resume(link, theirs->packets_arrived, theirs->writes_arrived));
    health_note_resumption(link, theirs->packets_arrived, theirs->writes_arrived);
    if (link->set->is_broken) /* during the exchange, so nobody has asked for another */
        reconnect_request(link);
    return VB_OK;
}

static vb_status answer(struct exchange *exchange, const struct report *theirs)
{
    if (theirs->phase != exchange->own.phase)
        return FAIL(VB_ERR_PEER, "it broke the protocol with a note out of turn");
    switch (exchange->own.phase) {
    case OFFERED:
        return connect_rails(exchange, theirs);
    case CONNECTED:
        return probe(exchange, theirs);
    case PROBED:
        return decide(exchange, theirs);
    default:
        return resume(exchange, theirs);
    }
}

/* Gives VB_PENDING if it has to wait, for a note, a socket or its timer. */
static vb_status take_step(struct verbs_link *link)
{
    struct exchange *exchange = link->exchange;
    struct queued_note *note = list_first(&link->notes, struct queued_note, node);
    if (!exchange)
        return note || health_wants_exchange(link) ? offer(link, note ? &note->report : NULL)
                                                   : VB_PENDING;
    if (exchange->probes_until) {
        TRY(await_probes(exchange));
        return exchange->probes_until ? VB_PENDING : VB_OK;
    }
    if (!note)
        return VB_PENDING;
    if (exchange->own.phase == FENCED && link->set->socket && exchange->socket < 0) {
        exchange->socket = note->socket;
        note->socket = -1;
        if (exchange->socket < 0)
            return VB_PENDING;
    }
    vb_status status = answer(exchange, &note->report);
    free_note(note);
    return status;
}

/* One step for each run of the loop, as links.c has it. */
void reconnect_on_step_due(struct timer *timer, int64_t now)
{
    struct verbs *verbs = container_of(timer, struct verbs, step_timer);
    struct verbs_link *link =
        list_first(&verbs->reconnecting_links, struct verbs_link, reconnecting_node);
    if (!link || !health_enter_step(verbs))
        return;
    list_remove(&link->reconnecting_node);
    vb_status status = link->has_failed ? VB_PENDING : take_step(link);
    /* Destroyed queue pairs may have left completions, in room that others will now reserve, and
     * with numbers that others will now get. */
    verbs_drain(verbs);
    if (status != VB_OK && status != VB_PENDING && verbs->serves)
        verbs_link_fail(link, status);
    else if (status == VB_OK && !list_empty(&link->notes))
        reconnect_request(link);
    health_leave_step(verbs);
    if (verbs->serves && !list_empty(&verbs->reconnecting_links))
        loop_set_timer(verbs->transport.context->link_loop, timer, now + 1);
}

void reconnect_forget(struct verbs_link *link)
{
    if (link->exchange) {
        link->exchange->tries_widening = false; /* its sets are gone */
        end_exchange(link);
    }
    list_for_each (note, &link->notes, struct queued_note, node)
        free_note(note);
    list_remove(&link->reconnecting_node);
}
