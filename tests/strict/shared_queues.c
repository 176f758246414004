/* Shared receive queues. */
#include <string.h>

#include "tests/strict/layer.h"

struct shared_queue *shared_queue_of(const struct ibv_srq *srq)
{
    for (unsigned i = 0; srq && i < SRQS_MAX; i++)
        if (layer.shared_queues[i].srq == srq)
            return &layer.shared_queues[i];
    breach("a shared receive queue is used that does not exist");
}

static unsigned take_free_place(void)
{
    for (int tries = 0; tries < SRQS_MAX; tries++) {
        unsigned place = layer.shared_queues_made++ % SRQS_MAX;
        if (!layer.shared_queues[place].srq)
            return place;
    }
    breach("more than %d shared receive queues are alive", SRQS_MAX);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted)
{
    LOCKED;
    const struct profile *profile = &layer.nic->profile;
    object_find(KIND_PD, pd);
    REQUIRE(!profile->lacks_srqs, "the device has no shared receive queues");
    REQUIRE(wanted->attr.max_wr <= profile->max_qp_wr && wanted->attr.max_sge <= profile->max_sge,
            "a shared receive queue is above max_srq_wr or max_srq_sge");
    if (refuses(VERB_CREATE_SRQ))
        return NULL;
    struct ibv_srq_init_attr granted = *wanted;
    events_swap(pd->context);
    struct ibv_srq *srq = REAL(ibv_create_srq, "1.1")(pd, &granted);
    events_swap(pd->context);
    object_add((struct object){KIND_SRQ, srq, {pd}});
    unsigned place = take_free_place();
    struct shared_queue *queue = memset(&layer.shared_queues[place], 0, sizeof *queue);
    queue->srq = srq;
    queue->limits = wanted->attr;
    queue->end = &layer.nic->shared_ends[place];
    *queue->end = (struct shared_end){.least_bytes = UINT32_MAX};
    return srq;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
    LOCKED;
    object_remove(KIND_SRQ, srq);
    shared_queue_of(srq)->srq = NULL;
    return released(VERB_DESTROY_SRQ, REAL(ibv_destroy_srq, "1.1")(srq));
}

unsigned strict_srqs_alive(void)
{
    LOCKED;
    unsigned count = 0;
    for (unsigned i = 0; i < SRQS_MAX; i++)
        count += layer.shared_queues[i].srq != NULL;
    return count;
}
