/* From the members' member infos to the topology that algorithms see. */
#pragma once

#include "bootstrap/roster.h"
#include "sched/sched.h"

/* Before a generation's groups are laid out: gives the member infos the ring keys of
 * VERBENA_RING_ORDER, if it is set. All ranks share the order, so all their copies of the member
 * infos get the same. */
void layout_follow_ring_order(const struct roster *roster, const char *order);

vb_status layout_create(const struct roster *roster, const int *members, int size,
                        struct layout *layout);
/* Safe on a zeroed layout. */
void layout_free(struct layout *layout);
