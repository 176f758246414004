/* Hands a checked operation to the fast path, or else queues it as Work. */
#pragma once

#include "engine/operation.h"

/* With NULL for the handle it blocks. It takes the engine's lock itself. */
vb_status submit_operation(vb_comm *comm, struct operation *operation, vb_work **handle);
