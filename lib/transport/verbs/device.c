/* A device: its limits and its completion queues. */
#include "transport/verbs/device.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/heap.h"
#include "base/log.h"
#include "transport/links.h"
#include "transport/verbs/queues.h"
#include "transport/verbs/registration.h"

#define CQ_ENTRIES_MAX 32768
#define FIRST_QPS_MAX 256 /* that a rank makes before it knows that its links need them */
#define CQ_ENTRY_BYTES 64 /* on most devices; only for messages */
#define MESSAGE_BYTES_MAX (32 * MIB) /* the largest chunk, widened to fp32 */
#define FAST_PORT_GBITS 100
#define FAST_PORT_FLOWS 4
#define RANKS_PER_DEVICE 8 /* that further flows leave queue pairs for */

vb_status verbs_refused(const struct verbs_device *device, const char *call, int error)
{
    errno = error;
    return FAIL(VB_ERR_SYSTEM, "%s failed on %s: %m", call, device->name.text);
}

void verbs_released(const struct verbs_device *device, const char *call, int error)
{
    errno = error;
    if (error && !device->failed)
        log_warn("%s failed on %s: %m; see dmesg", call, device->name.text);
}

/* ---- How many queue pairs ---- */

static int64_t peer_count(const struct verbs *verbs)
{
    return MAX(verbs->transport.context->links->size - 1, 1);
}

static int64_t rails_per_device(const struct verbs *verbs)
{
    return divide_up(verbs->rail_count, verbs->device_count);
}

/* How many more this rank may make on each device. max_qp is for the whole host. */
static int64_t spare_qps(const struct verbs *verbs, bool counts_own)
{
    int64_t spare = INT64_MAX;
    for (const struct verbs_device *device = verbs->devices;
         device < verbs->devices + verbs->device_count; device++)
        spare = MIN(spare, device->attributes.max_qp / RANKS_PER_DEVICE -
                               (counts_own ? device->qp_count : 0));
    return spare;
}

/* RoCE's switches and bonds choose a path by a hash of the flow, so one queue pair takes one path,
 * and a fast one fills it. A slow one does not, and InfiniBand spreads the packets by itself. */
unsigned verbs_data_flows(const struct verbs *verbs)
{
    const struct settings *settings = verbs->transport.context->settings;
    const struct verbs_port *port = &verbs->rails[0].port;
    int64_t flows = settings->ib_qps_per_connection
                        ?: (port->roce_v2 && port->gbits >= FAST_PORT_GBITS ? FAST_PORT_FLOWS : 1);
    int64_t for_each_flow = MIN(peer_count(verbs), WIDE_LINKS_USUAL) * rails_per_device(verbs);
    flows = MIN(flows, spare_qps(verbs, false) / for_each_flow - 1);
    return MAX(MIN(flows, DATA_QPS_MAX / verbs->rail_count), 1);
}

static int64_t wide_qps_per_device(const struct verbs *verbs)
{
    return (1 + verbs_data_flows(verbs)) * rails_per_device(verbs);
}

bool verbs_begins_wide(const struct verbs *verbs)
{
    int64_t peers = peer_count(verbs);
    return !verbs->transport.context->may_reconnect ||
           (peers <= WIDE_LINKS_USUAL &&
            peers * verbs->rail_count * verbs_data_flows(verbs) <= FIRST_QPS_MAX &&
            peers * wide_qps_per_device(verbs) <= spare_qps(verbs, false));
}

bool verbs_can_widen(const struct verbs *verbs)
{
    return wide_qps_per_device(verbs) <= spare_qps(verbs, true);
}

/* ---- Completion queues ---- */

vb_status verbs_create_cq(struct verbs_device *device, int entries,
                          struct ibv_comp_channel *channel, struct ibv_cq **cq)
{
    int vector = (int)(device->next_vector++ % MAX(device->context->num_comp_vectors, 1));
    *cq =
        SLOW_COMMAND(device->verbs, ibv_create_cq(device->context, entries, NULL, channel, vector));
    return *cq ? VB_OK
               : verbs_memlock_error(device, "ibv_create_cq", entries * CQ_ENTRY_BYTES, errno);
}

/* For all links, and a second set of each that is likely to be wide. Every queue costs each poll
 * some time, so one should do. */
static int64_t entries_wanted(const struct verbs *verbs)
{
    int64_t peers = peer_count(verbs), depth = verbs->limits.depth;
    int64_t each_rail =
        2 * depth + verbs_data_flows(verbs) * (send_queue_depth(&verbs->limits) + depth);
    return 2 * MIN(peers, WIDE_LINKS_USUAL) * rails_per_device(verbs) * each_rail +
           divide_up(peers, verbs->device_count) * 2 * QUEUE_DEPTH_MIN;
}

static vb_status add_completion_queue(struct verbs_device *device, struct completion_queue **added)
{
    struct verbs *verbs = device->verbs;
    struct completion_queue *queue = heap_calloc(1, sizeof *queue);
    if (!queue)
        return VB_ERR_NOMEM;
    queue->device = device;
    queue->entries_left =
        (int)MIN(entries_wanted(verbs), MIN(device->attributes.max_cqe, CQ_ENTRIES_MAX));
    vb_status status = verbs_create_cq(device, queue->entries_left, device->channel, &queue->cq);
    if (status != VB_OK) {
        free(queue);
        return status;
    }
    list_prepend(&verbs->completion_queues, &queue->node);
    *added = queue;
    return VB_OK;
}

vb_status verbs_reserve_completions(struct verbs_device *device, int entries,
                                    struct completion_room *room)
{
    list_for_each (queue, &device->verbs->completion_queues, struct completion_queue, node)
        if (queue->device == device && queue->entries_left >= entries)
            room->queue = queue;
    if (!room->queue)
        TRY(add_completion_queue(device, &room->queue));
    room->queue->entries_left -= room->entries = entries;
    return VB_OK;
}

void verbs_release_completions(struct completion_room *room)
{
    if (room->queue)
        room->queue->entries_left += room->entries;
    room->queue = NULL;
}

void verbs_free_completion_queues(struct verbs *verbs)
{
    list_for_each (queue, &verbs->completion_queues, struct completion_queue, node) {
        list_remove(&queue->node);
        verbs_released(queue->device, "ibv_destroy_cq",
                       SLOW_COMMAND(verbs, ibv_destroy_cq(queue->cq)));
        free(queue);
    }
}

/* ---- Opening and closing ---- */

struct ibv_context *verbs_open_by_name(const char *name)
{
    struct ibv_context *context = NULL;
    struct ibv_device **list = ibv_get_device_list(NULL);
    if (!list)
        return NULL;
    errno = ENODEV;
    for (int i = 0; list[i] && !context; i++)
        if (strcmp(ibv_get_device_name(list[i]), name) == 0)
            context = ibv_open_device(list[i]);
    int error = errno;
    ibv_free_device_list(list);
    errno = error;
    return context;
}

static vb_status open_context(struct verbs_device *device, const char *name)
{
    if (!(device->context = verbs_open_by_name(name)))
        return verbs_refused(device, "ibv_get_device_list or ibv_open_device", errno);
    fd_own(device->context->cmd_fd);
    fcntl(fd_own(device->context->async_fd), F_SETFL, O_NONBLOCK);
    return VB_OK;
}

static vb_status fit_limits(struct verbs_device *device)
{
    struct ibv_device_attr *own = &device->attributes;
    int error = ibv_query_device(device->context, own);
    if (error)
        return verbs_refused(device, "ibv_query_device", error);

    struct verbs_limits *limits = &device->verbs->limits;
    while ((int)limits->depth > MIN(own->max_qp_wr, own->max_cqe / 2) ||
           slots_bytes(limits->depth) > own->max_mr_size)
        limits->depth /= 2;
    if (limits->depth < QUEUE_DEPTH_MIN || own->max_sge < 1)
        return FAIL(VB_ERR_SYSTEM,
                    "%s is too limited: queues of %d, completion queues of %d and registrations of "
                    "%llu bytes",
                    device->name.text, own->max_qp_wr, own->max_cqe,
                    (unsigned long long)own->max_mr_size);
    limits->has_room_for_trailers &=
        (int)limits->depth <= MIN(own->max_qp_wr / 2, own->max_cqe / 3);
    limits->registration_max = MIN(limits->registration_max, own->max_mr_size);
    limits->registration_stride =
        limits->registration_max - MIN(limits->registration_max / 2, MESSAGE_BYTES_MAX);
    return VB_OK;
}

/* A queue pair takes an empty entry without complaint, and its packets are then dropped. */
static vb_status check_partition_key(const struct verbs_device *device, struct verbs_port *port)
{
    int index = device->verbs->transport.context->settings->ib_pkey_index;
    __be16 key = 0;
    /* The table is a folder in sysfs, so an index past its end is a missing file. */
    if (ibv_query_pkey(device->context, port->number, index, &key) && index && errno != ENOENT)
        return verbs_refused(device, "ibv_query_pkey", errno);
    port->pkey = be16toh(key) & PKEY_PARTITION ? be16toh(key) : 0;
    if (port->pkey || index == 0)
        return VB_OK;
    return FAIL(VB_ERR_INVALID,
                "%s:%d has no partition key at VERBENA_IB_PKEY=%d, which is an index into "
                "/sys/class/infiniband/%s/ports/%d/pkeys",
                port->device, port->number, index, port->device, port->number);
}

vb_status verbs_check_port(const struct verbs_device *device, struct verbs_port *port)
{
    if (port->max_message < sizeof(struct packet) + TRANSPORT_EAGER_BYTES)
        return FAIL(VB_ERR_SYSTEM, "%s is too limited: messages of %zu bytes",
                    verbs_port_name(port).text, port->max_message);
    return check_partition_key(device, port);
}

vb_status verbs_open_device(struct verbs_device *device, const struct verbs_port *port)
{
    /* Before Linux 5.12, a fork could take registered pages away from the parent. */
    if (ibv_is_fork_initialized() == IBV_FORK_DISABLED && ibv_fork_init())
        log_warn("on this kernel, fork is not safe with RDMA; set RDMAV_FORK_SAFE=1");
    TRY(open_context(device, port->device));
    TRY(fit_limits(device));
    /* Or one core would take the interrupts of all the host's ranks. */
    int64_t rank = device->verbs->transport.context->settings->rank;
    device->next_vector = rank < 0 ? getpid() : rank;
    device->pd = ibv_alloc_pd(device->context);
    if (!device->pd)
        return verbs_refused(device, "ibv_alloc_pd", errno);
    device->channel = ibv_create_comp_channel(device->context);
    if (!device->channel)
        return verbs_refused(device, "ibv_create_comp_channel", errno);
    fcntl(fd_own(device->channel->fd), F_SETFL, O_NONBLOCK);
    return VB_OK;
}

vb_status verbs_create_probe_page(struct verbs_device *device)
{
    void *page =
        mmap(NULL, PROBE_BYTES_MAX, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return FAIL(VB_ERR_NOMEM, "cannot map a page for %s: %m", device->name.text);
    device->probe_page = page;
    return verbs_register(device, page, PROBE_BYTES_MAX,
                          IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                              IBV_ACCESS_RELAXED_ORDERING,
                          &device->probe_mr);
}

void verbs_close_device(struct verbs_device *device)
{
    if (device->probe_mr)
        verbs_released(device, "ibv_dereg_mr", ibv_dereg_mr(device->probe_mr));
    if (device->probe_page)
        munmap(device->probe_page, PROBE_BYTES_MAX);
    if (device->channel) {
        fd_disown(device->channel->fd);
        verbs_released(device, "ibv_destroy_comp_channel",
                       ibv_destroy_comp_channel(device->channel));
    }
    if (device->pd)
        verbs_released(device, "ibv_dealloc_pd", ibv_dealloc_pd(device->pd));
    if (device->context) {
        fd_disown(device->context->cmd_fd);
        fd_disown(device->context->async_fd);
        ibv_close_device(device->context);
    }
}
