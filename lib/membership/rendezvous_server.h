/* The lobby itself: the built-in store of an elastic job. It holds nothing that its clients do not
 * tell it again, so whoever can bind the endpoint's port may host it, at any time. */
#pragma once

#include "base/listener.h"
#include "config/settings.h"
#include "proto/lobby.pb-c.h"

/* Members call the job's endpoints this often, */
#define LOBBY_CALL_INTERVAL (250 * MILLISECOND)
/* so a lobby that nobody has claimed for this long takes it that there are none. */
#define LOBBY_CLAIM_PATIENCE (1500 * MILLISECOND)

struct lobby_host;

vb_status lobby_host_open(const struct settings *settings, struct loop *loop,
                          const struct address *address, struct lobby_host **host);
/* Sets the pointer to NULL; does nothing if it is. */
void lobby_host_close(struct lobby_host **host);
int lobby_host_port(const struct lobby_host *host);

/* Tells the applicants that the job is over, and takes no more. */
void lobby_host_finish(struct lobby_host *host, const Verbena__Failure *failure);
/* Gives the time to call it again. */
int64_t lobby_host_tick(struct lobby_host *host, int64_t now);
