/* The packets of protocol.h. verbs_flush posts them, and verbs_poll takes their completions. DATA
 * is a write: see writes.c. Any other packet is a send on the primary queue pair, from a slot into
 * a slot. An eager message that is longer than a slot goes in parts.
 *
 * Both kinds use up one of the peer's posted receives, so the sender must hold a receive credit.
 * Those credits return in packet headers. The last one is kept for a packet that only returns
 * credits, so the two ends cannot both run out.
 *
 * A credit also proves that the peer has taken the packet that used it. So the send slots always
 * hold every packet that it may lack, and after a change of set they are simply posted again. */
#include <errno.h>

#include "base/error.h"
#include "gpu/gpu.h"
#include "transport/verbs/failover.h"

/* ---- Receives ---- */

vb_status verbs_post_receives(struct qp_set *set, unsigned index, unsigned count)
{
    struct queue_pair *qp = &set->qps[index];
    uint32_t first = qp->reposted;
    qp->reposted += count;
    if (set->srq)
        return VB_OK; /* it begins full, and on_srq_completion posts each slot again */
    if (index > 0) {
        vb_status status = qp_post_receives(qp, qp->id | ID_RECEIVE, count);
        return likely(status == VB_OK) ? VB_OK : health_excuse(set, status);
    }
    struct ibv_recv_wr requests[QUEUE_DEPTH_MAX], *refused;
    struct ibv_sge parts[QUEUE_DEPTH_MAX];
    uint32_t length = sizeof(struct packet) + set->slot_payload, key = set->slots_key;
    uint64_t id = qp->id | ID_RECEIVE;
    for (unsigned i = 0; i < count; i++) {
        parts[i] = (struct ibv_sge){(uintptr_t)receive_slot(set, first + i), length, key};
        requests[i] = (struct ibv_recv_wr){id, &requests[i + 1], &parts[i], 1};
    }
    requests[count - 1].next = NULL;
    int error = ibv_post_recv(qp->ibv, requests, &refused);
    return error ? health_excuse(set, verbs_refused(primary_device(set), "ibv_post_recv", error))
                 : VB_OK;
}

static inline bool owes_credits(const struct qp_set *set, unsigned index)
{
    return set->credits_owed[index] >= set->depth / 2;
}

__attribute__((noinline)) static vb_status repost(struct qp_set *set, unsigned index,
                                                  unsigned count)
{
    if (set->is_broken)
        return VB_OK;
    set->credits_owed[index] += count;
    set->awaits_room |= owes_credits(set, index);
    return verbs_post_receives(set, index, count);
}

static inline vb_status free_receive(struct qp_set *set, unsigned index)
{
    struct queue_pair *qp = &set->qps[index];
    unsigned missing = ++qp->arrived + set->depth - qp->reposted;
    return likely(missing < set->depth / 4) ? VB_OK : repost(set, index, missing);
}

vb_status verbs_free_receive(struct qp_set *set, unsigned index)
{
    return free_receive(set, index);
}

/* ---- Filling slots ---- */

static size_t payload_bytes(const struct verbs_link *link, const struct packet *packet)
{
    if (packet->kind == PACKET_CTS)
        return offsetof(struct target, keys) + verbs_of(link)->rail_count * sizeof(uint32_t);
    return packet->kind == PACKET_EAGER || packet->kind == PACKET_NEXT_PART ? packet->part_bytes
                                                                            : 0;
}

static void fill_part(struct verbs_link *link, struct slot *slot)
{
    struct request *send = link->parted_send;
    size_t bytes = MIN(send->bytes - link->parted_sent, link->set->slot_payload);
    exec_copy_small(slot->payload, (const char *)send->buffer + link->parted_sent, bytes);
    slot->packet.part_bytes = bytes;
    *link->set->sent_bytes += bytes;
    context_of(link)->counters->staged_bytes += bytes;
    link->parted_sent += bytes;
    if (link->parted_sent == send->bytes) {
        send->done = true;
        link->parted_send = NULL;
    }
}

static struct slot *fill_header(struct verbs_link *link, struct packet packet)
{
    struct slot *slot = send_slot(link->set, link->packets_filled++);
    slot->packet = packet;
    return slot;
}

static vb_status take_on(struct verbs_link *link, const struct outgoing *outgoing)
{
    if (outgoing->packet.kind == PACKET_DATA)
        return writes_begin(link, outgoing);
    struct slot *slot = fill_header(link, outgoing->packet);
    if (outgoing->packet.kind == PACKET_CTS)
        return writes_find_target(link, outgoing->request, &slot->target);
    if (outgoing->packet.kind == PACKET_EAGER) {
        link->parted_send = outgoing->request;
        link->parted_sent = 0;
        fill_part(link, slot);
    }
    return VB_OK;
}

/* ---- Posting ---- */

static inline bool has_entry(const struct qp_set *set)
{
    return set->qps[0].posted - set->qps[0].retired < set->depth;
}

/* Sends are signalled only as often as frees the queue. */
static inline void describe_send(struct qp_set *set, struct ibv_send_wr *request, struct slot *slot,
                                 size_t payload)
{
    struct queue_pair *primary = set->qps;
    size_t bytes = sizeof slot->packet + payload;
    unsigned flags = bytes <= primary->max_inline ? IBV_SEND_INLINE : 0;
    *request->sg_list = (struct ibv_sge){(uintptr_t)slot, bytes, set->slots_key};
    request->wr_id = primary->id | ID_SEND | primary->posted++;
    if (unlikely(primary->posted - primary->signalled >= set->depth / 2)) {
        flags |= IBV_SEND_SIGNALED;
        primary->signalled = primary->posted;
    }
    request->send_flags = flags;
    memcpy(slot->packet.receive_credits, set->credits_owed, sizeof set->credits_owed);
    memset(set->credits_owed, 0, sizeof set->credits_owed);
    set->credits[0]--;
}

static void add_next_slot(struct verbs_link *link, struct wr_list *list)
{
    struct slot *slot = send_slot(link->set, link->packets_posted++);
    struct ibv_send_wr *request = wr_list_extend(list);
    request->num_sge = 1;
    request->opcode = IBV_WR_SEND;
    size_t payload = payload_bytes(link, &slot->packet);
    link->set->qps[0].rail->sent_bytes += slot->packet.kind == PACKET_CTS ? 0 : payload;
    describe_send(link->set, request, slot, payload);
}

/* The last credit is only for credits of the primary, since the peer needs those to return it. */
static bool must_return_credits(const struct qp_set *set)
{
    return (set->credits[0] > 0 && owes_credits(set, 0)) ||
           (set->credits[0] > 1 && owes_credits(set, 1));
}

/* What has been taken on goes first, so a request is taken on only when it can go at once. */
static vb_status fill_lists(struct verbs_link *link, struct wr_list *lists, bool takes_requests)
{
    struct qp_set *set = link->set;
    for (;;) {
        bool may_send = set->credits[0] > 1 && has_entry(set), may_write = writes_have_room(link);
        bool has_packet = link->packets_posted != link->packets_filled;
        bool has_write = link->writes_posted != link->writes_begun;
        unsigned classes =
            (may_send ? CLASS_CONTROL : 0) |
            (may_write && !has_write && link->writes_begun - link->writes_done < set->depth
                 ? CLASS_DATA
                 : 0);
        struct outgoing outgoing;
        if (has_packet && may_send) {
            add_next_slot(link, &lists[0]);
        } else if (has_write && may_write && !writes_are_staging(link)) {
            TRY(writes_post_piece(link, &lists[set->first_write_qp]));
            if (unlikely(set->is_broken))
                return VB_OK; /* or the next write's stripe could pass for one that was refused */
        } else if (link->parted_send && may_send) {
            fill_part(link, fill_header(link, (struct packet){.kind = PACKET_NEXT_PART}));
        } else if (takes_requests && classes &&
                   protocol_next_of(&link->protocol, classes, &outgoing)) {
            TRY(take_on(link, &outgoing));
        } else if (!has_packet && has_entry(set) && must_return_credits(set)) {
            fill_header(link, (struct packet){.kind = PACKET_RECEIVE_CREDITS});
            add_next_slot(link, &lists[0]);
        } else {
            return VB_OK;
        }
    }
}

static vb_status post_list(struct qp_set *set, unsigned index, struct wr_list *list)
{
    if (!list->length)
        return VB_OK;
    const struct queue_pair *qp = &set->qps[index];
    struct ibv_send_wr *refused = NULL;
    list->requests[list->length - 1].next = NULL;
    int error = ibv_post_send(qp->ibv, list->requests, &refused);
    const struct ibv_send_wr *end = error ? refused : NULL;
    for (const struct ibv_send_wr *taken = list->requests; taken && taken != end;
         taken = taken->next)
        set->writes_in_flight += (taken->wr_id & ID_KIND) == ID_WRITE;
    context_of(set->link)->counters->work_requests += list->length;
    context_of(set->link)->counters->doorbells++;
    return error ? health_excuse(set, verbs_refused(qp->rail->device, "ibv_post_send", error))
                 : VB_OK;
}

static void update_holding(const struct verbs_link *link)
{
    struct qp_set *set = link->set;
    set->is_holding = set->is_broken || set->awaits_counts || link->parted_send ||
                      link->packets_posted != link->packets_filled;
    set->awaits_room = set->is_holding || link->writes_posted != link->writes_begun ||
                       owes_credits(set, 0) || owes_credits(set, 1);
}

static bool post_packets(struct verbs_link *link, bool takes_requests)
{
    struct qp_set *set = link->set;
    if (unlikely(set->is_broken || set->awaits_counts))
        return false;
    struct wr_list *lists = verbs_of(link)->wr_lists;
    lists[0].length = lists[1].length = 0;
    vb_status status = fill_lists(link, lists, takes_requests)
                           ?: post_list(set, 0, &lists[0])
                           ?: post_list(set, 1, &lists[1]);
    if (status != VB_OK)
        verbs_link_fail(link, status);
    update_holding(link);
    return lists[0].length + lists[1].length > 0;
}

/* The first short message after a flush is often the only one, and goes at once. Any others wait
 * for the next flush, to share a doorbell. */
void verbs_send(struct channel *channel, struct request *request)
{
    struct verbs_link *link = as_verbs_link(protocol_link_of(channel));
    struct verbs *verbs = verbs_of(link);
    struct qp_set *set = link->set;
    struct slot *slot;
    size_t bytes = request->bytes;
    if (unlikely(verbs->has_sent_at_once || set->is_holding || bytes > set->slot_payload ||
                 set->credits[0] <= 1 || !has_entry(set) ||
                 !protocol_send_at_once(channel, request,
                                        &(slot = send_slot(set, link->packets_filled))->packet))) {
        protocol_send(channel, request);
        return;
    }
    vb_counters *counters = verbs->transport.context->counters;
    verbs->has_sent_at_once = true;
    link->packets_posted = ++link->packets_filled;
    counters->work_requests++;
    counters->doorbells++;
    counters->staged_bytes += bytes;
    *set->sent_bytes += bytes;
    set->qps[0].rail->sent_bytes += bytes;
    request->done = true;
    request->mismatched = false;
    describe_send(set, &verbs->lone_send, slot, bytes);
    exec_copy_small(slot->payload, request->buffer, bytes);

    struct ibv_send_wr *refused;
    int error = ibv_post_send(set->qps[0].ibv, &verbs->lone_send, &refused);
    if (likely(!error))
        return;
    vb_status status =
        health_excuse(set, verbs_refused(primary_device(set), "ibv_post_send", error));
    if (status != VB_OK) {
        request->done = false;
        verbs_link_fail(link, status);
    }
}

/* Apart, so that a flush with nothing to do saves no registers. */
__attribute__((noinline)) static bool flush_busy_links(struct verbs *verbs)
{
    bool moved = false;
    list_for_each (link, &verbs->busy_links, struct verbs_link, protocol.busy_node) {
        moved |= post_packets(link, true);
        /* A link that stopped for a full queue or a lack of credits returns with its next
         * completion. Nothing announces the end of a staging copy, so that one stays listed. */
        if (link->set->is_broken || !writes_are_staging(link))
            list_remove(&link->protocol.busy_node);
    }
    return moved;
}

bool verbs_flush(struct transport *transport)
{
    struct verbs *verbs = as_verbs(transport);
    verbs->has_sent_at_once = false;
    return unlikely(!list_empty(&verbs->busy_links)) && flush_busy_links(verbs);
}

/* ---- After a change of set ---- */

void verbs_flush_leftovers(struct verbs_link *link)
{
    post_packets(link, false);
}

vb_status verbs_resume(struct verbs_link *link, uint32_t packets, uint32_t writes)
{
    struct qp_set *set = link->set;
    if (link->packets_filled - packets > set->depth || link->writes_begun - writes > set->depth)
        return FAIL(VB_ERR_PEER, "it broke the protocol with its count of what has arrived");
    /* The old set's credits mean nothing now, and such a packet could be waiting for the last. */
    while (link->packets_filled != packets &&
           send_slot(set, link->packets_filled - 1)->packet.kind == PACKET_RECEIVE_CREDITS)
        link->packets_filled--;
    link->packets_posted = packets;
    writes_resume(link, writes);
    set->awaits_counts = false;
    post_packets(link, false);
    list_enlist(link->protocol.busy_links, &link->protocol.busy_node);
    return VB_OK;
}

/* ---- Completions ---- */

static vb_status store_part(struct verbs_link *link, const struct slot *slot)
{
    size_t bytes = slot->packet.part_bytes;
    if (!link->parted_destination || bytes > MIN(link->parted_left, link->set->slot_payload))
        return FAIL(VB_ERR_PEER, "it broke the protocol with a part of a message");
    exec_copy_small(link->parted_destination, slot->payload, bytes);
    link->parted_left -= bytes;
    link->parted_destination = link->parted_left ? link->parted_destination + bytes : NULL;
    if (!link->parted_left)
        protocol_finish(&link->protocol);
    return VB_OK;
}

__attribute__((noinline)) static vb_status unpack_slot(struct verbs_link *link,
                                                       const struct slot *slot)
{
    if (slot->packet.kind == PACKET_RECEIVE_CREDITS)
        return VB_OK;
    if (slot->packet.kind == PACKET_NEXT_PART)
        return store_part(link, slot);
    void *destination;
    TRY(protocol_arrive(&link->protocol, &slot->packet, &slot->target, &destination));
    if (!destination)
        return VB_OK;
    link->parted_destination = destination;
    link->parted_left = slot->packet.bytes;
    return store_part(link, slot);
}

static ALWAYS_INLINE vb_status on_packet(struct qp_set *set, const struct slot *slot)
{
    struct verbs_link *link = set->link;
    set->credits[0] += slot->packet.receive_credits[0];
    set->credits[1] += slot->packet.receive_credits[1];
    link->packets_arrived++;
    if (unlikely(slot->packet.kind != PACKET_EAGER ||
                 !protocol_deliver(&link->protocol, &slot->packet, slot->payload)))
        TRY(unpack_slot(link, slot));
    return free_receive(set, 0);
}

static void on_failure(struct qp_set *set, const struct ibv_wc *completion)
{
    bool is_path_error = qp_is_path_error(completion->status);
    if (is_path_error && set->is_broken)
        return;
    const struct queue_pair *qp = &set->qps[qp_of_id(completion->wr_id)];
    vb_status status = qp_explain_completion(qp, completion);
    if (is_path_error)
        health_lose_set(set, qp, status);
    else
        verbs_link_fail(set->link, status);
}

/* All but a packet that has arrived. */
__attribute__((noinline)) static vb_status on_other(struct qp_set *set,
                                                    const struct ibv_wc *completion)
{
    uint64_t kind = completion->wr_id & ID_KIND;
    struct queue_pair *qp = &set->qps[qp_of_id(completion->wr_id)];
    bool is_good = completion->status == IBV_WC_SUCCESS;
    set->writes_in_flight -= kind == ID_WRITE;
    if (kind == ID_PROBE && set->state == SET_OFFERED)
        qp->probe = is_good ? PROBE_ANSWERED : PROBE_UNANSWERED;
    if (kind == ID_PROBE || set->state != SET_IN_USE)
        return VB_OK;
    if (!is_good) {
        on_failure(set, completion);
        return VB_OK;
    }
    if (kind == ID_RECEIVE)
        return writes_take_arrived(set->link, qp, completion->imm_data);
    qp->retired = (uint32_t)completion->wr_id + 1;
    if (kind == ID_WRITE)
        writes_take_sent(set->link, qp);
    if (!set->is_wide)
        health_consider_widening(set->link);
    return VB_OK;
}

static inline bool brings_packet(const struct qp_set *set, const struct ibv_wc *completion)
{
    return completion->status == IBV_WC_SUCCESS && completion->opcode == IBV_WC_RECV &&
           set->state == SET_IN_USE;
}

static ALWAYS_INLINE void end_completion(struct verbs *verbs, struct qp_set *set, vb_status status)
{
    if (unlikely(status != VB_OK))
        verbs_link_fail(set->link, status);
    struct verbs_link *link = set->link;
    if (unlikely(set->awaits_room || !list_empty(&link->protocol.sending_channels)))
        list_enlist(&verbs->busy_links, &link->protocol.busy_node);
}

/* The slot is posted again here, and its credit goes to the peer only at the next flush. A broken
 * set returns no credit, so it need not post the slot. */
__attribute__((noinline)) static void on_srq_completion(struct verbs *verbs,
                                                        const struct ibv_wc *completion)
{
    struct qp_set *set = srq_find_set(verbs, completion);
    if (!set)
        return;
    struct ibv_wc of_set = *completion;
    of_set.wr_id = set->qps[0].id | ID_RECEIVE;
    vb_status status = brings_packet(set, completion)
                           ? on_packet(set, srq_slot(set->srq, completion->wr_id))
                           : on_other(set, &of_set);
    if (status == VB_OK && !set->is_broken)
        status = health_excuse(set, srq_post_receive(set->srq, completion->wr_id));
    end_completion(verbs, set, status);
}

static ALWAYS_INLINE void on_completion(struct verbs *verbs, const struct ibv_wc *completion)
{
    struct qp_set *set = verbs->sets[completion->wr_id >> ID_SET_SHIFT];
    if (likely(set))
        end_completion(verbs, set,
                       likely(brings_packet(set, completion))
                           ? on_packet(set, receive_slot(set, set->qps[0].arrived))
                           : on_other(set, completion));
    else if (completion->wr_id >> ID_SET_SHIFT == SRQ_SET_INDEX)
        on_srq_completion(verbs, completion);
}

/* A completion does not make its write visible to the GPU. One flush serves all that a poll has
 * taken: the lock is held throughout, so nobody has yet seen that their requests are done. */
static void flush_gpu(struct verbs *verbs)
{
    verbs->gpu_awaits_flush = false;
    vb_status status = gpu_flush_rdma(verbs->transport.context->gpu);
    if (status != VB_OK)
        verbs_fault(verbs, status);
}

void verbs_take_completion(struct verbs *verbs, const struct ibv_wc *completion)
{
    on_completion(verbs, completion);
    if (verbs->gpu_awaits_flush)
        flush_gpu(verbs);
}

bool verbs_poll(struct transport *transport)
{
    struct verbs *verbs = as_verbs(transport);
    struct ibv_wc completions[POLL_BATCH];
    bool moved = false;
    for (struct list *node = verbs->completion_queues.next; node != &verbs->completion_queues;
         node = node->next) {
        struct completion_queue *queue = container_of(node, struct completion_queue, node);
        int count = ibv_poll_cq(queue->cq, POLL_BATCH, completions);
        if (count <= 0) {
            if (unlikely(count))
                verbs_fault_unless_failed(queue->device, "ibv_poll_cq", EIO);
            continue;
        }
        transport->context->counters->completions += count;
        moved = true;
        const struct ibv_wc *completion = completions;
        do
            on_completion(verbs, completion++);
        while (--count);
    }
    if (unlikely(verbs->gpu_awaits_flush))
        flush_gpu(verbs);
    return moved;
}

/* It ends, since no credit returns while the lock is held. */
void verbs_drain(struct verbs *verbs)
{
    while (verbs_poll(&verbs->transport))
        continue;
}
