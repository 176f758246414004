/* A non-blocking call gets one of MPI's generalized requests, which is valid wherever a request is.
 *
 * Verbena's own thread moves the data, also while the rank blocks in MPI. But only the program's
 * threads may call MPI. So each wait and test first completes those of our requests that have
 * ended, and then leaves the rest of its work to MPI. */
#pragma once

#include "call.h"

/* Takes over a call whose Work has started, and gives the program its request. If that fails, the
 * call has ended, and the code is for the caller to raise. */
int request_start(struct call *call);
