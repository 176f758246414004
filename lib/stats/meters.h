/* How far the library's counters and the RDMA ports' move in a step. */
#pragma once

#include <glob.h>

#include "base/util.h"
#include "verbena.h"

struct meters {
    vb_counters library;
    glob_t files; /* the ports' counters, by name; which there are depends on the driver */
    uint64_t *readings;
};

/* The ports' folders in sysfs come as one pattern, such as "/sys/{a,b}", which may be empty.
 * meters_close is safe on a zeroed struct. */
vb_status meters_open(struct meters *meters, const char *port_folders);
void meters_close(struct meters *meters);

/* Writes the changes since the last reading as "name=value, name=value". Of the ports' counters,
 * it lists those that have risen, added up by name, while they fit. */
void meters_read(struct meters *meters, const vb_counters *library, char *text, size_t capacity);
