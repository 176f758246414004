/* A rank's place in its job: from RANK, WORLD_SIZE and MASTER_*, or from what its launcher sets. */
#pragma once

#include "config/cluster.h"
#include "config/resolved.h"

/* Completes rank, world_size and endpoints. A store at a port derived from the launcher's job also
 * gets that job's id by default, so that two jobs that draw the same port cannot mix. The cluster
 * may be NULL. */
vb_status placement_find(struct settings *settings, const struct cluster *cluster);
