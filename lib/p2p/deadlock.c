/* This is edge chasing, after Chandy, Misra and Haas. A rank that has long waited for a peer sends
 * it a probe. A peer that is waiting too passes the probe on to the rank that it waits for. If the
 * probe comes back while its first sender still waits, there is a cycle.
 *
 * A probe carries counts of the messages between the last two ranks, and is dropped if a message
 * that could end the wait is still on its way. */
#include "p2p/deadlock.h"

#include "base/log.h"
#include "base/thread.h"
#include "p2p/flow.h"
#include "p2p/peer.h"
#include "p2p/request.h"

#define HOPS_SHOWN 4

struct probe {
    struct notice notice; /* `group` is that of the origin's request */
    uint64_t origin_work; /* its serial */
    /* Of the last rank: the group that it waits in, and its messages with the next rank. */
    uint64_t group, sent, received;
    uint64_t collective; /* if not 0, the last rank waits for the origin to make this call */
    int64_t eager_bytes; /* of the last rank that waits in a send */
    int32_t origin, hops;
    uint8_t has_send, is_final;
    char path[HOPS_SHOWN * (CALL_TEXT_MAX + 128)];
};

bool deadlock_is_final(void)
{
    return thread_application_has_one() && !work_has_callbacks_anywhere();
}

static void report_cycle(struct p2p *p2p, const struct probe *probe)
{
    if (!probe->is_final && (p2p->warned_of_cycle || !probe->has_send))
        return;
    char more[32] = "";
    if (probe->hops > HOPS_SHOWN)
        text_append(more, sizeof more, "; and %d more", probe->hops - HOPS_SHOWN);
    error_set("ranks wait for each other in a cycle: %s%s", probe->path, more);
    if (probe->has_send)
        error_set("%s. A send waits for its receive if it has over %lld bytes "
                  "(VERBENA_EAGER_BYTES), or if %d messages lie unreceived; use vb_sendrecv, start "
                  "the receive first, or make the send asynchronous",
                  vb_last_error(), (long long)probe->eager_bytes, EAGER_MESSAGES);
    if (probe->is_final)
        engine_report(p2p->engine, VB_ERR_MISMATCH);
    else
        log_warn("unless another thread or a callback steps in, %s", vb_last_error());
    p2p->warned_of_cycle = true;
}

static void add_hop(struct probe *probe, const vb_work *work)
{
    const struct operation *operation = work->operation;
    const struct roster *roster = work->engine->roster;
    char call[CALL_TEXT_MAX];
    call_describe(&operation->call, operation->name, call);
    if (probe->hops++ < HOPS_SHOWN)
        text_append(probe->path, sizeof probe->path, "%s%s waits for %s",
                    probe->hops > 1 ? "; " : "", roster_name(roster, roster->rank).text, call);
    if (operation->call.kind == CALL_SEND) {
        probe->has_send = true;
        probe->eager_bytes = work->engine->settings->eager_bytes;
    }
    probe->is_final = probe->is_final && deadlock_is_final();
}

static void send_probe(struct p2p *p2p, int rank, const struct probe *probe)
{
    p2p->engine->hooks->relay(p2p->engine->owner, rank, probe, sizeof *probe);
}

static void pass_to_peer(const struct p2p_request *request, struct probe *probe)
{
    const struct p2p_peer *peer = request->flow->peer;
    add_hop(probe, request->work);
    probe->group = request->flow->group;
    probe->sent = peer->sent;
    probe->received = peer->received;
    if (!peer_is_self(request->p2p, peer))
        send_probe(request->p2p, peer->rank, probe);
    else if (probe->hops == 1 && peer->sent == peer->received)
        report_cycle(request->p2p, probe);
}

/* A call that waits for its stream will go on by itself, and may end a peer's wait. */
static bool has_call_to_come(const struct p2p *p2p, const vb_work *work)
{
    return !list_empty(&p2p->with_gpu) || group_awaits_stream(work->group);
}

void deadlock_start_probe(const struct p2p_request *request)
{
    if (has_call_to_come(request->p2p, request->work))
        return;
    pass_to_peer(request, &(struct probe){.notice = {NOTICE_PROBE, request->flow->group},
                                          .origin_work = request->work->serial,
                                          .origin = request->p2p->engine->roster->rank,
                                          .is_final = true});
}

/* Whether only a new call of this rank can end the sender's wait. Messages that this rank has not
 * read make no difference if it has posted nothing that they could match. */
static bool sender_is_stuck(struct p2p *p2p, int rank, const struct probe *probe)
{
    if (group_is_closed(p2p, probe->group))
        return false;
    const struct p2p_peer *peer = p2p->peers[rank];
    if (!peer || !peer->in_use)
        return probe->received == 0;
    return probe->received == peer->sent &&
           (probe->sent == peer->received || list_empty(&p2p->requests));
}

static void take_in_collective(struct p2p *p2p, const vb_work *work, struct probe *probe)
{
    if (work->group->id != probe->notice.group || !call_needs_all_ranks(&work->operation->call))
        return;
    add_hop(probe, work);
    probe->collective = work->group->history.sequence;
    send_probe(p2p, probe->origin, probe);
}

static void take_at_origin(struct p2p *p2p, const vb_work *work, const struct probe *probe)
{
    const struct group *group = work->group;
    if (work->serial == probe->origin_work &&
        (!probe->collective ||
         (list_empty(&group->collectives) && group->history.sequence < probe->collective)))
        report_cycle(p2p, probe);
}

/* Every rank of a cycle starts a probe, and one is enough. Ranks are put in a random order, and
 * pass on only the probes of ranks before them. A ring of N then sends about N log N in all. */
static bool takes_precedence(int origin, int rank)
{
    return hash_mix(hash_mix(0, origin), 0) < hash_mix(hash_mix(0, rank), 0);
}

void deadlock_take_probe(struct p2p *p2p, int rank, const void *data, size_t bytes)
{
    const struct roster *roster = p2p->engine->roster;
    const vb_work *work = p2p->engine->awaited;
    struct probe probe;
    if (!work || bytes != sizeof probe || has_call_to_come(p2p, work))
        return;
    memcpy(&probe, data, bytes);
    probe.path[sizeof probe.path - 1] = '\0';
    if (probe.origin < 0 || probe.origin >= roster->size || probe.hops < 1 ||
        probe.hops > roster->size || (!probe.collective && !sender_is_stuck(p2p, rank, &probe)))
        return;

    if (call_is_collective(&work->operation->call)) {
        if (probe.origin != roster->rank)
            take_in_collective(p2p, work, &probe);
        return;
    }
    const struct p2p_request *request = work->context;
    if (!request->flow || !request_is_unmatched(request))
        return;
    if (probe.origin == roster->rank)
        take_at_origin(p2p, work, &probe);
    else if (!probe.collective && takes_precedence(probe.origin, roster->rank))
        pass_to_peer(request, &probe);
}
