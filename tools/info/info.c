/* verbena info */
#include <arpa/inet.h>
#include <getopt.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "tools/command.h"
#include "tools/info/survey.h"

static const char usage[] =
    "usage: verbena info [--json] [--check]\n\n"
    "Shows this host's RDMA ports, topology and limits, and what stands in RDMA's way.\n\n"
    "  --json   write one JSON object\n"
    "  --check  exit with status 1 if anything stands in RDMA's way\n";

static const char *link_name(const struct verbs_port *port)
{
    return port->ethernet ? "RoCE" : "InfiniBand";
}

static const char *gid_type_name(const struct verbs_port *port)
{
    return !port->ethernet ? "InfiniBand" : port->roce_v2 ? "RoCE v2" : "RoCE v1";
}

static struct short_text gid_text(const struct verbs_port *port)
{
    struct short_text gid;
    inet_ntop(AF_INET6, port->gid, gid.text, sizeof gid.text);
    return gid;
}

static int mtu_bytes(const struct verbs_port *port)
{
    return port->mtu ? 128 << port->mtu : 0;
}

static void print_port(const struct verbs_port *port, bool chosen)
{
    printf("port         %s", verbs_port_name(port).text);
    if (*port->problem) {
        puts(port->excluded ? ", left out by VERBENA_IB_HCA" : ", not usable");
        return;
    }
    printf(", %s, %g Gb/s, MTU %d", link_name(port), port->gbits, mtu_bytes(port));
    if (!port->ethernet)
        printf(", LID %u", port->lid);
    if (port->numa_node >= 0)
        printf(", NUMA node %d", port->numa_node);
    printf("%s\n             GID %d, %s, %s; messages up to %s\n", chosen ? " (chosen)" : "",
           port->gid_index, gid_text(port).text, gid_type_name(port),
           text_bytes(port->max_message).text);
}

static void print_text(const struct host_survey *survey)
{
    const struct topo_summary *machine = &survey->machine;
    printf("version      %s\n", VB_VERSION);
    printf("topology     packages %d, NUMA nodes %d, cores %d, CPUs %d\n", machine->packages,
           machine->numa_nodes, machine->cores, machine->cpus);
    printf("place        CPUs %s", machine->own_cpus);
    if (survey->numa_node >= 0)
        printf(", NUMA node %d", survey->numa_node);
    if (survey->cache_bytes)
        printf(", %s of cache", text_bytes(survey->cache_bytes).text);
    printf("\nkernels      %s\n", survey->kernels);
    printf("huge pages   %s\n", survey->huge_pages);
    printf("memlock      %s%s\n",
           survey->memlock == RLIM_INFINITY ? "unlimited" : text_bytes(survey->memlock).text,
           survey->memlock_waived ? ", waived by CAP_IPC_LOCK" : "");
    printf("descriptors  %ju (hard limit %ju)\n", (uintmax_t)survey->descriptors.rlim_cur,
           (uintmax_t)survey->descriptors.rlim_max);
    for (size_t i = 0; i < survey->port_count; i++)
        print_port(&survey->ports[i], survey_is_chosen(survey, i));

    puts(survey->obstacle_count ? "\nIn RDMA's way:" : "\nNothing stands in RDMA's way.");
    for (size_t i = 0; i < survey->obstacle_count; i++)
        printf("- %s\n", survey->obstacles[i].text);
}

/* Negative stands for none, RLIM_INFINITY included. */
static json_t *number_or_null(json_int_t number)
{
    return number < 0 ? json_null() : json_integer(number);
}

static json_t *describe_port(const struct verbs_port *port, bool chosen)
{
    json_t *gid = port->gid_index < 0
                      ? json_null()
                      : json_pack("{s:i, s:s, s:s}", "index", port->gid_index, "address",
                                  gid_text(port).text, "type", gid_type_name(port));
    // clang-format off
    return json_pack("{s:s, s:o, s:s?, s:f, s:i, s:i, s:o, s:I, s:o, s:b, s:b, s:s?}",
                     "device", port->device,
                     "port", number_or_null(port->number ? port->number : -1),
                     "link", port->number ? link_name(port) : NULL,
                     "gbits", port->gbits,
                     "mtu", mtu_bytes(port),
                     "lid", port->lid,
                     "gid", gid,
                     "max_message_bytes", (json_int_t)port->max_message,
                     "numa_node", number_or_null(port->numa_node),
                     "chosen", chosen,
                     "excluded", port->excluded,
                     "problem", *port->problem ? port->problem : NULL);
    // clang-format on
}

static vb_status print_json(const struct host_survey *survey)
{
    int failed = 0;
    json_t *ports = json_array(), *obstacles = json_array();
    for (size_t i = 0; i < survey->port_count; i++)
        failed |= json_array_append_new(
            ports, describe_port(&survey->ports[i], survey_is_chosen(survey, i)));
    for (size_t i = 0; i < survey->obstacle_count; i++)
        failed |= json_array_append_new(obstacles, json_string(survey->obstacles[i].text));
    // clang-format off
    json_t *root = json_pack(
        "{s:s, s:{s:i, s:i, s:i, s:i}, s:{s:s, s:o, s:I}, s:s, s:s, s:{s:o, s:b, s:I, s:I}, s:o, s:o}",
        "version", VB_VERSION,
        "topology",
            "packages", survey->machine.packages,
            "numa_nodes", survey->machine.numa_nodes,
            "cores", survey->machine.cores,
            "cpus", survey->machine.cpus,
        "place",
            "cpus", survey->machine.own_cpus,
            "numa_node", number_or_null(survey->numa_node),
            "cache_bytes", (json_int_t)survey->cache_bytes,
        "kernels", survey->kernels,
        "huge_pages", survey->huge_pages,
        "limits",
            "memlock_bytes", number_or_null((json_int_t)survey->memlock),
            "memlock_waived", survey->memlock_waived,
            "descriptors", (json_int_t)survey->descriptors.rlim_cur,
            "descriptors_hard", (json_int_t)survey->descriptors.rlim_max,
        "ports", ports,
        "obstacles", obstacles);
    // clang-format on
    char *text = failed ? NULL : json_dumps(root, JSON_INDENT(2));
    json_decref(root);
    if (!text)
        return FAIL(VB_ERR_INVALID, "cannot write JSON: a name is not UTF-8, or memory ran out");
    puts(text);
    free(text);
    return VB_OK;
}

/* As a group of one, since a batch script may have set only part of a rank's place so far. */
static vb_status load_settings(struct settings *settings)
{
    vb_config *config;
    TRY(command_config_alone(&config));
    vb_status status = settings_load(config, settings);
    vb_config_destroy(config);
    return status;
}

static vb_status report(bool as_json, struct host_survey *survey)
{
    struct settings settings;
    TRY(load_settings(&settings));
    TRY(survey_host(&settings, survey));
    if (as_json)
        return print_json(survey);
    print_text(survey);
    return VB_OK;
}

int info_main(int argc, char **argv)
{
    static const struct option flags[] = {
        {"json", no_argument, NULL, 'j'},
        {"check", no_argument, NULL, 'c'},
        {"help", no_argument, NULL, 'h'},
        {0},
    };
    bool as_json = false, check = false;
    for (int code; (code = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
        switch (code) {
        case 'j':
            as_json = true;
            break;
        case 'c':
            check = true;
            break;
        case 'h':
            fputs(usage, stdout);
            return EXIT_SUCCESS;
        default:
            return command_bad_option(code, argv);
        }
    }
    if (optind < argc)
        return command_misuse("info", "%s is not an option", argv[optind]);

    struct host_survey survey = {0};
    vb_status status = report(as_json, &survey);
    if (status != VB_OK)
        command_complain("%s", vb_last_error());
    bool failed = status != VB_OK || (check && survey.obstacle_count);
    survey_release(&survey);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
