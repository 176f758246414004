/* What the tests of changing members share. A process's number is the rank that the harness gave
 * it, which stays when the library renumbers. */
#pragma once

#include <signal.h>
#include <stdatomic.h>

#include "tests/support/job.h"

#define BIT(process) (1U << (process))

/* Checks by small and large collectives that the group is these processes, in ascending order. */
void team_check(vb_comm *comm, int process, unsigned processes);
/* Runs collectives until one fails, and gives its error. */
vb_status team_run_until_failure(vb_comm *comm);
/* Calls vb_admit until that many have joined. */
void team_admit(vb_comm *comm, int joiners);
vb_comm *team_join(void);

/* Stages count up, for the whole job. */
void stage_reach(int stage);
void stage_await(int stage);
