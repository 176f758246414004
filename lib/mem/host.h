/* What memory the host and this process's cgroups can give. */
#pragma once

#include "base/util.h"

/* A figure that cannot be read counts as no bound, SIZE_MAX. */
struct host_memory {
    size_t physical;   /* the host's memory */
    size_t total;      /* the host's memory, or the lowest cgroup limit */
    size_t available;  /* free, or cache that can be dropped; swap does not count */
    bool cgroup_bound; /* a cgroup, not the host, sets `available` */
};

/* `root` is the folder that holds proc/ and sys/: NULL for the running system. */
struct host_memory host_memory_read(const char *root);
