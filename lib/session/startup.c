#include "session/startup.h"

#include <unistd.h>

#include "base/cgroup.h"
#include "base/log.h"
#include "sched/tuning_file.h"
#include "session/generation.h"
#include "session/placement.h"
#include "session/rendezvous.h"
#include "transport/verbs/verbs.h"

#define CACHE_BYTES_UNKNOWN (16 * MIB)

void startup_connect_parts(struct session *session)
{
    struct engine *engine = session->engine;
    struct control_plane *plane = &session->control_plane;
    struct link_thread *link_thread = &session->link_thread;
    engine->hooks = &control_plane_hooks;
    engine->owner = plane;
    engine->settings = &session->settings;
    engine->roster = &session->roster;
    engine->links = &session->routes.links;
    engine->recording = (struct recording){.clock_offset = &plane->control.clock_offset,
                                           .transport_to = routes_transport,
                                           .routes = &session->routes};
    control_plane_init(plane, engine, &session->roster, &link_thread->loop);
    *link_thread = (struct link_thread){
        engine, plane, &session->communicators, &session->p2p, &session->routes, .loop = {-1, -1}};
    session->routes.engine = engine;
    session->routes.context = (struct transport_context){.settings = &session->settings,
                                                         .lock = &engine->lock,
                                                         .counters = engine->counters,
                                                         .engine_loop = &engine->loop,
                                                         .link_loop = &link_thread->loop,
                                                         .fault = control_plane_on_fault,
                                                         .owner = plane};
    device_sends_init(&engine->device_sends, &session->routes.context);
    session_gpu_init(&session->gpu, engine, &session->routes);
    session->communicators = (struct communicators){engine, &session->tuning};
    list_init(&session->communicators.all);
}

/* ---- This rank's own parts ---- */

/* Opens the NIC, and finds where on its host this rank runs. */
static vb_status survey_host(struct session *session, Verbena__MemberInfo *info, int *numa_node)
{
    struct routes *routes = &session->routes;
    struct topo *topo;
    TRY(topo_load(session->settings.topology_file, &topo));
    char gpu_address[GPU_PCI_ADDRESS_MAX];
    info->has_gpu = session_gpu_is_expected(gpu_address);
    info->may_use_gpu = driver_may_be_used();
    if (info->has_gpu && session->settings.gpu_direct)
        topo_set_gpu(topo, gpu_address);
    vb_status status =
        session->settings.world_size > 1 ? verbs_check_borrowed(&session->settings, topo) : VB_OK;
    if (status == VB_OK)
        status = routes_open_device(routes, topo);
    int nic_node = routes->transports[TRANSPORT_VERBS] ? routes->survey.nic.numa_node : -1;
    if (status == VB_OK) {
        struct thread_resources *resources = &session->thread_resources;
        placement_bind(&session->settings, topo, nic_node);
        status = topo_list_cores(topo, nic_node, &resources->cores, &resources->core_count);
        resources->cpu_quota = cgroup_count_cpus("");
    }
    *numa_node = nic_node >= 0 ? nic_node : topo_numa_node(topo);
    info->ring_key = topo_ring_key(topo);
    session->communicators.cache_bytes = topo_cache_bytes(topo) ?: CACHE_BYTES_UNKNOWN;
    topo_destroy(topo);
    return status;
}

static vb_status open_recorder(struct session *session)
{
    char port_folders[PATH_MAX] = "";
    struct transport *device = session->routes.transports[TRANSPORT_VERBS];
    if (device)
        device->ops->counters_folders(device, port_folders, sizeof port_folders);
    return recorder_create(&session->settings, session->control_plane.membership.id,
                           session->engine->pool, port_folders,
                           &session->engine->recording.recorder);
}

static void identify(const struct session *session, struct member_identity *member)
{
    member->id = session->control_plane.membership.id;
    member->pid = getpid();
    gethostname(member->host, sizeof member->host - 1);
    text_copy(member->job, sizeof member->job, session->settings.job_id);
}

/* Threads start last, since they take over the binding to a NUMA node. */
static vb_status open_local_parts(struct session *session, Verbena__MemberInfo *info)
{
    struct engine *engine = session->engine;
    const struct reduce_kernels *kernels;
    int numa_node;
    TRY(reduce_choose(session->settings.kernels, &kernels));
    TRY(survey_host(session, info, &numa_node));
    identify(session, &engine->meter.page->member);
    TRY(memory_open(&session->memory, engine, numa_node));
    TRY(open_recorder(session));
    TRY(executor_create(kernels, &engine->lock, &engine->executor));
    session->routes.context.pool = engine->pool;
    session->routes.context.executor = engine->executor;
    TRY(link_thread_start(&session->link_thread));
    return control_plane_start(&session->control_plane);
}

/* ---- Meeting the other ranks ---- */

static vb_status open_link_ports(struct session *session, const struct address *listen,
                                 Verbena__MemberInfo *info)
{
    lock_acquire(&session->engine->lock);
    vb_status status =
        routes_listen(&session->routes, listen, session->control_plane.membership.id, info);
    lock_release(&session->engine->lock);
    return status;
}

static vb_status open_ports(struct session *session, struct rendezvous *rendezvous,
                            Verbena__MemberInfo info)
{
    if (session->settings.world_size > 1)
        TRY(open_link_ports(session, &rendezvous->addresses.listen, &info));
    return rendezvous_introduce(rendezvous, info);
}

/* A rank that cannot start still comes to the rendezvous, with its error in place of its ports, so
 * that the others fail too and do not wait for it. An elastic job may yet get a replacement. */
__attribute__((noinline)) static void
tell_of_problem(struct session *session, struct rendezvous *rendezvous, Verbena__MemberInfo info)
{
    if (session->settings.world_size == 1 || session->settings.elastic)
        return;
    struct kept_error problem = keep_error();
    info.problem = problem.text;
    /* All ranks come to an application's allgather at once, so that wait needs no word. */
    if (!session->settings.bootstrap.allgather)
        log_warn("cannot start, and is waiting to tell the other ranks: %s", problem.text);
    bool is_open =
        rendezvous->plane || rendezvous_open(rendezvous, &session->control_plane) == VB_OK;
    if (is_open && rendezvous_introduce(rendezvous, info) == VB_OK)
        rendezvous_attend(rendezvous);
    restore_error(&problem);
}

static vb_status start_and_meet_ranks(struct session *session, struct rendezvous *rendezvous)
{
    Verbena__MemberInfo info = VERBENA__MEMBER_INFO__INIT;
    vb_status status = open_local_parts(session, &info);
    if (status == VB_OK) {
        TRY(rendezvous_open(rendezvous, &session->control_plane));
        status = open_ports(session, rendezvous, info);
    }
    if (status != VB_OK) {
        tell_of_problem(session, rendezvous, info);
        return status;
    }
    TRY(rendezvous_attend(rendezvous));
    return generation_enter(session);
}

static vb_status fail_all_ranks(struct session *session, vb_status status)
{
    struct control_plane *plane = &session->control_plane;
    engine_fail(session->engine, status);
    lock_acquire(&plane->lock);
    status = control_plane_await(plane, CONTROL_FAILING);
    lock_release(&plane->lock);
    return status;
}

vb_status startup_run(struct session *session, const vb_config *config)
{
    TRY(settings_load(config, &session->settings));
    TRY(tuning_load_named(&session->settings, &session->tuning));
    log_line(LOG_VERSION, "version %s", VB_VERSION);
    TRY(loop_open(&session->link_thread.loop));
    TRY(control_plane_open(&session->control_plane));

    struct rendezvous rendezvous = {0}; /* `plane` is set once rendezvous_open has been called */
    vb_status status = start_and_meet_ranks(session, &rendezvous);
    if (rendezvous.plane)
        rendezvous_close(&rendezvous, status);
    TRY(status);
    roster_check_borrowed_interface(&session->roster, &session->settings);
    status = memory_preallocate(&session->memory);
    return status == VB_OK ? VB_OK : fail_all_ranks(session, status);
}
