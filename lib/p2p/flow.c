#include "p2p/flow.h"

#include "p2p/peer.h"

/* A closed group is remembered, so that its late messages can be dropped. One that comes later
 * than this many other groups have closed is only kept until the generation ends. */
#define CLOSED_GROUPS_MAX 4096

/* ---- Groups ---- */

struct group_record *group_record_find(struct p2p *p2p, uint64_t group)
{
    return hash_table_get(&p2p->groups, group, struct group_record, node);
}

struct group_record *group_record_get(struct p2p *p2p, uint64_t group)
{
    struct group_record *record = group_record_find(p2p, group);
    if (record || !(record = heap_calloc(1, sizeof *record)))
        return record;
    list_init(&record->flows);
    hash_table_insert(&p2p->groups, &record->node, group);
    return record;
}

bool group_is_closed(struct p2p *p2p, uint64_t group)
{
    const struct group_record *record = group_record_find(p2p, group);
    return p2p->all_closed || (record && record->closed);
}

void group_record_close(struct p2p *p2p, struct group_record *record)
{
    list_for_each (flow, &record->flows, struct flow, group_node) {
        list_for_each (message, &flow->unexpected, struct unexpected, node)
            unexpected_remove(p2p, message);
        list_remove(&flow->closing_node);
        list_remove(&flow->watched_node);
        hash_table_remove(&p2p->flows, &flow->node);
        free(flow);
    }
    list_init(&record->flows);
    record->closed = true;
    list_append(&p2p->closed_groups, &record->closed_node);
    if (p2p->closed_group_count < CLOSED_GROUPS_MAX) {
        p2p->closed_group_count++;
        return;
    }
    struct group_record *oldest =
        container_of(p2p->closed_groups.next, struct group_record, closed_node);
    list_remove(&oldest->closed_node);
    hash_table_remove(&p2p->groups, &oldest->node);
    free(oldest);
}

static void free_group_record(struct hash_node *node)
{
    free(container_of(node, struct group_record, node));
}

static void free_flow(struct hash_node *node)
{
    free(container_of(node, struct flow, node));
}

/* The messages go with the generation's scratch. */
void group_record_free_all(struct p2p *p2p)
{
    hash_table_clear(&p2p->unexpected, NULL);
    hash_table_clear(&p2p->unexpected_by_id, NULL);
    hash_table_clear(&p2p->flows, free_flow);
    hash_table_clear(&p2p->groups, free_group_record);
}

/* ---- Flows ---- */

struct flow *flow_find(struct p2p *p2p, uint64_t group, int rank)
{
    return hash_table_get(&p2p->flows, hash_mix(group, rank), struct flow, node);
}

struct flow *flow_get(struct p2p *p2p, uint64_t group, int rank)
{
    struct flow *flow = flow_find(p2p, group, rank);
    if (likely(flow))
        return flow;
    struct group_record *record = group_record_get(p2p, group);
    struct p2p_peer *peer = peer_get(p2p, rank);
    if (!record || !peer || !(flow = heap_calloc(1, sizeof *flow)))
        return NULL;
    flow->group = group;
    flow->peer = peer;
    flow->credits = EAGER_MESSAGES + CREDIT_BATCH;
    list_init(&flow->unmatched);
    list_init(&flow->unexpected);
    list_init(&flow->held);
    list_init(&flow->closing_node);
    list_init(&flow->watched_node);
    list_append(&record->flows, &flow->group_node);
    hash_table_insert(&p2p->flows, &flow->node, hash_mix(group, rank));
    return flow;
}

void flow_send(struct p2p *p2p, struct flow *flow, struct message_header header,
               const void *payload)
{
    header.group = flow->group;
    header.credits = flow->credits_owed;
    flow->credits_owed = 0;
    peer_send(p2p, flow->peer, &header, payload);
}

/* ---- Unexpected messages ---- */

static bool awaits_payload(const struct unexpected *message)
{
    return message->header.kind == MESSAGE_RTS && message->header.small;
}

void unexpected_add(struct p2p *p2p, struct flow *flow, const struct message_header *header,
                    const void *payload)
{
    size_t bytes = message_payload_bytes(header);
    struct unexpected *message = engine_alloc_scratch(p2p->engine, sizeof *message + bytes);
    if (!message)
        return;
    message->flow = flow;
    message->header = *header;
    message->payload = header->kind == MESSAGE_EAGER ? message->eager_payload : NULL;
    exec_copy_small(message->eager_payload, payload, bytes);
    list_append(&flow->unexpected, &message->node);
    match_append(&p2p->unexpected, &message->by_source, flow_key(flow, header->tag));
    match_append(&p2p->unexpected, &message->by_any_source,
                 (struct match_key){flow->group, header->tag, VB_ANY_SOURCE});
    if (awaits_payload(message))
        match_append(&p2p->unexpected_by_id, &message->by_id,
                     flow_key(flow, (int64_t)header->send_id));
}

void unexpected_take_payload(struct p2p *p2p, struct unexpected *message, const void *payload)
{
    message->payload = engine_alloc_scratch(p2p->engine, MAX(message->header.bytes, 1));
    if (!message->payload)
        return;
    exec_copy_small(message->payload, payload, message->header.bytes);
    match_remove(&p2p->unexpected_by_id, &message->by_id);
    message->header.kind = MESSAGE_EAGER;
}

void unexpected_remove(struct p2p *p2p, struct unexpected *message)
{
    list_remove(&message->node);
    match_remove(&p2p->unexpected, &message->by_source);
    match_remove(&p2p->unexpected, &message->by_any_source);
    if (awaits_payload(message))
        match_remove(&p2p->unexpected_by_id, &message->by_id);
    if (message->payload != message->eager_payload)
        pool_scratch_free(p2p->engine->pool, message->payload);
    pool_scratch_free(p2p->engine->pool, message);
}

struct unexpected *unexpected_find(struct p2p *p2p, struct match_key key)
{
    return key.source == VB_ANY_SOURCE
               ? match_get(&p2p->unexpected, key, struct unexpected, by_any_source)
               : match_get(&p2p->unexpected, key, struct unexpected, by_source);
}
