/* A set of queue pairs, from the offer to its end. Each end creates queue pairs on the rails that
 * it offers, and keeps those that pair with one of the peer's. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/log.h"
#include "transport/verbs/failover.h"
#include "transport/verbs/registration.h"

#define NARROW_INLINE_BYTES 64 /* the device pins this much for each entry of a send queue */

vb_status qp_set_create(struct verbs_link *link, unsigned qp_count, struct qp_set **made)
{
    struct verbs *verbs = verbs_of(link);
    if (verbs->set_count >> (64 - ID_SET_SHIFT))
        return FAIL(VB_ERR_SYSTEM, "its links have been remade %zu times", verbs->set_count);
    if (verbs->set_count == verbs->set_capacity) {
        size_t capacity = MAX(2 * verbs->set_capacity, 16);
        struct qp_set **sets = heap_resize(verbs->sets, capacity, sizeof(struct qp_set *));
        if (!sets)
            return VB_ERR_NOMEM;
        verbs->sets = sets;
        verbs->set_capacity = capacity;
    }
    if (verbs->set_count == SRQ_SET_INDEX)
        verbs->sets[verbs->set_count++] = NULL;
    struct qp_set *set = heap_calloc(1, sizeof *set + qp_count * sizeof *set->qps);
    if (!set)
        return VB_ERR_NOMEM;
    set->link = link;
    set->qp_count = qp_count;
    set->sent_bytes = &context_of(link)->counters->verbs_bytes;
    /* An index is never used again, since a completion may outlive its queue pair. */
    set->index = verbs->set_count++;
    *made = verbs->sets[set->index] = set;
    return VB_OK;
}

/* ---- Offering ---- */

vb_status qp_set_offer(struct verbs_link *link, bool wide, struct qp_info_list *offer,
                       struct qp_set **made)
{
    struct verbs *verbs = verbs_of(link);
    *offer = (struct qp_info_list){.count = verbs->rail_count,
                                   .flows = wide ? 1 + verbs_data_flows(verbs) : 1,
                                   .peer_rank = link->protocol.link.peer,
                                   .shift = health_choose_shift(link),
                                   .fails_over = verbs_fails_over(verbs)};
    TRY(qp_set_create(link, offer->count * offer->flows, made));
    struct qp_set *set = *made;
    set->is_wide = wide;
    for (unsigned i = 0; i < set->qp_count; i++) {
        qp_init(&set->qps[i], &verbs->rails[i % offer->count]);
        set->qps[i].flow = i / offer->count;
    }
    for (unsigned rail = 0; rail < offer->count; rail++) {
        offer->ends[rail] = set->qps[rail].own;
        offer->has_lost_rail |= verbs->rails[rail].was_lost;
    }
    return VB_OK;
}

static struct ibv_qp_cap capacities_of(const struct qp_set *set, const struct queue_pair *qp)
{
    const struct verbs *verbs = verbs_of(set->link);
    unsigned depth = set->is_wide ? verbs->limits.depth : QUEUE_DEPTH_MIN;
    if (qp->flow > 0)
        return (struct ibv_qp_cap){send_queue_depth(&verbs->limits), depth, 1, 1, 0};
    return (struct ibv_qp_cap){depth, depth, 1, 1,
                               set->is_wide ? verbs->inline_wanted
                                            : MIN(verbs->inline_wanted, NARROW_INLINE_BYTES)};
}

static vb_status open_qp(struct qp_set *set, struct queue_pair *qp)
{
    struct ibv_qp_cap capacities = capacities_of(set, qp);
    qp->reserved_srq = set->is_wide ? NULL : srq_reserve(qp->rail->device);
    if (qp->reserved_srq) {
        capacities.max_recv_wr = capacities.max_recv_sge = 0;
        return qp_open(qp, set, qp->reserved_srq->completions.queue->cq, capacities);
    }
    /* On an error every entry of both queues completes, signalled or not. */
    TRY(verbs_reserve_completions(qp->rail->device,
                                  (int)(capacities.max_send_wr + capacities.max_recv_wr),
                                  &qp->completions));
    return qp_open(qp, set, qp->completions.queue->cq, capacities);
}

vb_status qp_set_open_rail(struct qp_set *set, unsigned rail, struct qp_info_list *offer)
{
    vb_status status = VB_OK;
    for (unsigned i = rail; i < set->qp_count && status == VB_OK; i += offer->count)
        status = open_qp(set, &set->qps[i]);
    for (unsigned i = rail; i < set->qp_count; i += offer->count) {
        struct queue_pair *qp = &set->qps[i];
        if (status != VB_OK) {
            qp_close(qp);
            continue;
        }
        qp->own.first_psn = set->qps[rail].own.first_psn;
        offer->qp_numbers[i] = qp->own.qp_number;
    }
    enum rail_health health = offer->ends[rail].health;
    offer->ends[rail] = set->qps[rail].own;
    offer->ends[rail].health = health;
    return status;
}

/* ---- Pairing and connecting ---- */

/* Closes all but the listed queue pairs, and puts those in the list's order. */
static void rearrange(struct qp_set *set, const uint8_t *order, unsigned count)
{
    for (unsigned i = 0; i < set->qp_count; i++)
        if (!memchr(order, (int)i, count))
            qp_close(&set->qps[i]);
    for (unsigned i = 0; i < count; i++) {
        unsigned from = order[i];
        while (from < i) /* an earlier swap has moved it on */
            from = order[from];
        struct queue_pair kept = set->qps[from];
        kept.id = (uint64_t)set->index << ID_SET_SHIFT | (uint64_t)i << ID_QP_SHIFT;
        set->qps[from] = set->qps[i];
        set->qps[i] = kept;
    }
    set->qp_count = count;
}

vb_status qp_set_pair(struct qp_set *set, const struct qp_info_list *own,
                      const struct qp_info_list *theirs, bool *any_pair)
{
    if (theirs->count > RAILS_MAX || !theirs->flows ||
        theirs->count * theirs->flows > OFFERED_QPS_MAX)
        return FAIL(VB_ERR_PEER, "it claims to have %u rails, with %u queue pairs on each",
                    theirs->count, theirs->flows);
    const struct verbs *verbs = verbs_of(set->link);
    struct rail_pair pairs[RAILS_MAX];
    unsigned joined = pair_rails(own, theirs, verbs->rails[0].port.ethernet, pairs), rails = 0;
    for (unsigned i = 0; i < joined; i++)
        if (own->qp_numbers[pairs[i].own] && theirs->qp_numbers[pairs[i].theirs])
            pairs[rails++] = pairs[i];

    uint8_t order[OFFERED_QPS_MAX];
    unsigned flows = MIN(own->flows, theirs->flows);
    for (unsigned i = 0; i < rails * flows; i++) {
        struct rail_pair pair = pairs[i % rails];
        unsigned flow = i / rails;
        order[i] = flow * own->count + pair.own;
        struct queue_pair *qp = &set->qps[order[i]];
        qp->their_rail = pair.theirs;
        qp->theirs = theirs->ends[pair.theirs];
        qp->theirs.qp_number = theirs->qp_numbers[flow * theirs->count + pair.theirs];
        qp->adds_trailers =
            flow > 0 && verbs->limits.has_room_for_trailers && qp_may_route_adaptively(qp);
        log_trace("%s leads to %s of rank %d", verbs_port_name(&qp->rail->port).text,
                  qp_info_text(&qp->theirs, qp->rail->port.ethernet).text,
                  set->link->protocol.link.peer);
    }
    rearrange(set, order, rails * flows);
    set->rail_count = rails;
    set->is_wide = flows > 1;
    *any_pair = joined > 0;
    return VB_OK;
}

vb_status qp_set_connect_rail(struct qp_set *set, unsigned rail)
{
    for (unsigned i = rail; i < set->qp_count; i += set->rail_count)
        TRY(qp_connect(&set->qps[i], true));
    return VB_OK;
}

void qp_set_keep(struct qp_set *set, unsigned rails)
{
    uint8_t order[OFFERED_QPS_MAX];
    unsigned count = 0;
    for (unsigned i = 0; i < set->qp_count; i++)
        if (rails & 1U << i % set->rail_count && (set->qps[i].flow > 0 || !count))
            order[count++] = i;
    rearrange(set, order, count);
    set->first_write_qp = set->is_wide;
    set->rail_count = set->is_wide ? (unsigned)__builtin_popcount(rails) : count;
}

/* ---- Slots ---- */

static size_t mapped_bytes(const struct qp_set *set)
{
    return 2 * set->depth * set->slot_bytes;
}

/* Apart from the pool, since no peer may write slots at will, and they stay strictly ordered. */
vb_status qp_set_map_slots(size_t bytes, char **slots)
{
    char *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return FAIL(VB_ERR_NOMEM, "cannot map %s for a link: %m", text_bytes(bytes).text);
    *slots = mapped;
    return VB_OK;
}

static void free_slots(struct qp_set *set)
{
    qp_set_unpin_slots(set);
    if (set->srq)
        srq_release(set->srq);
    else if (set->send_slots)
        munmap(set->send_slots, mapped_bytes(set));
}

static vb_status find_slots(struct qp_set *set, const struct queue_pair *primary)
{
    set->depth = set->is_wide ? set->link->wide_depth : QUEUE_DEPTH_MIN;
    set->slot_bytes = set->is_wide ? sizeof(struct slot) : NARROW_SLOT_BYTES;
    if (primary->reserved_srq) {
        free_slots(set); /* any that it has pinned for another rail, which has no SRQ */
        srq_add_set(set);
    } else if (!set->send_slots) {
        TRY(qp_set_map_slots(mapped_bytes(set), &set->send_slots));
        set->receive_slots = set->send_slots + mapped_bytes(set) / 2;
    }
    return VB_OK;
}

vb_status qp_set_pin_slots(struct qp_set *set, const struct queue_pair *primary)
{
    struct verbs_device *device = primary->rail->device;
    TRY(find_slots(set, primary));
    if (set->is_broken || set->srq || (set->slots_mr && set->slots_device == device))
        return VB_OK;
    qp_set_unpin_slots(set);
    set->slots_device = device;
    vb_status status =
        SLOW_COMMAND(device->verbs, verbs_register(device, set->send_slots, mapped_bytes(set),
                                                   IBV_ACCESS_LOCAL_WRITE, &set->slots_mr));
    if (status != VB_OK)
        return health_excuse(set, status);
    set->slots_key = set->slots_mr->lkey;
    return VB_OK;
}

void qp_set_unpin_slots(struct qp_set *set)
{
    if (set->slots_mr)
        verbs_released(set->slots_device, "ibv_dereg_mr",
                       SLOW_COMMAND(verbs_of(set->link), ibv_dereg_mr(set->slots_mr)));
    set->slots_mr = NULL;
}

vb_status qp_set_equip(struct qp_set *set)
{
    const struct verbs_link *link = set->link;
    TRY(set->socket ? find_slots(set, set->qps) : qp_set_pin_slots(set, set->qps));
    set->slot_payload = MIN(set->slot_bytes - sizeof(struct packet), link->protocol.eager_limit);
    set->max_message = set->socket ? SIZE_MAX : link->max_message;
    set->credits[0] = set->credits[set->first_write_qp] = set->depth;
    set->writes = heap_calloc(set->depth, sizeof *set->writes);
    if (!set->writes)
        return VB_ERR_NOMEM;
    for (unsigned i = 0; i < set->qp_count && !set->is_broken; i++)
        TRY(verbs_post_receives(set, i, set->depth));
    if (set->is_broken)
        qp_set_break(set); /* the peer will send, and there may be no receives */
    return VB_OK;
}

/* ---- Ending ---- */

void qp_set_break(struct qp_set *set)
{
    set->is_broken = set->is_holding = true;
    if (set->socket)
        socket_qp_stop(set);
    for (unsigned i = 0; !set->socket && i < set->qp_count; i++)
        qp_break(&set->qps[i]);
}

void qp_set_close(struct qp_set *set)
{
    set->state = SET_RETIRED;
    if (set->srq && set->qps[0].ibv)
        hash_table_remove(&verbs_of(set->link)->srq_sets, &set->srq_node);
    for (unsigned i = 0; !set->socket && i < set->qp_count; i++)
        qp_close(&set->qps[i]);
}

void qp_set_free(struct qp_set *set)
{
    struct verbs *verbs = verbs_of(set->link);
    qp_set_close(set);
    if (set->socket)
        socket_qp_free(set);
    free_slots(set);
    verbs->sets[set->index] = NULL;
    free(set->writes);
    free(set);
}
