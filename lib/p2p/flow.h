/* The records of groups, their flows, and the flows' unexpected messages. */
#pragma once

#include "p2p/state.h"

struct group_record *group_record_find(struct p2p *p2p, uint64_t group);
/* The same, but it adds a missing one. NULL if memory has run out. */
struct group_record *group_record_get(struct p2p *p2p, uint64_t group);
/* Frees the flows, which have no requests, and drops their messages. */
void group_record_close(struct p2p *p2p, struct group_record *record);
bool group_is_closed(struct p2p *p2p, uint64_t group);
void group_record_free_all(struct p2p *p2p);

/* The rank is one of the job. */
struct flow *flow_find(struct p2p *p2p, uint64_t group, int rank);
/* The same, but it adds a missing one, to a group that is not closed. NULL if memory has run out.
 */
struct flow *flow_get(struct p2p *p2p, uint64_t group, int rank);
/* Adds the group and the credits that are owed to the header. */
void flow_send(struct p2p *p2p, struct flow *flow, struct message_header header,
               const void *payload);

static inline struct match_key flow_key(const struct flow *flow, int64_t tag)
{
    return (struct match_key){flow->group, tag, flow->peer->rank};
}

/* If scratch runs out, these two end the generation. */
void unexpected_add(struct p2p *p2p, struct flow *flow, const struct message_header *header,
                    const void *payload);
/* Makes the RTS of a small send an eager message, in the same place in the order. */
void unexpected_take_payload(struct p2p *p2p, struct unexpected *message, const void *payload);
void unexpected_remove(struct p2p *p2p, struct unexpected *message);
/* The oldest that matches, or NULL. */
struct unexpected *unexpected_find(struct p2p *p2p, struct match_key key);
