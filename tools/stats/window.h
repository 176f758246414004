/* Chooses the step at which reading starts, so that all members cover the same ones. */
#pragma once

#include "tools/stats/files.h"

/* That is the first of the last so many steps, unless the number is 0. It is also no earlier than
 * the first that every member still has, where a limit has made some drop their oldest. Members
 * that had gone by then are left out. */
vb_status window_choose(struct folder *folder, size_t last_steps);
