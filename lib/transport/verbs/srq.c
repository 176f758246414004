/* Shared receive queues (SRQs), for narrow sets. Up to a few hundred sets on one device share a
 * queue, and one registration for their slots. So a new link registers and posts nothing.
 *
 * A queue has a receive for every credit that its sets give out, so it never runs empty. A message
 * takes any of them, and its completion names the set only by the queue pair's number.
 *
 * A queue pair that is destroyed may take receives with it, at most as many as it had credits. Only
 * IBV_EVENT_QP_LAST_WQE_REACHED shows that it has not, and some devices never raise that. So a
 * set's place is never given to another, and a queue is destroyed with its last set.
 *
 * A queue pair that breaks flushes none of these receives. Its failure shows in an event, in its
 * next send, or to the peer as silence. */
#include <stdlib.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/log.h"
#include "transport/verbs/queues.h"
#include "transport/verbs/registration.h"

#define SETS_MIN 8
#define SETS_MAX 256
#define SET_SLOT_BYTES (QUEUE_DEPTH_MIN * NARROW_SLOT_BYTES) /* in each direction */
#define SET_COMPLETIONS (2 * QUEUE_DEPTH_MIN)

static size_t slots_bytes_of(const struct srq *srq)
{
    return (size_t)srq->capacity * 2 * SET_SLOT_BYTES;
}

static uint64_t device_index(const struct verbs_device *device)
{
    return device - device->verbs->devices;
}

/* ---- Receives ---- */

const struct slot *srq_slot(const struct srq *srq, uint64_t id)
{
    return (const struct slot *)(srq->slots + (size_t)(uint32_t)id * NARROW_SLOT_BYTES);
}

vb_status srq_post_receive(const struct srq *srq, uint64_t id)
{
    struct ibv_sge part = {(uintptr_t)srq_slot(srq, id), NARROW_SLOT_BYTES, srq->mr->lkey};
    struct ibv_recv_wr request = {id, NULL, &part, 1}, *refused;
    int error = ibv_post_srq_recv(srq->ibv, &request, &refused);
    return error ? verbs_refused(srq->device, "ibv_post_srq_recv", error) : VB_OK;
}

/* A queue pair's number is unique only on its device. */
static uint64_t set_key(uint64_t device, uint32_t qp_number)
{
    return device << 32 | qp_number;
}

struct qp_set *srq_find_set(struct verbs *verbs, const struct ibv_wc *completion)
{
    return hash_table_get(&verbs->srq_sets,
                          set_key(qp_of_id(completion->wr_id), completion->qp_num), struct qp_set,
                          srq_node);
}

/* ---- A queue's life ---- */

/* A new queue has a place for each queue pair that the device has so far. So a rank with few links
 * pins little, and one with many has few queues. It gives 0 on a device that has no SRQs. */
static unsigned choose_capacity(const struct verbs_device *device)
{
    const struct ibv_device_attr *limits = &device->attributes;
    size_t sets = MIN(MAX(device->qp_count, SETS_MIN), SETS_MAX);
    sets = MIN(sets, (size_t)limits->max_srq_wr / QUEUE_DEPTH_MIN);
    sets = MIN(sets, (size_t)limits->max_cqe / SET_COMPLETIONS);
    return limits->max_srq ? MIN(sets, limits->max_mr_size / (2 * SET_SLOT_BYTES)) : 0;
}

static vb_status open_srq(struct srq *srq)
{
    struct verbs_device *device = srq->device;
    size_t bytes = slots_bytes_of(srq);
    unsigned receives = srq->capacity * QUEUE_DEPTH_MIN;
    TRY(verbs_reserve_completions(device, srq->capacity * SET_COMPLETIONS, &srq->completions));
    TRY(qp_set_map_slots(bytes, &srq->slots));
    TRY(SLOW_COMMAND(device->verbs,
                     verbs_register(device, srq->slots, bytes, IBV_ACCESS_LOCAL_WRITE, &srq->mr)));
    struct ibv_srq_init_attr attributes = {.attr = {.max_wr = receives, .max_sge = 1}};
    srq->ibv = SLOW_COMMAND(device->verbs, ibv_create_srq(device->pd, &attributes));
    if (!srq->ibv)
        return verbs_refused(device, "ibv_create_srq", errno);
    uint64_t first_id =
        (uint64_t)SRQ_SET_INDEX << ID_SET_SHIFT | device_index(device) << ID_QP_SHIFT | ID_RECEIVE;
    for (unsigned i = 0; i < receives; i++)
        TRY(srq_post_receive(srq, first_id | i));
    return VB_OK;
}

static void free_srq(struct srq *srq)
{
    struct verbs_device *device = srq->device;
    list_remove(&srq->node);
    if (srq->ibv)
        verbs_released(device, "ibv_destroy_srq",
                       SLOW_COMMAND(device->verbs, ibv_destroy_srq(srq->ibv)));
    if (srq->mr)
        verbs_released(device, "ibv_dereg_mr", SLOW_COMMAND(device->verbs, ibv_dereg_mr(srq->mr)));
    if (srq->slots)
        munmap(srq->slots, slots_bytes_of(srq));
    verbs_release_completions(&srq->completions);
    free(srq);
}

static struct srq *find_or_add(struct verbs_device *device)
{
    list_for_each (srq, &device->verbs->srqs, struct srq, node)
        if (srq->device == device && srq->reserved < srq->capacity)
            return srq;
    unsigned capacity = choose_capacity(device);
    struct srq *srq = capacity ? heap_calloc(1, sizeof *srq) : NULL;
    if (!srq)
        return NULL;
    *srq = (struct srq){.device = device, .capacity = capacity};
    list_init(&srq->node);
    if (open_srq(srq) != VB_OK) {
        log_info("a link gets a receive queue of its own: %s", vb_last_error());
        free_srq(srq);
        return NULL;
    }
    list_prepend(&device->verbs->srqs, &srq->node);
    return srq;
}

/* ---- Places ---- */

struct srq *srq_reserve(struct verbs_device *device)
{
    struct srq *srq = find_or_add(device);
    if (srq) {
        srq->reserved++;
        srq->users++;
    }
    return srq;
}

void srq_release(struct srq *srq)
{
    if (--srq->users == 0)
        free_srq(srq);
}

void srq_cancel(struct srq *srq)
{
    srq->reserved--;
    srq_release(srq);
}

/* The send slots follow all the receive slots. */
void srq_add_set(struct qp_set *set)
{
    struct queue_pair *primary = set->qps;
    struct srq *srq = set->srq = primary->reserved_srq;
    primary->reserved_srq = NULL;
    set->send_slots = srq->slots + (size_t)(srq->capacity + srq->used++) * SET_SLOT_BYTES;
    set->slots_key = srq->mr->lkey;
    hash_table_insert(&srq->device->verbs->srq_sets, &set->srq_node,
                      set_key(device_index(srq->device), primary->ibv->qp_num));
}
