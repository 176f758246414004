/* The process between the launcher and the ranks; launch.c shows its place. */
#pragma once

#include "tools/run/spawn.h"

#define KEEPER_NAME "vb-keeper"

/* What the launcher blocks before it forks the keeper: SIGCHLD, and those that it passes on. */
sigset_t keeper_signals(void);
/* Returns the job's exit status, once no process of it is left. */
int keeper_main(struct job *job);
