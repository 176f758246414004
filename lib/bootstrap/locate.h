/* Where a rank of an elastic job is, as seen from the job's endpoints. No server need be up. */
#pragma once

#include "bootstrap/addresses.h"

/* Waits until some endpoint's name resolves. */
vb_status locate_rank(const struct settings *settings, struct rendezvous_addresses *addresses);
