/* As much of an HTTP server as a scrape needs: one request on each connection, for /metrics. */
#pragma once

#include <stdio.h>

#include "base/socket.h"

/* Writes the body of an answer. A failure becomes a status of 500, with the last error. */
typedef vb_status scrape_fn(void *context, FILE *body);

/* Says where it listens, and returns only if it cannot. */
vb_status server_run(const struct address *address, scrape_fn *scrape, void *context);
