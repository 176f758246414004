#include "p2p/closing.h"

#include "p2p/flow.h"
#include "p2p/peer.h"
#include "p2p/request.h"

/* Credits bound the messages of a live group, but not those of one finalized group after another.
 */
#define BACKLOG_MAX 256

/* ---- The rank that finalizes ---- */

static void announce_closed(struct p2p *p2p, int rank, uint64_t group)
{
    const struct p2p_peer *peer = p2p->peers[rank];
    notice_send(p2p, rank, (struct notice){NOTICE_CLOSED, group, peer ? peer->sent : 0});
}

static void tell_watcher(struct p2p *p2p, struct flow *flow)
{
    list_remove(&flow->watched_node);
    announce_closed(p2p, flow->peer->rank, flow->group);
}

void closing_close_group(struct p2p *p2p, uint64_t group)
{
    struct group_record *record = group_record_get(p2p, group);
    if (!record)
        return; /* peers then wait for their deadlines */
    list_for_each (flow, &record->flows, struct flow, group_node) {
        const struct p2p_peer *peer = flow->peer;
        if (!list_empty(&flow->watched_node))
            tell_watcher(p2p, flow);
        if (peer->outgoing_count > BACKLOG_MAX)
            notice_send(p2p, peer->rank, (struct notice){NOTICE_READ, .messages = peer->sent});
    }
    group_record_close(p2p, record);
}

void closing_close_all(struct p2p *p2p)
{
    p2p->all_closed = true;
    list_for_each (flow, &p2p->watched_flows, struct flow, watched_node)
        tell_watcher(p2p, flow);
}

static void take_watch(struct p2p *p2p, int rank, uint64_t group)
{
    struct flow *flow;
    if (group_is_closed(p2p, group))
        announce_closed(p2p, rank, group);
    else if ((flow = flow_get(p2p, group, rank)))
        list_enlist(&p2p->watched_flows, &flow->watched_node);
}

/* ---- The rank that waits ---- */

void closing_watch(struct p2p *p2p, struct flow *flow)
{
    if (!flow->watching && !peer_is_self(p2p, flow->peer))
        notice_send(p2p, flow->peer->rank, (struct notice){NOTICE_WATCH, flow->group});
    flow->watching = true;
}

/* Members are watched one at a time, since any that is still open decides the matter. */
bool closing_watch_all_others(struct p2p *p2p, const struct group *group)
{
    for (int rank = 0; rank < group->size; rank++) {
        if (rank == group->rank)
            continue;
        struct flow *flow = flow_get(p2p, group->id, group->members[rank]);
        if (flow && flow->closed)
            continue;
        if (flow)
            closing_watch(p2p, flow);
        return false;
    }
    return true;
}

void closing_fail(struct p2p_request *request)
{
    error_set("%s has called vb_finalize without %s it",
              roster_name(request->p2p->engine->roster, request->flow->peer->rank).text,
              request_is_send(request) ? "receiving" : "sending");
    request_fail(request);
}

bool closing_advance(struct p2p *p2p, struct p2p_peer *peer)
{
    bool moved = false;
    list_for_each (flow, &peer->closing, struct flow, closing_node) {
        if (peer->received < flow->closes_after)
            break;
        list_remove(&flow->closing_node);
        flow->closed = moved = true;
        list_for_each (request, &flow->unmatched, struct p2p_request, flow_node)
            closing_fail(request);
    }
    /* A receive from any source now has another member to watch, or none. */
    vb_work *awaited = p2p->engine->awaited;
    if (moved && awaited && awaited->operation->call.kind == CALL_RECV)
        work_set_alarm(awaited, 0);
    return moved;
}

void closing_take_notice(struct p2p *p2p, int rank, const struct notice *notice)
{
    struct flow *flow;
    struct p2p_peer *peer;
    if (notice->kind == NOTICE_WATCH) {
        take_watch(p2p, rank, notice->group);
    } else if (notice->kind == NOTICE_CLOSED && (flow = flow_find(p2p, notice->group, rank))) {
        flow->closes_after = notice->messages;
        list_enlist(&flow->peer->closing, &flow->closing_node);
        p2p_activate(p2p);
    } else if (notice->kind == NOTICE_READ && (peer = peer_get(p2p, rank))) {
        peer->in_use = true;
        peer->must_receive = notice->messages;
        p2p_activate(p2p);
    }
}
