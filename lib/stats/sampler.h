/* Samples the library's counters and the RDMA ports', to give their changes over a step. */
#pragma once

#include <glob.h>

#include "base/util.h"
#include "verbena.h"

struct counter_sampler {
    vb_counters library;
    glob_t files; /* the ports' counters, by name; which there are depends on the driver */
    uint64_t *readings;
};

/* The ports' folders in sysfs come as one pattern, such as "/sys/{a,b}", which may be empty.
 * sampler_close is safe on a zeroed struct. */
vb_status sampler_open(struct counter_sampler *sampler, const char *port_folders);
void sampler_close(struct counter_sampler *sampler);

/* Writes the changes since the last reading as "name=value, name=value". Of the ports' counters,
 * it lists those that have risen, added up by name, while they fit. */
void sampler_read(struct counter_sampler *sampler, const vb_counters *library, char *text,
                  size_t capacity);
