/* The variables that tell a rank its job and its place. They are set in the calling process. */
#pragma once

#include "tools/run/spawn.h"

/* A free port at that numeric host. The process holds it for life, yet a rank can listen there. */
vb_status environment_reserve_port(const char *host, int *port);
/* The same for one that other hosts will call, within VERBENA_PORT_RANGE. */
vb_status environment_reserve_open_port(const struct settings *settings, int *port);

/* What all ranks of the node share. It also sets the job's place, if the options give that. */
vb_status environment_export_job(struct job *job);

/* Once that is exported. */
const char *environment_job_name(void);

/* One process's own. */
struct rank_start {
    int local_rank, restarts;
    int page, predecessor;  /* descriptors of liveness pages, or -1 */
    const char *error_file; /* or NULL */
};

/* For the process that starts next. */
vb_status environment_export_rank(const struct job *job, const struct rank_start *start);
