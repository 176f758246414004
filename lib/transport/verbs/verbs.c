/* The transport as a whole: its rails, from one generation to the next. */
#include "transport/verbs/verbs.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/log.h"
#include "gpu/gpu.h"
#include "transport/verbs/failover.h"
#include "transport/verbs/registration.h"

#define INLINE_WANTED 256

/* ---- Rails ---- */

static struct verbs_device *find_device(struct verbs *verbs, const struct verbs_port *port)
{
    for (unsigned i = 0; i < verbs->rail_count; i++)
        if (strcmp(verbs->rails[i].port.device, port->device) == 0)
            return verbs->rails[i].device;
    return NULL;
}

static vb_status prepare_device(struct verbs_device *device, struct verbs_port *port)
{
    TRY(verbs_open_device(device, port));
    TRY(verbs_check_port(device, port));
    TRY(verbs_check_memlock(device->verbs));
    return verbs_create_probe_page(device);
}

static vb_status add_device(struct verbs *verbs, struct verbs_port *port,
                            struct verbs_device **added)
{
    struct verbs_limits limits = verbs->limits;
    struct verbs_device *device = &verbs->devices[verbs->device_count++];
    *device = (struct verbs_device){.verbs = verbs, .name = verbs_port_name(port)};
    vb_status status = prepare_device(device, port);
    if (status == VB_OK) {
        *added = device;
    } else {
        verbs_close_device(device);
        verbs->device_count--;
        verbs->limits = limits;
    }
    return status;
}

static vb_status verbs_add_rail(struct transport *transport, const struct verbs_port *listed)
{
    struct verbs *verbs = as_verbs(transport);
    struct verbs_port port = *listed;
    struct verbs_device *device = find_device(verbs, &port);
    if (device) {
        TRY(verbs_check_port(device, &port));
        text_copy(device->name.text, sizeof device->name.text, port.device);
    } else {
        TRY(add_device(verbs, &port, &device));
    }
    verbs->rails[verbs->rail_count++] = (struct rail){port, device};
    return VB_OK;
}

static void verbs_counters_folders(struct transport *transport, char *pattern, size_t capacity)
{
    const struct verbs *verbs = as_verbs(transport);
    text_copy(pattern, capacity, "/sys/class/infiniband/{");
    for (unsigned i = 0; i < verbs->rail_count; i++)
        text_append(pattern, capacity, "%s/ports/%d%c", verbs->rails[i].port.device,
                    verbs->rails[i].port.number, i + 1 < verbs->rail_count ? ',' : '}');
}

static bool verbs_describe_rail(struct transport *transport, unsigned index, vb_rail *described)
{
    static const vb_rail_state states[] = {
        [RAIL_UP] = VB_RAIL_UP, [RAIL_SUSPECT] = VB_RAIL_AVOIDED, [RAIL_DOWN] = VB_RAIL_DOWN};
    const struct verbs *verbs = as_verbs(transport);
    if (index >= verbs->rail_count)
        return false;
    const struct rail *rail = &verbs->rails[index];
    *described = (vb_rail){
        .size = sizeof *described,
        .state = states[rail->avoiding_links ? MAX(rail->health, RAIL_SUSPECT) : rail->health],
        .sent_bytes = rail->sent_bytes,
        .failures = rail->failures};
    text_copy(described->name, sizeof described->name, verbs_port_name(&rail->port).text);
    return true;
}

/* ---- Generations ---- */

vb_status verbs_refresh_port(struct rail *rail)
{
    const struct settings *settings = rail->device->verbs->transport.context->settings;
    if (rail->device->failed)
        return FAIL(VB_ERR_SYSTEM, "its device has failed; see dmesg");
    struct verbs_port port = rail->port;
    TRY(verbs_inspect_port(rail->device->context, (int)settings->ib_gid_index, &port));
    if (strcmp(verbs_fabric(&port), verbs_fabric(&rail->port)) != 0)
        return FAIL(VB_ERR_SYSTEM, "it has lost its address on %s", verbs_fabric(&rail->port));
    rail->port = port;
    return VB_OK;
}

static void review_rail(struct rail *rail, bool blames_silence)
{
    enum rail_health before = rail->health;
    struct short_text name = verbs_port_name(&rail->port);
    if (verbs_refresh_port(rail) != VB_OK) {
        rail->health = RAIL_DOWN;
        text_copy(rail->port.problem, sizeof rail->port.problem, vb_last_error());
        if (before != RAIL_DOWN)
            log_warn("going on without %s: %s", name.text, rail->port.problem);
    } else if (before == RAIL_DOWN) {
        rail->health = RAIL_UP;
        log_info("%s works again", name.text);
    } else if (before == RAIL_UP && rail->unanswered && blames_silence) {
        rail->health = RAIL_SUSPECT;
        log_warn("%s is up but did not reach a live rank; it is now a last resort", name.text);
    }
    rail->failures += before == RAIL_UP && rail->health != RAIL_UP;
    rail->unanswered = false;
}

static void stop_watching(struct verbs *verbs)
{
    health_stop(verbs);
    for (unsigned i = 0; i < verbs->device_count; i++)
        verbs_stop_watching(&verbs->devices[i]);
}

/* The completion queues go too, since they may hold the old links' completions. */
static void free_links(struct verbs *verbs)
{
    stop_watching(verbs);
    verbs_free_links(verbs);
    verbs_free_completion_queues(verbs);
}

/* Watching comes before looking, so that no change falls between them. */
static vb_status verbs_renew(struct transport *transport, bool has_peers, bool ranks_lost)
{
    struct verbs *verbs = as_verbs(transport);
    free_links(verbs);
    for (unsigned i = 0; i < verbs->device_count; i++) {
        struct verbs_device *device = &verbs->devices[i];
        verbs_read_events(device); /* those so far concern no link of this generation */
        device->abandoned = device->failed;
        if (has_peers && !device->failed)
            TRY(verbs_start_watching(device));
    }
    /* With failover, each link finds out for itself which rails answer. */
    for (unsigned i = 0; i < verbs->rail_count; i++)
        review_rail(&verbs->rails[i], !ranks_lost && !verbs_fails_over(verbs));
    if (has_peers) {
        direct_test_new_rails(verbs);
        health_start(verbs);
    }
    return VB_OK;
}

/* A write that was cut off must not land in a buffer that the application has taken back. If the
 * flush fails the context is broken, and so is the buffer. */
static void settle_gpu(struct verbs *verbs)
{
    struct gpu *gpu = verbs->transport.context->gpu;
    if (!gpu || !verbs->gpu_method)
        return;
    struct kept_error kept = keep_error();
    gpu_flush_rdma(gpu);
    restore_error(&kept);
}

static void verbs_halt(struct transport *transport)
{
    struct verbs *verbs = as_verbs(transport);
    while (verbs->halting)
        signal_wait(&verbs->halt_ended, transport->context->lock, NEVER);
    verbs->halting = true;
    stop_watching(verbs);
    verbs_fence_links(verbs);
    settle_gpu(verbs);
    verbs->halting = false;
    signal_raise(&verbs->halt_ended);
}

static void verbs_destroy(struct transport *transport)
{
    struct verbs *verbs = as_verbs(transport);
    free_links(verbs);
    free(verbs->sets);
    hash_table_clear(&verbs->srq_sets, NULL);
    reg_cache_destroy(verbs->reg_cache);
    while (verbs->device_count)
        verbs_close_device(&verbs->devices[--verbs->device_count]);
    free(verbs);
}

static struct reg_cache *verbs_reg_cache(struct transport *transport)
{
    return as_verbs(transport)->reg_cache;
}

static const struct transport_ops verbs_ops = {
    .kind = TRANSPORT_VERBS,
    .link_create = verbs_link_create,
    .link_connect = verbs_link_connect,
    .link_start = verbs_link_start,
    .link_take_note = reconnect_take_note,
    .channel_open = protocol_channel_open,
    .channel_close = protocol_channel_close,
    .send = verbs_send,
    .receive = protocol_receive,
    .release = protocol_release,
    .route = direct_route,
    .poll = verbs_poll,
    .flush = verbs_flush,
    .arm = verbs_arm,
    .halt = verbs_halt,
    .destroy = verbs_destroy,
    .registrar = verbs_registrar,
    .reg_cache = verbs_reg_cache,
    .renew = verbs_renew,
    .add_gpu = direct_open,
    .counters_folders = verbs_counters_folders,
    .describe_rail = verbs_describe_rail,
};

static vb_status verbs_transport_create(struct transport_context *context,
                                        const struct verbs_port *port, struct transport **transport)
{
    struct verbs *verbs = heap_calloc(1, sizeof *verbs);
    if (!verbs)
        return VB_ERR_NOMEM;
    verbs->transport = (struct transport){&verbs_ops, context};
    verbs->limits = (struct verbs_limits){
        .depth = QUEUE_DEPTH_MAX, .has_room_for_trailers = true, .registration_max = SIZE_MAX};
    verbs->inline_wanted = INLINE_WANTED;
    list_init(&verbs->completion_queues);
    list_init(&verbs->links);
    list_init(&verbs->srqs);
    list_init(&verbs->busy_links);
    list_init(&verbs->reconnecting_links);
    verbs->lone_send =
        (struct ibv_send_wr){.sg_list = &verbs->lone_part, .num_sge = 1, .opcode = IBV_WR_SEND};
    verbs->socket_rail.device = verbs->devices;
    vb_status status = verbs_add_rail(&verbs->transport, port);
    if (status == VB_OK)
        *transport = &verbs->transport;
    else
        verbs_destroy(&verbs->transport);
    return status;
}

/* One rail is enough. If none opens, the error is the last one's. */
static vb_status open_rails(struct transport_context *context, const struct verbs_rails *rails,
                            struct transport **verbs)
{
    vb_status status = VB_OK;
    for (const struct verbs_port *port = rails->ports; port < rails->ports + rails->count; port++) {
        status =
            *verbs ? verbs_add_rail(*verbs, port) : verbs_transport_create(context, port, verbs);
        if (status == VB_OK)
            log_info("using %s, %s, GID %d", verbs_port_name(port).text, verbs_fabric(port),
                     port->gid_index);
        else if (*verbs || port + 1 < rails->ports + rails->count)
            log_warn("going on without %s: %s", verbs_port_name(port).text, vb_last_error());
    }
    return *verbs ? VB_OK : status;
}

/* A GID of RoCE v2 is an IP address. */
static void list_address(const struct verbs_port *port, struct verbs_nic *nic)
{
    struct in6_addr address;
    char text[INET6_ADDRSTRLEN];
    memcpy(&address, port->gid, sizeof address);
    if (!port->roce_v2 || IN6_IS_ADDR_LINKLOCAL(&address))
        return;
    text_append(nic->addresses, sizeof nic->addresses, "%s,",
                IN6_IS_ADDR_V4MAPPED(&address)
                    ? inet_ntop(AF_INET, &address.s6_addr32[3], text, sizeof text)
                    : inet_ntop(AF_INET6, &address, text, sizeof text));
}

vb_status verbs_transport_open(struct transport_context *context, const struct topo *topo,
                               struct verbs_nic *nic, struct transport **transport)
{
    struct verbs_rails rails;
    TRY(verbs_choose_rails(context->settings, topo, &rails, &nic->present));
    nic->name = verbs_port_name(&rails.own);
    nic->fabric = verbs_fabric(&rails.own);
    nic->numa_node = rails.own.numa_node;
    nic->rails = (int)rails.count;
    for (const struct verbs_port *port = rails.ports; port < rails.ports + rails.count; port++) {
        nic->mbits += (uint32_t)(1000 * port->gbits);
        nic->id = hash_text(nic->id, verbs_port_name(port).text);
        list_address(port, nic);
    }
    *transport = NULL;
    TRY(open_rails(context, &rails, transport));
    vb_status status = verbs_create_reg_cache(as_verbs(*transport));
    if (status != VB_OK) {
        verbs_destroy(*transport);
        *transport = NULL;
    }
    return status;
}

vb_status verbs_try_gpu(const struct settings *settings, const struct topo *topo, struct gpu *gpu,
                        const char **method)
{
    struct lock lock;
    struct transport_context context = {.settings = settings, .lock = &lock};
    struct transport *transport;
    lock_init(&lock);
    TRY(verbs_transport_open(&context, topo, &(struct verbs_nic){0}, &transport));
    lock_acquire(&lock);
    direct_open(transport, gpu);
    vb_status status = direct_describe(as_verbs(transport), method);
    verbs_destroy(transport);
    lock_release(&lock);
    return status;
}
