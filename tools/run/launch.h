/* Starts and watches the ranks of a job on this node. */
#pragma once

#include "config/settings.h"

struct launch_options {
    bool unbound;     /* do not bind the ranks to cores */
    int64_t grace_ms; /* from a failure to SIGTERM, and from there to SIGKILL */
    /* What run_settle made of the job; NULL for a fixed group on this node. */
    const struct settings *settings;
};

#define LAUNCH_OPTIONS_DEFAULT ((struct launch_options){.grace_ms = 3000})

/* Runs argv, which ends in NULL and is looked up in PATH, as each rank. Returns when no process of
 * the job is left, with the exit status: 0, or that of the first failure that no restart recovered
 * from, as a shell gives it. NULL options mean the defaults. The caller must have no other thread.
 */
int launch_ranks(int ranks, char *const argv[], const struct launch_options *options);
