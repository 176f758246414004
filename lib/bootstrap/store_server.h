/* The built-in store's server: a thread of one rank. proto/store.proto has the protocol. */
#pragma once

#include "bootstrap/store.h"

/* The most of a value that one reply carries. */
#define STORE_SLICE_BYTES (64 * KIB)

struct store_server;

/* The settings must outlive it. */
vb_status store_server_start(const struct settings *settings, struct store_server **server);
/* First lets the ranks fetch their answers, for a bounded time. NULL does nothing. */
void store_server_stop(struct store_server *server);
