#include "tools/info/survey.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/heap.h"
#include "bootstrap/addresses.h"
#include "mem/region.h"
#include "reduce/reduce.h"
#include "transport/verbs/verbs.h"

#define SCRATCH_ALLOWANCE (64 * MIB) /* for the library's own regions and queues */
#define MEMLOCK_WITHOUT_POOL_LIMIT GIB

static const char *mapped_huge_pages(void)
{
    const char *kind = "none";
    FILE *totals = fopen("/proc/self/smaps_rollup", "re");
    if (!totals)
        return kind;
    for (char line[256]; fgets(line, sizeof line, totals);) {
        const char *colon = strchr(line, ':');
        if (!colon || !strtol(colon + 1, NULL, 10))
            continue;
        if (strstr(line, "_Hugetlb:"))
            kind = "hugetlb";
        if (strstr(line, "ShmemPmdMapped:"))
            kind = "transparent";
    }
    fclose(totals);
    return kind;
}

/* Makes a region as the pool does: the kernel's settings alone do not tell what one gets. */
static vb_status probe_huge_pages(const struct settings *settings, struct host_survey *survey)
{
    survey->huge_pages = "off";
    if (!settings->huge_pages)
        return VB_OK;
    struct pool_options options = {.huge_pages = true, .numa_node = survey->numa_node};
    struct pool_span region;
    TRY(region_create(&options, HUGE_PAGE, &region));
    survey->huge_pages = mapped_huge_pages();
    region_close(&region);
    return VB_OK;
}

/* Tries it, on address space without pages, since root in a container may hold CAP_IPC_LOCK in name
 * only. */
static bool can_lock(size_t bytes)
{
    void *range = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
    return range != MAP_FAILED && munmap(range, bytes) == 0;
}

#define ADD_OBSTACLE(survey, ...)                                                                  \
    text_append((survey)->obstacles[(survey)->obstacle_count++].text, sizeof(struct obstacle),     \
                __VA_ARGS__)

bool survey_is_chosen(const struct host_survey *survey, size_t index)
{
    return survey->chosen &&
           verbs_is_rail(survey->ports, survey->port_count, survey->chosen, index);
}

/* Each pins the pool anew, and the limit counts every time. The ports are sorted by device. */
static size_t count_chosen_devices(const struct host_survey *survey)
{
    size_t count = 0;
    const char *last = "";
    for (size_t i = 0; i < survey->port_count; i++) {
        if (survey_is_chosen(survey, i) && strcmp(last, survey->ports[i].device) != 0) {
            last = survey->ports[i].device;
            count++;
        }
    }
    return count;
}

static void check_limits(const struct settings *settings, struct host_survey *survey)
{
    struct rlimit memlock;
    getrlimit(RLIMIT_NOFILE, &survey->descriptors);
    getrlimit(RLIMIT_MEMLOCK, &memlock);
    survey->memlock = memlock.rlim_cur;
    size_t need = settings->pool_limit ? (size_t)settings->pool_limit + SCRATCH_ALLOWANCE
                                       : MEMLOCK_WITHOUT_POOL_LIMIT;
    need *= MAX(count_chosen_devices(survey), 1);
    if (survey->memlock >= need)
        return;
    survey->memlock_waived = can_lock(survey->memlock + MIB);
    if (!survey->memlock_waived)
        ADD_OBSTACLE(
            survey,
            "the memlock limit is %s, and a rank should be able to pin at least %s; run "
            "`ulimit -l unlimited`, after raising memlock in /etc/security/limits.conf, "
            "with systemd's LimitMEMLOCK=infinity or with `docker run --ulimit memlock=-1`",
            text_bytes(survey->memlock).text, text_bytes(need).text);
}

static void check_ports(const struct settings *settings, struct host_survey *survey)
{
    size_t allowed = 0;
    for (size_t i = 0; i < survey->port_count; i++) {
        const struct verbs_port *port = &survey->ports[i];
        allowed += !port->excluded;
        if (*port->problem && !port->excluded)
            ADD_OBSTACLE(survey, "%s: %s%s", verbs_port_name(port).text, port->problem,
                         survey->chosen ? " (or leave it out with VERBENA_IB_HCA)" : "");
    }
    if (!survey->port_count)
        ADD_OBSTACLE(survey, "this host has no RDMA device; load the NIC's driver (as with "
                             "`modprobe mlx5_ib`), or make a software one with `rdma link add rxe0 "
                             "type rxe netdev INTERFACE`");
    else if (!allowed)
        ADD_OBSTACLE(survey, "VERBENA_IB_HCA=%.256s leaves out every port; correct or unset it",
                     settings->ib_hca);
}

static vb_status survey_with_topo(const struct settings *settings, struct topo *topo,
                                  struct host_survey *survey)
{
    survey->machine = topo_summarize(topo);
    survey->numa_node = topo_numa_node(topo);
    survey->cache_bytes = topo_cache_bytes(topo);
    TRY(verbs_list_ports(settings, topo, &survey->ports, &survey->port_count));
    survey->chosen = verbs_best_port(survey->ports, survey->port_count, settings->rank);

    const struct reduce_kernels *kernels;
    TRY(reduce_choose(settings->kernels, &kernels));
    survey->kernels = reduce_name(kernels);
    TRY(probe_huge_pages(settings, survey));

    /* One for each port or for their absence, one for the limits and one for the interfaces. */
    survey->obstacles = heap_calloc(MAX(survey->port_count, 1) + 2, sizeof *survey->obstacles);
    if (!survey->obstacles)
        return VB_ERR_NOMEM;
    check_ports(settings, survey);
    check_limits(settings, survey);
    if (addresses_check_interfaces(settings) != VB_OK)
        ADD_OBSTACLE(survey, "%s", vb_last_error());
    return survey_gpus(&(struct gpu_surroundings){settings, topo, kernels}, &survey->gpus);
}

vb_status survey_host(struct settings *settings, struct host_survey *survey)
{
    struct topo *topo;
    TRY(topo_load(settings->topology_file, &topo));
    vb_status status =
        verbs_check_borrowed(settings, topo) ?: survey_with_topo(settings, topo, survey);
    topo_destroy(topo);
    return status;
}

void survey_release(struct host_survey *survey)
{
    free(survey->ports);
    free(survey->gpus.gpus);
    free(survey->obstacles);
}
