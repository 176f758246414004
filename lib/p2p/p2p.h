/* Sends and receives with tags, for all groups of one generation. Start here to read this folder.
 *
 * Each peer has two channels, whatever the number of groups. One carries messages, which are always
 * read, whatever their groups and tags. The other carries rendezvous data.
 *
 *     eager        sender --EAGER, with the payload--> receiver
 *
 *     rendezvous   sender --RTS--> receiver, which waits until a receive matches
 *                  sender <--CTS-- receiver
 *                  sender ==data=> receiver, straight between the two buffers
 *
 * A small send, of up to VERBENA_EAGER_BYTES, is eager. It spends a credit, which bounds the
 * unexpected messages that the receiver must hold. With no credit left it sends an RTS, so that it
 * can still be matched, and its payload follows as a message on the CTS or on the next credit.
 *
 * All functions need the engine's lock. */
#pragma once

#include "engine/work.h"

struct p2p;

vb_status p2p_create(struct engine *engine, struct p2p **p2p);
/* With the transports halted. Sets the pointer to NULL; does nothing if it is. */
void p2p_destroy(struct p2p **p2p);

/* How much of a large buffer will go by rendezvous. A receive may be far longer than its message,
 * so it is expected to get what the last one of its capacity got. */
size_t p2p_likely_rendezvous_bytes(const struct p2p *p2p, const struct operation *operation);

/* Does all that can fail, so that p2p_submit cannot. The lock is kept between the two. */
vb_status p2p_prepare(struct p2p *p2p, const struct group *group,
                      const struct operation *operation);
/* For Work that has begun. It may end at once. */
void p2p_submit(struct p2p *p2p, vb_work *work);
/* As vb_cancel, for any Work that has not ended. True if this call has ended it. */
bool p2p_cancel(vb_work *work, const char *reason);

/* The application has finalized the group, which has no Work left. */
void p2p_close_group(struct p2p *p2p, const struct group *group);
/* It will make no more calls on any group. */
void p2p_close_all(struct p2p *p2p);
/* What a rank of the job sent with the engine's `relay` hook. */
void p2p_take_relayed(struct p2p *p2p, int rank, const void *data, size_t bytes);
