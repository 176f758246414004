/* What `verbena info` finds out about this host, as a rank started here would see it. */
#pragma once

#include <sys/resource.h>

#include "tools/info/gpus.h"

struct obstacle {
    char text[512]; /* the cause, and its fix */
};

struct host_survey {
    struct topo_summary machine;
    int numa_node; /* or -1 */
    size_t cache_bytes;
    const char *kernels;
    const char *huge_pages; /* what a pool gets: "hugetlb", "transparent", "none" or "off" */

    struct rlimit descriptors;
    rlim_t memlock;
    bool memlock_waived; /* by CAP_IPC_LOCK; not looked at where the limit is high enough */

    struct verbs_port *ports;
    size_t port_count;
    const struct verbs_port *chosen; /* one of the rails, or NULL */

    struct gpu_list gpus;

    struct obstacle *obstacles;
    size_t obstacle_count;
};

/* Takes a zeroed survey, which needs survey_release after a failure too. */
vb_status survey_host(struct settings *settings, struct host_survey *survey);
/* Whether a rank would use that port. */
bool survey_is_chosen(const struct host_survey *survey, size_t index);
void survey_release(struct host_survey *survey);
