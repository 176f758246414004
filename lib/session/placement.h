/* Where on its host a rank runs. */
#pragma once

#include "session/routes.h"

/* VERBENA_NUMA_AFFINITY, before the pool and the threads are made. The NIC's node is -1 if there is
 * none. */
void placement_bind(const struct settings *settings, struct topo *topo, int nic_node);
/* VERBENA_LOG_PLACEMENT, for each generation. */
void placement_log(const struct routes *routes, int numa_node);
