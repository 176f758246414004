/* Queue pairs, and the set of them on which a link travels. A set's first queue pair is the
 * primary, and carries all packets.
 *
 *   wide     Further queue pairs, on every rail that reaches the peer, carry the writes.
 *   narrow   The primary is all there is, and has a short send queue and small slots. It shares its
 *            receive queue. In a large job, links begin like this, and most never need more. */
#pragma once

#include "transport/protocol_channel.h"
#include "transport/verbs/device.h"

struct verbs_link;

#define SLOT_PAYLOAD (8 * KIB)
#define NARROW_SLOT_BYTES 512
#define CONNECT_ATTEMPTS 6

/* A work request's id: the set, the queue pair, its kind, and its number. */
#define ID_SET_SHIFT 40
#define ID_QP_SHIFT 34
#define ID_SEND UINT64_C(0)
#define ID_WRITE (UINT64_C(1) << 32)
#define ID_RECEIVE (UINT64_C(2) << 32)
#define ID_PROBE (UINT64_C(3) << 32) /* of a set that is not in use yet */
#define ID_KIND (UINT64_C(3) << 32)
/* No set has this index. The id of an SRQ's receive has it, the device's index, and the slot's. */
#define SRQ_SET_INDEX 0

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

enum direction { OUTWARD, INWARD };

/* A shared receive queue, with `capacity` places. A place is one narrow set's worth of receives,
 * send slots and completions. */
struct srq {
    struct list node;
    struct verbs_device *device;
    struct ibv_srq *ibv;
    char *slots;
    struct ibv_mr *mr;
    struct completion_room completions; /* for its sets' sends too */
    unsigned capacity;
    unsigned used;     /* places that sets have taken, whether or not they still exist */
    unsigned reserved; /* those, and the places of queue pairs that are only offered */
    unsigned users;    /* the sets and the offered queue pairs that exist */
};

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
    struct completion_room completions;
    struct srq *reserved_srq; /* until its set takes the place; or NULL */

    enum { PROBE_UNANSWERED, PROBE_PENDING, PROBE_ANSWERED } probe;
    unsigned quiet_ticks;
    uint32_t retired_at_tick;
};

/* The probe page of a peer's device. */
struct probe_target {
    uint64_t address;
    uint32_t key;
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
    struct verbs_device *slots_device;
    uint32_t slots_key;
    struct srq *srq; /* or NULL. If it has one, all its slots are the SRQ's. */
    struct hash_node srq_node;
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

static inline size_t slots_bytes(unsigned depth)
{
    return 2 * depth * sizeof(struct slot);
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

static inline unsigned qp_of_id(uint64_t id)
{
    return id >> ID_QP_SHIFT & ((1 << (ID_SET_SHIFT - ID_QP_SHIFT)) - 1);
}

/* queue_pair.c */
/* Fills in `own`, except for what qp_open adds. */
void qp_init(struct queue_pair *qp, struct rail *rail);
/* Creates the queue pair, and takes it to the INIT state. It may get less inline data than the
 * capacities ask for. Its events concern the set, which may be NULL. */
vb_status qp_open(struct queue_pair *qp, struct qp_set *set, struct ibv_cq *cq,
                  struct ibv_qp_cap capacities);
/* Makes it ready to send. After VB_PENDING, call it again. On RoCE, it blocks for a second before
 * it fails on a silent path. The rail then rests for a while, in which the other links should do
 * without it, or each would hold up the link thread in turn. */
vb_status qp_connect(struct queue_pair *qp, bool last_attempt);
bool rail_is_resting(const struct rail *rail);
bool qp_may_route_adaptively(const struct queue_pair *qp);
/* A fabric routes a plain write adaptively, and one with an immediate value along a fixed path. So
 * this moves the value, the id and the completion to an empty write that follows the payload. The
 * two count as one work request. */
void qp_add_trailer(struct ibv_send_wr *write, struct ibv_send_wr *trailer);
/* Receives with no buffer, for immediate values. */
vb_status qp_post_receives(const struct queue_pair *qp, uint64_t id, unsigned count);
/* A write that the peer's NIC acknowledges and the peer never sees. It fills one packet, which a
 * path with a smaller MTU drops. With no target it is empty. */
vb_status qp_post_probe(const struct queue_pair *qp, uint64_t id,
                        const struct probe_target *target);
/* Whether it tells of a bad path, and not of bad memory or a bad request. */
bool qp_is_path_error(enum ibv_wc_status status);
vb_status qp_explain_completion(const struct queue_pair *qp, const struct ibv_wc *completion);
/* Stops the queue pair, and has its work requests complete with an error. */
void qp_break(struct queue_pair *qp);
void qp_close(struct queue_pair *qp);
struct short_text qp_info_text(const struct qp_info *end, bool ethernet);

/* srq.c: the first three may release the lock. */
/* Reserves a place for a new queue pair. After NULL, that needs a receive queue of its own. */
struct srq *srq_reserve(struct verbs_device *device);
/* Gives back a place that no set has taken. Destroy the queue pair first. */
void srq_cancel(struct srq *srq);
/* For a set whose queue pair has been destroyed. Its place stays used. */
void srq_release(struct srq *srq);
/* The set takes the place that its primary has reserved. */
void srq_add_set(struct qp_set *set);
/* The set that a receive has completed for, or NULL if its queue pair has been destroyed since. */
struct qp_set *srq_find_set(struct verbs *verbs, const struct ibv_wc *completion);
/* These take a receive's id. */
const struct slot *srq_slot(const struct srq *srq, uint64_t id);
vb_status srq_post_receive(const struct srq *srq, uint64_t id);

/* qp_set.c: all but the first three may release the lock. */
vb_status qp_set_map_slots(size_t bytes, char **slots);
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
/* Gives it slots that suit that queue pair, unless it has them. Before qp_set_keep has chosen the
 * primary, pass only one with no SRQ. */
vb_status qp_set_pin_slots(struct qp_set *set, const struct queue_pair *primary);
void qp_set_unpin_slots(struct qp_set *set);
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
