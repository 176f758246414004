/* Reliable-connected queue pairs: their limits and their states. */
#include <string.h>

#include "tests/strict/layer.h"

#define ECE_VENDOR 0x15b3

/* The attributes are those of ibv_modify_qp(3), and the options those that Linux allows. */
static const struct transition {
    enum ibv_qp_state from, to;
    enum verb verb;
    int required, optional;
} transitions[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, VERB_MODIFY_TO_INIT,
     IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
    {IBV_QPS_INIT, IBV_QPS_RTR, VERB_MODIFY_TO_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
         IBV_QP_MIN_RNR_TIMER},
    {IBV_QPS_RTR, IBV_QPS_RTS, VERB_MODIFY_TO_RTS,
     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT,
     IBV_QP_CUR_STATE | IBV_QP_MIN_RNR_TIMER},
    {IBV_QPS_UNKNOWN /* any but RESET */, IBV_QPS_ERR, VERB_MODIFY_TO_ERROR},
};

struct queue_pair *queue_pair_of(const struct ibv_qp *qp)
{
    for (unsigned i = 0; qp && i < layer.queue_pair_count; i++)
        if (layer.queue_pairs[i].qp == qp)
            return &layer.queue_pairs[i];
    breach("a queue pair is used that does not exist");
}

static unsigned completions_on(const struct ibv_cq *cq, const struct ibv_cq *send_cq,
                               const struct ibv_cq *recv_cq, const struct ibv_qp_cap *cap)
{
    return (send_cq == cq ? cap->max_send_wr : 0) + (recv_cq == cq ? cap->max_recv_wr : 0);
}

static bool completes_on(const struct ibv_cq *cq, const struct ibv_srq *srq,
                         const struct ibv_qp_init_attr *wanted)
{
    for (unsigned i = 0; i < layer.queue_pair_count; i++) {
        const struct ibv_qp *qp = layer.queue_pairs[i].qp;
        if (qp && qp->srq == srq && qp->recv_cq == cq)
            return true;
    }
    return wanted->srq == srq && wanted->recv_cq == cq;
}

/* A flush completes every entry of both queues, signalled or not. */
static void check_room(const struct ibv_cq *cq, const struct ibv_qp_init_attr *wanted)
{
    object_find(KIND_CQ, cq);
    unsigned possible = completions_on(cq, wanted->send_cq, wanted->recv_cq, &wanted->cap);
    for (unsigned i = 0; i < layer.queue_pair_count; i++) {
        const struct queue_pair *pair = &layer.queue_pairs[i];
        if (pair->qp)
            possible += completions_on(cq, pair->qp->send_cq, pair->qp->recv_cq, &pair->cap);
    }
    for (unsigned i = 0; i < SRQS_MAX; i++) {
        const struct shared_queue *queue = &layer.shared_queues[i];
        if (queue->srq && completes_on(cq, queue->srq, wanted))
            possible += queue->limits.max_wr;
    }
    REQUIRE(possible <= (unsigned)cq->cqe, "a completion queue of %d could overrun with %u",
            cq->cqe, possible);
}

static unsigned take_free_place(void)
{
    for (int tries = 0; tries < QUEUE_PAIRS_MAX; tries++) {
        unsigned place = layer.queue_pairs_made++ % QUEUE_PAIRS_MAX;
        layer.queue_pair_count = MAX(layer.queue_pair_count, place + 1);
        if (!layer.queue_pairs[place].qp)
            return place;
    }
    breach("more than %d queue pairs are alive", QUEUE_PAIRS_MAX);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted)
{
    take_time(SLOW_CREATE_QP, 0);
    LOCKED;
    const struct profile *profile = &layer.nic->profile;
    const struct ibv_qp_cap *cap = &wanted->cap;
    object_find(KIND_PD, pd);
    CHECK(wanted->qp_type == IBV_QPT_RC);
    int shared_end = wanted->srq ? (int)(shared_queue_of(wanted->srq) - layer.shared_queues) : -1;
    REQUIRE(MAX(cap->max_send_wr, cap->max_recv_wr) <= profile->max_qp_wr,
            "a queue is above max_qp_wr");
    REQUIRE(MAX(cap->max_send_sge, cap->max_recv_sge) <= profile->max_sge,
            "a scatter list is above max_sge");
    check_room(wanted->send_cq, wanted);
    check_room(wanted->recv_cq, wanted);
    /* No breach, since no query tells this limit. */
    errno = EINVAL;
    if (cap->max_inline_data > profile->max_inline || refuses(VERB_CREATE_QP))
        return NULL;

    /* The caller does not learn that Soft-RoCE gives more than it is asked for. */
    struct ibv_qp_init_attr granted = *wanted;
    events_swap(pd->context);
    struct ibv_qp *qp = REAL(ibv_create_qp, "1.1")(pd, &granted);
    events_swap(pd->context);
    object_add((struct object){KIND_QP, qp, {pd, wanted->send_cq, wanted->recv_cq, wanted->srq}});
    unsigned place = take_free_place();
    struct queue_pair *pair = memset(&layer.queue_pairs[place], 0, sizeof *pair);
    pair->qp = qp;
    pair->cap = *cap;
    pair->signals_all = wanted->sq_sig_all;
    pair->end = memset(&layer.nic->ends[place], 0, sizeof *pair->end);
    pair->end->pd = pd;
    pair->end->shared_end = shared_end;
    pair->end->qp_num = qp->qp_num;
    return qp;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    take_time(SLOW_DESTROY_QP, 0);
    LOCKED;
    struct queue_pair *pair = queue_pair_of(qp);
    object_remove(KIND_QP, qp);
    events_forget(qp);
    work_catch_up();
    work_forget(pair);
    pair->end->state = IBV_QPS_ERR;
    pair->qp = NULL;
    return released(VERB_DESTROY_QP, REAL(ibv_destroy_qp, "1.1")(qp));
}

static const struct transition *find_transition(const struct queue_pair *pair,
                                                const struct ibv_qp_attr *wanted, int mask)
{
    REQUIRE(mask & IBV_QP_STATE, "the mask lacks the state");
    for (const struct transition *step = transitions; step < transitions + COUNT_OF(transitions);
         step++) {
        bool applies = step->from == IBV_QPS_UNKNOWN ? pair->end->state != IBV_QPS_RESET
                                                     : step->from == pair->end->state;
        if (!applies || step->to != wanted->qp_state)
            continue;
        REQUIRE((mask & ~step->optional) == (step->required | IBV_QP_STATE),
                "the mask 0x%x is wrong for state %d", mask, step->to);
        return step;
    }
    breach("no transition leads from state %d to %d", pair->end->state, wanted->qp_state);
}

/* Checks the transition's attributes, and adds them to `all`. */
static void take_attributes(struct queue_pair *pair, const struct ibv_qp_attr *wanted,
                            struct ibv_qp_attr *all)
{
    if (wanted->qp_state == IBV_QPS_INIT) {
        /* One that has been cut is no breach, since that may happen at any time. */
        REQUIRE(port_is_wired(pair->qp->context, wanted->port_num), "port %d is not active",
                wanted->port_num);
        REQUIRE(wanted->pkey_index < (layer.nic->profile.lid ? STRICT_PKEYS : 1),
                "there is no partition key at index %d", wanted->pkey_index);
        all->port_num = wanted->port_num;
        all->pkey_index = wanted->pkey_index;
        all->qp_access_flags = wanted->qp_access_flags;
    } else if (wanted->qp_state == IBV_QPS_RTR) {
        path_check(pair, wanted);
        REQUIRE(wanted->rq_psn < 1 << 24 && wanted->min_rnr_timer < 32 &&
                    wanted->max_dest_rd_atomic <= layer.nic->profile.max_reads,
                "the PSN, the RNR timer or the outstanding reads are out of range");
        all->ah_attr = wanted->ah_attr;
        all->path_mtu = wanted->path_mtu;
        all->dest_qp_num = wanted->dest_qp_num;
        all->max_dest_rd_atomic = wanted->max_dest_rd_atomic;
        all->rq_psn = wanted->rq_psn;
    } else if (wanted->qp_state == IBV_QPS_RTS) {
        REQUIRE(wanted->sq_psn < 1 << 24 && wanted->timeout < 32 && wanted->retry_cnt < 8 &&
                    wanted->rnr_retry < 8 && wanted->max_rd_atomic <= layer.nic->profile.max_reads,
                "the PSN, the timeout, a retry count or the outstanding reads are out of range");
        all->max_rd_atomic = wanted->max_rd_atomic;
        all->sq_psn = wanted->sq_psn;
        all->timeout = wanted->timeout;
        all->retry_cnt = wanted->retry_cnt;
    }
}

static struct ibv_qp_attr for_rxe(struct ibv_context *context, struct ibv_qp_attr attributes)
{
    attributes.port_num = RXE_PORT;
    attributes.pkey_index = 0;
    if (attributes.qp_state == IBV_QPS_RTR) {
        struct ibv_ah_attr *path = &attributes.ah_attr;
        *path = (struct ibv_ah_attr){.grh.hop_limit = 1, .is_global = 1, .port_num = RXE_PORT};
        path->grh.dgid = rxe_gid(context, &path->grh.sgid_index);
    }
    return attributes;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask)
{
    take_time(SLOW_MODIFY_QP, 0);
    if (wanted->qp_state == IBV_QPS_RTR && !path_resolves(qp))
        return errno = ETIMEDOUT;
    LOCKED;
    struct queue_pair *pair = queue_pair_of(qp);
    const struct transition *step = find_transition(pair, wanted, mask);
    take_attributes(pair, wanted, &pair->end->attributes);
    if (refuses(step->verb))
        return errno;
    struct ibv_qp_attr real = for_rxe(qp->context, *wanted);
    errno = REAL(ibv_modify_qp, "1.1")(qp, &real, mask);
    CHECK_THAT(!errno, "Soft-RoCE refused state %d: %m", step->to);
    pair->end->state = step->to;
    return 0;
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    LOCKED;
    queue_pair_of(qp);
    *ece = (struct ibv_ece){ECE_VENDOR, layer.nic->profile.ece_options};
    return ece->options ? 0 : EOPNOTSUPP;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    LOCKED;
    struct end *end = queue_pair_of(qp)->end;
    REQUIRE(end->state < IBV_QPS_RTR, "ECE options come after RTR");
    REQUIRE(ece->vendor_id == ECE_VENDOR && !ece->comp_mask &&
                !(ece->options & ~layer.nic->profile.ece_options),
            "the device has no such ECE options");
    if (refuses(VERB_SET_ECE))
        return errno;
    end->ece_options = ece->options;
    return 0;
}

uint32_t strict_ece_options(unsigned index)
{
    LOCKED;
    return layer.nic->ends[index].ece_options;
}

unsigned strict_queue_pairs_connected(void)
{
    LOCKED;
    unsigned count = 0;
    for (unsigned i = 0; i < layer.queue_pair_count; i++)
        count += layer.queue_pairs[i].peer != NULL;
    return count;
}

void queue_pair_break(struct queue_pair *pair)
{
    struct ibv_qp_attr error = {.qp_state = IBV_QPS_ERR};
    CHECK(REAL(ibv_modify_qp, "1.1")(pair->qp, &error, IBV_QP_STATE) == 0);
    pair->end->state = IBV_QPS_ERR;
}

struct ibv_qp_attr strict_attributes(unsigned index)
{
    LOCKED;
    CHECK(index < layer.queue_pair_count);
    return layer.nic->ends[index].attributes;
}

void strict_check_fenced(void)
{
    LOCKED;
    for (unsigned i = 0; i < layer.queue_pair_count; i++) {
        const struct queue_pair *pair = &layer.queue_pairs[i];
        enum ibv_qp_state state = pair->end->state;
        REQUIRE(state != IBV_QPS_RTR && state != IBV_QPS_RTS, "a queue pair is not fenced");
        REQUIRE(!pair->qp || pair->sends.posted == pair->sends.retired,
                "a queue pair is not drained");
    }
}
