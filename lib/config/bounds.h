/* How many ranks a job needs and takes: its replicas times the ranks on each. */
#pragma once

#include "config/resolved.h"

/* Sets min_ranks and max_ranks. Where only one bound is given, the other is world_size if that is
 * known and fits, or else the same. */
vb_status bounds_derive(struct settings *settings);
/* The same for a job that is not elastic, whose world_size must lie between them. */
vb_status bounds_check_size(struct settings *settings);
