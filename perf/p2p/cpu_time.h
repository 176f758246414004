/* How busy the whole host is, for --cpu_util. */
#pragma once

#include "base/util.h"
#include "verbena.h"

struct cpu_time {
    uint64_t idle, all; /* ticks, over all CPUs */
};

vb_status cpu_time_read(struct cpu_time *time);
/* In percent; 0 if not even a tick has passed. */
double cpu_time_busy(struct cpu_time before, struct cpu_time after);
