/* Asynchronous events. The context's descriptor becomes an epoll set of the real one and a bell for
 * those that are injected. */
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "tests/strict/layer.h"

static struct ibv_context *last_read;
static struct ibv_async_event pending[16];
static unsigned raised, delivered;
static unsigned injected_unacknowledged;

void events_open(struct object *object, struct ibv_context *context)
{
    object->real_async_fd = context->async_fd;
    object->event_bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK | EFD_SEMAPHORE);
    context->async_fd = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event readable = {.events = EPOLLIN};
    CHECK(epoll_ctl(context->async_fd, EPOLL_CTL_ADD, object->real_async_fd, &readable) == 0);
    CHECK(epoll_ctl(context->async_fd, EPOLL_CTL_ADD, object->event_bell, &readable) == 0);
    CHECK(fcntl(object->real_async_fd, F_SETFL, O_NONBLOCK) == 0);
    raised = delivered = 0;
}

void events_close(const struct object *object, struct ibv_context *context)
{
    close(context->async_fd);
    close(object->event_bell);
    context->async_fd = object->real_async_fd;
}

void events_swap(struct ibv_context *context)
{
    struct object *object = object_find(KIND_CONTEXT, context);
    int shown = context->async_fd;
    context->async_fd = object->real_async_fd;
    object->real_async_fd = shown;
}

static void raise_event(struct ibv_context *context, struct ibv_async_event event)
{
    CHECK(raised - delivered < COUNT_OF(pending));
    pending[raised++ % COUNT_OF(pending)] = event;
    CHECK(eventfd_write(object_find(KIND_CONTEXT, context)->event_bell, 1) == 0);
}

/* Linux drops a destroyed queue pair's events. Here they become ones that mean nothing. */
void events_forget(const struct ibv_qp *qp)
{
    for (unsigned i = delivered; i != raised; i++)
        if (pending[i % COUNT_OF(pending)].element.qp == qp)
            pending[i % COUNT_OF(pending)] =
                (struct ibv_async_event){{.port_num = STRICT_PORT}, IBV_EVENT_CLIENT_REREGISTER};
}

void events_raise(enum ibv_event_type type, int port)
{
    raise_event(layer.contexts[port == SPARE_PORT && layer.nic->profile.spare_apart],
                (struct ibv_async_event){.element.port_num = port, .event_type = type});
}

void strict_raise(enum ibv_event_type type, int port)
{
    LOCKED;
    events_raise(type, port);
}

void strict_set_port(int port, bool up)
{
    layer.nic->cut[port] = !up;
    strict_raise(up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR, port);
}

void strict_set_silent(int port, bool silent)
{
    layer.nic->silent[port] = silent;
}

void strict_limit_path(int port, size_t bytes)
{
    layer.nic->longest_carried[port] = bytes;
}

void strict_set_lid(uint16_t lid)
{
    {
        LOCKED;
        layer.nic->profile.lid = lid;
    }
    strict_raise(IBV_EVENT_LID_CHANGE, STRICT_PORT);
}

static bool is_of_queue_pair(enum ibv_event_type type)
{
    return (type >= IBV_EVENT_QP_FATAL && type <= IBV_EVENT_PATH_MIG_ERR) ||
           type == IBV_EVENT_QP_LAST_WQE_REACHED;
}

void events_strike(enum ibv_event_type type, struct queue_pair *pair)
{
    struct ibv_async_event event = {.element.port_num = STRICT_PORT, .event_type = type};
    if (is_of_queue_pair(type))
        event.element.qp = pair->qp;
    if (type == IBV_EVENT_CQ_ERR)
        event.element.cq = pair->qp->send_cq;
    if (type == IBV_EVENT_SRQ_ERR)
        event.element.srq = pair->qp->srq;
    raise_event(pair->qp->context, event);
    if (type != IBV_EVENT_PORT_ERR)
        queue_pair_break(pair);
    layer.dead |= type == IBV_EVENT_DEVICE_FATAL;
    for (unsigned i = 0; layer.dead && i < layer.queue_pair_count; i++)
        if (layer.queue_pairs[i].qp && layer.queue_pairs[i].end->state != IBV_QPS_RESET)
            queue_pair_break(&layer.queue_pairs[i]);
}

static struct object *owner_of(const struct ibv_async_event *event)
{
    if (is_of_queue_pair(event->event_type))
        return object_find(KIND_QP, event->element.qp);
    if (event->event_type == IBV_EVENT_CQ_ERR)
        return object_find(KIND_CQ, event->element.cq);
    if (event->event_type == IBV_EVENT_SRQ_ERR)
        return object_find(KIND_SRQ, event->element.srq);
    return object_find(KIND_CONTEXT, last_read);
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    LOCKED;
    const struct object *object = object_find(KIND_CONTEXT, context);
    REQUIRE(fcntl(context->async_fd, F_GETFL) & O_NONBLOCK, "reading an event could block");
    if (strikes(VERB_GET_ASYNC_EVENT))
        return -1;
    if (eventfd_read(object->event_bell, &(eventfd_t){0}) == 0) {
        *event = pending[delivered++ % COUNT_OF(pending)];
        injected_unacknowledged++;
    } else {
        events_swap(context);
        int result = REAL(ibv_get_async_event, "1.1")(context, event);
        events_swap(context);
        if (result)
            return result;
    }
    last_read = context;
    owner_of(event)->events++;
    return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
    LOCKED;
    struct object *owner = owner_of(event);
    REQUIRE(owner->events, "an event is acknowledged twice");
    owner->events--;
    if (injected_unacknowledged)
        injected_unacknowledged--;
    else
        REAL(ibv_ack_async_event, "1.1")(event);
}
