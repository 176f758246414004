#include "p2p/p2p.h"

#include "p2p/closing.h"
#include "p2p/deadlock.h"
#include "p2p/device.h"
#include "p2p/flow.h"
#include "p2p/rendezvous.h"
#include "p2p/request.h"
#include "p2p/tagged.h"

/* While a caller waits for a request that no peer has matched. */
#define FIRST_PROBE_DELAY SECOND
#define CHECK_INTERVAL_MIN (250 * MILLISECOND)
#define CHECK_INTERVAL_MAX (2 * SECOND)

/* ---- Progress ---- */

static inline void start_matching(struct p2p_request *request)
{
    struct flow *flow = request->flow;
    if (request_is_send(request))
        tagged_send(request);
    else
        tagged_receive(request);
    if (flow && unlikely(flow->closed) && request_is_unmatched(request))
        closing_fail(request);
}

/* Its alarm has been put off to its deadline, since it did not wait for any peer. */
static void start_after_delay(struct p2p_request *request)
{
    if (request->work->clock_start != NEVER)
        work_start_clock(request->work, clock_now());
    start_matching(request);
}

static bool advance(struct progress *progress)
{
    struct p2p *p2p = container_of(progress, struct p2p, progress);
    bool moved = unlikely(!list_empty(&p2p->with_gpu)) && device_advance(p2p, start_after_delay);
    bool busy = false, listening = false;
    list_for_each (peer, &p2p->peer_list, struct p2p_peer, node) {
        if (!peer->in_use)
            continue;
        moved |= peer_advance(p2p, peer, tagged_take_message);
        moved |= rendezvous_advance(p2p, peer);
        if (unlikely(!list_empty(&peer->closing)))
            moved |= closing_advance(p2p, peer);
        busy |= peer->outgoing_count || !rendezvous_is_idle(peer);
        listening |= peer->received < peer->must_receive;
    }
    if (!engine_is_healthy(p2p->engine))
        return moved; /* it stays listed, so that the engine ends its Work */
    list_remove(&progress->node);
    if (busy || !list_empty(&p2p->with_gpu))
        list_prepend(&p2p->engine->busy, &progress->node);
    else if (listening || !list_empty(&p2p->requests))
        list_prepend(&p2p->engine->listening, &progress->node);
    return moved;
}

/* ---- Requests that take long ---- */

static void report_timeout(vb_work *work)
{
    const struct call *call = &work->operation->call;
    char reason[256] = "";
    const struct p2p_request *request = work->context;
    if (request->table == &request->p2p->delayed)
        text_append(reason, sizeof reason, STREAM_IS_BEHIND);
    else if (call->peer == VB_ANY_SOURCE)
        text_append(reason, sizeof reason, "no rank has sent it");
    else
        text_append(reason, sizeof reason, "%s has not %s it",
                    roster_name(work->engine->roster, work->group->members[call->peer]).text,
                    call->kind == CALL_SEND ? "received" : "sent");
    work_report_timeout(work, reason);
}

/* With another thread or a callback, this rank could still send to itself. */
static bool no_source_is_left(const struct p2p_request *receive)
{
    struct p2p *p2p = receive->p2p;
    const struct group *group = receive->work->group;
    return group->size > 1 && closing_watch_all_others(p2p, group) &&
           !p2p->peers[p2p->engine->roster->rank]->outgoing_count && list_empty(&p2p->with_gpu) &&
           deadlock_is_final();
}

static void on_alarm(struct timer *alarm, int64_t now)
{
    vb_work *work = container_of(alarm, vb_work, alarm);
    struct p2p_request *request = work->context;
    if (!engine_is_healthy(work->engine))
        return;
    if (now >= work->deadline) {
        report_timeout(work);
        return;
    }
    bool unmatched = request_is_unmatched(request);
    if (unmatched && request->flow)
        closing_watch(request->p2p, request->flow);
    if (!unmatched || work->engine->awaited != work) {
        work_set_alarm(work, work->deadline);
        return;
    }

    int64_t waited = now - work->clock_start;
    int64_t interval = MIN(MAX(waited / 2, CHECK_INTERVAL_MIN), CHECK_INTERVAL_MAX);
    work_set_alarm(work, MIN(now + interval, work->deadline));
    if (request->flow && waited >= FIRST_PROBE_DELAY) {
        deadlock_start_probe(request);
    } else if (!request->flow && no_source_is_left(request)) {
        error_set("no other rank can send it: all have called vb_finalize");
        request_fail(request);
    }
}

/* ---- New Work ---- */

static vb_status listen_to_all(struct p2p *p2p, const struct group *group)
{
    struct group_record *record = group_record_get(p2p, group->id);
    if (!record)
        return VB_ERR_NOMEM;
    for (int rank = 0; rank < group->size && !record->hears_all; rank++) {
        struct p2p_peer *peer = peer_get(p2p, group->members[rank]);
        if (!peer)
            return VB_ERR_NOMEM;
        peer->in_use = true;
    }
    record->hears_all = true;
    return VB_OK;
}

size_t p2p_likely_rendezvous_bytes(const struct p2p *p2p, const struct operation *operation)
{
    size_t bytes = operation->call.count * operation->element_size;
    if (operation->call.kind == CALL_SEND)
        return bytes > (size_t)p2p->engine->settings->eager_bytes ? bytes : 0;
    return MIN(bytes, p2p->rendezvous_bytes[capacity_slot(bytes)]);
}

vb_status p2p_prepare(struct p2p *p2p, const struct group *group, const struct operation *operation)
{
    const struct call *call = &operation->call;
    TRY(request_reserve(p2p));
    if (call->peer == VB_ANY_SOURCE)
        return listen_to_all(p2p, group);
    struct flow *flow = flow_get(p2p, group->id, group->members[call->peer]);
    if (!flow)
        return VB_ERR_NOMEM;
    flow->peer->in_use = true;
    if (call->kind == CALL_SEND && flow->pending_sends == PENDING_SENDS_MAX)
        return FAIL(VB_ERR_INVALID,
                    "%d sends to rank %d are pending, which is the limit; wait for some",
                    PENDING_SENDS_MAX, call->peer);
    return VB_OK;
}

void p2p_submit(struct p2p *p2p, vb_work *work)
{
    const struct call *call = &work->operation->call;
    const struct group *group = work->group;
    struct flow *flow =
        call->peer == VB_ANY_SOURCE ? NULL : flow_find(p2p, group->id, group->members[call->peer]);
    work->alarm.expired = on_alarm;
    if (timing_is_on(&work->timing))
        work->timing.started = ticks_now();
    p2p_activate(p2p);
    if (!engine_is_healthy(p2p->engine))
        return; /* the engine ends it, with the root cause */

    struct p2p_request *request = request_begin(p2p, work, flow);
    if (device_must_delay(p2p, work))
        device_delay(request);
    else
        start_matching(request);
}

/* No peer knows of a receive until a message has matched it. */
bool p2p_cancel(vb_work *work, const char *reason)
{
    if (work->operation->call.kind != CALL_RECV || !engine_is_healthy(work->engine))
        return false;
    struct p2p_request *receive = work->context;
    if (receive->table == &receive->p2p->delayed)
        list_remove(&receive->gpu_node);
    else if (!request_is_unmatched(receive))
        return false;
    error_set("it was cancelled%s%s", reason ? ": " : "", reason ?: "");
    request_fail(receive);
    engine_nudge(work->engine);
    return true;
}

/* ---- Groups and generations ---- */

void p2p_close_group(struct p2p *p2p, const struct group *group)
{
    if (engine_is_healthy(p2p->engine))
        closing_close_group(p2p, group->id);
}

void p2p_close_all(struct p2p *p2p)
{
    if (engine_is_healthy(p2p->engine))
        closing_close_all(p2p);
}

void p2p_take_relayed(struct p2p *p2p, int rank, const void *data, size_t bytes)
{
    struct notice notice;
    if (bytes < sizeof notice || !engine_is_healthy(p2p->engine))
        return;
    memcpy(&notice, data, sizeof notice);
    if (notice.kind == NOTICE_PROBE)
        deadlock_take_probe(p2p, rank, data, bytes);
    else
        closing_take_notice(p2p, rank, &notice);
}

vb_status p2p_create(struct engine *engine, struct p2p **made)
{
    struct p2p *p2p = heap_calloc(1, sizeof *p2p);
    if (!p2p || !(p2p->peers = heap_calloc(engine->roster->size, sizeof(struct p2p_peer *)))) {
        free(p2p);
        return VB_ERR_NOMEM;
    }
    p2p->progress = (struct progress){.advance = advance};
    p2p->engine = engine;
    list_init(&p2p->progress.node);
    list_init(&p2p->peer_list);
    list_init(&p2p->closed_groups);
    list_init(&p2p->watched_flows);
    list_init(&p2p->with_gpu);
    list_init(&p2p->requests);
    list_init(&p2p->spare_requests);
    *made = p2p;
    return VB_OK;
}

void p2p_destroy(struct p2p **p2p)
{
    if (!*p2p)
        return;
    list_remove(&(*p2p)->progress.node);
    request_free_all(*p2p);
    group_record_free_all(*p2p);
    peer_free_all(*p2p);
    free(*p2p);
    *p2p = NULL;
}
