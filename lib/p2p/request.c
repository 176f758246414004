#include "p2p/request.h"

vb_status request_reserve(struct p2p *p2p)
{
    if (likely(!list_empty(&p2p->spare_requests)))
        return VB_OK;
    struct p2p_request *request = heap_calloc(1, sizeof *request);
    if (!request)
        return VB_ERR_NOMEM;
    request->p2p = p2p;
    list_init(&request->flow_node);
    list_init(&request->queue_node);
    list_init(&request->gpu_node);
    list_append(&p2p->spare_requests, &request->node);
    return VB_OK;
}

struct p2p_request *request_begin(struct p2p *p2p, vb_work *work, struct flow *flow)
{
    struct p2p_request *request = container_of(p2p->spare_requests.next, struct p2p_request, node);
    list_remove(&request->node);
    list_append(&p2p->requests, &request->node);
    request->work = work;
    request->flow = flow;
    request->send_id = 0;
    work->context = request;
    if (request_is_send(request))
        flow->pending_sends++;
    return request;
}

void request_free_all(struct p2p *p2p)
{
    hash_table_clear(&p2p->delayed, NULL);
    hash_table_clear(&p2p->posted, NULL);
    hash_table_clear(&p2p->awaiting_cts, NULL);
    hash_table_clear(&p2p->awaiting_payload, NULL);
    list_for_each (request, &p2p->requests, struct p2p_request, node)
        free(request);
    list_for_each (request, &p2p->spare_requests, struct p2p_request, node)
        free(request);
}

void request_wait_in(struct p2p_request *request, struct hash_table *table, struct match_key key)
{
    request->table = table;
    match_append(table, &request->entry, key);
    if (request->flow && request_is_unmatched(request))
        list_append(&request->flow->unmatched, &request->flow_node);
}

void request_stop_waiting(struct p2p_request *request)
{
    if (request->table)
        match_remove(request->table, &request->entry);
    request->table = NULL;
    list_remove(&request->flow_node);
}

void request_record_transfer(const struct p2p_request *request, size_t bytes, uint64_t posted)
{
    const vb_work *work = request->work;
    bool sends = request_is_send(request);
    if (timing_is_on(&work->timing))
        recording_add_transfer(&work->engine->recording, work->group, &work->timing,
                               sends ? work->operation->call.peer : work->timing.source, bytes,
                               sends, posted);
}

/* Whether its Work may end. */
static bool retire(struct p2p_request *request)
{
    bool sends = request_is_send(request);
    if (sends && send_is_small(request) && !list_empty(&request->queue_node))
        request->flow->held_count--;
    if (sends)
        request->flow->pending_sends--;
    request_stop_waiting(request);
    list_remove(&request->queue_node);
    if (unlikely(request->host_copy)) {
        pool_scratch_free(request->p2p->engine->pool, request->host_copy);
        request->host_copy = NULL;
    }
    list_remove(&request->node);
    list_prepend(&request->p2p->spare_requests, &request->node);
    return engine_is_healthy(request->p2p->engine);
}

void request_end(struct p2p_request *request)
{
    if (retire(request))
        work_end(request->work);
}

void request_fail(struct p2p_request *request)
{
    if (!retire(request))
        return;
    struct cause *cause = cause_create();
    if (cause)
        text_copy(cause->text, sizeof cause->text, vb_last_error());
    work_fail(request->work, VB_ERR_MISMATCH, cause);
}
