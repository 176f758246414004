/* The layer catches each kind of breach. Every case starts from two connected queue pairs of one
 * rank, does only right things up to its BREACH, and must leave nothing behind. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>

#include "tests/strict/strict.h"
#include "tests/support/device.h"

#define DEPTH 4
#define INLINE 64
#define MESSAGE 2048
#define INIT_MASK (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)
#define RTR_MASK                                                                                   \
    (IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |                \
     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
#define RTS_MASK                                                                                   \
    (IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |         \
     IBV_QP_MAX_QP_RD_ATOMIC)
#define WRITABLE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE)

#define BREACH(statement, words)                                                                   \
    do {                                                                                           \
        static jmp_buf catcher;                                                                    \
        if (!setjmp(catcher)) {                                                                    \
            strict_catcher = &catcher;                                                             \
            statement;                                                                             \
            check_fail(CHECK_SITE, "%s went unnoticed", #statement);                               \
        }                                                                                          \
        CHECK_SAYS(strict_breach_text, words);                                                     \
    } while (0)

static const struct profile profile = {.lid = 5,
                                       .grh_required = true,
                                       .gids = {{"fe80::5"}},
                                       .mtu = IBV_MTU_1024,
                                       .max_inline = INLINE,
                                       .max_qp_wr = DEPTH,
                                       .max_cqe = 4 * DEPTH,
                                       .max_sge = 1,
                                       .max_msg_sz = MESSAGE,
                                       .max_mr_size = 2 * MESSAGE};

static struct ibv_context *context;
static struct ibv_comp_channel *channel;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_qp *near, *far;
enum { CONTROL, PAYLOAD, READ_ONLY, UNRELAXED, REGIONS };
static struct ibv_mr *regions[REGIONS];
static char memory[REGIONS][2 * MESSAGE];

/* ---- Right ways ---- */

static struct ibv_qp *create_qp(unsigned depth, unsigned parts, unsigned inline_bytes)
{
    return ibv_create_qp(
        pd, &(struct ibv_qp_init_attr){.send_cq = cq,
                                       .recv_cq = cq,
                                       .cap = {depth, depth, parts, parts, inline_bytes},
                                       .qp_type = IBV_QPT_RC});
}

static struct ibv_qp_attr toward(const struct ibv_qp *peer, enum ibv_qp_state state)
{
    return (struct ibv_qp_attr){
        .qp_state = state,
        .port_num = STRICT_PORT,
        .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
        .path_mtu = profile.mtu,
        .dest_qp_num = peer->qp_num,
        .timeout = 20,
        .ah_attr = {.grh = {.dgid.raw = {0xfe, 0x80, [15] = 5}, .hop_limit = 255},
                    .dlid = profile.lid,
                    .is_global = 1,
                    .port_num = STRICT_PORT}};
}

static void move(struct ibv_qp *qp, enum ibv_qp_state state)
{
    static const int masks[] = {[IBV_QPS_INIT] = INIT_MASK,
                                [IBV_QPS_RTR] = RTR_MASK,
                                [IBV_QPS_RTS] = RTS_MASK,
                                [IBV_QPS_ERR] = IBV_QP_STATE};
    struct ibv_qp_attr attributes = toward(qp == near ? far : near, state);
    CHECK_EQ(ibv_modify_qp(qp, &attributes, masks[state]), 0);
}

static void advance(enum ibv_qp_state state)
{
    for (enum ibv_qp_state next = IBV_QPS_INIT; next <= state; next++) {
        move(near, next);
        move(far, next);
    }
}

static void set_up(enum ibv_qp_state state)
{
    static const int access[REGIONS] = {IBV_ACCESS_LOCAL_WRITE,
                                        WRITABLE | IBV_ACCESS_RELAXED_ORDERING, 0, WRITABLE};
    strict_plug(0, &profile);
    struct ibv_device **list = ibv_get_device_list(NULL);
    context = ibv_open_device(list[0]);
    ibv_free_device_list(list);
    pd = ibv_alloc_pd(context);
    channel = ibv_create_comp_channel(context);
    cq = ibv_create_cq(context, profile.max_cqe, NULL, channel, 0);
    for (int i = 0; i < REGIONS; i++)
        regions[i] = ibv_reg_mr(pd, memory[i], sizeof memory[i], access[i]);
    near = create_qp(DEPTH, 1, INLINE);
    far = create_qp(DEPTH, 1, INLINE);
    advance(state);
}

static void tear_down(void)
{
    CHECK(!ibv_destroy_qp(near) && !ibv_destroy_qp(far));
    for (int i = 0; i < REGIONS; i++)
        CHECK(!ibv_dereg_mr(regions[i]));
    CHECK(!ibv_destroy_cq(cq) && !ibv_destroy_comp_channel(channel) && !ibv_dealloc_pd(pd));
    CHECK(!ibv_close_device(context));
    strict_check_no_leaks();
}

static struct ibv_sge part_of(int region, size_t offset, uint32_t bytes)
{
    return (struct ibv_sge){(uintptr_t)memory[region] + offset, bytes, regions[region]->lkey};
}

static void receive_into(int region, uint32_t bytes)
{
    struct ibv_sge part = part_of(region, MESSAGE, bytes);
    struct ibv_recv_wr request = {.wr_id = 1, .sg_list = &part, .num_sge = 1}, *refused;
    CHECK_EQ(ibv_post_recv(far, &request, &refused), 0);
}

static void post(struct ibv_send_wr request, struct ibv_sge part)
{
    struct ibv_send_wr *refused;
    request.sg_list = (struct ibv_sge[]){part, part};
    request.num_sge = MAX(request.num_sge, 1);
    CHECK_EQ(ibv_post_send(near, &request, &refused), 0);
}

static void send_bytes(uint32_t bytes, unsigned flags)
{
    post((struct ibv_send_wr){.opcode = IBV_WR_SEND, .send_flags = flags},
         part_of(CONTROL, 0, bytes));
}

static struct ibv_send_wr write_to(int region, size_t offset, unsigned flags)
{
    return (struct ibv_send_wr){
        .wr_id = 77,
        .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = flags,
        .wr.rdma = {(uintptr_t)memory[region] + offset, regions[region]->rkey}};
}

static void write_8(unsigned flags)
{
    post(write_to(PAYLOAD, 0, flags), part_of(READ_ONLY, 0, 8));
}

static struct ibv_wc await_completion(void)
{
    struct ibv_wc completion;
    while (ibv_poll_cq(cq, 1, &completion) == 0)
        sleep_ms(1);
    return completion;
}

/* ---- Wrong ways ---- */

static void limits(void)
{
    set_up(IBV_QPS_RESET);
    BREACH(ibv_create_cq(context, profile.max_cqe + 1, NULL, NULL, 0), "max_cqe");
    BREACH(ibv_reg_mr(pd, memory, profile.max_mr_size + 1, 0), "max_mr_size");
    BREACH(ibv_reg_mr(pd, memory, 8, IBV_ACCESS_REMOTE_WRITE), "needs local write");
    BREACH(create_qp(DEPTH + 1, 1, 0), "max_qp_wr");
    BREACH(create_qp(1, 2, 0), "max_sge");
    BREACH(create_qp(1, 1, 0), "could overrun");
    CHECK(!ibv_destroy_qp(far));
    CHECK(!create_qp(1, 1, INLINE + 1) && errno == EINVAL);
    CHECK((far = create_qp(1, 1, INLINE)));
    tear_down();
}

#define WRONG(state, mask, change, words)                                                          \
    do {                                                                                           \
        struct ibv_qp_attr attributes = toward(far, state);                                        \
        attributes.change; /* NOLINT: a field and its value */                                     \
        BREACH(ibv_modify_qp(near, &attributes, mask), words);                                     \
    } while (0)

static void states_and_paths(void)
{
    set_up(IBV_QPS_RESET);
    BREACH(receive_into(CONTROL, 8), "before INIT");
    BREACH(move(near, IBV_QPS_RTR), "no transition");
    BREACH(move(near, IBV_QPS_ERR), "no transition");
    WRONG(IBV_QPS_INIT, INIT_MASK & ~IBV_QP_PKEY_INDEX, pkey_index = 0, "mask");
    WRONG(IBV_QPS_INIT, INIT_MASK | IBV_QP_QKEY, qkey = 1, "mask");
    WRONG(IBV_QPS_INIT, INIT_MASK, port_num = 1, "not active");
    WRONG(IBV_QPS_INIT, INIT_MASK, pkey_index = STRICT_PKEYS, "partition key");
    move(near, IBV_QPS_INIT);
    move(far, IBV_QPS_INIT);
    WRONG(IBV_QPS_RTR, RTR_MASK, dest_qp_num = 0xfffff, "no rank has");
    WRONG(IBV_QPS_RTR, RTR_MASK, path_mtu = IBV_MTU_4096, "MTU");
    WRONG(IBV_QPS_RTR, RTR_MASK, rq_psn = 1 << 24, "PSN");
    WRONG(IBV_QPS_RTR, RTR_MASK, max_dest_rd_atomic = 1, "outstanding reads");
    WRONG(IBV_QPS_RTR, RTR_MASK, ah_attr.port_num = SPARE_PORT, "leaves by port");
    WRONG(IBV_QPS_RTR, RTR_MASK, ah_attr.dlid = 6, "LID 6");
    WRONG(IBV_QPS_RTR, RTR_MASK, ah_attr.is_global = 0, "global header");
    WRONG(IBV_QPS_RTR, RTR_MASK, ah_attr.grh.sgid_index = 1, "hole");
    WRONG(IBV_QPS_RTR, RTR_MASK, ah_attr.grh.dgid.raw[15] = 6, "no such GID");
    WRONG(IBV_QPS_RTR, RTR_MASK, ah_attr.grh.hop_limit = 1, "hop limit");
    move(near, IBV_QPS_RTR);
    BREACH(write_8(0), "before RTS");
    WRONG(IBV_QPS_RTS, RTS_MASK, retry_cnt = 8, "out of range");
    struct ibv_qp_attr other_psn = toward(far, IBV_QPS_RTS);
    other_psn.sq_psn = 1;
    CHECK_EQ(ibv_modify_qp(near, &other_psn, RTS_MASK), 0);
    BREACH(write_8(0), "before the peer is in RTR");
    move(far, IBV_QPS_RTR);
    BREACH(write_8(0), "another queue pair or PSN");
    tear_down();
}

static void requests(void)
{
    set_up(IBV_QPS_RTS);
    struct ibv_sge part = part_of(CONTROL, 0, 8), keyed_wrongly = part;
    struct ibv_send_wr write = write_to(PAYLOAD, 0, 0), scattered = write, notifying = write;
    struct ibv_send_wr locally_keyed = write;
    keyed_wrongly.lkey = regions[CONTROL]->rkey;
    scattered.num_sge = 2;
    notifying.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
    struct ibv_send_wr read = write;
    read.opcode = IBV_WR_RDMA_READ;
    locally_keyed.wr.rdma.rkey = regions[PAYLOAD]->lkey;

    BREACH(post(write, keyed_wrongly), "has lkey");
    BREACH(post(write, part_of(CONTROL, 2 * MESSAGE - 7, 8)), "outside the range");
    BREACH(post(write, part_of(CONTROL, 0, MESSAGE + 1)), "max_msg_sz");
    BREACH(post(write, part_of(CONTROL, 0, 0)), "entry is empty");
    BREACH(post(read, part), "outstanding reads");
    BREACH(post(scattered, part), "scatter entries");
    BREACH(post(locally_keyed, part), "bad rkey");
    BREACH(post(write_to(PAYLOAD, 2 * MESSAGE - 7, 0), part), "outside its range");
    BREACH(post(write_to(CONTROL, 0, 0), part), "remote write access");
    BREACH(post(write_to(UNRELAXED, 0, 0), part), "lacks relaxed ordering");
    BREACH(post(notifying, part), "RNR");
    BREACH(send_bytes(8, 0), "RNR");
    BREACH(receive_into(READ_ONLY, 8), "local write access");
    BREACH(receive_into(PAYLOAD, 8), "has relaxed ordering");
    receive_into(CONTROL, 100);
    BREACH(send_bytes(INLINE + 1, IBV_SEND_INLINE), "inline limit");
    BREACH(send_bytes(101, 0), "longer than its receive");
    send_bytes(100, 0);
    BREACH(send_bytes(8, 0), "RNR");
    tear_down();
}

static void queues(void)
{
    set_up(IBV_QPS_RTS);
    for (int i = 0; i < DEPTH; i++)
        receive_into(CONTROL, 8);
    BREACH(receive_into(CONTROL, 8), "receive queue overflows");
    for (int i = 1; i < DEPTH; i++)
        write_8(0);
    BREACH(write_8(0), "unsignalled");
    write_8(IBV_SEND_SIGNALED);
    sleep_ms(20); /* finishing frees no entry; polling does */
    BREACH(write_8(IBV_SEND_SIGNALED), "send queue overflows");
    CHECK_EQ(await_completion().wr_id, 77);
    for (int i = 1; i < DEPTH; i++)
        write_8(0);
    tear_down();
}

static void shared_queues(void)
{
    set_up(IBV_QPS_RESET);
    BREACH(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {DEPTH + 1, 1}}), "max_srq_wr");
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, 1}});
    struct ibv_qp_init_attr sharing = {NULL, cq, cq, srq, {0}, IBV_QPT_RC};
    BREACH(ibv_create_qp(pd, &sharing), "could overrun");
    CHECK(!ibv_destroy_qp(far));
    sharing.cap.max_send_wr = 1;
    far = ibv_create_qp(pd, &sharing);
    advance(IBV_QPS_RTS);
    BREACH(receive_into(CONTROL, 8), "shares its receive queue");
    BREACH(send_bytes(8, 0), "RNR");

    struct ibv_sge part = part_of(CONTROL, MESSAGE, 8);
    struct ibv_recv_wr request = {.wr_id = 5, .sg_list = &part, .num_sge = 1}, *refused;
    CHECK_EQ(ibv_post_srq_recv(srq, &request, &refused), 0);
    BREACH(ibv_post_srq_recv(srq, &request, &refused), "posted twice");
    part.addr += 8;
    BREACH(ibv_post_srq_recv(srq, &request, &refused), "overflows");
    BREACH(ibv_dereg_mr(regions[CONTROL]), "deregistered before its completion");
    BREACH(send_bytes(9, 0), "longer than its receive");
    send_bytes(8, 0);
    BREACH(send_bytes(8, 0), "RNR");
    CHECK_EQ(await_completion().wr_id, 5);
    BREACH(ibv_destroy_srq(srq), "destroyed before its queue pair");
    CHECK(!ibv_destroy_qp(far) && !ibv_destroy_srq(srq));
    far = create_qp(1, 1, 0);
    tear_down();
}

static void buffers(void)
{
    set_up(IBV_QPS_RTS);
    memcpy(memory[READ_ONLY], "payload", 8);
    write_8(IBV_SEND_INLINE | IBV_SEND_SIGNALED);
    memory[READ_ONLY][0]++;
    CHECK_EQ(await_completion().status, IBV_WC_SUCCESS);
    CHECK_SAYS(memory[PAYLOAD], "payload");

    write_8(0);
    write_8(IBV_SEND_INLINE | IBV_SEND_SIGNALED);
    BREACH(ibv_dereg_mr(regions[READ_ONLY]), "deregistered before its completion");
    memory[READ_ONLY][7]++;
    BREACH(await_completion(), "changed before its completion");
    receive_into(CONTROL, 8);
    BREACH(ibv_dereg_mr(regions[CONTROL]), "deregistered before its completion");
    tear_down();
}

static void failed_completions(void)
{
    set_up(IBV_QPS_RTS);
    strict_inject((struct fault){VERB_SEND_COMPLETION, IBV_WC_RETRY_EXC_ERR, 1, 1});
    write_8(IBV_SEND_SIGNALED);
    write_8(IBV_SEND_SIGNALED);
    BREACH(strict_check_fenced(), "not fenced");
    struct ibv_wc failed = await_completion();
    CHECK(failed.status == IBV_WC_RETRY_EXC_ERR && failed.wr_id == 77);
    CHECK_EQ(failed.qp_num, near->qp_num);
    CHECK(failed.opcode == 0xa5a5a5a5 && failed.byte_len == 0xa5a5a5a5);
    CHECK(failed.imm_data == 0xa5a5a5a5 && failed.wc_flags == 0xa5a5a5a5);
    move(far, IBV_QPS_ERR);
    BREACH(strict_check_fenced(), "not drained");
    CHECK_EQ(await_completion().status, IBV_WC_WR_FLUSH_ERR);
    strict_check_fenced();
    tear_down();
}

static void events_and_lifetimes(void)
{
    set_up(IBV_QPS_RTS);
    BREACH(ibv_destroy_cq(cq), "completion queue is destroyed before its queue pair");
    BREACH(ibv_destroy_comp_channel(channel), "before its completion queue");
    BREACH(ibv_dealloc_pd(pd), "protection domain is destroyed before");
    BREACH(ibv_close_device(context), "context is destroyed before");
    BREACH(ibv_dereg_mr(&(struct ibv_mr){0}), "does not exist");
    BREACH(strict_check_no_leaks(), "has leaked");

    struct ibv_cq *notified;
    struct ibv_async_event event;
    BREACH(ibv_get_cq_event(channel, &notified, &(void *){NULL}), "could block");
    BREACH(ibv_get_async_event(context, &event), "could block");
    fcntl(channel->fd, F_SETFL, O_NONBLOCK);
    fcntl(context->async_fd, F_SETFL, O_NONBLOCK);
    CHECK_EQ(ibv_req_notify_cq(cq, 0), 0);
    write_8(IBV_SEND_SIGNALED);
    CHECK_EQ(poll(&(struct pollfd){channel->fd, POLLIN}, 1, 60000), 1);
    CHECK_EQ(ibv_get_cq_event(channel, &notified, &(void *){NULL}), 0);
    BREACH(ibv_destroy_cq(cq), "unacknowledged");
    ibv_ack_cq_events(cq, 1);
    BREACH(ibv_ack_cq_events(cq, 1), "twice");

    strict_inject((struct fault){VERB_EVENT, IBV_EVENT_QP_FATAL, 2, 1});
    write_8(0);
    CHECK_EQ(ibv_get_async_event(context, &event), 0);
    CHECK(event.event_type == IBV_EVENT_QP_FATAL && event.element.qp == near);
    BREACH(ibv_destroy_qp(near), "unacknowledged");
    ibv_ack_async_event(&event);
    tear_down();
}

JOB(layer, catches_each_breach, .ranks = 1, .joins_itself = true)
{
    limits();
    states_and_paths();
    requests();
    queues();
    shared_queues();
    buffers();
    failed_completions();
    events_and_lifetimes();
}

#ifdef HAVE_CUDA
JOB(layer, catches_each_breach_on_a_gpu, .ranks = 1, .joins_itself = true,
    .before_init = device_start)
{
    set_up(IBV_QPS_RTS);
    char *device = device_alloc(MESSAGE, false);
    struct ibv_mr *mr = ibv_reg_mr(pd, device, MESSAGE, 0);
    struct ibv_sge part = {(uintptr_t)device, 8, mr->lkey};
    BREACH(post(write_to(PAYLOAD, 0, IBV_SEND_INLINE), part), "sent inline");
    BREACH(ibv_reg_dmabuf_mr(pd, 1, 8, (uintptr_t)device, -1, 0), "in their pages");
    device_free(device);
    BREACH(post(write_to(PAYLOAD, 0, 0), part), "was freed");
    CHECK(!ibv_dereg_mr(mr));
    tear_down();
}
#endif
