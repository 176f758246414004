/* The measurements behind a tuning file. Every rank makes the same calls. */
#pragma once

#include <stdio.h>

#include "sched/tuning.h"

struct measure_options {
    size_t max_bytes; /* of the larger buffer */
    double seconds;   /* for all of it */
    bool deterministic;
    FILE *table; /* for the times, as they come; NULL on all ranks but one */
};

/* Fills in the links, and one group of the comm's shape. */
vb_status tuning_measure(vb_comm *comm, const struct measure_options *options,
                         struct tuning *tuning);
