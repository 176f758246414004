/* Spreads a large write over all of a link's queue pairs, and makes it complete as one.
 *
 * A striped write has a stripe on every queue pair, as long as its rail is fast. There is no order
 * between queue pairs, and a sender's completion proves nothing to the receiver, so each stripe
 * carries an immediate value of its own. Each queue pair keeps its order, so the nth striped write
 * is whole once all have completed n stripes. Until then the primary's completion waits in a
 * backlog, and so do those behind it.
 *
 * That also holds back the primary's queue entries and credits. So the other queue pairs need no
 * credits of their own: they never have more outstanding than the primary. */
#include <arpa/inet.h>

#include "base/error.h"
#include "base/heap.h"
#include "transport/verbs/device.h"

#define STRIPE_BYTES_MIN (16 * KIB)
#define SHARE_BITS 16
#define IMMEDIATE_STRIPED (PROTOCOL_SHORT_ID_MAX + UINT32_C(1))

/* The primary queue pair's completions that wait, in one direction. */
struct backlog {
    struct ibv_wc completions[QUEUE_DEPTH_MAX];
    uint32_t added, removed;
};

static uint64_t stripe_id(const struct verbs_link *link, unsigned qp, uint64_t kind)
{
    return request_id(link, (uint64_t)qp << ID_QP_SHIFT | kind, 0);
}

static vb_status expect_stripes(struct verbs_link *link, unsigned qp, unsigned count)
{
    return qp_post_receives(&link->qps[qp], stripe_id(link, qp, ID_RECEIVE), count);
}

static uint64_t mbits_of(const struct queue_pair *qp)
{
    return MAX(MIN(qp->own.mbits, qp->theirs.mbits), 1);
}

vb_status stripes_open(struct verbs_link *link)
{
    link->backlogs = heap_calloc(2, sizeof *link->backlogs);
    if (!link->backlogs)
        return VB_ERR_NOMEM;
    uint64_t total = 0;
    for (unsigned i = 0; i < link->qp_count; i++)
        total += mbits_of(&link->qps[i]);
    for (unsigned i = 1; i < link->qp_count; i++) {
        link->qps[i].share = (mbits_of(&link->qps[i]) << SHARE_BITS) / total;
        TRY(expect_stripes(link, i, link->depth));
    }
    return VB_OK;
}

bool stripes_pay_off(const struct verbs_link *link, size_t bytes)
{
    return bytes >= link->qp_count * STRIPE_BYTES_MIN;
}

vb_status stripes_post(struct verbs_link *link, struct ibv_send_wr *write)
{
    struct ibv_sge *rest = write->sg_list;
    uint64_t whole = rest->length;
    vb_counters *counters = context_of(link)->counters;
    for (unsigned i = 1; i < link->qp_count; i++) {
        const struct queue_pair *qp = &link->qps[i];
        uint32_t bytes = (whole * qp->share >> SHARE_BITS) / CACHE_LINE * CACHE_LINE;
        struct ibv_send_wr stripe = *write, trailer, *refused;
        stripe.wr_id = stripe_id(link, i, ID_WRITE);
        stripe.next = NULL;
        stripe.sg_list = &(struct ibv_sge){rest->addr, bytes, qp_mr(qp, link->writing_mrs)->lkey};
        stripe.num_sge = bytes > 0; /* a tiny message limit may leave none */
        stripe.wr.rdma.rkey = link->writing.target.keys[i % link->rail_count];
        if (needs_trailer(qp, &stripe))
            qp_add_trailer(&stripe, &trailer);
        counters->work_requests += stripe.next ? 2 : 1;
        int error = ibv_post_send(qp->ibv, &stripe, &refused);
        if (error)
            return verbs_refused(qp->rail->device, "ibv_post_send", error);
        link->writes_in_flight++;
        qp->rail->sent_bytes += bytes;
        rest->addr += bytes;
        rest->length -= bytes;
        write->wr.rdma.remote_addr += bytes;
    }
    counters->doorbells += link->qp_count - 1;
    write->wr_id |= ID_STRIPED;
    write->imm_data |= htonl(IMMEDIATE_STRIPED);
    return VB_OK;
}

static bool is_striped(const struct ibv_wc *completion)
{
    return completion->opcode == IBV_WC_RECV_RDMA_WITH_IMM
               ? ntohl(completion->imm_data) & IMMEDIATE_STRIPED
               : completion->wr_id & ID_STRIPED;
}

static bool next_is_whole(const struct verbs_link *link, enum direction direction)
{
    for (unsigned i = 1; i < link->qp_count; i++)
        if (link->qps[i].stripes_completed[direction] == link->qps[0].stripes_completed[direction])
            return false;
    return true;
}

static enum direction direction_of(const struct ibv_wc *completion)
{
    return completion->wr_id & ID_RECEIVE ? INWARD : OUTWARD;
}

vb_status stripes_take(struct verbs_link *link, const struct ibv_wc *completion)
{
    enum direction direction = direction_of(completion);
    unsigned qp = qp_of_id(completion->wr_id);
    if (qp == 0) {
        struct backlog *backlog = &link->backlogs[direction];
        backlog->completions[backlog->added++ % QUEUE_DEPTH_MAX] = *completion;
        return VB_OK;
    }
    link->qps[qp].stripes_completed[direction]++;
    return direction == INWARD ? expect_stripes(link, qp, 1) : VB_OK;
}

const struct ibv_wc *stripes_next(struct verbs_link *link, const struct ibv_wc *taken)
{
    enum direction direction = direction_of(taken);
    struct backlog *backlog = &link->backlogs[direction];
    if (backlog->removed == backlog->added)
        return NULL;
    const struct ibv_wc *oldest = &backlog->completions[backlog->removed % QUEUE_DEPTH_MAX];
    if (is_striped(oldest)) {
        if (!next_is_whole(link, direction))
            return NULL;
        link->qps[0].stripes_completed[direction]++;
    }
    backlog->removed++;
    return oldest;
}
