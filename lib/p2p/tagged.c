#include "p2p/tagged.h"

#include "p2p/device.h"
#include "p2p/flow.h"
#include "p2p/rendezvous.h"
#include "p2p/request.h"

/* ---- The sender ---- */

static void send_message(struct p2p_request *send, enum message_kind kind)
{
    const struct operation *operation = send->work->operation;
    flow_send(send->p2p, send->flow,
              (struct message_header){.tag = operation->call.tag,
                                      .bytes = send->bytes,
                                      .send_id = send->send_id,
                                      .source = send->work->group->rank,
                                      .kind = kind,
                                      .dtype = operation->call.dtype,
                                      .small = send_is_small(send),
                                      .on_gpu = operation_uses_gpu(operation)},
              send->host_copy ?: operation->in.base);
}

static void send_payload_and_end(struct p2p_request *send, enum message_kind kind)
{
    send_message(send, kind);
    if (timing_is_on(&send->work->timing))
        request_record_transfer(send, send->bytes, ticks_now());
    request_end(send);
}

void tagged_send(struct p2p_request *send)
{
    struct flow *flow = send->flow;
    struct timing *timing = &send->work->timing;
    const struct operation *operation = send->work->operation;
    send->bytes = operation->call.count * operation->element_size;
    bool small = send_is_small(send);
    if (small && flow->credits-- > 0 && !flow->held_count) {
        if (timing_is_on(timing))
            timing->arrived = timing->started; /* it waits for nobody */
        send_payload_and_end(send, MESSAGE_EAGER);
        return;
    }
    send->send_id = ++send->p2p->last_send_id;
    send_message(send, MESSAGE_RTS);
    request_wait_in(send, &send->p2p->awaiting_cts, flow_key(flow, (int64_t)send->send_id));
    if (small) {
        list_append(&flow->held, &send->queue_node);
        flow->held_count++;
    }
}

static void take_credits(struct flow *flow, int credits)
{
    flow->credits += credits;
    while (flow->held_count && flow->credits + flow->held_count > 0)
        send_payload_and_end(container_of(flow->held.next, struct p2p_request, queue_node),
                             MESSAGE_PAYLOAD);
}

static void take_reply(struct p2p *p2p, struct flow *flow, const struct message_header *reply)
{
    struct p2p_request *send = match_get(
        &p2p->awaiting_cts, flow_key(flow, (int64_t)reply->send_id), struct p2p_request, entry);
    if (!send)
        return; /* a credit has ended it already */
    request_stop_waiting(send);
    send->on_gpu = reply->on_gpu;
    if (timing_is_on(&send->work->timing))
        send->work->timing.arrived = ticks_now();
    if (reply->kind == MESSAGE_REJECT)
        request_end(send);
    else if (send_is_small(send))
        send_payload_and_end(send, MESSAGE_PAYLOAD);
    else
        rendezvous_add(&flow->peer->outbound, send);
}

/* ---- The receiver ---- */

static void copy_payload_and_end(struct p2p_request *receive, const void *payload)
{
    request_record_transfer(receive, receive->bytes, receive->work->timing.arrived);
    if (operation_uses_gpu(receive->work->operation) && receive->bytes) {
        device_take_payload(receive, payload);
        return;
    }
    exec_copy_small(receive->work->operation->out.base, payload, receive->bytes);
    request_end(receive);
}

static void reject(struct p2p_request *receive, const struct message_header *header, size_t count)
{
    bool same_type = header->dtype == receive->work->operation->call.dtype;
    error_set("%s sent %zu %s, which %s; the message is dropped",
              roster_name(receive->p2p->engine->roster, receive->flow->peer->rank).text, count,
              dtype_names[header->dtype], same_type ? "does not fit" : "is another type");
    request_record_transfer(receive, 0, receive->work->timing.arrived);
    request_fail(receive);
}

static void reply(struct p2p *p2p, struct flow *flow, const struct message_header *header,
                  bool fits, bool on_gpu)
{
    flow->credits_owed += header->small;
    if (header->kind == MESSAGE_RTS)
        flow_send(p2p, flow,
                  (struct message_header){.send_id = header->send_id,
                                          .kind = fits ? MESSAGE_CTS : MESSAGE_REJECT,
                                          .on_gpu = on_gpu},
                  NULL);
    else if (flow->credits_owed >= CREDIT_BATCH)
        flow_send(p2p, flow, (struct message_header){.kind = MESSAGE_CREDITS}, NULL);
}

/* An eager message or an RTS has met its receive. */
static void deliver(struct p2p_request *receive, struct flow *flow,
                    const struct message_header *header, const void *payload)
{
    struct p2p *p2p = receive->p2p;
    vb_work *work = receive->work;
    const struct operation *operation = work->operation;
    if (header->source < 0 || header->source >= work->group->size ||
        work->group->members[header->source] != flow->peer->rank) {
        peer_report_malformed(p2p, flow->peer);
        return;
    }
    size_t count = header->bytes / vb_dtype_size(header->dtype);
    size_t capacity = operation->call.count * operation->element_size;
    bool fits = header->dtype == operation->call.dtype && header->bytes <= capacity;
    if (capacity >= REG_CACHE_BYTES_MIN)
        p2p->rendezvous_bytes[capacity_slot(capacity)] = fits && !header->small ? header->bytes : 0;
    if (operation->received)
        *operation->received = (vb_received){header->source, count};
    if (timing_is_on(&work->timing)) {
        work->timing.arrived = ticks_now();
        work->timing.matched = true;
        work->timing.source = header->source;
        work->timing.received_bytes = header->bytes;
    }
    request_stop_waiting(receive);
    receive->flow = flow;
    receive->send_id = header->send_id;
    receive->bytes = header->bytes;
    receive->on_gpu = header->on_gpu || operation_uses_gpu(operation);
    reply(p2p, flow, header, fits, receive->on_gpu);

    if (!fits)
        reject(receive, header, count);
    else if (header->kind == MESSAGE_EAGER)
        copy_payload_and_end(receive, payload);
    else if (header->small)
        request_wait_in(receive, &p2p->awaiting_payload, flow_key(flow, (int64_t)header->send_id));
    else
        rendezvous_add(&flow->peer->inbound, receive);
}

void tagged_receive(struct p2p_request *receive)
{
    struct p2p *p2p = receive->p2p;
    struct match_key key = {receive->work->group->id, receive->work->operation->call.tag,
                            receive->flow ? receive->flow->peer->rank : VB_ANY_SOURCE};
    struct unexpected *message = unexpected_find(p2p, key);
    if (message) {
        deliver(receive, message->flow, &message->header, message->payload);
        unexpected_remove(p2p, message);
    } else {
        request_wait_in(receive, &p2p->posted, key);
    }
}

/* Of the oldest receive from this source and the oldest from any, the older one matches. */
static void match(struct p2p *p2p, struct flow *flow, const struct message_header *header,
                  const void *payload)
{
    struct match_key key = flow_key(flow, header->tag);
    struct p2p_request *named = match_get(&p2p->posted, key, struct p2p_request, entry);
    key.source = VB_ANY_SOURCE;
    struct p2p_request *any = match_get(&p2p->posted, key, struct p2p_request, entry);
    if (named && (!any || named->work->serial < any->work->serial))
        deliver(named, flow, header, payload);
    else if (any)
        deliver(any, flow, header, payload);
    else
        unexpected_add(p2p, flow, header, payload);
}

/* Its RTS has matched a receive, or is still unexpected, or was rejected. */
static void take_payload(struct p2p *p2p, struct flow *flow, const struct message_header *header,
                         const void *payload)
{
    struct match_key key = flow_key(flow, (int64_t)header->send_id);
    struct p2p_request *receive = match_get(&p2p->awaiting_payload, key, struct p2p_request, entry);
    struct unexpected *rts = match_get(&p2p->unexpected_by_id, key, struct unexpected, by_id);
    if (receive && receive->bytes == header->bytes)
        copy_payload_and_end(receive, payload);
    else if (rts && rts->header.bytes == header->bytes)
        unexpected_take_payload(p2p, rts, payload);
    else if (receive || rts)
        peer_report_malformed(p2p, flow->peer);
}

/* ---- Both ---- */

void tagged_take_message(struct p2p *p2p, struct p2p_peer *peer,
                         const struct message_header *header, const void *payload)
{
    bool is_new_send = header->kind == MESSAGE_EAGER || header->kind == MESSAGE_RTS;
    struct flow *flow = flow_find(p2p, header->group, peer->rank);
    if (!flow && (!is_new_send || group_is_closed(p2p, header->group)))
        return;
    if (!flow && !(flow = flow_get(p2p, header->group, peer->rank))) {
        engine_fail(p2p->engine, VB_ERR_NOMEM);
        return;
    }
    if (is_new_send)
        match(p2p, flow, header, payload);
    else if (header->kind == MESSAGE_PAYLOAD)
        take_payload(p2p, flow, header, payload);
    else if (header->kind != MESSAGE_CREDITS)
        take_reply(p2p, flow, header);
    take_credits(flow, header->credits);
}
