/* A link, from its first handshake to its fencing. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/heap.h"
#include "transport/links.h"
#include "transport/verbs/failover.h"

#define DRAIN_PATIENCE SECOND
#define DRAIN_POLL_INTERVAL (100 * MICROSECOND)

_Static_assert(sizeof(struct qp_info_list) <= sizeof(struct endpoint_info),
               "the list travels as endpoint info");

/* ---- Creating ---- */

/* A narrow link needs one rail, and neither end knows the other's yet. On hosts that are alike,
 * both guess the same. If they do not, the link reconnects at once. */
static unsigned guess_rails(const struct verbs_link *link)
{
    const struct verbs *verbs = verbs_of(link);
    unsigned working[RAILS_MAX], count = 0;
    for (unsigned i = 0; i < verbs->rail_count; i++)
        if (verbs->rails[i].health == RAIL_UP)
            working[count++] = i;
    unsigned turn = context_of(link)->links->rank + link->protocol.link.peer;
    return count ? 1U << working[turn % count] : 0;
}

static vb_status make_first_offer(struct verbs_link *link)
{
    struct verbs *verbs = verbs_of(link);
    bool wide = verbs_begins_wide(verbs);
    unsigned rails = wide ? ~0U : guess_rails(link);
    TRY(qp_set_offer(link, wide, link->first_offer, &link->set));
    for (unsigned i = 0; i < verbs->rail_count; i++) {
        link->absences[i].is_missed = link->first_offer->ends[i].health == RAIL_DOWN;
        if (rails & 1U << i && !link->absences[i].is_missed)
            TRY(health_excuse(link->set, qp_set_open_rail(link->set, i, link->first_offer)));
    }
    return VB_OK;
}

vb_status verbs_link_create(struct transport *transport, int peer, struct link **made,
                            struct endpoint_info *own)
{
    struct verbs *verbs = as_verbs(transport);
    struct verbs_link *link = heap_calloc(1, sizeof *link);
    if (!link)
        return VB_ERR_NOMEM;
    protocol_link_init(&link->protocol, transport, peer, &verbs->busy_links);
    list_init(&link->notes);
    list_init(&link->reconnecting_node);
    list_append(&verbs->links, &link->node); /* from here on, the transport cleans it up */
    link->first_offer = heap_calloc(1, sizeof *link->first_offer);
    if (!link->first_offer)
        return VB_ERR_NOMEM;
    TRY(make_first_offer(link));
    memcpy(own->bytes, link->first_offer, sizeof *link->first_offer);
    *made = &link->protocol.link;
    return VB_OK;
}

/* ---- Connecting ---- */

static vb_status explain_no_rail(const struct verbs_link *link, const struct qp_info_list *theirs)
{
    const struct verbs *verbs = verbs_of(link);
    bool ethernet = verbs->rails[0].port.ethernet, any_down = false;
    char text[ERROR_TEXT_MAX] = "this rank has";
    for (unsigned i = 0; i < verbs->rail_count; i++) {
        const struct rail *rail = &verbs->rails[i];
        text_append(
            text, sizeof text, "%s %s (%s)", i ? "," : "", verbs_port_name(&rail->port).text,
            rail->health == RAIL_DOWN ? rail->port.problem
                                      : qp_info_text(&link->first_offer->ends[i], ethernet).text);
        any_down |= rail->health == RAIL_DOWN;
    }
    for (unsigned i = 0; i < theirs->count; i++) {
        bool down = theirs->ends[i].health == RAIL_DOWN;
        text_append(text, sizeof text, "%s %s%s", i ? ";" : ", and the other has",
                    qp_info_text(&theirs->ends[i], ethernet).text, down ? " (down)" : "");
        any_down |= down;
    }
    if (!qp_keys_match(link->first_offer->ends, theirs->ends))
        return FAIL(VB_ERR_MISMATCH,
                    "no rail joins them: %s; with VERBENA_IB_PKEY, choose one partition on both, "
                    "of which at least one is a full member",
                    text);
    return FAIL(VB_ERR_MISMATCH, "no rail joins them: %s%s", text,
                any_down ? ""
                         : "; between InfiniBand subnets, both GIDs need a router's floating LID "
                           "(FLID): have the subnet managers give one, or choose other ports with "
                           "VERBENA_IB_HCA");
}

/* By all rails of both ends, since the link may come to use any. */
static void lower_limits(struct verbs_link *link, const struct qp_info_list *list)
{
    for (unsigned i = 0; i < list->count; i++) {
        link->wide_depth = MIN(link->wide_depth, list->ends[i].depth);
        link->max_message = MIN(link->max_message, list->ends[i].max_message);
    }
}

static vb_status choose_queue_pairs(struct verbs_link *link, const struct qp_info_list *theirs)
{
    const struct qp_info_list *own = link->first_offer;
    bool any_pair;
    TRY(qp_set_pair(link->set, own, theirs, &any_pair));
    bool may_wait =
        own->fails_over && theirs->fails_over && (own->has_lost_rail || theirs->has_lost_rail);
    if (!any_pair && !may_wait)
        return explain_no_rail(link, theirs);
    qp_set_keep(link->set, (1U << link->set->rail_count) - 1);
    verbs_of(link)->wide_links += link->set->is_wide;

    link->their_rail_count = theirs->count;
    link->wide_depth = QUEUE_DEPTH_MAX;
    link->max_message = SIZE_MAX;
    lower_limits(link, own);
    lower_limits(link, theirs);
    if (link->wide_depth < QUEUE_DEPTH_MIN || link->wide_depth & (link->wide_depth - 1) ||
        link->max_message < sizeof(struct packet) + TRANSPORT_EAGER_BYTES)
        return FAIL(VB_ERR_PEER, "it claims to have queues of %u, and messages of %zu bytes",
                    link->wide_depth, link->max_message);
    link->protocol.eager_limit = MIN(SLOT_PAYLOAD, link->max_message - sizeof(struct packet));
    return VB_OK;
}

/* A rail that has gone down, or that does not answer while there are others, is no mistake in the
 * set-up. So the link starts broken, and reconnects. */
static vb_status connect_queue_pairs(struct verbs_link *link, const struct qp_info_list *theirs)
{
    struct qp_set *set = link->set;
    const struct verbs *verbs = verbs_of(link);
    bool is_last = link->attempts >= CONNECT_ATTEMPTS;
    bool has_others = verbs->rail_count > 1 || theirs->count > 1;
    for (struct queue_pair *qp = set->qps; qp < set->qps + set->qp_count; qp++) {
        if (verbs_fails_over(verbs) && has_others && rail_is_resting(qp->rail)) {
            error_set("%s has just failed to reach a rank", verbs_port_name(&qp->rail->port).text);
            health_lose_set(set, NULL, VB_ERR_SYSTEM);
            qp_set_break(set);
            return VB_OK;
        }
        vb_status status = qp_connect(qp, is_last);
        if (status != VB_OK && verbs_fails_over(verbs) &&
            (health_excuse(set, status) == VB_OK || qp->rail->health == RAIL_DOWN ||
             (is_last && has_others))) {
            health_lose_set(set, qp, VB_ERR_SYSTEM);
            qp_set_break(set);
            return VB_OK;
        }
        TRY(status);
    }
    if (set->qp_count)
        return qp_set_equip(set);
    qp_set_break(set);
    return VB_OK;
}

vb_status verbs_link_connect(struct link *base, const struct endpoint_info *endpoint_info)
{
    struct verbs_link *link = as_verbs_link(base);
    struct qp_info_list theirs;
    memcpy(&theirs, endpoint_info->bytes, sizeof theirs);
    if (!link->attempts++)
        TRY(choose_queue_pairs(link, &theirs));
    TRY(connect_queue_pairs(link, &theirs));
    link->set->state = SET_IN_USE;
    free(link->first_offer);
    link->first_offer = NULL;
    return VB_OK;
}

vb_status verbs_link_start(struct link *base, int socket)
{
    struct verbs_link *link = as_verbs_link(base);
    fd_close(&socket);
    link->is_started = true;
    if (link->set->is_broken)
        reconnect_request(link);
    return VB_OK;
}

/* ---- Ending ---- */

void verbs_link_fail(struct verbs_link *link, vb_status status)
{
    link->has_failed = link->set->is_broken = link->set->is_holding = true;
    link->set->state = SET_RETIRED;
    link_fault(&link->protocol.link, status);
}

/* The error state stops the peer's writes, and draining shows that the device has let go of ours.
 * Destroying the queue pair settles it even on a device that does neither. */
void verbs_fence_links(struct verbs *verbs)
{
    for (size_t i = 0; i < verbs->set_count; i++)
        if (verbs->sets[i])
            verbs->sets[i]->state = SET_RETIRED;
    for (size_t i = 0; i < verbs->set_count; i++)
        if (verbs->sets[i])
            qp_set_break(verbs->sets[i]);
    int64_t deadline = clock_now() + DRAIN_PATIENCE;
    for (size_t i = 0; i < verbs->set_count; i++) {
        const struct qp_set *set = verbs->sets[i];
        while (set && !set->socket && set->writes_in_flight && clock_now() < deadline)
            if (!verbs_poll(&verbs->transport))
                signal_wait(&(struct signal){0}, verbs->transport.context->lock,
                            clock_now() + DRAIN_POLL_INTERVAL);
    }
    for (size_t i = 0; i < verbs->set_count; i++)
        if (verbs->sets[i])
            qp_set_close(verbs->sets[i]);
}

void verbs_free_links(struct verbs *verbs)
{
    for (size_t i = 0; i < verbs->set_count; i++)
        if (verbs->sets[i])
            qp_set_free(verbs->sets[i]);
    list_for_each (link, &verbs->links, struct verbs_link, node) {
        reconnect_forget(link);
        protocol_link_free_channels(&link->protocol);
        free(link->first_offer);
        free(link->trouble);
        free(link);
    }
    verbs->set_count = verbs->wide_links = 0;
    list_init(&verbs->links);
    list_init(&verbs->busy_links);
}
