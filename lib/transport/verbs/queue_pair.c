/* One queue pair: its states, its path and its errors. */
#include <arpa/inet.h>
#include <errno.h>
#include <string.h>
#include <sys/random.h>

#include "base/clock.h"
#include "base/error.h"
#include "transport/verbs/gid.h"
#include "transport/verbs/queues.h"
#include "transport/verbs/registration.h"

#define HOP_LIMIT 255
#define RNR_TIMER_640_US 12
#define RNR_RETRY_FOREVER 7 /* credits keep it from mattering */
#define FLOW_LABELS 0x3fff  /* that give different UDP ports; 0 would leave it to the kernel */
#define BLOCKING_MIN (100 * MILLISECOND)
#define REST_FOR_EACH_BLOCK 3 /* so a silent rail takes a quarter of the link thread's time */

static const struct settings *settings_of(const struct queue_pair *qp)
{
    return qp->rail->device->verbs->transport.context->settings;
}

static int modify(struct queue_pair *qp, struct ibv_qp_attr *attributes, int mask)
{
    return SLOW_COMMAND(qp->rail->device->verbs, ibv_modify_qp(qp->ibv, attributes, mask));
}

/* ---- Creating ---- */

void qp_init(struct queue_pair *qp, struct rail *rail)
{
    const struct verbs_port *port = &rail->port;
    qp->rail = rail;
    qp->own = (struct qp_info){
        .max_message = MIN(port->max_message, UINT32_MAX),
        .mbits = (uint32_t)(1000 * port->gbits),
        .lid = port->lid,
        .pkey = port->pkey,
        .mtu = port->mtu,
        .depth = rail->device->verbs->limits.depth,
        .needs_grh = port->needs_grh,
        .subnet_bits = port->subnet_bits,
        .position = port->position,
        .health = rail->health,
    };
    memcpy(qp->own.gid, port->gid, sizeof port->gid);
}

static vb_status explain_no_queue_pair(const struct verbs_device *device, int error)
{
    vb_status status = verbs_memlock_error(device, "ibv_create_qp", 64 * KIB, error);
    return FAIL(status,
                "%s; this rank has %d queue pairs there, and the device allows %d for the whole "
                "host (max_qp)",
                vb_last_error(), device->qp_count, device->attributes.max_qp);
}

/* No query gives the inline limit, so ask for less until the device agrees. */
static vb_status create_queue_pair(struct queue_pair *qp, struct qp_set *set, struct ibv_cq *cq,
                                   struct ibv_qp_cap capacities)
{
    struct verbs_device *device = qp->rail->device;
    for (uint32_t *wanted = &capacities.max_inline_data;;
         *wanted = *wanted > 64 ? *wanted / 2 : 0) {
        struct ibv_qp_init_attr attributes = {.qp_context = set,
                                              .send_cq = cq,
                                              .recv_cq = cq,
                                              .srq =
                                                  qp->reserved_srq ? qp->reserved_srq->ibv : NULL,
                                              .qp_type = IBV_QPT_RC,
                                              .cap = capacities};
        qp->ibv = SLOW_COMMAND(device->verbs, ibv_create_qp(device->pd, &attributes));
        if (qp->ibv) {
            device->qp_count++;
            qp->max_inline = attributes.cap.max_inline_data;
            return VB_OK;
        }
        if (*wanted == 0)
            return explain_no_queue_pair(device, errno);
    }
}

vb_status qp_open(struct queue_pair *qp, struct qp_set *set, struct ibv_cq *cq,
                  struct ibv_qp_cap capacities)
{
    TRY(create_queue_pair(qp, set, cq, capacities));
    qp->own.qp_number = qp->ibv->qp_num;
    /* Random, so that late packets for an earlier queue pair of this number do not fit in. */
    getentropy(&qp->own.first_psn, sizeof qp->own.first_psn);
    qp->own.first_psn &= 0xffffff;

    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_INIT,
        .pkey_index = settings_of(qp)->ib_pkey_index,
        .port_num = qp->rail->port.number,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | (qp->own.reads ? IBV_ACCESS_REMOTE_READ : 0),
    };
    int error = modify(qp, &attributes,
                       IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    if (error)
        return verbs_refused(qp->rail->device, "ibv_modify_qp to INIT", error);
    struct ibv_ece ece = {0};
    if (settings_of(qp)->ib_ece && ibv_query_ece(qp->ibv, &ece) == 0) { /* most devices have none */
        qp->own.ece_vendor = ece.vendor_id;
        qp->own.ece_options = ece.options;
    }
    return VB_OK;
}

void qp_add_trailer(struct ibv_send_wr *write, struct ibv_send_wr *trailer)
{
    *trailer = *write;
    trailer->num_sge = 0;
    write->opcode = IBV_WR_RDMA_WRITE;
    write->send_flags = 0;
    write->wr_id &= ~ID_KIND;
    write->next = trailer;
}

vb_status qp_post_receives(const struct queue_pair *qp, uint64_t id, unsigned count)
{
    struct ibv_recv_wr requests[QUEUE_DEPTH_MAX], *refused;
    for (unsigned i = 0; i < count; i++)
        requests[i] = (struct ibv_recv_wr){id, i + 1 < count ? &requests[i + 1] : NULL};
    int error = ibv_post_recv(qp->ibv, requests, &refused);
    return error ? verbs_refused(qp->rail->device, "ibv_post_recv", error) : VB_OK;
}

vb_status qp_post_probe(const struct queue_pair *qp, uint64_t id, const struct probe_target *target)
{
    const struct verbs_device *device = qp->rail->device;
    uint32_t mtu = MIN(128U << MIN(qp->own.mtu, qp->theirs.mtu), PROBE_BYTES_MAX);
    struct ibv_sge part = {(uintptr_t)device->probe_page,
                           MIN(mtu, MIN(qp->own.max_message, qp->theirs.max_message)),
                           device->probe_mr->lkey};
    struct ibv_send_wr write = {
        .wr_id = id, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
    if (target) {
        write.sg_list = &part;
        write.num_sge = 1;
        write.wr.rdma.remote_addr = target->address;
        write.wr.rdma.rkey = target->key;
    }
    int error = ibv_post_send(qp->ibv, &write, &(struct ibv_send_wr *){NULL});
    return error ? verbs_refused(qp->rail->device, "ibv_post_send", error) : VB_OK;
}

void qp_break(struct queue_pair *qp)
{
    if (qp->ibv && qp->ibv->state != IBV_QPS_RESET)
        modify(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}

void qp_close(struct queue_pair *qp)
{
    if (qp->ibv) {
        struct verbs_device *device = qp->rail->device;
        verbs_released(device, "ibv_destroy_qp",
                       SLOW_COMMAND(device->verbs, ibv_destroy_qp(qp->ibv)));
        device->qp_count--;
    }
    qp->ibv = NULL;
    verbs_release_completions(&qp->completions);
    if (qp->reserved_srq)
        srq_cancel(qp->reserved_srq);
    qp->reserved_srq = NULL;
}

/* ---- Connecting ---- */

struct short_text qp_info_text(const struct qp_info *end, bool ethernet)
{
    struct short_text text = {"GID "};
    inet_ntop(AF_INET6, end->gid, text.text + strlen(text.text), INET6_ADDRSTRLEN);
    if (!ethernet)
        text_append(text.text, sizeof text.text, ", LID %d", end->lid);
    if (end->pkey && end->pkey != (PKEY_PARTITION | PKEY_FULL_MEMBER)) /* the default */
        text_append(text.text, sizeof text.text, ", partition %#x%s", end->pkey & PKEY_PARTITION,
                    end->pkey & PKEY_FULL_MEMBER ? "" : ", limited");
    return text;
}

static struct ibv_ah_attr path_to_peer(const struct queue_pair *qp)
{
    const struct verbs_port *port = &qp->rail->port;
    const struct qp_info *theirs = &qp->theirs;
    /* A LID means nothing outside its subnet. */
    bool routed = !port->ethernet && !qp_same_subnet(&qp->own, theirs, false);
    struct ibv_ah_attr path = {.dlid = routed ? gid_router_lid(theirs->gid) : theirs->lid,
                               .sl = settings_of(qp)->ib_sl,
                               .port_num = port->number};
    if (routed || port->needs_grh || theirs->needs_grh) {
        path.is_global = 1;
        path.grh.sgid_index = port->gid_index;
        path.grh.hop_limit = HOP_LIMIT;
        path.grh.traffic_class = settings_of(qp)->ib_tc;
        /* The same in both directions, and different for each of a rail's queue pairs. */
        if (port->roce_v2)
            path.grh.flow_label =
                1 + ((qp->own.first_psn ^ theirs->first_psn) + qp->flow) % FLOW_LABELS;
        memcpy(path.grh.dgid.raw, theirs->gid, sizeof theirs->gid);
    }
    return path;
}

/* Enhanced connection establishment turns on a vendor's extensions, such as selective repeat. Only
 * the vendor knows what two different offers have in common, so they must be the same. */
static bool agrees_on_ece(const struct queue_pair *qp)
{
    return qp->own.ece_options && qp->own.ece_options == qp->theirs.ece_options &&
           qp->own.ece_vendor == qp->theirs.ece_vendor;
}

static vb_status accept_ece(struct queue_pair *qp)
{
    struct ibv_ece ece = {.vendor_id = qp->theirs.ece_vendor, .options = qp->theirs.ece_options};
    int error = agrees_on_ece(qp) ? ibv_set_ece(qp->ibv, &ece) : 0;
    return error ? verbs_refused(qp->rail->device, "ibv_set_ece", error) : VB_OK;
}

/* On RoCE it is such an extension. */
bool qp_may_route_adaptively(const struct queue_pair *qp)
{
    int64_t wanted = settings_of(qp)->ib_adaptive_routing;
    return wanted >= 0 ? wanted != 0 : !qp->rail->port.ethernet || agrees_on_ece(qp);
}

static vb_status move_to_rtr(struct queue_pair *qp, bool last_attempt)
{
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_RTR,
        .ah_attr = path_to_peer(qp),
        .path_mtu = MIN(qp->own.mtu, qp->theirs.mtu),
        .dest_qp_num = qp->theirs.qp_number,
        .rq_psn = qp->theirs.first_psn,
        .max_dest_rd_atomic = qp->own.reads,
        .min_rnr_timer = RNR_TIMER_640_US,
    };
    int64_t start = clock_now();
    int error = modify(qp, &attributes,
                       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                           IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (!error)
        return VB_OK;
    int64_t blocked = clock_now() - start;
    if (error != EINVAL && blocked >= BLOCKING_MIN)
        qp->rail->rests_until = clock_now() + REST_FOR_EACH_BLOCK * blocked;
    bool ethernet = qp->rail->port.ethernet;
    verbs_refused(qp->rail->device, "ibv_modify_qp to RTR", error);
    error_set("%s, for the path from %s to %s; check VERBENA_IB_GID_INDEX and the route",
              vb_last_error(), qp_info_text(&qp->own, ethernet).text,
              qp_info_text(&qp->theirs, ethernet).text);
    /* On RoCE it fails for a moment while the neighbour is being resolved. */
    if (error != EINVAL && !last_attempt)
        return VB_PENDING;
    qp->rail->unanswered = true;
    return VB_ERR_SYSTEM;
}

static vb_status move_to_rts(struct queue_pair *qp)
{
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_RTS,
        .sq_psn = qp->own.first_psn,
        .timeout = settings_of(qp)->ib_timeout,
        .retry_cnt = settings_of(qp)->ib_retry_count,
        .rnr_retry = RNR_RETRY_FOREVER,
        .max_rd_atomic = MIN(qp->own.reads, qp->theirs.reads),
    };
    int error = modify(qp, &attributes,
                       IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                           IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    return error ? verbs_refused(qp->rail->device, "ibv_modify_qp to RTS", error) : VB_OK;
}

vb_status qp_connect(struct queue_pair *qp, bool last_attempt)
{
    if (qp->ibv->state == IBV_QPS_RTS)
        return VB_OK;
    TRY(accept_ece(qp));
    TRY(move_to_rtr(qp, last_attempt));
    return move_to_rts(qp);
}

bool rail_is_resting(const struct rail *rail)
{
    return rail->rests_until && clock_now() < rail->rests_until;
}

/* ---- Failing ---- */

/* Soft-RoCE reports a lost route as a "local QP operation error", so that is not among these. */
bool qp_is_path_error(enum ibv_wc_status status)
{
    switch (status) {
    case IBV_WC_LOC_LEN_ERR:
    case IBV_WC_LOC_PROT_ERR:
    case IBV_WC_LOC_ACCESS_ERR:
    case IBV_WC_REM_INV_REQ_ERR:
    case IBV_WC_REM_ACCESS_ERR:
        return false;
    default:
        return true;
    }
}

vb_status qp_explain_completion(const struct queue_pair *qp, const struct ibv_wc *completion)
{
    const struct verbs_port *port = &qp->rail->port;
    /* It may be only an effect. Its cause, if it has an event, must be the first fault. */
    if (!qp->rail->device->failed)
        verbs_read_events(qp->rail->device);
    error_set("a work request from %s (%s) to %s ended in \"%s\" (vendor error 0x%x)",
              verbs_port_name(port).text, qp_info_text(&qp->own, port->ethernet).text,
              qp_info_text(&qp->theirs, port->ethernet).text, ibv_wc_status_str(completion->status),
              completion->vendor_err);
    switch (completion->status) {
    case IBV_WC_RETRY_EXC_ERR:
        qp->rail->unanswered = true;
        return FAIL(
            VB_ERR_PEER,
            "%s; the usual causes are a peer that died, a cable or port that is down, a GID "
            "on the wrong network (VERBENA_IB_GID_INDEX), an MTU that a switch does not "
            "carry, and congestion (raise VERBENA_IB_TIMEOUT)",
            vb_last_error());
    case IBV_WC_RNR_RETRY_EXC_ERR:
    case IBV_WC_REM_ACCESS_ERR:
    case IBV_WC_REM_INV_REQ_ERR:
    case IBV_WC_REM_OP_ERR:
        return VB_ERR_PEER;
    default:
        return VB_ERR_SYSTEM;
    }
}
