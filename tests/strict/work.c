/* Work requests, from posting to completion. */
#include <string.h>

#include "tests/strict/layer.h"

/* Soft-RoCE gets an id of the layer's own: the queue pair, the queue and the request's number.
 * A shared queue's receive has only its entry's index. */
#define ID_PAIR_SHIFT 34
#define ID_SHARED (UINT64_C(1) << 33)
#define ID_RECEIVE (UINT64_C(1) << 32)
#define POISON 0xa5
#define LAG_MS 3

/* Work that Soft-RoCE has yet to get. There is no order between queue pairs, so the spare's writes
 * lag until the next poll. And a path that carries nothing keeps its work until it does again. */
static struct held {
    struct queue_pair *pair;
    struct ibv_send_wr request;
    struct ibv_sge parts[SGE_MAX];
    uint64_t bytes;
} held_work[4 * QUEUE_MAX];
static size_t held_count;

static struct posted *entry_of(struct queue *queue, uint32_t number)
{
    return &queue->entries[number % QUEUE_MAX];
}

static uint64_t id_of(const struct queue_pair *pair, uint64_t queue, uint32_t number)
{
    return (uint64_t)(pair - layer.queue_pairs) << ID_PAIR_SHIFT | queue | number;
}

static uint64_t checksum(const struct posted *entry)
{
    uint64_t sum = 0, word;
    for (int i = 0; i < entry->part_count; i++) {
        const unsigned char *byte = entry->contents[i], *end = byte + entry->parts[i].length;
        for (; byte + sizeof word <= end; byte += sizeof word) {
            memcpy(&word, byte, sizeof word);
            sum = hash_mix(sum, word);
        }
        while (byte < end)
            sum = hash_mix(sum, *byte++);
    }
    return sum;
}

static bool entry_uses_key(const struct posted *entry, uint32_t lkey)
{
    for (int i = 0; i < entry->part_count; i++)
        if (entry->parts[i].lkey == lkey)
            return true;
    return false;
}

static bool queue_uses_key(struct queue *queue, uint32_t lkey)
{
    for (uint32_t number = queue->retired; number != queue->posted; number++)
        if (entry_uses_key(entry_of(queue, number), lkey))
            return true;
    return false;
}

bool work_uses_key(uint32_t lkey)
{
    for (unsigned i = 0; i < layer.queue_pair_count; i++) {
        struct queue_pair *pair = &layer.queue_pairs[i];
        if (pair->qp &&
            (queue_uses_key(&pair->sends, lkey) || queue_uses_key(&pair->receives, lkey)))
            return true;
    }
    for (unsigned i = 0; i < SRQS_MAX; i++)
        for (unsigned j = 0; layer.shared_queues[i].srq && j < QUEUE_MAX; j++)
            if (entry_uses_key(&layer.shared_queues[i].entries[j], lkey))
                return true;
    return false;
}

/* ---- Posting ---- */

/* Gives the parts with Soft-RoCE's keys, and their total length. */
static uint64_t translate_parts(const struct ibv_sge *parts, int count, unsigned max_sge,
                                struct ibv_sge *real)
{
    REQUIRE(count >= 0 && (unsigned)count <= max_sge, "%d scatter entries are too many", count);
    uint64_t bytes = 0;
    for (int i = 0; i < count; i++) {
        REQUIRE(parts[i].length, "a scatter entry is empty, which mlx5 reads as 2 GiB");
        real[i] = (struct ibv_sge){parts[i].addr, parts[i].length, ~parts[i].lkey};
        bytes += parts[i].length;
    }
    return bytes;
}

static struct posted check_receive(const struct ibv_pd *pd, const struct ibv_recv_wr *request)
{
    struct posted entry = {request->wr_id, .part_count = request->num_sge};
    for (int i = 0; i < request->num_sge; i++) {
        entry.parts[i] = request->sg_list[i];
        unsigned access = region_of_part(pd, &entry.parts[i])->access;
        REQUIRE(access & IBV_ACCESS_LOCAL_WRITE, "a receive's region lacks local write access");
        REQUIRE(!(access & IBV_ACCESS_RELAXED_ORDERING), "a control region has relaxed ordering");
    }
    return entry;
}

static void post_one_receive(struct queue_pair *pair, const struct ibv_recv_wr *request)
{
    struct queue *queue = &pair->receives;
    REQUIRE(!pair->qp->srq, "a receive is posted on a queue pair that shares its receive queue");
    REQUIRE(pair->end->state != IBV_QPS_RESET, "a receive is posted before INIT");
    REQUIRE(queue->posted - queue->retired < pair->cap.max_recv_wr, "the receive queue overflows");
    struct ibv_sge parts[SGE_MAX];
    uint64_t bytes =
        translate_parts(request->sg_list, request->num_sge, pair->cap.max_recv_sge, parts);
    struct posted entry = check_receive(pair->qp->pd, request);
    struct ibv_recv_wr real = {id_of(pair, ID_RECEIVE, queue->posted), NULL, parts,
                               request->num_sge};
    CHECK(layer.real_ops.post_recv(pair->qp, &real, &(struct ibv_recv_wr *){NULL}) == 0);
    *entry_of(queue, queue->posted) = entry;
    pair->end->receive_bytes[queue->posted % QUEUE_MAX] = bytes;
    pair->end->receives_posted = ++queue->posted;
}

int strict_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused)
{
    LOCKED;
    struct queue_pair *pair = queue_pair_of(qp);
    int error = strikes(VERB_POST_RECV) ? errno : 0;
    for (; request && (request->next || !error); request = request->next)
        post_one_receive(pair, request);
    if (error)
        *refused = request;
    return error;
}

int strict_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *request,
                         struct ibv_recv_wr **refused)
{
    LOCKED;
    struct shared_queue *queue = shared_queue_of(srq);
    CHECK_THAT(!request->next && request->num_sge, "the layer takes one receive, with a buffer");
    if (strikes(VERB_POST_SRQ_RECV)) {
        *refused = request;
        return errno;
    }
    struct ibv_sge parts[SGE_MAX];
    uint64_t bytes =
        translate_parts(request->sg_list, request->num_sge, queue->limits.max_sge, parts);
    unsigned index = QUEUE_MAX;
    for (unsigned i = 0; i < queue->limits.max_wr; i++) {
        const struct posted *entry = &queue->entries[i];
        REQUIRE(!entry->part_count || entry->parts->addr != parts->addr,
                "a buffer is posted twice");
        index = entry->part_count ? index : i;
    }
    REQUIRE(index < QUEUE_MAX, "the shared receive queue overflows");
    queue->entries[index] = check_receive(srq->pd, request);
    struct ibv_recv_wr real = {ID_SHARED | ID_RECEIVE | index, NULL, parts, request->num_sge};
    CHECK(layer.real_ops.post_srq_recv(srq, &real, refused) == 0);
    queue->end->least_bytes = MIN(queue->end->least_bytes, bytes);
    queue->end->posted++;
    return 0;
}

static struct shared_end *peer_shared_end(const struct queue_pair *pair)
{
    int index = pair->peer->shared_end;
    return index < 0 ? NULL : &pair->peer_nic->shared_ends[index];
}

static bool uses_receive(const struct ibv_send_wr *request)
{
    return request->opcode != IBV_WR_RDMA_WRITE && request->opcode != IBV_WR_RDMA_READ;
}

static const char *read_problem(const struct queue_pair *pair, const struct region *region)
{
    if (!pair->end->attributes.max_rd_atomic ||
        pair->end->attributes.max_rd_atomic > pair->peer->attributes.max_dest_rd_atomic)
        return "the outstanding reads are 0, or more than the peer serves";
    return region->access & pair->peer->attributes.qp_access_flags & IBV_ACCESS_REMOTE_READ
               ? NULL
               : "a read's source lacks remote read access";
}

/* What would go wrong at the peer, or NULL. */
static const char *remote_problem(const struct queue_pair *pair, const struct ibv_send_wr *request,
                                  uint64_t bytes)
{
    const struct end *peer = pair->peer;
    if (peer->state < IBV_QPS_RTR)
        return "a send is posted before the peer is in RTR";
    if (peer->attributes.dest_qp_num != pair->qp->qp_num ||
        peer->attributes.rq_psn != pair->end->attributes.sq_psn)
        return "the peer expects another queue pair or PSN";
    if (peer->ece_options != pair->end->ece_options)
        return "the two ends have different ECE options";
    struct shared_end *shared = peer_shared_end(pair);
    if (uses_receive(request) &&
        (shared ? shared->used >= shared->posted : peer->receives_posted == pair->receives_used))
        return "the peer has no receive posted (RNR)";
    if (request->opcode == IBV_WR_SEND || request->opcode == IBV_WR_SEND_WITH_IMM)
        return bytes > (shared ? shared->least_bytes
                               : peer->receive_bytes[pair->receives_used % QUEUE_MAX])
                   ? "a send is longer than its receive"
                   : NULL;

    if (!bytes && request->opcode != IBV_WR_RDMA_READ)
        return peer->attributes.qp_access_flags & IBV_ACCESS_REMOTE_WRITE
                   ? NULL
                   : "a write's target lacks remote write access";
    uint32_t rkey = request->wr.rdma.rkey;
    const struct region *region = rkey ? region_of_rkey(pair->peer_nic, rkey) : NULL;
    if (!region || region->pd != peer->pd ||
        !region_holds(region, request->wr.rdma.remote_addr, bytes))
        return "a write has a bad rkey, or is outside its range";
    if (request->opcode == IBV_WR_RDMA_READ)
        return read_problem(pair, region);
    if (!(region->access & peer->attributes.qp_access_flags & IBV_ACCESS_REMOTE_WRITE))
        return "a write's target lacks remote write access";
    if (!(region->access & IBV_ACCESS_RELAXED_ORDERING))
        return "a payload region lacks relaxed ordering";
    return NULL;
}

static void check_send(const struct queue_pair *pair, const struct ibv_send_wr *request,
                       uint64_t bytes, bool signalled)
{
    const struct queue *queue = &pair->sends;
    CHECK_THAT(request->opcode <= IBV_WR_RDMA_READ, "the layer knows only sends, writes and reads");
    REQUIRE(request->opcode != IBV_WR_RDMA_READ || !(request->send_flags & IBV_SEND_INLINE),
            "a read is inline");
    REQUIRE(pair->end->state >= IBV_QPS_RTS, "a send is posted before RTS");
    REQUIRE(queue->posted - queue->retired < pair->cap.max_send_wr, "the send queue overflows");
    REQUIRE(signalled || queue->posted + 1 - pair->signalled < pair->cap.max_send_wr,
            "the send queue fills with unsignalled requests");
    REQUIRE(bytes <= MIN(layer.nic->profile.max_msg_sz, pair->peer_nic->profile.max_msg_sz),
            "a message is above max_msg_sz");
    REQUIRE(!(request->send_flags & IBV_SEND_INLINE) || bytes <= pair->cap.max_inline_data,
            "a message is above the inline limit");
    for (int i = 0; request->send_flags & IBV_SEND_INLINE && i < request->num_sge; i++)
        REQUIRE(!is_on_gpu(request->sg_list[i].addr), "device memory is sent inline");
    /* In this order, since a peer that fails fences before it lets anything go. */
    const char *problem = remote_problem(pair, request, bytes);
    REQUIRE(!problem || pair->peer->state == IBV_QPS_ERR, "%s", problem);
}

static void pass_on(struct ibv_qp *qp, struct ibv_send_wr *request)
{
    errno = layer.real_ops.post_send(qp, request, &(struct ibv_send_wr *){NULL});
    CHECK_THAT(!errno, "Soft-RoCE refused a send: %m");
}

static bool holds_work_of(const struct queue_pair *pair, size_t among_first)
{
    for (size_t i = 0; i < among_first; i++)
        if (held_work[i].pair == pair)
            return true;
    return false;
}

void work_catch_up(void)
{
    size_t kept = 0;
    for (size_t i = 0; i < held_count; i++) {
        struct held *work = &held_work[i];
        if (holds_work_of(work->pair, kept) || path_drops(work->pair, work->bytes)) {
            held_work[kept++] = *work;
            continue;
        }
        if (i == kept)
            sleep_ms(LAG_MS);
        work->request.sg_list = work->parts;
        pass_on(work->pair->qp, &work->request);
    }
    held_count = kept;
}

void work_forget(const struct queue_pair *pair)
{
    size_t kept = 0;
    for (size_t i = 0; i < held_count; i++)
        if (held_work[i].pair != pair)
            held_work[kept++] = held_work[i];
    held_count = kept;
}

uint64_t strict_written(int port)
{
    LOCKED;
    return layer.written[port];
}

uint64_t strict_written_with_immediate(void)
{
    LOCKED;
    return layer.written_with_immediate;
}

uint64_t strict_written_by(unsigned index)
{
    LOCKED;
    return layer.queue_pairs[index].written;
}

/* Its source is a region of one page, and the pool has none so small. */
static bool is_probe(const struct queue_pair *pair, const struct ibv_send_wr *request)
{
    return request->opcode == IBV_WR_RDMA_WRITE && request->num_sge == 1 &&
           request->send_flags == IBV_SEND_SIGNALED &&
           region_of_part(pair->qp->pd, request->sg_list)->bytes == 4 * KIB;
}

static void post_one_send(struct queue_pair *pair, const struct ibv_send_wr *request)
{
    struct queue *queue = &pair->sends;
    struct ibv_sge parts[SGE_MAX];
    uint64_t bytes =
        translate_parts(request->sg_list, request->num_sge, pair->cap.max_send_sge, parts);
    bool signalled = pair->signals_all || request->send_flags & IBV_SEND_SIGNALED;
    check_send(pair, request, bytes, signalled);
    int part_count = request->send_flags & IBV_SEND_INLINE ? 0 : request->num_sge;
    struct posted entry = {.wr_id = request->wr_id,
                           .part_count = part_count,
                           .reads = request->opcode == IBV_WR_RDMA_READ};
    for (int i = 0; i < part_count; i++) {
        const struct region *region = region_of_part(pair->qp->pd, &request->sg_list[i]);
        REQUIRE(!entry.reads || region->access & IBV_ACCESS_LOCAL_WRITE,
                "a read's target lacks local write access");
        entry.parts[i] = request->sg_list[i];
        entry.contents[i] = region_contents(region, entry.parts[i].addr);
    }
    entry.checksum = checksum(&entry);

    struct ibv_send_wr real = *request;
    real.wr_id = id_of(pair, 0, queue->posted);
    real.next = NULL;
    real.sg_list = parts;
    struct shared_end *shared = peer_shared_end(pair);
    if (shared && uses_receive(request) && pair->peer->state != IBV_QPS_ERR)
        shared->used++;
    bool lags = pair->end->attributes.port_num == SPARE_PORT && !pair->end->receive_bytes[0] &&
                !pair->qp->srq;
    if (lags || holds_work_of(pair, held_count) || path_drops(pair, bytes)) {
        CHECK(held_count < COUNT_OF(held_work));
        held_work[held_count] = (struct held){pair, real, .bytes = bytes};
        memcpy(held_work[held_count++].parts, parts, sizeof parts);
    } else {
        pass_on(pair->qp, &real);
    }
    *entry_of(queue, queue->posted++) = entry;
    pair->receives_used += uses_receive(request);
    if (request->opcode <= IBV_WR_RDMA_WRITE_WITH_IMM && !is_probe(pair, request)) {
        layer.written[pair->end->attributes.port_num] += bytes;
        pair->written += bytes;
    }
    if (request->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
        layer.written_with_immediate += bytes;
    if (signalled)
        pair->signalled = queue->posted;
}

int strict_post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused)
{
    LOCKED;
    struct queue_pair *pair = queue_pair_of(qp);
    if (strikes(VERB_EVENT))
        events_strike(errno, pair);
    if (layer.nic->profile.gives_up_on_probes && is_probe(pair, request) && path_drops(pair, 0))
        events_strike(IBV_EVENT_QP_FATAL, pair);
    int error = strikes(VERB_POST_SEND) ? errno : 0;
    for (; request && (request->next || !error); request = request->next)
        post_one_send(pair, request);
    if (error)
        *refused = request;
    return error;
}

/* ---- Completing ---- */

static void poison_invalid_fields(struct ibv_wc *completion)
{
    struct ibv_wc real = *completion;
    memset(completion, POISON, sizeof *completion);
    completion->wr_id = real.wr_id;
    completion->status = real.status;
    completion->qp_num = real.qp_num;
    completion->vendor_err = real.vendor_err;
    if (real.status != IBV_WC_SUCCESS)
        return;
    completion->opcode = real.opcode;
    completion->wc_flags = real.wc_flags;
    if (real.opcode & IBV_WC_RECV)
        completion->byte_len = real.byte_len;
    if (real.wc_flags & IBV_WC_WITH_IMM)
        completion->imm_data = real.imm_data;
}

static void decide_status(struct queue_pair *pair, struct ibv_wc *completion, bool receive)
{
    if (pair->flushes) {
        completion->status = IBV_WC_WR_FLUSH_ERR;
    } else if (completion->status == IBV_WC_SUCCESS &&
               strikes(receive ? VERB_RECV_COMPLETION : VERB_SEND_COMPLETION)) {
        completion->status = errno;
        queue_pair_break(pair);
    }
    if (completion->status != IBV_WC_SUCCESS) {
        pair->flushes = true;
        pair->end->state = IBV_QPS_ERR;
    }
}

static struct queue_pair *pair_of_completion(const struct ibv_wc *completion)
{
    for (unsigned i = 0; i < layer.queue_pair_count; i++) {
        struct queue_pair *pair = &layer.queue_pairs[i];
        if (pair->qp && pair->qp->qp_num == completion->qp_num &&
            (completion->wr_id & ID_SHARED || completion->wr_id >> ID_PAIR_SHIFT == i))
            return pair;
    }
    return NULL;
}

/* The request, and all of its queue before it. */
static struct posted retire(struct queue_pair *pair, uint64_t id)
{
    uint32_t number = (uint32_t)id;
    if (id & ID_SHARED) {
        struct posted *entry = &shared_queue_of(pair->qp->srq)->entries[number], taken = *entry;
        entry->part_count = 0;
        return taken;
    }
    bool receive = id & ID_RECEIVE;
    struct queue *queue = receive ? &pair->receives : &pair->sends;
    CHECK(number - queue->retired < queue->posted - queue->retired);
    const struct posted *entry;
    do {
        entry = entry_of(queue, queue->retired++);
        REQUIRE(receive || pair->flushes || entry->reads || checksum(entry) == entry->checksum,
                "a buffer was changed before its completion");
    } while (queue->retired != number + 1);
    return *entry;
}

/* Whether the caller gets to see it. */
static bool complete(struct ibv_wc *completion)
{
    struct queue_pair *pair = pair_of_completion(completion);
    if (!pair || (layer.dead && completion->status != IBV_WC_SUCCESS))
        return false;
    bool receive = completion->wr_id & ID_RECEIVE;
    decide_status(pair, completion, receive);
    struct posted entry = retire(pair, completion->wr_id);
    for (int i = 0; receive && pair->flushes && i < entry.part_count; i++)
        memset((void *)entry.parts[i].addr, POISON, entry.parts[i].length);
    completion->wr_id = entry.wr_id;
    poison_invalid_fields(completion);
    return true;
}

int strict_poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *completions)
{
    LOCKED;
    object_find(KIND_CQ, cq);
    work_catch_up();
    if (strikes(VERB_POLL_CQ))
        return -1;
    int count = layer.real_ops.poll_cq(cq, capacity, completions), shown = 0;
    CHECK(count >= 0);
    for (int i = 0; i < count; i++)
        if (complete(&completions[i]))
            completions[shown++] = completions[i];
    return shown;
}
