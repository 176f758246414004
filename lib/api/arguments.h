/* Checks of an operation's arguments. They need no lock. */
#pragma once

#include "engine/operation.h"

/* Reads the options, checks the peer and the buffers, and finds out whether it is in place. */
vb_status operation_check(const vb_comm *comm, struct operation *operation, const vb_opts *opts);
