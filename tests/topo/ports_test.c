/* The choice of port and GID, on machine.h's machine. The functions below take the place of
 * libibverbs' own, to present NICs that Soft-RoCE cannot imitate. */
#include <arpa/inet.h>
#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <errno.h>
#include <infiniband/verbs.h>

#include "base/names.h"
#include "tests/topo/machine.h"
#include "transport/verbs/ports.h"
#include "transport/verbs/verbs.h"

#define GIDS 8

static struct nic {
    struct ibv_device device;
    struct ibv_context context;
    int open_error, opens, port_count;
    struct ibv_port_attr ports[2];
    struct ibv_gid_entry gids[GIDS];
} nics[4];
static struct ibv_device *device_list[COUNT_OF(nics) + 1];
static size_t nic_count;
static struct settings settings = {.ib_gid_index = -1};

struct ibv_device **(ibv_get_device_list)(int *count)
{
    errno = ENOSYS;
    return nic_count ? device_list : NULL;
}

void ibv_free_device_list(struct ibv_device **list)
{
    cr_expect_eq(list, device_list);
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct nic *nic = container_of(device, struct nic, device);
    errno = nic->open_error;
    nic->opens += !errno;
    return errno ? NULL : &nic->context;
}

int ibv_close_device(struct ibv_context *context)
{
    container_of(context, struct nic, context)->opens--;
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes)
{
    attributes->phys_port_cnt = container_of(context, struct nic, context)->port_count;
    return 0;
}

int(ibv_query_port)(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *result)
{
    *(struct ibv_port_attr *)result = container_of(context, struct nic, context)->ports[port - 1];
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size)
{
    cr_assert_lt(index, GIDS);
    *entry = container_of(context, struct nic, context)->gids[index];
    return entry->port_num ? 0 : ENODATA;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key)
{
    *key = index <= 1 ? 0xffff : 0;
    return 0;
}

static void set_gid(struct nic *nic, int index, enum ibv_gid_type type, const char *address)
{
    nic->gids[index] = (struct ibv_gid_entry){.gid_index = index, .port_num = 1, .gid_type = type};
    cr_assert_eq(inet_pton(AF_INET6, address, nic->gids[index].gid.raw), 1);
}

/* One active port of 100 Gb/s. InfiniBand's has a LID and a GID; Ethernet's has neither. */
static struct nic *add_nic(const char *name, int link_layer)
{
    struct nic *nic = &nics[nic_count];
    device_list[nic_count++] = &nic->device;
    text_copy(nic->device.name, sizeof nic->device.name, name);
    nic->port_count = 1;
    nic->ports[0] = (struct ibv_port_attr){
        .state = IBV_PORT_ACTIVE,
        .active_mtu = IBV_MTU_1024,
        .max_mtu = IBV_MTU_4096,
        .gid_tbl_len = GIDS,
        .max_msg_sz = GIB,
        .active_width = 2,
        .active_speed = 32,
        .link_layer = link_layer,
    };
    if (link_layer == IBV_LINK_LAYER_INFINIBAND) {
        nic->ports[0].lid = 7;
        set_gid(nic, 0, IBV_GID_TYPE_IB, "fe80::1");
    }
    return nic;
}

static vb_status choose(const char *cpus, struct verbs_port *port, bool *has_device)
{
    struct topo *topo = machine_load(cpus);
    struct verbs_rails rails = {0};
    vb_status status = verbs_choose_rails(&settings, topo, &rails, has_device);
    *port = rails.own;
    topo_destroy(topo);
    for (size_t i = 0; i < nic_count; i++)
        cr_expect_eq(nics[i].opens, 0);
    return status;
}

static struct verbs_port chosen(const char *cpus)
{
    struct verbs_port port;
    bool has_device;
    cr_assert_eq(choose(cpus, &port, &has_device), VB_OK, "%s", vb_last_error());
    cr_expect(has_device);
    return port;
}

static void expect_choice(const char *cpus, int rank, const char *expected)
{
    settings.rank = rank;
    struct verbs_port port = chosen(cpus);
    struct short_text name = verbs_port_name(&port);
    cr_expect_str_eq(name.text, expected, "rank %d on CPUs %s took %s", rank, cpus, name.text);
}

/* Returns has_device. */
static bool expect_refusal(const char *words)
{
    struct verbs_port port;
    bool has_device;
    cr_expect_eq(choose("0", &port, &has_device), VB_ERR_SYSTEM);
    cr_expect_not_null(strstr(vb_last_error(), words), "%s", vb_last_error());
    return has_device;
}

TestSuite(ports, .timeout = 60);

Test(ports, ranks_take_the_nearest_unless_it_is_much_slower_and_equals_in_turn)
{
    add_nic("mlx5_2", IBV_LINK_LAYER_INFINIBAND)->ports[0].active_speed = 64;
    add_nic("mlx5_1", IBV_LINK_LAYER_INFINIBAND);
    add_nic("mlx5_0", IBV_LINK_LAYER_INFINIBAND);
    expect_choice("0", 0, "mlx5_0:1");
    expect_choice("1", 1, "mlx5_1:1");
    expect_choice("2", 2, "mlx5_0:1");
    expect_choice("4", 3, "mlx5_2:1");
    expect_choice("0-15", 0, "mlx5_2:1");
    nics[2].ports[0].state = IBV_PORT_DOWN;
    expect_choice("0", 0, "mlx5_1:1");
    expect_choice("0", 1, "mlx5_1:1");
    nics[0].ports[0].active_speed = 128;
    expect_choice("0", 0, "mlx5_2:1");
}

static struct nic *add_roce(const char *name, int width, int speed, const char *address)
{
    struct nic *nic = add_nic(name, IBV_LINK_LAYER_ETHERNET);
    nic->ports[0].active_width = width;
    nic->ports[0].active_speed = speed;
    set_gid(nic, 1, IBV_GID_TYPE_ROCE_V2, address);
    return nic;
}

static const char *take_warnings(void)
{
    static char text[4 * KIB];
    fclose(stderr);
    text[fread(text, 1, sizeof text - 1, cr_get_redirected_stderr())] = '\0';
    return text;
}

Test(ports, far_infiniband_of_400_beats_near_ethernet_of_25, .init = cr_redirect_stderr)
{
    add_roce("mlx5_0", 1, 32, "::ffff:192.0.2.1");
    add_nic("mlx5_2", IBV_LINK_LAYER_INFINIBAND)->ports[0].active_speed = 128;
    expect_choice("0", 0, "mlx5_2:1");
    cr_expect_eq(chosen("0").gbits, 400);
    cr_expect_str_empty(take_warnings());
}

/* Ranks on different kinds of fabric would have only TCP between them. */
Test(ports, ranks_on_all_sockets_take_the_fabric_that_has_most)
{
    add_roce("mlx5_0", 2, 32, "::ffff:192.0.2.1");
    add_nic("mlx5_2", IBV_LINK_LAYER_INFINIBAND);
    expect_choice("0", 0, "mlx5_2:1");
    expect_choice("7", 0, "mlx5_2:1");
    add_roce("mlx5_1", 2, 32, "::ffff:198.51.100.1");
    expect_choice("0", 0, "mlx5_0:1");
    expect_choice("7", 1, "mlx5_1:1");
}

Test(ports, a_fast_port_that_is_left_unused_is_named_with_the_reason, .init = cr_redirect_stderr)
{
    add_roce("mlx5_0", 1, 32, "::ffff:192.0.2.1");
    struct nic *fast = add_roce("mlx5_2", 2, 128, "fe80::1");
    expect_choice("0", 0, "mlx5_0:1");
    fast->ports[0].state = IBV_PORT_DOWN;
    expect_choice("0", 0, "mlx5_0:1");
    text_copy(settings.ib_hca, sizeof settings.ib_hca, "mlx5_0");
    expect_choice("0", 0, "mlx5_0:1");
    const char *text = take_warnings();
    cr_expect(
        strstr(text,
               "mlx5_2:1 (400 Gb/s) is left unused, and mlx5_0:1 has 25 Gb/s: it has no routable"),
        "%s", text);
    cr_expect(strstr(text, "25 Gb/s: it is down"), "%s", text);
    cr_expect_null(strstr(text, "leaves it out"), "%s", text);
}

Test(ports, the_list_includes_and_excludes_ports)
{
    struct nic *dual = add_nic("mlx5_0", IBV_LINK_LAYER_INFINIBAND);
    dual->ports[dual->port_count++] = dual->ports[0];
    add_nic("mlx5_2", IBV_LINK_LAYER_INFINIBAND);
    text_copy(settings.ib_hca, sizeof settings.ib_hca, "mlx5_0:2");
    expect_choice("7", 0, "mlx5_0:2");
    text_copy(settings.ib_hca, sizeof settings.ib_hca, "^mlx5_0");
    expect_choice("0", 0, "mlx5_2:1");
    text_copy(settings.ib_hca, sizeof settings.ib_hca, "=mlx5");
    cr_expect_not(expect_refusal("VERBENA_IB_HCA"));
}

Test(ports, what_is_borrowed_from_nccl_stays_only_if_a_port_is_left)
{
    struct nic *nic = add_nic("mlx5_0", IBV_LINK_LAYER_ETHERNET);
    set_gid(nic, 3, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.1");
    add_nic("mlx5_1", IBV_LINK_LAYER_ETHERNET)->ports[0].state = IBV_PORT_DOWN;
    static const struct {
        const char *devices;
        int gid, key, transports;
        bool keeps_devices, keeps_gid, keeps_key;
    } cases[] = {
        {"=mlx5_0:1,mlx5_9", 3, 1, 0, true, true, true},
        {"mlx5_0", 5, 1, 0, true, false, true},
        {"mlx5_0", 3, 2, 0, true, true, false},
        {"mlx4", 3, 1, 0, false, true, true},
        {"mlx5_1", 5, 2, 0, false, false, false},
        {"^mlx5", -1, 0, 0, true, true, true},
        {"^mlx5", 3, 1, 1 << TRANSPORT_VERBS, false, true, true},
    };
    struct topo *topo = machine_load("0");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        settings = (struct settings){
            .transports = cases[i].transports,
            .ib_gid_index = cases[i].gid,
            .ib_pkey_index = cases[i].key,
            .borrowed = {.ib_hca = "A", .ib_gid_index = "B", .ib_pkey_index = "C"}};
        text_copy(settings.ib_hca, sizeof settings.ib_hca, cases[i].devices);
        cr_assert_eq(verbs_check_borrowed(&settings, topo), VB_OK);
        cr_expect_str_eq(settings.ib_hca, cases[i].keeps_devices ? cases[i].devices : "", "%zu", i);
        cr_expect_eq(settings.ib_gid_index, cases[i].keeps_gid ? cases[i].gid : -1, "%zu", i);
        cr_expect_eq(settings.ib_pkey_index, cases[i].keeps_key ? cases[i].key : 0, "%zu", i);
    }
    settings = (struct settings){.ib_hca = "mlx4", .ib_gid_index = 5};
    cr_assert_eq(verbs_check_borrowed(&settings, topo), VB_OK);
    cr_expect(settings.ib_hca[0] && settings.ib_gid_index == 5, "our own were passed over");
    topo_destroy(topo);
}

Test(ports, infiniband_goes_by_lid_unless_the_port_wants_a_global_header)
{
    struct nic *nic = add_nic("mlx5_2", IBV_LINK_LAYER_INFINIBAND);
    settings.ib_gid_index = 3;
    struct verbs_port port = chosen("0");
    cr_expect(!port.ethernet && !port.needs_grh && port.lid == 7 && port.gid_index == 0);
    cr_expect(port.mtu == IBV_MTU_1024 && port.max_message == GIB && port.gbits == 100);
    cr_expect_eq(port.numa_node, 3);
    nic->ports[0].lid = 0;
    expect_refusal("no LID");
    nic->ports[0].flags = IBV_QPF_GRH_REQUIRED;
    cr_expect(chosen("0").needs_grh);
}

Test(ports, each_better_gid_displaces_the_last_across_holes)
{
    static const struct {
        int index;
        enum ibv_gid_type type;
        const char *address;
    } rising[] = {
        {0, IBV_GID_TYPE_ROCE_V1, "fe80::1"},     {2, IBV_GID_TYPE_ROCE_V1, "::ffff:192.0.2.1"},
        {1, IBV_GID_TYPE_ROCE_V2, "fe80::1"},     {3, IBV_GID_TYPE_ROCE_V2, "::ffff:169.254.0.1"},
        {7, IBV_GID_TYPE_ROCE_V2, "2001:db8::1"}, {5, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.1"},
    };
    struct nic *nic = add_nic("mlx5_0", IBV_LINK_LAYER_ETHERNET);
    set_gid(nic, 4, IBV_GID_TYPE_ROCE_V2, "::");
    set_gid(nic, 6, IBV_GID_TYPE_ROCE_V2, "fe80::");
    cr_expect(expect_refusal("no usable GID"));
    for (size_t i = 0; i < COUNT_OF(rising); i++) {
        set_gid(nic, rising[i].index, rising[i].type, rising[i].address);
        struct verbs_port port = chosen("0");
        cr_expect_eq(port.gid_index, rising[i].index);
        cr_expect_arr_eq(port.gid, nic->gids[rising[i].index].gid.raw, sizeof port.gid);
        cr_expect_eq(port.roce_v2, rising[i].type == IBV_GID_TYPE_ROCE_V2);
        cr_expect(port.ethernet && port.needs_grh);
    }
}

Test(ports, of_equal_gids_this_namespaces_own_wins)
{
    struct nic *nic = add_nic("mlx5_0", IBV_LINK_LAYER_ETHERNET);
    set_gid(nic, 1, IBV_GID_TYPE_ROCE_V2, "::ffff:203.0.113.1");
    set_gid(nic, 3, IBV_GID_TYPE_ROCE_V2, "::ffff:203.0.113.2");
    cr_expect_eq(chosen("0").gid_index, 1);
    set_gid(nic, 2, IBV_GID_TYPE_ROCE_V2, "::ffff:127.0.0.1");
    cr_expect_eq(chosen("0").gid_index, 2);
}

Test(ports, a_gid_index_that_is_asked_for_is_used_or_refused)
{
    struct nic *nic = add_nic("mlx5_0", IBV_LINK_LAYER_ETHERNET);
    set_gid(nic, 0, IBV_GID_TYPE_ROCE_V1, "fe80::1");
    set_gid(nic, 3, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.1");
    settings.ib_gid_index = 0;
    cr_expect_eq(chosen("0").gid_index, 0);
    settings.ib_gid_index = 2;
    expect_refusal("VERBENA_IB_GID_INDEX=2; unset that to use GID 3");
    settings.ib_gid_index = GIDS;
    expect_refusal("VERBENA_IB_GID_INDEX=8");
}

Test(ports, the_error_gives_every_ports_problem)
{
    add_nic("mlx5_0", IBV_LINK_LAYER_INFINIBAND)->ports[0].state = IBV_PORT_INIT;
    add_nic("mlx5_1", IBV_LINK_LAYER_INFINIBAND)->open_error = EACCES;
    add_nic("efa_0", IBV_LINK_LAYER_ETHERNET)->device.transport_type = IBV_TRANSPORT_UNSPECIFIED;
    add_nic("irdma0", IBV_LINK_LAYER_ETHERNET)->device.transport_type = IBV_TRANSPORT_IWARP;
    cr_expect(expect_refusal("mlx5_0:1 (it has a link but is not active; start a subnet manager"));
    expect_refusal("mlx5_1 (cannot open it: Permission denied");
    expect_refusal("efa_0 (it is an EFA");
    expect_refusal("irdma0 (it is an iWARP");
}

Test(ports, without_verbs_the_list_has_nothing_usable_and_is_no_error)
{
    struct topo *topo = machine_load("0");
    struct verbs_port *ports;
    size_t count;
    cr_assert_eq(verbs_list_ports(&settings, topo, &ports, &count), VB_OK);
    cr_expect_null(verbs_best_port(ports, count, 0));
    /* Any that it has are the real host's, which only the kernel lists. */
    cr_expect_eq(expect_refusal(count ? "no RDMA port is usable" : "no RDMA device"), count > 0);
    free(ports);
    topo_destroy(topo);
}
