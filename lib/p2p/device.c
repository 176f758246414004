#include "p2p/device.h"

#include "p2p/request.h"

void device_delay(struct p2p_request *request)
{
    request_wait_in(request, &request->p2p->delayed, delay_key(request->work));
    list_append(&request->p2p->with_gpu, &request->gpu_node);
}

/* Its `at` is NULL once that has ended the generation. */
static struct memory_ref make_host_copy(struct p2p_request *request, size_t bytes)
{
    struct memory_ref scratch = engine_alloc_scratch_of(request->p2p->engine, MEMORY_PINNED, bytes);
    request->host_copy = scratch.at;
    return scratch;
}

void device_take_payload(struct p2p_request *receive, const void *payload)
{
    struct p2p *p2p = receive->p2p;
    struct memory_ref scratch = make_host_copy(receive, receive->bytes);
    if (!scratch.at)
        return;
    exec_copy_small(scratch.at, payload, receive->bytes);
    exec_submit_copy(p2p->engine->executor, &receive->copy, request_place(receive, 0), scratch,
                     receive->bytes);
    request_stop_waiting(receive);
    list_append(&p2p->with_gpu, &receive->gpu_node);
}

/* Whether the send can start. */
static bool fetch_payload(struct p2p_request *send)
{
    const struct operation *operation = send->work->operation;
    struct engine *engine = send->p2p->engine;
    size_t bytes = operation->call.count * operation->element_size;
    if (!operation_uses_gpu(operation) || !send_is_small(send))
        return true;
    if (send->host_copy)
        return send->copy.done;
    struct memory_ref scratch = make_host_copy(send, bytes);
    engine->counters->device_staged_bytes += bytes;
    return scratch.at &&
           exec_submit_copy(engine->executor, &send->copy, scratch, request_place(send, 0), bytes);
}

static bool delay_is_over(struct p2p_request *request)
{
    return request->entry.is_first && work_is_ready(request->work) &&
           (!request_is_send(request) || fetch_payload(request));
}

bool device_advance(struct p2p *p2p, void (*start)(struct p2p_request *request))
{
    bool moved = false;
    list_for_each (request, &p2p->with_gpu, struct p2p_request, gpu_node) {
        bool delayed = request->table == &p2p->delayed;
        if (!engine_is_healthy(p2p->engine) ||
            !(delayed ? delay_is_over(request) : request->copy.done))
            continue;
        list_remove(&request->gpu_node);
        request_stop_waiting(request);
        if (delayed)
            start(request);
        else
            request_end(request);
        moved = true;
    }
    return moved;
}
