/* Tries what the settings have borrowed from NCCL on this host's ports. */
#pragma once

#include "config/settings.h"
#include "topo/topo.h"

/* Unsets, with a warning, a borrowed filter, GID or partition key that would leave the rank with no
 * usable port. */
vb_status verbs_check_borrowed(struct settings *settings, const struct topo *topo);
