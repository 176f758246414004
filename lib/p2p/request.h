/* The life of a send or receive. */
#pragma once

#include "p2p/state.h"

/* Makes sure that the next request_begin has a spare. */
vb_status request_reserve(struct p2p *p2p);
/* The flow is NULL for a receive from any source. */
struct p2p_request *request_begin(struct p2p *p2p, vb_work *work, struct flow *flow);
void request_free_all(struct p2p *p2p);

static inline bool request_is_send(const struct p2p_request *request)
{
    return request->work->operation->call.kind == CALL_SEND;
}

static inline bool send_is_small(const struct p2p_request *send)
{
    const struct operation *operation = send->work->operation;
    return operation->call.count * operation->element_size <=
           (size_t)send->p2p->engine->settings->eager_bytes;
}

/* A place in its one buffer. */
static inline struct memory_ref request_place(const struct p2p_request *request, size_t offset)
{
    const struct operation *operation = request->work->operation;
    return request_is_send(request)
               ? (struct memory_ref){operation->in.base + offset, operation->in_memory}
               : (struct memory_ref){operation->out.base + offset, operation->out_memory};
}

/* Whether it can go on only once a peer has made a call. */
static inline bool request_is_unmatched(const struct p2p_request *request)
{
    return request->table == &request->p2p->posted || request->table == &request->p2p->awaiting_cts;
}

void request_wait_in(struct p2p_request *request, struct hash_table *table, struct match_key key);
void request_stop_waiting(struct p2p_request *request);

/* For the step statistics: some of its bytes have moved. */
void request_record_transfer(const struct p2p_request *request, size_t bytes, uint64_t posted);

/* If the generation has failed, these leave the Work for the engine to end with the root cause. The
 * second fails this operation alone, with VB_ERR_MISMATCH and the last error. */
void request_end(struct p2p_request *request);
void request_fail(struct p2p_request *request);
