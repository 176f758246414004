#include "perf/p2p/raw_link.h"

#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/heap.h"

#define SWAP_TAG 0x70657266
#define SWAP_TIMEOUT_MS INT64_C(1000000000) /* a lost peer shows in the heartbeats */
#define PASSES_PER_LOOK 256
#define GROUP_CHECK_INTERVAL (10 * MILLISECOND)

vb_status peer_swap(vb_comm *comm, int peer, const void *mine, void *theirs, size_t bytes)
{
    vb_opts opts = VB_OPTS_INIT;
    opts.timeout_ms = SWAP_TIMEOUT_MS;
    return vb_sendrecv(comm, mine, bytes, VB_U8, peer, SWAP_TAG, theirs, bytes, VB_U8, peer,
                       SWAP_TAG, &opts);
}

vb_status raw_link_check(struct raw_link *raw)
{
    struct raw_context *context = raw->context;
    lock_share(&context->lock);
    return likely(context->fault == VB_OK) ? VB_OK : raw_context_explain_fault(context);
}

vb_status raw_link_idle(struct raw_link *raw)
{
    struct raw_context *context = raw->context;
    TRY(raw_link_check(raw));
    if (context->oversubscribed)
        sched_yield();
    if (++raw->idle_passes % PASSES_PER_LOOK)
        return VB_OK;

    int64_t now = clock_now();
    if (raw->idle_passes == PASSES_PER_LOOK) {
        raw->idle_since = now;
        raw->next_group_check = now + GROUP_CHECK_INTERVAL;
    }
    if (now >= raw->next_group_check) {
        TRY(raw_context_check_group(context));
        raw->next_group_check = now + GROUP_CHECK_INTERVAL;
    }
    if (now >= clock_add_ms(raw->idle_since, context->settings.timeout_ms))
        return FAIL(VB_ERR_TIMEOUT, "nothing moved for %" PRId64 " ms (VERBENA_TIMEOUT_MS) with %s",
                    context->settings.timeout_ms, roster_name(&context->roster, raw->peer).text);
    if (now - raw->idle_since >= context->settings.spin_us * MICROSECOND)
        sched_yield();
    return VB_OK;
}

/* ---- Opening, with the lock ---- */

static vb_status swap_infos(struct raw_link *raw, const struct endpoint_info *own,
                            struct endpoint_info *theirs)
{
    lock_release(&raw->context->lock);
    vb_status status = peer_swap(raw->comm, raw->peer, own, theirs, sizeof *own);
    lock_acquire(&raw->context->lock);
    return status == VB_OK ? raw_link_check(raw) : status;
}

static vb_status open_window(struct raw_link *raw, struct raw_lane *lane, struct link *link)
{
    static const struct window_ops *const windows[TRANSPORT_COUNT] = {
        [TRANSPORT_SHM] = &shm_windows, [TRANSPORT_VERBS] = &verbs_windows};
    bool writes = raw->spec.verb == VERB_WRITE;
    const struct window_ops *ops = windows[raw->transport];
    if (!ops || (writes && !ops->writes))
        return FAIL(VB_ERR_INVALID,
                    "the ranks are joined by %s, which has no one-sided %s; that takes verbs%s, "
                    "and the send tests run on every transport",
                    transport_names[raw->transport], writes ? "write" : "read",
                    writes ? "" : " or shm");
    struct window_spec spec = {.base = lane->out,
                               .bytes = 2 * raw->half_bytes,
                               .depth = raw->spec.depth,
                               .readable = !writes,
                               .writable = writes,
                               .watched = writes && raw->spec.ping_pong};
    struct endpoint_info own = {0}, theirs;
    TRY(ops->open(link, &spec, &lane->window, &own));
    raw->spec.depth = lane->window->depth;
    lane->link = raw->transport == TRANSPORT_VERBS ? verbs_window_link(lane->window) : link;
    TRY(swap_infos(raw, &own, &theirs));
    vb_status status;
    while ((status = ops->connect(lane->window, &theirs)) == VB_PENDING)
        TRY(raw_link_idle(raw));
    return status;
}

static vb_status open_channel(struct raw_link *raw, int index, struct link *link)
{
    struct raw_lane *lane = &raw->lanes[index];
    const struct transport_ops *ops = link->transport->ops;
    if (raw->transport == TRANSPORT_VERBS && index > 0) {
        struct endpoint_info own = {0}, theirs;
        TRY(ops->link_create(link->transport, raw->peer, &link, &own));
        TRY(swap_infos(raw, &own, &theirs));
        vb_status status;
        while ((status = ops->link_connect(link, &theirs)) == VB_PENDING)
            TRY(raw_link_idle(raw));
        TRY(status);
        TRY(ops->link_start(link, -1)); /* verbs has no use for the socket */
    }
    lane->link = link;
    return ops->channel_open(link, index, &lane->channel);
}

static vb_status open_lanes(struct raw_link *raw)
{
    struct endpoint_info nothing = {0};
    TRY(swap_infos(raw, &nothing, &(struct endpoint_info){0})); /* the peer is here too */
    struct link *link;
    while (!(link = links_get(&raw->context->links, raw->peer)))
        TRY(raw_link_idle(raw));
    for (int i = 0; i < raw->spec.lanes; i++)
        TRY(raw->spec.verb == VERB_SEND ? open_channel(raw, i, link)
                                        : open_window(raw, &raw->lanes[i], link));
    return swap_infos(raw, &nothing, &(struct endpoint_info){0}); /* both have connected */
}

/* ---- Memory ---- */

static vb_status allocate_lane(struct raw_link *raw, struct raw_lane *lane)
{
    size_t places = raw->index_mask + 1;
    TRY(vb_pool_alloc(raw->context->context.pool, 2 * raw->half_bytes, (void **)&lane->out));
    lane->in = lane->out + raw->half_bytes;
    if (!(lane->start_times = heap_calloc(places, sizeof *lane->start_times)))
        return VB_ERR_NOMEM;
    if (raw->spec.verb != VERB_SEND)
        return VB_OK;
    lane->sends.requests = heap_calloc(places, sizeof(struct request));
    lane->receives.requests = heap_calloc(places, sizeof(struct request));
    return lane->sends.requests && lane->receives.requests ? VB_OK : VB_ERR_NOMEM;
}

vb_status raw_link_open(struct raw_link *raw, struct raw_context *context, int peer,
                        const struct raw_link_spec *spec)
{
    *raw = (struct raw_link){
        .comm = context->comm,
        .context = context,
        .peer = peer,
        .spec = *spec,
        .transport = roster_transport(&context->roster, context->roster.rank, peer),
        .half_bytes = round_up(MAX(spec->largest, RAW_LINK_CYCLE_BYTES) + 1, RAW_LINK_CYCLE_BYTES),
    };
    while (raw->index_mask + 1 < spec->depth)
        raw->index_mask = 2 * raw->index_mask + 1;
    if (!(raw->lanes = heap_calloc(spec->lanes, sizeof *raw->lanes)))
        return VB_ERR_NOMEM;
    for (int i = 0; i < spec->lanes; i++)
        TRY(allocate_lane(raw, &raw->lanes[i]));

    lock_acquire(&context->lock);
    vb_status status = open_lanes(raw);
    lock_release(&context->lock);
    return status;
}

void raw_link_close(struct raw_link *raw, vb_status status)
{
    struct raw_context *context = raw->context;
    struct kept_error reason = keep_error();
    if (status != VB_OK)
        vb_abort(raw->comm, reason.text);

    lock_acquire(&context->lock);
    if (status != VB_OK)
        raw_context_halt(context);
    for (int i = 0; raw->lanes && i < raw->spec.lanes; i++) {
        struct raw_lane *lane = &raw->lanes[i];
        if (lane->window)
            lane->window->ops->close(lane->window);
        vb_pool_free(context->context.pool, lane->out);
        free(lane->sends.requests);
        free(lane->receives.requests);
        free(lane->start_times);
    }
    lock_release(&context->lock);
    free(raw->lanes);
    restore_error(&reason);
}
