/* The packets of protocol.h, on a link's primary queue pair. verbs_flush posts them, and verbs_poll
 * takes their completions.
 *
 * DATA is an RDMA write with immediate, from the sender's buffer into the receiver's. A buffer that
 * is not registered is staged in scratch. Any other packet is a send, from a slot into a slot.
 *
 * Both kinds use up one of the peer's posted receives, so the sender must hold a receive credit.
 * Those credits return in packet headers. The last one is kept for a packet that only returns
 * credits, so the two ends cannot both run out.
 *
 * Only DATA has its payload in device memory, and only where direct_route has agreed. */
#include <arpa/inet.h>
#include <errno.h>

#include "base/error.h"
#include "gpu/gpu.h"
#include "transport/verbs/device.h"

#define PACKET_RECEIVE_CREDITS 0xffff /* a packet kind that protocol.c never sees */

static unsigned entry_of(const struct verbs_link *link, uint32_t number)
{
    return number & (link->depth - 1);
}

static struct slot *receive_slot(const struct verbs_link *link, uint32_t number)
{
    return &link->slots[link->depth + entry_of(link, number)];
}

static void break_link(struct verbs_link *link, vb_status status)
{
    link->broken = true;
    link_fault(&link->protocol.link, status);
}

/* ---- Posting ---- */

vb_status verbs_post_receives(struct verbs_link *link, unsigned count)
{
    struct ibv_recv_wr requests[QUEUE_DEPTH_MAX], *refused;
    struct ibv_sge parts[QUEUE_DEPTH_MAX];
    uint32_t length = MIN(sizeof(struct slot), link->qps[0].own.max_message);
    for (unsigned i = 0; i < count; i++, link->reposted++) {
        parts[i] = (struct ibv_sge){(uintptr_t)receive_slot(link, link->reposted), length,
                                    link->slots_mr->lkey};
        requests[i] = (struct ibv_recv_wr){.wr_id = request_id(link, ID_RECEIVE, link->reposted),
                                           .next = i + 1 < count ? &requests[i + 1] : NULL,
                                           .sg_list = &parts[i],
                                           .num_sge = 1};
    }
    int error = ibv_post_recv(link->qps[0].ibv, requests, &refused);
    return error ? verbs_refused(primary_device(link), "ibv_post_recv", error) : VB_OK;
}

/* Writes are signalled, since their buffers wait on it. Sends only as often as frees the queue. */
static inline void number_request(struct verbs_link *link, struct ibv_send_wr *request,
                                  uint64_t kind)
{
    request->num_sge = 1;
    request->wr_id = request_id(link, kind, link->posted++);
    request->send_flags = 0;
    if (kind == ID_WRITE || link->posted - link->signalled >= link->depth / 2) {
        request->send_flags = IBV_SEND_SIGNALED;
        link->signalled = link->posted;
    }
}

static struct ibv_send_wr *extend_list(struct wr_list *list)
{
    struct ibv_send_wr *request = &list->requests[list->length];
    request->sg_list = &list->parts[list->length++];
    request->next = request + 1;
    return request;
}

static inline void describe_send(struct verbs_link *link, struct ibv_send_wr *request,
                                 struct slot *slot, size_t payload_bytes)
{
    slot->packet.receive_credits = link->receive_credits_owed;
    link->receive_credits_owed = 0;
    link->receive_credits--;
    link->qps[0].rail->sent_bytes += payload_bytes;
    size_t bytes = sizeof slot->packet + payload_bytes;
    *request->sg_list = (struct ibv_sge){(uintptr_t)slot, bytes, link->slots_mr->lkey};
    number_request(link, request, 0);
    request->opcode = IBV_WR_SEND;
    if (bytes <= link->qps[0].max_inline)
        request->send_flags |= IBV_SEND_INLINE;
}

static inline void fill_slot(vb_counters *counters, struct slot *slot, struct request *send)
{
    counters->verbs_bytes += send->bytes;
    counters->staged_bytes += send->bytes;
    send->done = true;
    exec_copy_small(slot->payload, send->buffer, send->bytes);
}

/* On a very limited device, scratch too may be longer than the registrations' overlap. */
static vb_status find_scratch_mrs(struct verbs_link *link, const struct request *request,
                                  struct ibv_mr *const **mrs)
{
    *mrs = verbs_find_mrs(verbs_of(link), request->scratch, request->bytes);
    if (*mrs)
        return VB_OK;
    return FAIL(VB_ERR_SYSTEM,
                "%s cannot register %zu bytes in one piece; lower VERBENA_CHUNK_BYTES",
                primary_device(link)->name.text, request->bytes);
}

static vb_status find_target(struct verbs_link *link, struct request *request,
                             struct target *target)
{
    struct ibv_mr *const *mrs = verbs_find_request_mrs(verbs_of(link), request, request->data.at);
    if (!mrs) {
        if (!request->scratch)
            TRY(protocol_redirect(&link->protocol, request));
        TRY(find_scratch_mrs(link, request, &mrs));
        context_of(link)->counters->staged_bytes += request->bytes;
    }
    target->address = (uintptr_t)request->data.at;
    for (unsigned i = 0; i < link->rail_count; i++)
        target->keys[i] = qp_mr(&link->qps[i], mrs)->rkey;
    return VB_OK;
}

static vb_status begin_write(struct verbs_link *link, const struct outgoing *outgoing)
{
    struct request *request = outgoing->request;
    struct ibv_mr *const *mrs = verbs_find_request_mrs(verbs_of(link), request, request->buffer);
    if (!mrs) {
        TRY(pool_scratch_alloc(context_of(link)->pool, request->bytes, &request->scratch));
        TRY(find_scratch_mrs(link, request, &mrs));
        exec_submit_copy(context_of(link)->executor, &link->staging,
                         (struct memory_ref){request->scratch},
                         (struct memory_ref){request->buffer, request->memory}, request->bytes);
        context_of(link)->counters->staged_bytes += request->bytes;
    }
    link->writing = *outgoing;
    link->writing_mrs = mrs;
    link->written = 0;
    link->receive_credits--;
    context_of(link)->counters->verbs_bytes += request->bytes;
    return VB_OK;
}

/* Whether the next write waits for the executor. */
static bool is_staging(const struct verbs_link *link)
{
    return unlikely(link->writing.request) && link->writing.request->scratch && !link->staging.done;
}

/* The next piece of a write, as long as the device allows. The last is never too short to stripe.
 */
static vb_status add_write(struct verbs_link *link, struct wr_list *list)
{
    struct request *source = link->writing.request;
    char *start = (char *)(source->scratch ? source->scratch : source->buffer) + link->written;
    size_t left = source->bytes - link->written;
    bool last = left <= link->max_message;
    size_t bytes = last ? left : MIN(left - link->max_message / 2, link->max_message);
    uint32_t key = qp_mr(link->qps, link->writing_mrs)->lkey;
    link->finishes[entry_of(link, link->posted)] = last ? source : NULL;

    struct ibv_send_wr *request = extend_list(list);
    *request->sg_list = (struct ibv_sge){(uintptr_t)start, bytes, key};
    number_request(link, request, ID_WRITE);
    request->opcode = last ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
    request->imm_data = htonl(link->writing.packet.short_id);
    request->wr.rdma.remote_addr = link->writing.target.address + link->written;
    request->wr.rdma.rkey = link->writing.target.keys[0];
    link->written += bytes;
    if (last)
        link->writing.request = NULL;
    if (link->backlogs && stripes_pay_off(link, source->bytes))
        TRY(stripes_post(link, request));
    link->qps[0].rail->sent_bytes += request->sg_list->length;
    if (needs_trailer(link->qps, request)) {
        qp_add_trailer(request, request + 1);
        request[1].next = &list->requests[++list->length];
    }
    return VB_OK;
}

static vb_status add_packet(struct verbs_link *link, struct wr_list *list, struct slot *slot,
                            const struct outgoing *outgoing)
{
    struct request *request = outgoing->request;
    size_t payload_bytes = 0;
    if (outgoing->packet.kind == PACKET_DATA)
        return begin_write(link, outgoing);
    if (outgoing->packet.kind == PACKET_CTS) {
        TRY(find_target(link, request, &slot->target));
        payload_bytes = offsetof(struct target, keys) + link->rail_count * sizeof(uint32_t);
    } else if (outgoing->packet.kind == PACKET_EAGER) {
        payload_bytes = request->bytes;
        fill_slot(context_of(link)->counters, slot, request);
    }
    slot->packet = outgoing->packet;
    describe_send(link, extend_list(list), slot, payload_bytes);
    return VB_OK;
}

/* A DATA packet takes several turns of this loop: add_packet notes it in link->writing, and then
 * add_write makes a work request of each piece. */
static vb_status fill_list(struct verbs_link *link, struct wr_list *list)
{
    unsigned depth = link->depth;
    while (link->posted - link->retired < depth) {
        struct slot *slot = &link->slots[entry_of(link, link->posted)];
        struct outgoing outgoing;
        if (link->writing.request) {
            if (is_staging(link))
                break;
            TRY(add_write(link, list));
        } else if (link->receive_credits > 1 && protocol_next(&link->protocol, &outgoing)) {
            TRY(add_packet(link, list, slot, &outgoing));
        } else if (link->receive_credits && link->receive_credits_owed >= depth / 2) {
            slot->packet = (struct packet){.kind = PACKET_RECEIVE_CREDITS};
            describe_send(link, extend_list(list), slot, 0);
        } else {
            break;
        }
    }
    return VB_OK;
}

static vb_status post_list(struct verbs_link *link, struct wr_list *list)
{
    struct ibv_send_wr *refused = NULL;
    list->requests[list->length - 1].next = NULL;
    int error = ibv_post_send(link->qps[0].ibv, list->requests, &refused);
    const struct ibv_send_wr *end = error ? refused : NULL;
    for (const struct ibv_send_wr *taken = list->requests; taken && taken != end;
         taken = taken->next)
        link->writes_in_flight += (taken->wr_id & ID_WRITE) != 0;
    context_of(link)->counters->work_requests += list->length;
    context_of(link)->counters->doorbells++;
    return error ? verbs_refused(primary_device(link), "ibv_post_send", error) : VB_OK;
}

static bool post_packets(struct verbs_link *link)
{
    struct wr_list *list = &verbs_of(link)->wr_list;
    list->length = 0;
    vb_status status = fill_list(link, list);
    if (status == VB_OK && list->length)
        status = post_list(link, list);
    if (status != VB_OK)
        break_link(link, status);
    return list->length > 0;
}

/* The first short message after a flush is often the only one, and goes at once. Any others wait
 * for the next flush, to share a doorbell. */
void verbs_send(struct channel *channel, struct request *request)
{
    struct verbs_link *link = as_verbs_link(protocol_link_of(channel));
    struct verbs *verbs = verbs_of(link);
    struct slot *slot = &link->slots[entry_of(link, link->posted)];
    if (verbs->has_sent_at_once || link->broken || link->writing.request ||
        link->receive_credits <= 1 || link->posted - link->retired == link->depth ||
        !protocol_send_at_once(channel, request, &slot->packet)) {
        protocol_send(channel, request);
        return;
    }
    vb_counters *counters = verbs->transport.context->counters;
    verbs->has_sent_at_once = true;
    counters->work_requests++;
    counters->doorbells++;
    request->mismatched = false;
    fill_slot(counters, slot, request);

    struct ibv_send_wr *send = verbs->wr_list.requests, *refused;
    send->sg_list = verbs->wr_list.parts;
    send->next = NULL;
    describe_send(link, send, slot, request->bytes);
    int error = ibv_post_send(link->qps[0].ibv, send, &refused);
    if (unlikely(error)) {
        request->done = false;
        break_link(link, verbs_refused(primary_device(link), "ibv_post_send", error));
    }
}

/* Apart, so that a flush with nothing to do saves no registers. */
__attribute__((noinline)) static bool flush_busy_links(struct verbs *verbs)
{
    bool moved = false;
    list_for_each (link, &verbs->busy_links, struct verbs_link, protocol.busy_node) {
        if (likely(!link->broken))
            moved |= post_packets(link);
        /* A link that stopped for a full queue or a lack of credits returns with its next
         * completion. Nothing announces the end of a staging copy, so that one stays listed. */
        if (link->broken || !is_staging(link))
            list_remove(&link->protocol.busy_node);
    }
    return moved;
}

bool verbs_flush(struct transport *transport)
{
    struct verbs *verbs = as_verbs(transport);
    verbs->has_sent_at_once = false;
    return !list_empty(&verbs->busy_links) && flush_busy_links(verbs);
}

/* ---- Completions ---- */

static void on_sent(struct verbs_link *link, uint64_t id)
{
    uint32_t number = (uint32_t)id;
    link->retired = number + 1;
    struct request *request = id & ID_WRITE ? link->finishes[entry_of(link, number)] : NULL;
    if (request) {
        pool_scratch_free(context_of(link)->pool, request->scratch);
        request->done = true;
    }
}

static inline vb_status unpack_slot(struct verbs_link *link, const struct slot *slot)
{
    link->receive_credits += slot->packet.receive_credits;
    if (slot->packet.kind == PACKET_EAGER
            ? protocol_deliver(&link->protocol, &slot->packet, slot->payload)
            : slot->packet.kind == PACKET_RECEIVE_CREDITS)
        return VB_OK;
    void *destination;
    TRY(protocol_arrive(&link->protocol, &slot->packet, &slot->target, &destination));
    if (destination) {
        exec_copy_small(destination, slot->payload, slot->packet.bytes);
        protocol_finish(&link->protocol);
    }
    return VB_OK;
}

static inline vb_status on_received(struct verbs_link *link, const struct ibv_wc *completion)
{
    const struct slot *slot = receive_slot(link, link->arrived++);
    if (completion->opcode == IBV_WC_RECV_RDMA_WITH_IMM)
        TRY(protocol_written(&link->protocol, ntohl(completion->imm_data) & PROTOCOL_SHORT_ID_MAX,
                             &verbs_of(link)->gpu_awaits_flush));
    else
        TRY(unpack_slot(link, slot));

    unsigned depth = link->depth, missing = link->arrived + depth - link->reposted;
    if (missing < depth / 4)
        return VB_OK;
    link->receive_credits_owed += missing;
    return verbs_post_receives(link, missing);
}

static inline vb_status complete(struct verbs_link *link, const struct ibv_wc *completion)
{
    if (completion->wr_id & ID_RECEIVE)
        return on_received(link, completion);
    on_sent(link, completion->wr_id);
    return VB_OK;
}

static vb_status gather(struct verbs_link *link, const struct ibv_wc *completion)
{
    TRY(stripes_take(link, completion));
    for (const struct ibv_wc *whole; (whole = stripes_next(link, completion));)
        TRY(complete(link, whole));
    return VB_OK;
}

static void on_completion(struct verbs *verbs, const struct ibv_wc *completion)
{
    struct verbs_link *link = verbs->links[completion->wr_id >> ID_LINK_SHIFT];
    link->writes_in_flight -= (completion->wr_id & ID_WRITE) != 0;
    if (link->broken)
        return;
    vb_status status;
    if (completion->status != IBV_WC_SUCCESS)
        status = qp_explain_completion(&link->qps[qp_of_id(completion->wr_id)], completion);
    else if (link->backlogs)
        status = gather(link, completion);
    else
        status = complete(link, completion);
    if (status != VB_OK)
        break_link(link, status);
    if (!list_empty(&link->protocol.sending_channels) || link->writing.request ||
        link->receive_credits_owed >= link->depth / 2)
        list_enlist(&verbs->busy_links, &link->protocol.busy_node);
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

bool verbs_poll(struct transport *transport)
{
    struct verbs *verbs = as_verbs(transport);
    bool moved = false;
    list_for_each (queue, &verbs->completion_queues, struct completion_queue, node) {
        struct ibv_wc completions[POLL_BATCH];
        int count = ibv_poll_cq(queue->cq, POLL_BATCH, completions);
        if (count < 0) {
            verbs_fault(verbs, verbs_refused(queue->device, "ibv_poll_cq", EIO));
            continue;
        }
        for (int i = 0; i < count; i++)
            on_completion(verbs, &completions[i]);
        transport->context->counters->completions += count;
        moved |= count > 0;
    }
    if (unlikely(verbs->gpu_awaits_flush))
        flush_gpu(verbs);
    return moved;
}
