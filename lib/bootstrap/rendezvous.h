/* How ranks first meet: through the built-in store, torchrun's, or the application's store or
 * allgather. All waits end at the join deadline. A group of one opens no socket. */
#pragma once

#include "bootstrap/addresses.h"
#include "bootstrap/blob.h"

#define MEMBER_INFO_BYTES_MAX (16 * KIB)

struct rendezvous;

/* One rank starts the built-in store; the others wait for it. The settings must outlive this. */
vb_status rendezvous_open(const struct settings *settings, struct rendezvous **rendezvous);
const struct rendezvous_addresses *rendezvous_addresses(const struct rendezvous *rendezvous);

/* Once: gives this rank's member info of up to 16 KiB, and gets world_size member infos, valid
 * until rendezvous_close. The deadline's error names the ranks that never came. */
vb_status rendezvous_exchange(struct rendezvous *rendezvous, struct blob info,
                              const struct blob **infos);

/* On the store's rank this first lets the store finish its answers, for a bounded time, and the
 * port is free when it returns. NULL does nothing. */
void rendezvous_close(struct rendezvous *rendezvous);
