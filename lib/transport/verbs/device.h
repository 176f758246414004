/* What the files of the verbs transport share.
 *
 * A rail is a port that this rank uses, and a device has one or more. A link travels on a set of
 * queue pairs, and changes to a new set when a rail fails or returns, or when it needs a wider one.
 * A set's first queue pair is the primary, and carries all packets.
 *
 *   wide     Further queue pairs, on every rail that reaches the peer, carry the writes.
 *   narrow   The primary is all there is, and has short queues and small slots. In a large job,
 *            links begin like this, and most never need more.
 *
 *   verbs.c        the transport and its rails, from one generation to the next
 *   link.c         making and fencing a link; pairing.c chooses its rails
 *   data_path.c    posting packets and taking completions; writes.c does so for large messages
 *   health.c       when a link needs another set; reconnect.c changes to it
 *   qp_set.c       making a set; socket_qp.c stands in for one when no rail is left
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
#include "transport/protocol_channel.h"
#include "transport/verbs/pairing.h"
#include "transport/verbs/ports.h"
#include "transport/verbs/verbs.h"

#define PKEY_PARTITION 0x7fff /* without the bit for full membership; 0 is no partition */
#define QUEUE_DEPTH_MAX 32    /* of a send or a receive queue; depths are powers of two */
#define QUEUE_DEPTH_MIN 4     /* a narrow set's */
#define SLOT_PAYLOAD (8 * KIB)
#define NARROW_SLOT_BYTES 512
#define CONNECT_ATTEMPTS 6
#define POLL_BATCH 16
#define WIDE_LINKS_USUAL 64 /* that limits are planned for */

/* A work request's id: the set, the queue pair, its kind, and its number. */
#define ID_SET_SHIFT 40
#define ID_QP_SHIFT 34
#define ID_SEND UINT64_C(0)
#define ID_WRITE (UINT64_C(1) << 32)
#define ID_RECEIVE (UINT64_C(2) << 32)
#define ID_PROBE (UINT64_C(3) << 32) /* of a set that is not in use yet */
#define ID_KIND (UINT64_C(3) << 32)

_Static_assert(SLOT_PAYLOAD < EXEC_SMALL_BYTES, "a slot is filled and emptied with no task");
_Static_assert(SLOT_PAYLOAD < DEVICE_MESSAGE_MIN, "the CPU copies no device memory to a slot");
_Static_assert(OFFERED_QPS_MAX <= 1 << (ID_SET_SHIFT - ID_QP_SHIFT), "an id holds any queue pair");
_Static_assert(RAILS_MAX <= TARGET_KEYS_MAX, "a CTS has a key for each rail");

/* Kinds of packet that protocol.c never sees. */
enum { PACKET_RECEIVE_CREDITS = 0xffff, PACKET_NEXT_PART = 0xfffe };

/* A packet, as it is sent and received. A narrow set has only the start of each. */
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
    int entries_left;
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
    int qp_count;
    bool failed;
    atomic_bool abandoned; /* once no link uses it: it registers nothing more */
    bool reaches_gpu;      /* it has passed the test of direct.c */
};

struct rail {
    struct verbs_port port;
    struct verbs_device *device;
    enum rail_health health;
    bool unanswered; /* in this generation, by a peer that may be dead */
    uint64_t sent_bytes, failures;

    /* For health.c, within a generation. */
    bool was_lost, may_have_changed;
    int64_t returned_at;
    unsigned avoiding_links;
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
    struct qp_set **sets; /* a work request's id holds the index; NULL once it is freed */
    struct list busy_links;
    bool has_sent_at_once; /* since the last flush */
    bool gpu_awaits_flush; /* only while completions are taken */
    struct ibv_send_wr lone_send;
    struct ibv_sge lone_part;

    size_t set_count, set_capacity;
    struct list links;
    size_t wide_links;

    /* The link thread's work. */
    struct timer tick_timer, step_timer;
    struct list reconnecting_links; /* that have a step to take */
    bool in_background_step;        /* which releases the lock for slow commands */
    struct signal background_step_ended;
    bool serves; /* from renew to halt */
    bool warned_of_socket;

    bool halting;
    struct signal halt_ended;

    struct verbs_limits limits;
    struct reg_cache *reg_cache; /* NULL if it is turned off */
    unsigned inline_wanted;      /* bytes of inline data to ask of a new queue pair */

    unsigned rail_count, device_count;
    struct rail rails[RAILS_MAX];
    struct rail socket_rail; /* what socket_qp.c's queue pairs count their bytes on */
    struct verbs_device devices[RAILS_MAX];

    _Atomic enum registration_method gpu_method;
    char gpu_problem[ERROR_TEXT_MAX]; /* why that is UNREGISTERED, once there is a GPU */

    /* For the primary and the first data queue pair. Only within a call; too large for a stack. */
    struct wr_list wr_lists[2];
};

enum direction { OUTWARD, INWARD };

struct queue_pair {
    struct ibv_qp *ibv;
    struct rail *rail;
    uint64_t id; /* the bits that its work requests' ids share */
    size_t max_inline;

    /* Work requests are numbered. One keeps its entry until it, or a later one, has completed. */
    uint32_t posted, retired, signalled;
    uint32_t arrived, reposted; /* receives */
    uint32_t stripes[2];        /* that have completed, of writes that are not whole yet */

    bool adds_trailers; /* see qp_add_trailer */
    uint8_t flow, their_rail;
    struct qp_info own, theirs;
    struct completion_queue *queue; /* in which it has reserved entries, or NULL */
    int entries;

    enum { PROBE_UNANSWERED, PROBE_PENDING, PROBE_ANSWERED } probe;
    unsigned quiet_ticks;
    uint32_t retired_at_tick;
};

/* A large message that this end sends. */
struct write {
    struct request *request; /* NULL once it is done */
    struct ibv_mr *const *mrs;
    struct target target;
    uint32_t short_id;
    unsigned width, pieces; /* the queue pairs that it takes, and its work requests on each */
};

enum set_state { SET_OFFERED, SET_IN_USE, SET_RETIRED };

struct qp_set {
    struct verbs_link *link;
    enum set_state state;
    bool is_broken;     /* nothing more may be posted */
    bool awaits_counts; /* the peer has yet to say what it has */
    bool is_wide;
    bool is_holding;  /* a new packet cannot go at once: see update_holding */
    bool awaits_room; /* it has more to post, for which any completion may make room */
    unsigned depth;
    unsigned first_write_qp; /* of the queue pairs that carry writes: 1, or else the primary */

    /* One slot for each entry of the primary's send queue, and of its receive queue. */
    char *send_slots, *receive_slots;
    size_t slot_bytes, slot_payload;
    struct ibv_mr *slots_mr;
    uint32_t slots_key;
    uint64_t *sent_bytes; /* the counter of its transport */

    /* Of the primary and the first write QP: receives that the peer has posted for us, and the
     * reverse. */
    uint8_t credits[2], credits_owed[2];

    struct write *writes; /* as many as the depth */
    size_t max_message;
    unsigned writes_in_flight; /* work requests, on all queue pairs */
    /* The first write QP's immediate values, while their writes lack a stripe. */
    uint32_t immediates[QUEUE_DEPTH_MAX], immediates_added, immediates_removed;

    struct socket_qp *socket; /* or NULL */
    size_t index;
    unsigned rail_count, qp_count;
    struct queue_pair qps[]; /* by flow, then rail; once it is in use, with one of flow 0 */
};

/* A rail that a link does without. */
struct absence {
    bool is_missed;  /* so the link tries it again */
    bool is_avoided; /* it has failed to reach this peer */
    int64_t since, pause;
};

/* Packets and writes are each numbered over the link's whole life, so that after a change of set
 * the peer can say where to go on. */
struct verbs_link {
    struct protocol_link protocol;
    struct qp_set *set;

    uint32_t packets_filled, packets_posted, packets_arrived;
    uint32_t writes_begun, writes_posted, writes_done, writes_arrived;
    size_t written;           /* of the write that is being posted */
    struct exec_task staging; /* copies the newest write's payload, if that is not registered */

    /* An eager message that takes several slots. */
    struct request *parted_send;
    size_t parted_sent;
    char *parted_destination;
    size_t parted_left;

    /* Fixed by the first handshake, for all of its sets. */
    unsigned wide_depth;
    size_t max_message;

    struct list node;
    bool is_started, has_failed;
    struct qp_info_list *first_offer; /* until it has connected */
    unsigned attempts;                /* to connect */

    /* For health.c. */
    uint64_t large_bytes, widens_at;
    struct absence absences[RAILS_MAX];
    unsigned blamed_rails;  /* a bit for each, until the next exchange has ended */
    int64_t troubled_since; /* 0 while it is well */
    unsigned fruitless_changes;
    uint32_t resumed_packets, resumed_writes; /* what the peer had at the last change */
    bool has_resent_packets, has_resent_writes;
    char *trouble; /* its first cause */
    vb_status trouble_status;

    /* For reconnect.c. */
    struct exchange *exchange; /* or NULL */
    struct list notes, reconnecting_node;
    uint32_t notes_sent, notes_taken;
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

static inline struct verbs_device *primary_device(const struct qp_set *set)
{
    return set->qps[0].rail->device;
}

static inline struct slot *send_slot(const struct qp_set *set, uint32_t number)
{
    return (struct slot *)(set->send_slots + (number & (set->depth - 1)) * set->slot_bytes);
}

static inline struct slot *receive_slot(const struct qp_set *set, uint32_t number)
{
    return (struct slot *)(set->receive_slots + (number & (set->depth - 1)) * set->slot_bytes);
}

static inline struct write *write_of(const struct qp_set *set, uint32_t number)
{
    return &set->writes[number & (set->depth - 1)];
}

/* Picks the registration on the rail's device, from those that verbs_find_mrs gives. An abandoned
 * device has none, and its keys are never used. */
static inline const struct ibv_mr *rail_mr(const struct rail *rail, struct ibv_mr *const *mrs)
{
    static const struct ibv_mr none;
    return mrs[rail->device - rail->device->verbs->devices] ?: &none;
}

static inline struct ibv_send_wr *wr_list_extend(struct wr_list *list)
{
    struct ibv_send_wr *request = &list->requests[list->length];
    request->sg_list = &list->parts[list->length++];
    request->next = request + 1;
    return request;
}

static inline unsigned qp_of_id(uint64_t id)
{
    return id >> ID_QP_SHIFT & ((1 << (ID_SET_SHIFT - ID_QP_SHIFT)) - 1);
}

static inline unsigned rail_index(const struct verbs *verbs, const struct rail *rail)
{
    return rail - verbs->rails;
}

static inline bool verbs_fails_over(const struct verbs *verbs)
{
    const struct transport_context *context = verbs->transport.context;
    return context->may_reconnect && context->settings->ib_failover_ms;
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

/* verbs.c: reads the port's LID, GID and MTU afresh. One that is down keeps what it had. */
vb_status verbs_refresh_port(struct rail *rail);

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
/* How many data queue pairs this rank would have on each rail of a wide link. */
unsigned verbs_data_flows(const struct verbs *verbs);
/* Whether the job is so small that all its links may be wide. */
bool verbs_begins_wide(const struct verbs *verbs);
/* Whether the devices have queue pairs to spare for one more wide link. */
bool verbs_can_widen(const struct verbs *verbs);
/* The channel may be NULL. */
vb_status verbs_create_cq(struct verbs_device *device, int entries,
                          struct ibv_comp_channel *channel, struct ibv_cq **cq);
/* Finds room in a queue that verbs_poll reads. qp_close gives it back. */
vb_status verbs_reserve_completions(struct queue_pair *qp, int entries);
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
/* Takes the events that the device has queued, and acts on them while it is watched. */
void verbs_read_events(struct verbs_device *device);
/* For a call that failed with that errno. The failure of the whole device may explain it. */
void verbs_fault_unless_failed(struct verbs_device *device, const char *call, int error);
void verbs_arm(struct transport *transport, bool armed);

/* health.c */
/* For each generation, and at its end. The second waits for the link thread's step. */
void health_start(struct verbs *verbs);
void health_stop(struct verbs *verbs);
/* Around the link thread's work. The first tells whether it may begin. */
bool health_enter_step(struct verbs *verbs);
void health_leave_step(struct verbs *verbs);
/* The last error says why. The queue pair is NULL if no one rail is to blame. Without failover
 * these raise a fault. */
void health_lose_set(struct qp_set *set, const struct queue_pair *qp, vb_status status);
void health_lose_rail(struct rail *rail);
void health_lose_device(struct verbs_device *device);
/* Reads its devices' events first, since a call may meet the failure before they are read. */
bool health_has_lost_device(const struct qp_set *set);
/* For the outcome of a device's call whose work the next set would make up for. An error becomes
 * VB_OK if one of the set's devices has failed; the set is then broken. */
vb_status health_excuse(const struct qp_set *set, vb_status status);
void health_consider_widening(struct verbs_link *link);
/* For reconnect.c. */
uint64_t health_traffic(const struct verbs_link *link);
bool health_deserves_width(const struct verbs_link *link, uint64_t traffic);
enum rail_health health_of_rail(const struct verbs_link *link, unsigned rail);
bool health_wants_exchange(struct verbs_link *link);
bool health_needs_change(struct verbs_link *link);
/* Whether it has waited long enough for a rail, and would take a socket. */
bool health_is_impatient(const struct verbs_link *link);
/* What an exchange has found, with a peer that is evidently alive. */
struct exchange_outcome {
    const struct qp_info_list *offer;
    unsigned passed_rails, failed_rails, unopened_rails; /* a bit for each of this rank's */
    const char *refusal;                                 /* why the last is unopened */
    bool takes_socket;
};
/* An error if the link must be given up. */
vb_status health_take_outcome(struct verbs_link *link, const struct exchange_outcome *outcome);
void health_note_change(struct verbs_link *link, const struct qp_set *next);
void health_note_resumption(struct verbs_link *link, uint32_t packets, uint32_t writes);

/* reconnect.c */
/* Has the link thread look whether the link has a step to take. */
void reconnect_request(struct verbs_link *link);
void reconnect_take_note(struct link *link, const void *note, size_t bytes, int socket);
void reconnect_on_step_due(struct timer *timer, int64_t now);
void reconnect_forget(struct verbs_link *link);

/* link.c */
vb_status verbs_link_create(struct transport *transport, int peer, struct link **link,
                            struct endpoint_info *own);
vb_status verbs_link_connect(struct link *link, const struct endpoint_info *theirs);
vb_status verbs_link_start(struct link *link, int socket);
/* No request of the link is trusted after this. */
void verbs_link_fail(struct verbs_link *link, vb_status status);
void verbs_fence_links(struct verbs *verbs);
void verbs_free_links(struct verbs *verbs);

/* qp_set.c: all but the first two may release the lock. */
/* The transport frees it, if nobody else has. */
vb_status qp_set_create(struct verbs_link *link, unsigned qp_count, struct qp_set **set);
/* Makes a set with no queue pair yet, and lists this rank's rails. */
vb_status qp_set_offer(struct verbs_link *link, bool wide, struct qp_info_list *offer,
                       struct qp_set **set);
/* Creates all flows of one of this rank's rails, or none, and adds them to the offer. */
vb_status qp_set_open_rail(struct qp_set *set, unsigned rail, struct qp_info_list *offer);
/* Keeps the rails and the flows that both offers have. Both ends then have them in one order, which
 * is what the next two count rails by. *any_pair tells whether any two ports are joined. */
vb_status qp_set_pair(struct qp_set *set, const struct qp_info_list *own,
                      const struct qp_info_list *theirs, bool *any_pair);
vb_status qp_set_connect_rail(struct qp_set *set, unsigned rail);
/* Takes a bit for each rail. The first gets the primary. */
void qp_set_keep(struct qp_set *set, unsigned rails);
/* Gives it slots, and posts its receives. If a device has failed meanwhile, it is left broken. */
vb_status qp_set_equip(struct qp_set *set);
void qp_set_break(struct qp_set *set);
void qp_set_close(struct qp_set *set);
void qp_set_free(struct qp_set *set);

/* socket_qp.c */
/* A set whose only queue pair waits for its socket. */
vb_status socket_qp_create(struct verbs_link *link, bool wide, struct qp_set **set);
/* Takes the socket, even on failure. */
vb_status socket_qp_attach(struct qp_set *set, int socket);
void socket_qp_stop(struct qp_set *set);
void socket_qp_free(struct qp_set *set);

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
void qp_init(struct queue_pair *qp, struct rail *rail);
/* Creates the queue pair, and takes it to the INIT state. It may get less inline data than the
 * capacities ask for. Its events concern the set, which may be NULL. */
vb_status qp_open(struct queue_pair *qp, struct qp_set *set, struct ibv_cq *cq,
                  struct ibv_qp_cap capacities);
/* Makes it ready to send. After VB_PENDING, call it again. */
vb_status qp_connect(struct queue_pair *qp, bool last_attempt);
bool qp_may_route_adaptively(const struct queue_pair *qp);
/* A fabric routes a plain write adaptively, and one with an immediate value along a fixed path. So
 * this moves the value, the id and the completion to an empty write that follows the payload. The
 * two count as one work request. */
void qp_add_trailer(struct ibv_send_wr *write, struct ibv_send_wr *trailer);
/* Receives with no buffer, for immediate values. */
vb_status qp_post_receives(const struct queue_pair *qp, uint64_t id, unsigned count);
/* An empty write, which the peer's NIC acknowledges and the peer never sees. */
vb_status qp_post_probe(const struct queue_pair *qp, uint64_t id);
/* Whether it tells of a bad path, and not of bad memory or a bad request. */
bool qp_is_path_error(enum ibv_wc_status status);
vb_status qp_explain_completion(const struct queue_pair *qp, const struct ibv_wc *completion);
/* Stops the queue pair, and has its work requests complete with an error. */
void qp_break(struct queue_pair *qp);
void qp_close(struct queue_pair *qp);
struct short_text qp_info_text(const struct qp_info *end, bool ethernet);

/* writes.c */
/* Where the peer may write a receive's payload. */
vb_status writes_find_target(struct verbs_link *link, struct request *request,
                             struct target *target);
vb_status writes_begin(struct verbs_link *link, const struct outgoing *outgoing);
/* Whether the next piece waits for the executor, and whether it can be posted. */
bool writes_are_staging(const struct verbs_link *link);
bool writes_have_room(const struct verbs_link *link);
/* Adds the first write QP's part of the next piece to the list, and posts the other parts. */
vb_status writes_post_piece(struct verbs_link *link, struct wr_list *list);
/* These take good completions. */
void writes_take_sent(struct verbs_link *link, struct queue_pair *qp);
vb_status writes_take_arrived(struct verbs_link *link, struct queue_pair *qp, uint32_t immediate);
/* After a change of set: the peer has that many, and the rest go again. */
void writes_resume(struct verbs_link *link, uint32_t arrived);

/* data_path.c */
vb_status verbs_post_receives(struct qp_set *set, unsigned qp, unsigned count);
/* One receive of the primary or the first write QP is used up, and may be posted again. */
vb_status verbs_free_receive(struct qp_set *set, unsigned qp);
void verbs_send(struct channel *channel, struct request *request);
bool verbs_poll(struct transport *transport);
bool verbs_flush(struct transport *transport);
/* Polls until nothing is left. */
void verbs_drain(struct verbs *verbs);
/* The peer has that many packets and writes; this sends the rest again. */
vb_status verbs_resume(struct verbs_link *link, uint32_t packets, uint32_t writes);
/* For the link thread: sends what a change of set has left, and credits, but takes on no request.
 */
void verbs_flush_leftovers(struct verbs_link *link);
void verbs_take_completion(struct verbs *verbs, const struct ibv_wc *completion);
