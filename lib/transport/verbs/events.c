/* What a device tells by itself: that work has completed, or that something has broken. */
#include <errno.h>

#include "base/error.h"
#include "base/log.h"
#include "transport/verbs/failover.h"

void verbs_fault_unless_failed(struct verbs_device *device, const char *call, int error)
{
    if (!device->failed)
        verbs_read_events(device);
    if (!device->failed)
        verbs_fault(device->verbs, verbs_refused(device, call, error));
}

void verbs_arm(struct transport *transport, bool armed)
{
    struct verbs *verbs = as_verbs(transport);
    if (!armed)
        return; /* a notification cannot be taken back; at worst it ends a sleep early */
    list_for_each (queue, &verbs->completion_queues, struct completion_queue, node) {
        int error = queue->device->failed ? 0 : ibv_req_notify_cq(queue->cq, 0);
        if (error)
            verbs_fault_unless_failed(queue->device, "ibv_req_notify_cq", error);
    }
}

static void on_completion_event(struct watch *watch, uint32_t events)
{
    struct verbs_device *device = container_of(watch, struct verbs_device, completion_watch);
    struct ibv_cq *cq;
    void *unused;
    if (ibv_get_cq_event(device->channel, &cq, &unused) == 0)
        ibv_ack_cq_events(cq, 1);
    else if (errno != EAGAIN)
        verbs_fault_unless_failed(device, "ibv_get_cq_event", errno);
}

/* ---- Asynchronous events ---- */

static void word_event(const char *name, const struct ibv_async_event *event, const char *where)
{
    error_set("%s reports \"%s\"%s; see `verbena info` and dmesg", name,
              ibv_event_type_str(event->event_type), where);
}

/* Peers go on sending to the old one. */
static bool has_new_lid(const struct rail *rail)
{
    struct verbs_port port = rail->port;
    return verbs_inspect_port(rail->device->context, port.gid_index, &port) != VB_OK ||
           port.lid != rail->port.lid;
}

static void take_port_event(const struct verbs_device *device, const struct ibv_async_event *event)
{
    struct verbs *verbs = device->verbs;
    for (struct rail *rail = verbs->rails; rail < verbs->rails + verbs->rail_count; rail++) {
        if (rail->device != device || rail->port.number != event->element.port_num)
            continue;
        rail->may_have_changed = true;
        bool is_down = event->event_type == IBV_EVENT_PORT_ERR;
        bool is_fatal = event->event_type == IBV_EVENT_LID_CHANGE && !verbs_fails_over(verbs);
        if (rail->health == RAIL_DOWN || !(is_down || (is_fatal && has_new_lid(rail))))
            continue;
        word_event(verbs_port_name(&rail->port).text, event, is_down ? ": it has gone down" : "");
        health_lose_rail(rail);
    }
}

/* irdma reports "retry exceeded" as a fatal event too. The others tell of a bad request. */
static void take_queue_pair_event(struct verbs_device *device, const struct ibv_async_event *event)
{
    struct qp_set *set = event->element.qp->qp_context;
    if (!set)
        return; /* of direct.c, where it fails only the test */
    struct short_text where = {""};
    text_append(where.text, sizeof where.text, " on the link to rank %d",
                set->link->protocol.link.peer);
    word_event(device->name.text, event, where.text);
    struct queue_pair *broken = NULL;
    for (unsigned i = 0; i < set->qp_count; i++)
        if (set->qps[i].ibv == event->element.qp)
            broken = &set->qps[i];
    if (event->event_type != IBV_EVENT_QP_FATAL)
        verbs_fault(device->verbs, VB_ERR_SYSTEM);
    else if (broken && set != set->link->set && broken->probe != PROBE_ANSWERED)
        broken->probe = PROBE_UNANSWERED; /* the new set goes on without that rail */
    else
        health_lose_set(set, broken, VB_ERR_SYSTEM);
}

/* The last error says why. */
static void lose_device(struct verbs_device *device)
{
    device->failed = true;
    if (device->watched)
        health_lose_device(device);
    verbs_stop_watching(device);
}

static void take_event(struct verbs_device *device, const struct ibv_async_event *event)
{
    log_info("%s reports \"%s\"", device->name.text, ibv_event_type_str(event->event_type));
    if (event->event_type == IBV_EVENT_DEVICE_FATAL) {
        word_event(device->name.text, event, "");
        lose_device(device);
    }
    if (!device->watched)
        return;
    switch (event->event_type) {
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
        take_port_event(device, event);
        break;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        take_queue_pair_event(device, event);
        break;
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR:
        word_event(device->name.text, event, "");
        verbs_fault(device->verbs, VB_ERR_SYSTEM);
        break;
    default:
        break;
    }
}

void verbs_read_events(struct verbs_device *device)
{
    struct ibv_async_event event;
    while (ibv_get_async_event(device->context, &event) == 0) {
        take_event(device, &event);
        ibv_ack_async_event(&event);
    }
    if (errno == EAGAIN || device->failed)
        return;
    verbs_refused(device, "ibv_get_async_event", errno);
    if (!device->watched)
        log_warn("%s", vb_last_error());
    lose_device(device);
}

static void on_device_event(struct watch *watch, uint32_t events)
{
    verbs_read_events(container_of(watch, struct verbs_device, event_watch));
}

vb_status verbs_start_watching(struct verbs_device *device)
{
    struct transport_context *context = device->verbs->transport.context;
    device->completion_watch = (struct watch){device->channel->fd, on_completion_event};
    device->event_watch = (struct watch){device->context->async_fd, on_device_event};
    device->watched = true;
    TRY(loop_add(context->engine_loop, &device->completion_watch, EPOLLIN));
    return loop_add(context->link_loop, &device->event_watch, EPOLLIN);
}

void verbs_stop_watching(struct verbs_device *device)
{
    struct transport_context *context = device->verbs->transport.context;
    if (device->watched) {
        loop_remove(context->engine_loop, &device->completion_watch);
        loop_remove(context->link_loop, &device->event_watch);
    }
    device->watched = false;
}
