/* Where a rank is, as seen from the job's endpoints. No server need be up. */
#pragma once

#include "bootstrap/addresses.h"

/* While no endpoint's name resolves, it either waits or gives provisional addresses. */
vb_status locate_rank(const struct settings *settings, bool waits,
                      struct rendezvous_addresses *addresses);
