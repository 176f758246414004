/* The variables that tell a rank its job and its place. They are set in the calling process. */
#pragma once

#include "tools/run/spawn.h"

/* A free port on loopback. The process holds it for life, yet a rank can listen there. */
vb_status environment_reserve_port(int *port);

/* What all ranks of the node share. */
vb_status environment_export_job(const struct job *job);
/* For the process that starts next. The last two are descriptors of liveness pages, or -1. */
vb_status environment_export_rank(const struct job *job, int local_rank, int restarts, int page,
                                  int predecessor);
