/* The shared-memory transport. A rank only ever writes its own memory, and maps its peers'
 * read-only, so a rank that was given up for lost cannot damage a survivor. */
#pragma once

#include "transport/transport.h"

vb_status shm_transport_create(struct transport_context *context, struct transport **transport);
