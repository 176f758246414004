#include "transport/verbs/ports.h"

#include <errno.h>
#include <glob.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/log.h"
#include "base/text.h"
#include "config/name_filter.h"
#include "transport/verbs/gid.h"

struct survey {
    const struct settings *settings;
    const struct topo *topo;
    struct verbs_port *ports;
    size_t count;
};

/* The last error is the port's problem, if `health` is one. */
static vb_status add_port(struct survey *survey, const char *device, struct verbs_port port,
                          vb_status health)
{
    text_copy(port.device, sizeof port.device, device);
    port.distance = topo_nic_distance(survey->topo, device);
    port.numa_node = topo_nic_numa_node(survey->topo, device);
    if (health != VB_OK)
        text_copy(port.problem, sizeof port.problem, vb_last_error());
    port.excluded = !name_filter_allows(survey->settings->ib_hca, device, MAX(port.number, 1));
    if (port.excluded)
        text_copy(port.problem, sizeof port.problem, "VERBENA_IB_HCA leaves it out");

    struct verbs_port *ports = heap_resize(survey->ports, survey->count + 1, sizeof *ports);
    if (!ports)
        return VB_ERR_NOMEM;
    ports[survey->count++] = port;
    survey->ports = ports;
    return VB_OK;
}

static vb_status add_unusable_device(struct survey *survey, const char *device, vb_status health)
{
    return add_port(survey, device, (struct verbs_port){.gid_index = -1}, health);
}

/* Width and speed each have one bit set. */
static double link_gbits(const struct ibv_port_attr *attributes)
{
    static const int lanes[9] = {0, 1, 4, 8, 12, 2};
    static const double lane_gbits[9] = {0, 2.5, 5, 10, 10, 14, 25, 50, 100};
    return lanes[ffs(attributes->active_width)] * lane_gbits[ffs(attributes->active_speed)];
}

static vb_status check_state(const struct verbs_port *port, enum ibv_port_state state)
{
    if (state == IBV_PORT_ACTIVE)
        return port->lid || port->needs_grh
                   ? VB_OK
                   : FAIL(VB_ERR_SYSTEM, "it has no LID; check the subnet manager");
    if (port->ethernet)
        return FAIL(VB_ERR_SYSTEM, "it is down; check the cable, and bring its network interface "
                                   "up with `ip link set INTERFACE up`");
    if (state == IBV_PORT_INIT || state == IBV_PORT_ARMED)
        return FAIL(VB_ERR_SYSTEM, "it has a link but is not active; start a subnet manager, such "
                                   "as opensm, on the fabric");
    return FAIL(VB_ERR_SYSTEM, "it is down; check the cable and the switch port");
}

vb_status verbs_inspect_port(struct ibv_context *context, int gid_index, struct verbs_port *port)
{
    /* The exported function, which fills all fields up to `flags`. The macro of the same name
     * calls straight into the provider, where nothing can be interposed. */
    struct ibv_port_attr attributes = {0};
    errno = (ibv_query_port)(context, port->number, (struct _compat_ibv_port_attr *)&attributes);
    if (errno)
        return FAIL(VB_ERR_SYSTEM, "ibv_query_port failed: %m; see the kernel's log");
    port->ethernet = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
    port->needs_grh = port->ethernet || attributes.flags & IBV_QPF_GRH_REQUIRED;
    port->lid = attributes.lid;
    port->mtu = attributes.active_mtu;
    port->max_message = attributes.max_msg_sz;
    port->gbits = link_gbits(&attributes);
    TRY(check_state(port, attributes.state));

    struct ibv_gid_entry entry;
    TRY(gid_choose(context, port->number, &attributes, gid_index, &entry));
    port->gid_index = (int)entry.gid_index;
    memcpy(port->gid, entry.gid.raw, sizeof port->gid);
    port->gid_grade = gid_grade(&entry, port->ethernet);
    port->subnet_bits = gid_subnet_bits(&entry.gid, port->ethernet);
    port->roce_v2 = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    return VB_OK;
}

static vb_status check_transport(enum ibv_transport_type type)
{
    if (type == IBV_TRANSPORT_IB)
        return VB_OK;
    const char *kind = "an EFA or other vendor-specific";
    if (type == IBV_TRANSPORT_IWARP)
        kind = "an iWARP";
    if (type == IBV_TRANSPORT_USNIC || type == IBV_TRANSPORT_USNIC_UDP)
        kind = "a usNIC";
    return FAIL(VB_ERR_SYSTEM, "it is %s device, and Verbena needs InfiniBand or RoCE; %s", kind,
                type == IBV_TRANSPORT_IWARP ? "switch it to RoCE if it can, or use TCP"
                                            : "use TCP");
}

static vb_status open_device(struct ibv_device *device, struct ibv_context **result, int *ports)
{
    TRY(check_transport(device->transport_type));
    struct ibv_context *context = ibv_open_device(device);
    if (!context)
        return FAIL(VB_ERR_SYSTEM,
                    "cannot open it: %m; this user or container needs to read and write "
                    "/dev/infiniband/%s",
                    device->dev_name);
    struct ibv_device_attr attributes;
    errno = ibv_query_device(context, &attributes);
    if (errno) {
        error_set("ibv_query_device failed: %m; see the kernel's log");
        ibv_close_device(context);
        return VB_ERR_SYSTEM;
    }
    *result = context;
    *ports = attributes.phys_port_cnt;
    return VB_OK;
}

static vb_status add_device(struct survey *survey, struct ibv_device *device)
{
    const char *name = ibv_get_device_name(device);
    struct ibv_context *context;
    int ports;
    vb_status status = open_device(device, &context, &ports);
    if (status != VB_OK)
        return add_unusable_device(survey, name, status);
    for (int number = 1; number <= ports && status == VB_OK; number++) {
        struct verbs_port port = {.number = number, .gid_index = -1};
        vb_status health = verbs_inspect_port(context, (int)survey->settings->ib_gid_index, &port);
        status = add_port(survey, name, port, health);
    }
    ibv_close_device(context);
    return status;
}

static vb_status add_listed_devices(struct survey *survey)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    if (!devices) /* any other error means that the kernel offers no verbs */
        return errno == ENOMEM ? FAIL(VB_ERR_NOMEM, "cannot list the RDMA devices: %m") : VB_OK;
    vb_status status = VB_OK;
    for (struct ibv_device **device = devices; *device && status == VB_OK; device++)
        status = add_device(survey, *device);
    ibv_free_device_list(devices);
    return status;
}

static vb_status explain_unlisted(void)
{
    if (access("/sys/class/infiniband_verbs", F_OK))
        return FAIL(VB_ERR_SYSTEM, "the kernel offers no verbs for it; run `modprobe ib_uverbs`");
    if (access("/dev/infiniband", F_OK))
        return FAIL(VB_ERR_SYSTEM, "/dev/infiniband is missing; give it to the container, as with "
                                   "`docker run --device /dev/infiniband`");
    return FAIL(VB_ERR_SYSTEM, "libibverbs has no provider for it, or its file in /dev/infiniband "
                               "is missing; install ibverbs-providers or the vendor's");
}

/* libibverbs silently leaves out a device that the kernel has and it cannot drive. */
static vb_status add_unlisted_devices(struct survey *survey)
{
    glob_t paths = {0};
    glob("/sys/class/infiniband/*", 0, NULL, &paths);
    vb_status status = VB_OK;
    for (size_t i = 0; i < paths.gl_pathc && status == VB_OK; i++) {
        const char *name = strrchr(paths.gl_pathv[i], '/') + 1;
        bool listed = false;
        for (size_t j = 0; j < survey->count; j++)
            listed |= !strcmp(survey->ports[j].device, name);
        if (!listed)
            status = add_unusable_device(survey, name, explain_unlisted());
    }
    globfree(&paths);
    return status;
}

static int compare_names(const void *left, const void *right)
{
    const struct verbs_port *a = left, *b = right;
    int order = strverscmp(a->device, b->device);
    return order ? order : a->number - b->number;
}

vb_status verbs_list_ports(const struct settings *settings, const struct topo *topo,
                           struct verbs_port **ports, size_t *count)
{
    struct survey survey = {.settings = settings, .topo = topo};
    vb_status status = add_listed_devices(&survey);
    if (status == VB_OK)
        status = add_unlisted_devices(&survey);
    if (status != VB_OK) {
        free(survey.ports);
        return status;
    }
    /* In one order on every host, so that ranks in the same position take the same rail. */
    if (survey.count)
        qsort(survey.ports, survey.count, sizeof *survey.ports, compare_names);
    for (size_t i = 0; i < survey.count; i++)
        survey.ports[i].position = (int)i;
    *ports = survey.ports;
    *count = survey.count;
    return VB_OK;
}

struct short_text verbs_port_name(const struct verbs_port *port)
{
    struct short_text name = {""};
    text_append(name.text, sizeof name.text, "%s", port->device);
    if (port->number)
        text_append(name.text, sizeof name.text, ":%d", port->number);
    return name;
}

const char *verbs_fabric(const struct verbs_port *port)
{
    static const uint8_t ipv4_prefix[12] = {[10] = 0xff, [11] = 0xff};
    if (!port->ethernet)
        return "InfiniBand";
    if (!port->roce_v2)
        return "RoCE v1";
    return memcmp(port->gid, ipv4_prefix, sizeof ipv4_prefix) == 0 ? "RoCE v2 over IPv4"
                                                                   : "RoCE v2 over IPv6";
}

/* ---- Choosing. First the kind of fabric, on which a host's ranks agree wherever they run. ---- */

static bool is_usable_on(const struct verbs_port *port, int gid_grade)
{
    return !*port->problem && port->gid_grade == gid_grade;
}

static double fabric_gbits(const struct verbs_port *ports, size_t count, int gid_grade)
{
    double gbits = 0;
    for (size_t i = 0; i < count; i++)
        gbits += is_usable_on(&ports[i], gid_grade) ? ports[i].gbits : 0;
    return gbits;
}

/* A port that has only a link-local address may never have been meant for RDMA. */
static bool is_better_fabric(const struct verbs_port *ports, size_t count, int grade, int other)
{
    double gbits = fabric_gbits(ports, count, grade),
           other_gbits = fabric_gbits(ports, count, other);
    if (gid_grade_is_configured(MIN(grade, other)) && gbits != other_gbits)
        return gbits > other_gbits;
    return grade > other;
}

static const struct verbs_port *nearest_on_best_fabric(const struct verbs_port *ports, size_t count)
{
    const struct verbs_port *best = NULL;
    for (const struct verbs_port *port = ports; port < ports + count; port++) {
        if (*port->problem)
            continue;
        if (!best || (port->gid_grade == best->gid_grade
                          ? port->distance < best->distance
                          : is_better_fabric(ports, count, port->gid_grade, best->gid_grade)))
            best = port;
    }
    return best;
}

/* A farther port's data shares a path with other ranks', and that port is likely to be theirs. */
static double gbits_delivered(const struct verbs_port *port, const struct verbs_port *nearest)
{
    return port->distance == nearest->distance ? port->gbits : port->gbits / 2;
}

static bool is_better(const struct verbs_port *port, const struct verbs_port *other,
                      const struct verbs_port *nearest)
{
    double gbits = gbits_delivered(port, nearest), other_gbits = gbits_delivered(other, nearest);
    return gbits == other_gbits ? port->distance < other->distance : gbits > other_gbits;
}

const struct verbs_port *verbs_best_port(const struct verbs_port *ports, size_t count, int64_t rank)
{
    const struct verbs_port *nearest = nearest_on_best_fabric(ports, count);
    if (!nearest)
        return NULL;
    const struct verbs_port *equals[RAILS_MAX] = {nearest};
    int64_t found = 1;
    for (const struct verbs_port *port = ports; port < ports + count; port++) {
        if (port == nearest || !is_usable_on(port, nearest->gid_grade))
            continue;
        if (is_better(port, equals[0], nearest))
            found = 0;
        if (!found || (found < RAILS_MAX && !is_better(equals[0], port, nearest)))
            equals[found++] = port;
    }
    return equals[MAX(rank, 0) % found];
}

/* A link that has lost half its lanes still helps. A much slower port is there for something else.
 */
static bool can_assist(const struct verbs_port *port, const struct verbs_port *best)
{
    return !*port->problem && port->distance == best->distance &&
           port->gid_grade == best->gid_grade && 2 * port->gbits >= best->gbits;
}

bool verbs_is_rail(const struct verbs_port *ports, size_t count, const struct verbs_port *own,
                   size_t index)
{
    const struct verbs_port *port = &ports[index];
    size_t ahead = 0;
    for (const struct verbs_port *other = ports; other < ports + count; other++)
        ahead += can_assist(other, own) &&
                 (other->gbits == port->gbits ? other < port : other->gbits > port->gbits);
    return ahead < RAILS_MAX && can_assist(port, own);
}

static bool explain_unused(const struct verbs_port *port, const struct verbs_port *own, char *text,
                           size_t capacity)
{
    /* A port that is down reports some default rate, which is seldom twice that of a live one. */
    if (port->excluded || port->gbits < 2 * own->gbits)
        return false;
    text_copy(text, capacity, verbs_port_name(port).text);
    text_append(text, capacity, " (%g Gb/s) is left unused, and %s has %g Gb/s: ", port->gbits,
                verbs_port_name(own).text, own->gbits);
    if (*port->problem)
        text_append(text, capacity, "%s", port->problem);
    else if (port->gid_grade == own->gid_grade)
        text_append(text, capacity, "it is farther from this rank; VERBENA_IB_HCA can choose it");
    else if (gid_grade_is_configured(port->gid_grade))
        text_append(text, capacity,
                    "the ports on %s have more in all; VERBENA_IB_HCA can choose it",
                    verbs_fabric(own));
    else
        text_append(text, capacity,
                    "it has no routable RoCE v2 address; give it one, or choose it with "
                    "VERBENA_IB_HCA");
    return true;
}

static void warn_of_unused(const struct verbs_port *ports, size_t count,
                           const struct verbs_port *own)
{
    char text[ERROR_TEXT_MAX];
    for (size_t i = 0; i < count; i++)
        if (explain_unused(&ports[i], own, text, sizeof text)) {
            log_warn("%s", text);
            return;
        }
}

static vb_status explain_no_port(const struct verbs_port *ports, size_t count)
{
    if (!count)
        return FAIL(VB_ERR_SYSTEM, "this host has no RDMA device");
    char problems[ERROR_TEXT_MAX] = "";
    for (size_t i = 0; i < count; i++)
        text_append(problems, sizeof problems, "%s%s (%s)", i ? ", " : "",
                    verbs_port_name(&ports[i]).text, ports[i].problem);
    return FAIL(VB_ERR_SYSTEM, "no RDMA port is usable: %s", problems);
}

vb_status verbs_choose_rails(const struct settings *settings, const struct topo *topo,
                             struct verbs_rails *rails, bool *has_device)
{
    *has_device = false;
    struct verbs_port *ports;
    size_t count;
    TRY(verbs_list_ports(settings, topo, &ports, &count));
    for (size_t i = 0; i < count; i++)
        *has_device |= !ports[i].excluded;
    const struct verbs_port *best = verbs_best_port(ports, count, settings->rank);
    if (best) {
        *rails = (struct verbs_rails){.own = *best};
        warn_of_unused(ports, count, best);
    }
    for (size_t i = 0; best && i < count; i++)
        if (verbs_is_rail(ports, count, best, i))
            rails->ports[rails->count++] = ports[i];
    vb_status status = best ? VB_OK : explain_no_port(ports, count);
    free(ports);
    return status;
}
