/* The transport, its devices and its rails.
 *
 * A rail is a port that this rank uses, and a device has one or more. A link travels on a set of
 * queue pairs, and changes to a new set when a rail fails or returns, or when it needs a wider one.
 *
 *   verbs.c        the transport and its rails, from one generation to the next
 *   link.c         making and fencing a link; pairing.c chooses its rails
 *   data_path.c    posting packets and taking completions; writes.c does so for large messages
 *   health.c       when a link needs another set; reconnect.c changes to it
 *   qp_set.c       making a set; socket_qp.c stands in for one when no rail is left
 *   srq.c          the receive queues that narrow sets share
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
#include "base/hash_table.h"
#include "transport/protocol_channel.h"
#include "transport/verbs/pairing.h"
#include "transport/verbs/ports.h"

#define QUEUE_DEPTH_MAX 32   /* of a send or a receive queue; depths are powers of two */
#define QUEUE_DEPTH_MIN 4    /* a narrow set's */
#define PROBE_BYTES_MAX 4096 /* the largest MTU */
#define POLL_BATCH 16
#define WIDE_LINKS_USUAL 64 /* that limits are planned for */

struct qp_set;

/* A completion queue serves as many queue pairs as cannot overrun it. */
struct completion_queue {
    struct list node;
    struct verbs_device *device;
    struct ibv_cq *cq;
    int entries_left;
};

struct completion_room {
    struct completion_queue *queue; /* NULL if nothing is reserved */
    int entries;
};

struct verbs_device {
    struct verbs *verbs;
    struct short_text name; /* with its port's number, if it has only one rail */
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    void *probe_page; /* zeros, from and to which probes write */
    struct ibv_mr *probe_mr;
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
    int64_t rests_until; /* see qp_connect */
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
    struct list srqs;
    struct hash_table srq_sets; /* those whose queue pair may have a completion from an SRQ */

    /* The link thread's work. */
    struct timer tick_timer, step_timer;
    struct list reconnecting_links; /* that have a step to take */
    bool in_background_step;        /* which releases the lock for slow commands */
    struct signal background_step_ended;
    bool serves; /* from renew to halt */
    bool warned_of_socket, warned_of_descriptors, warned_of_memlock;
    unsigned sockets_offered; /* by exchanges that have yet to end */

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

static inline unsigned send_queue_depth(const struct verbs_limits *limits)
{
    return limits->has_room_for_trailers ? 2 * limits->depth : limits->depth;
}

static inline struct verbs *as_verbs(struct transport *transport)
{
    return container_of(transport, struct verbs, transport);
}

static inline struct ibv_send_wr *wr_list_extend(struct wr_list *list)
{
    struct ibv_send_wr *request = &list->requests[list->length];
    request->sg_list = &list->parts[list->length++];
    request->next = request + 1;
    return request;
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
/* NULL, with errno, if it cannot. */
struct ibv_context *verbs_open_by_name(const char *name);
/* Lowers the transport's limits to the device's. It needs closing after a failure too. */
vb_status verbs_open_device(struct verbs_device *device, const struct verbs_port *port);
vb_status verbs_create_probe_page(struct verbs_device *device);
void verbs_close_device(struct verbs_device *device);
/* It also fills in the port's partition key. */
vb_status verbs_check_port(const struct verbs_device *device, struct verbs_port *port);
/* How many data queue pairs this rank would have on each rail of a wide link. */
unsigned verbs_data_flows(const struct verbs *verbs);
/* Whether the job is so small that all its links may be wide. */
bool verbs_begins_wide(const struct verbs *verbs);
/* Whether the devices have queue pairs to spare for one more wide link. */
bool verbs_can_widen(const struct verbs *verbs);
/* The channel may be NULL. */
vb_status verbs_create_cq(struct verbs_device *device, int entries,
                          struct ibv_comp_channel *channel, struct ibv_cq **cq);
/* Finds room in a queue that verbs_poll reads. */
vb_status verbs_reserve_completions(struct verbs_device *device, int entries,
                                    struct completion_room *room);
void verbs_release_completions(struct completion_room *room);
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
