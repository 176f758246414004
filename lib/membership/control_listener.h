/* A member's door: the port at which others join its hub, call for a vote, or ask what it is doing.
 * Any member may become rank 0, so each has one, for as long as it lives. */
#pragma once

#include "base/listener.h"

struct membership;

struct door {
    struct listener listener;
    struct list early_ranks; /* they have heard of a generation before its rank 0 has opened it */
    size_t early_count;
    struct list askers; /* for a report */
};

void door_init(struct door *door);
vb_status door_open(struct membership *membership, const struct address *address, uint32_t *port);
void door_close(struct door *door);

/* Once a generation has been opened. */
void door_seat_early_ranks(struct membership *membership);
