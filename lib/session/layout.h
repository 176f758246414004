/* From the member infos to the topology that algorithms see. */
#pragma once

#include "bootstrap/roster.h"
#include "sched/sched.h"

/* Before a generation's groups are laid out: if VERBENA_RING_ORDER is set, gives each member info
 * the ring key that follows from it. All ranks share the order, so all get the same keys. */
void layout_follow_ring_order(const struct roster *roster, const char *order);

vb_status layout_create(const struct roster *roster, const int *members, int size,
                        struct layout *layout);
/* Safe on a zeroed layout. */
void layout_free(struct layout *layout);
