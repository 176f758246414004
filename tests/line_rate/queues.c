/* The stand-in's queues, and the commands that make and change them. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/line_rate/stand_in.h"

/* Queues take as much memory as mlx5's: a power of two, in entries that hold a request's headers
 * and its inline data or its scatter entry. */
#define CQ_ENTRY_BYTES 64
#define SEND_HEADER_BYTES 36
#define SEND_ENTRY_UNIT 64
#define SCATTER_ENTRY_BYTES 16
#define SRQ_ENTRY_BYTES 32

static struct hash_table queue_pairs;

struct queue_pair *find_qp(uint32_t number)
{
    return container_of(table_find(&queue_pairs, number, "queue pair"), struct queue_pair,
                        by_number);
}

static int run_command(void)
{
    clock_charge(COMMANDING, COMMAND_TIME);
    if (cluster.slow_commands)
        usleep(COMMAND_TIME / PS_PER_US);
    return 0;
}

static size_t power_of_two_from(size_t least)
{
    return (size_t)1 << (64 - __builtin_clzll(least - 1));
}

static int64_t queue_pair_bytes(const struct ibv_qp_cap *cap)
{
    size_t entry = round_up(SEND_HEADER_BYTES + MAX(cap->max_inline_data, SCATTER_ENTRY_BYTES),
                            SEND_ENTRY_UNIT);
    size_t receives =
        cap->max_recv_wr ? power_of_two_from((size_t)cap->max_recv_wr * SCATTER_ENTRY_BYTES) : 0;
    return (int64_t)round_up(power_of_two_from(cap->max_send_wr * entry) + receives, PAGE_BYTES);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    struct completion_queue *queue = allocate(sizeof *queue);
    queue->cq = (struct ibv_cq){context, channel, cq_context, .cqe = cqe};
    queue->entries = allocate(cqe * sizeof *queue->entries);
    holdings.completion_queues++;
    holdings.pinned_bytes += (int64_t)power_of_two_from((size_t)(cqe + 1) * CQ_ENTRY_BYTES);
    clock_add_poller();
    run_command();
    return &queue->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    struct completion_queue *queue = container_of(cq, struct completion_queue, cq);
    free(queue->entries);
    free(queue);
    return run_command();
}

static struct receive_queue *create_receive_queue(struct ibv_pd *pd, size_t capacity)
{
    struct receive_queue *queue = allocate(sizeof *queue);
    queue->srq = (struct ibv_srq){.context = pd->context, .pd = pd};
    queue->capacity = capacity;
    queue->entries = allocate(MAX(capacity, 1) * sizeof *queue->entries);
    return queue;
}

static void free_receive_queue(struct receive_queue *queue)
{
    free(queue->entries);
    free(queue);
}

/* With a spare entry, and then as many again for completions that are out of order. */
static int64_t srq_bytes(size_t capacity)
{
    return (int64_t)round_up(power_of_two_from(2 * capacity + 1) * SRQ_ENTRY_BYTES, PAGE_BYTES);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *srq_init_attr)
{
    holdings.pinned_bytes += srq_bytes(srq_init_attr->attr.max_wr);
    run_command();
    return &create_receive_queue(pd, srq_init_attr->attr.max_wr)->srq;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    struct receive_queue *queue = container_of(srq, struct receive_queue, srq);
    holdings.pinned_bytes -= srq_bytes(queue->capacity);
    free_receive_queue(queue);
    return run_command();
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    const struct ibv_qp_init_attr *wanted = qp_init_attr;
    if (wanted->cap.max_inline_data > INLINE_MAX) {
        errno = EINVAL;
        return NULL;
    }
    struct queue_pair *qp = allocate(sizeof *qp);
    qp->qp = (struct ibv_qp){.context = pd->context,
                             .qp_context = wanted->qp_context,
                             .pd = pd,
                             .send_cq = wanted->send_cq,
                             .recv_cq = wanted->recv_cq,
                             .srq = wanted->srq,
                             .qp_num = fabric_add_qp(rail_of(pd->context)),
                             .qp_type = wanted->qp_type};
    qp->signals_all = wanted->sq_sig_all;
    qp->receives = wanted->srq ? container_of(wanted->srq, struct receive_queue, srq)
                               : create_receive_queue(pd, wanted->cap.max_recv_wr);
    qp->pinned_bytes = queue_pair_bytes(&wanted->cap);
    holdings.pinned_bytes += qp->pinned_bytes;
    holdings.queue_pairs++;
    table_insert(&queue_pairs, &qp->by_number, qp->qp.qp_num);
    run_command();
    return &qp->qp;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    if (attr_mask & IBV_QP_DEST_QPN)
        fabric_connect(qp->qp_num, attr->dest_qp_num);
    if (attr_mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    if (qp->state == IBV_QPS_ERR)
        fabric_close(qp->qp_num);
    return run_command();
}

/* Its memory stays, since the polling thread may still meet work of it. */
int ibv_destroy_qp(struct ibv_qp *qp)
{
    holdings.pinned_bytes -= container_of(qp, struct queue_pair, qp)->pinned_bytes;
    holdings.queue_pairs--;
    return ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    return EOPNOTSUPP;
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
    return EOPNOTSUPP;
}
