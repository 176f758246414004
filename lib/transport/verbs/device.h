/* What the files of the verbs transport share.
 *
 * A rail is a port that this rank uses, and a device has one or more. A link has one or more queue
 * pairs on each rail that reaches its peer. The first is the primary queue pair, and carries all
 * packets. The others carry only stripes of large writes.
 *
 *   verbs.c        the transport and its rails, from one generation to the next
 *   link.c         making and fencing a link; pairing.c chooses its rails
 *   data_path.c    posting packets and taking completions; stripes.c spreads a write over rails
 *   queue_pair.c   one queue pair's states and errors
 *   device.c       a device's limits and completion queues; events.c reads its events
 *   memory.c       registering the pool, and ordinary memory for mem/reg_cache.h
 *   direct.c       whether the NICs reach the GPU
 *   ports.c        finding ports; gid.c chooses their addresses */
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>

#include "base/error.h"
#include "transport/protocol.h"
#include "transport/verbs/pairing.h"
#include "transport/verbs/ports.h"
#include "transport/verbs/verbs.h"

#define PKEY_PARTITION 0x7fff /* without the bit for full membership; 0 is no partition */
#define QUEUE_DEPTH_MAX 32    /* of a send or a receive queue; depths are powers of two */
#define QUEUE_DEPTH_MIN 4
#define SLOT_PAYLOAD (8 * KIB)
#define POLL_BATCH 16
#define LOOPBACK_PEER (-1) /* of the link that direct.c tests with */

/* A work request's id: the link, the queue pair, its kind, and its number. */
#define ID_LINK_SHIFT 40
#define ID_QP_SHIFT 35
#define ID_STRIPED (UINT64_C(1) << 34)
#define ID_RECEIVE (UINT64_C(1) << 33)
#define ID_WRITE (UINT64_C(1) << 32)

_Static_assert(SLOT_PAYLOAD < EXEC_SMALL_BYTES, "a slot is filled and emptied with no task");
_Static_assert(SLOT_PAYLOAD < DEVICE_MESSAGE_MIN, "the CPU copies no device memory to a slot");
_Static_assert(LINK_QPS_MAX == 1 << (ID_LINK_SHIFT - ID_QP_SHIFT), "an id holds any queue pair");
_Static_assert(RAILS_MAX <= TARGET_KEYS_MAX, "a CTS has a key for each rail");

/* A packet, as it is sent and received. */
struct slot {
    _Alignas(CACHE_LINE) struct packet packet;
    union {
        struct target target;
        char payload[SLOT_PAYLOAD];
    };
};

/* A completion queue serves as many queue pairs as cannot overrun it. */
struct completion_queue {
    struct list node;
    struct verbs_device *device;
    struct ibv_cq *cq;
    int places_left;
};

struct verbs_device {
    struct verbs *verbs;
    struct short_text name; /* with its port's number, if it has only one rail */
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct watch completion_watch, event_watch;
    bool watched;
    struct ibv_device_attr attributes;
    unsigned next_vector; /* for a completion queue's interrupts */
    bool failed;
    atomic_bool abandoned; /* from the generation after it failed: it registers nothing more */
    bool reaches_gpu;      /* it has passed the test of direct.c */
};

struct rail {
    struct verbs_port port;
    struct verbs_device *device;
    enum rail_health health;
    bool unanswered; /* in this generation, by a peer that may be dead */
    uint64_t sent_bytes, failures;
};

/* What all the devices allow. */
struct verbs_limits {
    unsigned depth;
    bool has_room_for_trailers; /* a send queue can be twice as deep: see qp_add_trailer */
    size_t registration_max;
    size_t registration_stride; /* from one piece of a longer span to the next */
};

/* Device memory has an address that a NIC can use only if nvidia-peermem is loaded. */
enum registration_method {
    UNREGISTERED,
    BY_DMABUF,
    BY_ADDRESS,
    ON_DEMAND, /* this and the next only for host memory */
    ON_DEMAND_READ_ONLY
};

/* Work requests that one doorbell will post. */
struct wr_list {
    struct ibv_send_wr requests[2 * QUEUE_DEPTH_MAX]; /* each may have a trailer */
    struct ibv_sge parts[2 * QUEUE_DEPTH_MAX];
    unsigned length;
};

struct verbs {
    struct transport transport;
    struct list completion_queues;
    struct verbs_link **links; /* a work request's id holds the index */
    size_t link_count;
    struct list busy_links;
    bool has_sent_at_once; /* since the last flush */
    bool gpu_awaits_flush; /* only within verbs_poll */

    struct wr_list wr_list; /* only within a call; too large for a small stack */

    bool halting;
    struct signal halt_ended;

    struct verbs_limits limits;
    struct reg_cache *reg_cache; /* NULL if it is turned off */
    unsigned inline_wanted;      /* bytes of inline data to ask of a new queue pair */

    unsigned rail_count, device_count;
    struct rail rails[RAILS_MAX];
    struct verbs_device devices[RAILS_MAX];

    _Atomic enum registration_method gpu_method;
    char gpu_problem[ERROR_TEXT_MAX]; /* why that is UNREGISTERED, once there is a GPU */
};

enum direction { OUTWARD, INWARD };

struct queue_pair {
    struct rail *rail;
    struct ibv_qp *ibv;
    struct qp_info own, theirs;
    size_t max_inline;
    unsigned flow;      /* its place among the link's queue pairs on its rail */
    bool adds_trailers; /* see qp_add_trailer */
    uint32_t share;     /* of a striped write, in 65,536ths */
    /* In each direction. The primary queue pair counts a write only when all its stripes have
     * completed. */
    uint32_t stripes_completed[2];
};

struct verbs_link {
    struct protocol_link protocol;
    size_t index;
    unsigned depth;
    size_t max_message;
    uint8_t reads; /* that may be outstanding each way; 0 except in a readable window */
    bool broken;

    /* One slot for each entry of the primary's send queue, and then of its receive queue. */
    struct slot *slots;
    struct ibv_mr *slots_mr;

    /* Work requests are numbered. One keeps its entry until it, or a later one, has completed. */
    uint32_t posted, retired, signalled;
    struct request *finishes[QUEUE_DEPTH_MAX]; /* the send that an entry completes, or NULL */
    unsigned writes_in_flight;                 /* on all queue pairs */
    struct outgoing writing; /* a DATA packet that is partly posted, if it has a request */
    size_t written;
    struct ibv_mr *const *writing_mrs;
    struct exec_task staging; /* copies that packet's payload, if its buffer is not registered */

    uint32_t arrived, reposted; /* receives */
    unsigned receive_credits;   /* receives that the peer has posted for us */
    unsigned receive_credits_owed;

    struct backlog *backlogs; /* one for each direction; NULL with a single queue pair */
    unsigned qp_count, rail_count;
    struct queue_pair qps[LINK_QPS_MAX]; /* by flow, then rail; once connected, the primary first */
    struct qp_info_list own_list;
    unsigned attempts; /* to connect */
};

static inline size_t slots_bytes(unsigned depth)
{
    return 2 * depth * sizeof(struct slot);
}

static inline unsigned send_queue_depth(const struct verbs_limits *limits)
{
    return limits->has_room_for_trailers ? 2 * limits->depth : limits->depth;
}

static inline struct verbs *as_verbs(struct transport *transport)
{
    return container_of(transport, struct verbs, transport);
}

static inline struct verbs_link *as_verbs_link(const struct link *link)
{
    return container_of(link, struct verbs_link, protocol.link);
}

static inline struct transport_context *context_of(const struct verbs_link *link)
{
    return link->protocol.link.transport->context;
}

static inline struct verbs *verbs_of(const struct verbs_link *link)
{
    return as_verbs(link->protocol.link.transport);
}

static inline struct verbs_device *primary_device(const struct verbs_link *link)
{
    return link->qps[0].rail->device;
}

/* Picks the registration on the queue pair's device, from those that verbs_find_mrs gives. */
static inline const struct ibv_mr *qp_mr(const struct queue_pair *qp, struct ibv_mr *const *mrs)
{
    const struct verbs_device *device = qp->rail->device;
    return mrs[device - device->verbs->devices];
}

static inline bool needs_trailer(const struct queue_pair *qp, const struct ibv_send_wr *write)
{
    return qp->adds_trailers && write->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static inline uint64_t request_id(const struct verbs_link *link, uint64_t kind, uint32_t number)
{
    return (uint64_t)link->index << ID_LINK_SHIFT | kind | number;
}

static inline unsigned qp_of_id(uint64_t id)
{
    return id >> ID_QP_SHIFT & (LINK_QPS_MAX - 1);
}

static inline void verbs_fault(struct verbs *verbs, vb_status status)
{
    verbs->transport.context->fault(verbs->transport.context->owner, status, -1);
}

/* Evaluates a command that goes to the device's firmware, and so may take long, with the engine
 * lock released. Other threads may poll and post on other links meanwhile. It keeps errno. */
#define SLOW_COMMAND(verbs, command)                                                               \
    ({                                                                                             \
        struct lock *engine_lock = (verbs)->transport.context->lock;                               \
        lock_release(engine_lock);                                                                 \
        typeof(command) result = (command);                                                        \
        int command_errno = errno;                                                                 \
        lock_acquire(engine_lock);                                                                 \
        errno = command_errno;                                                                     \
        result;                                                                                    \
    })

/* device.c */
/* For a verbs call that failed with that errno. */
vb_status verbs_refused(const struct verbs_device *device, const char *call, int error);
/* Warns if a call that releases an object gave an error. Closing the device releases it. */
void verbs_released(const struct verbs_device *device, const char *call, int error);
/* Lowers the transport's limits to the device's. It needs closing after a failure too. */
/* NULL, with errno, if it cannot. */
struct ibv_context *verbs_open_by_name(const char *name);
vb_status verbs_open_device(struct verbs_device *device, const struct verbs_port *port);
void verbs_close_device(struct verbs_device *device);
vb_status verbs_check_port(const struct verbs_device *device, const struct verbs_port *port);
/* How many queue pairs this rank would have on each rail of a link. */
unsigned verbs_flows(const struct verbs *verbs);
/* The channel may be NULL. */
vb_status verbs_create_cq(struct verbs_device *device, int entries,
                          struct ibv_comp_channel *channel, struct ibv_cq **cq);
/* Room for one of a link's queue pairs, in a queue that verbs_poll reads. */
vb_status verbs_reserve_completions(struct verbs_device *device, struct ibv_cq **cq);
void verbs_free_completion_queues(struct verbs *verbs);

/* direct.c */
void direct_open(struct transport *transport, struct gpu *gpu);
void direct_test_new_rails(struct verbs *verbs);
/* Names the method, or fails with the reason that there is none. */
vb_status direct_describe(const struct verbs *verbs, const char **method);
enum device_route direct_route(struct channel *channel, const void *buffer, size_t bytes);

/* events.c */
vb_status verbs_start_watching(struct verbs_device *device);
void verbs_stop_watching(struct verbs_device *device);
/* Takes the events that the device has queued. While it is watched, a fatal one raises a fault. */
void verbs_read_events(struct verbs_device *device);
void verbs_arm(struct transport *transport, bool armed);

/* link.c */
vb_status verbs_link_create(struct transport *transport, int peer, struct link **link,
                            struct endpoint_info *own);
vb_status verbs_link_connect(struct link *link, const struct endpoint_info *theirs);
vb_status verbs_link_start(struct link *link, int socket);
void verbs_fence_links(struct verbs *verbs);
void verbs_link_free(struct verbs_link *link);

/* memory.c */
vb_status verbs_memlock_error(const struct verbs_device *device, const char *call, size_t bytes,
                              int error);
struct pool_registrar verbs_registrar(struct transport *transport);
/* As verbs_find_mrs, for `request->bytes` at `buffer`, which its operation may have registered. */
struct ibv_mr *const *verbs_find_request_mrs(const struct verbs *verbs,
                                             const struct request *request, const void *buffer);
/* Once all devices are open. */
vb_status verbs_create_reg_cache(struct verbs *verbs);
vb_status verbs_check_memlock(struct verbs *verbs);
vb_status verbs_register(struct verbs_device *device, void *base, size_t bytes, unsigned access,
                         struct ibv_mr **mr);
/* On every device, or on none. */
vb_status verbs_register_span(struct verbs *verbs, const struct pool_span *span,
                              enum registration_method method, void **registration);
void verbs_deregister_span(void *verbs, void *registration);
/* The registrations that hold the whole range, one for each device, or NULL. The second looks for
 * the span in the pool. */
struct ibv_mr *const *verbs_span_mrs(const struct verbs *verbs, const struct pool_span *span,
                                     const void *pointer, size_t bytes);
struct ibv_mr *const *verbs_find_mrs(const struct verbs *verbs, const void *pointer, size_t bytes);

/* queue_pair.c */
/* Fills in `own`, except for what qp_open adds. */
void qp_init(struct queue_pair *qp, const struct verbs_link *link, struct rail *rail);
/* Creates the queue pair, and takes it to the INIT state. */
vb_status qp_open(struct queue_pair *qp, struct verbs_link *link, struct ibv_cq *cq,
                  unsigned send_depth);
/* Makes all of the link's queue pairs ready to send. After VB_PENDING, call it again. */
vb_status qp_connect_all(struct verbs_link *link);
bool qp_may_route_adaptively(const struct queue_pair *qp);
/* A fabric routes a plain write adaptively, and one with an immediate value along a fixed path. So
 * this moves the value, the id and the completion to an empty write that follows the payload. The
 * two share an entry of the link's queue. */
void qp_add_trailer(struct ibv_send_wr *write, struct ibv_send_wr *trailer);
/* Receives with no buffer, for immediate values. */
vb_status qp_post_receives(const struct queue_pair *qp, uint64_t id, unsigned count);
vb_status qp_explain_completion(const struct queue_pair *qp, const struct ibv_wc *completion);
/* Stops the queue pair, and has its work requests complete with an error. */
void qp_break(struct queue_pair *qp);
void qp_close(struct queue_pair *qp);
struct short_text qp_info_text(const struct qp_info *end, bool ethernet);

/* stripes.c */
vb_status stripes_open(struct verbs_link *link);
bool stripes_pay_off(const struct verbs_link *link, size_t bytes);
/* Posts stripes of the write on the other queue pairs, and shrinks it to the primary's stripe. */
vb_status stripes_post(struct verbs_link *link, struct ibv_send_wr *write);
/* Takes a good completion of any queue pair. */
vb_status stripes_take(struct verbs_link *link, const struct ibv_wc *completion);
/* The primary's next completion in the direction of the one taken, or NULL while that must wait. */
const struct ibv_wc *stripes_next(struct verbs_link *link, const struct ibv_wc *taken);

/* data_path.c */
vb_status verbs_post_receives(struct verbs_link *link, unsigned count);
void verbs_send(struct channel *channel, struct request *request);
bool verbs_poll(struct transport *transport);
bool verbs_flush(struct transport *transport);
