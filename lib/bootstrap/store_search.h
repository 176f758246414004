/* Finding a store among the job's endpoints. It may not be up yet. Here VB_PENDING means to try
 * again, and the last error says why. */
#pragma once

#include "bootstrap/store.h"

/* Sets up a session with the store at that address, if there is one, by the end of its turn. */
typedef vb_status store_call_fn(struct store *store, const struct address *address,
                                int64_t turn_end);

/* Calls each address in turn, again and again, until one does not give VB_PENDING. */
vb_status store_search(const struct settings *settings, int64_t deadline, store_call_fn *call,
                       struct store *store);
/* Waits for a socket that socket_connect made. */
vb_status store_await_connect(int fd, const struct address *address, int64_t deadline);
/* For messages: "rank 0", or "torchrun's agent". */
struct short_text store_host(const struct settings *settings);
