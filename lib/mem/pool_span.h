/* A span of memory that the pool knows of, and how a transport registers it. */
#pragma once

#include "base/util.h"
#include "verbena.h"

/* How a transport pins memory. It is called for each region and registered range, from whichever
 * thread made it, so from several at once, and must not call the pool. */
struct pool_registrar {
    vb_status (*attach)(void *context, void *base, size_t bytes, void **registration);
    void (*detach)(void *context, void *registration);
    void *context;
};

/* A region, or a registered range. */
struct pool_span {
    char *base;
    size_t bytes;
    int fd;             /* a region's memfd, mapped from offset 0; -1 for a registered range */
    uint32_t id;        /* a region's, from 1, never reused */
    void *registration; /* NULL without a registrar */
};
