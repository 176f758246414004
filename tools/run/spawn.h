/* Gives a rank its cores and standard input, and starts it. */
#pragma once

#include <signal.h>

#include "tools/run/launch.h"

struct job {
    int ranks;
    char *const *argv;
    struct launch_options options;
    pid_t launcher;
    sigset_t signal_mask; /* the one that the launcher started with, which the ranks get */
    struct topo *cores;   /* NULL where the ranks stay unbound */
};

/* Once, before the first rank. The caller then holds the job's port for as long as it lives, and
 * must destroy the cores. */
vb_status spawn_prepare(struct job *job);
/* Starts a local rank, in the environment that was last exported. It leads a process group, and
 * dies with the caller. Returns 0, or an exit status with the last error set. */
int spawn_rank(const struct job *job, int rank, pid_t *pid);
