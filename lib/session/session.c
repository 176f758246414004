#include "session/session.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/heap.h"
#include "base/log.h"
#include "base/message.h"
#include "base/thread.h"
#include "bootstrap/locate.h"
#include "engine/recording.h"
#include "sched/tuning_file.h"
#include "session/communicator.h"
#include "session/generation.h"
#include "session/memory.h"
#include "session/placement.h"
#include "session/routes.h"
#include "session/status_report.h"

#define CACHE_BYTES_UNKNOWN (16 * MIB)

const char *vb_version(void)
{
    return VB_VERSION;
}

void session_fail(struct session *session, vb_status status)
{
    error_prefix("%s", roster_name(&session->roster, session->roster.rank).text);
    control_report(&session->control, status);
}

/* Heartbeats, inquiries, votes, calls for links and the device's events go on here, whatever the
 * application does. */
static void *serve(void *argument)
{
    struct session *session = argument;
    liveness_hold(session->membership.detector.own);
    lock_acquire(&session->lock);
    while (!session->service_stopping) {
        loop_run(&session->service_loop, NEVER, &session->lock);
        engine_nudge(&session->engine);
    }
    lock_release(&session->lock);
    liveness_release(session->membership.detector.own);
    return NULL;
}

/* ---- Opening ---- */

/* If the hub closed at once, ranks that are about to join would learn only that it is gone. */
static void wait_for_latecomers(struct session *session)
{
    const struct coordinator *coordinator = &session->control.coordinator;
    int64_t deadline = clock_now() + SECOND;
    while (coordinator->ranks && coordinator->joined < session->roster.size &&
           clock_now() < deadline)
        signal_wait(&session->engine.changed, &session->lock, clock_after_ms(5));
}

static vb_status open_local_parts(struct session *session, Verbena__MemberInfo *info)
{
    const struct settings *settings = &session->settings;
    struct topo *topo;
    TRY(reduce_choose(settings->kernels, &session->kernels));
    TRY(topo_load(settings->topology_file, &topo));
    vb_status status = routes_open_device(session, topo);

    int nic_node = session->transports[TRANSPORT_VERBS] ? session->survey.nic.numa_node : -1;
    if (status == VB_OK)
        placement_bind(settings, topo, nic_node);
    session->numa_node = nic_node >= 0 ? nic_node : topo_numa_node(topo);
    info->ring_key = topo_ring_key(topo);
    session->cache_bytes = topo_cache_bytes(topo) ?: CACHE_BYTES_UNKNOWN;
    topo_destroy(topo);
    TRY(status);
    TRY(memory_open(session));
    TRY(recording_open(session));
    session->context.pool = session->pool;
    TRY(executor_create(session->kernels, &session->lock, &session->executor));
    session->context.executor = session->executor;
    return VB_OK;
}

static vb_status open_ports(struct session *session, const struct rendezvous_addresses *addresses,
                            Verbena__MemberInfo info)
{
    if (session->settings.world_size > 1)
        TRY(routes_offer(session, &addresses->listen, &info));
    return membership_introduce(&session->membership, addresses, info);
}

static vb_status exchange_member_infos(struct session *session, struct rendezvous *rendezvous,
                                       Verbena__MemberInfo info)
{
    TRY(open_ports(session, rendezvous_addresses(rendezvous), info));
    return membership_gather(&session->membership, rendezvous);
}

static vb_status meet_fixed_ranks(struct session *session, Verbena__MemberInfo info)
{
    struct rendezvous *rendezvous;
    TRY(rendezvous_open(&session->settings, &rendezvous));
    vb_status status = exchange_member_infos(session, rendezvous, info);
    rendezvous_close(rendezvous);
    return status;
}

static vb_status meet_elastic_ranks(struct session *session, Verbena__MemberInfo info)
{
    struct rendezvous_addresses addresses;
    TRY(locate_rank(&session->settings, &addresses));
    TRY(open_ports(session, &addresses, info));
    return membership_join(&session->membership, &addresses);
}

/* A rank that cannot take part still comes to say why, if the others would wait for it in vain. */
static vb_status send_regrets(struct session *session, Verbena__MemberInfo info, vb_status status)
{
    struct kept_error problem = keep_error();
    info.problem = problem.text;
    if (session->settings.world_size > 1 && !session->settings.elastic) {
        log_warn("cannot start, and is waiting to tell the other ranks: %s", problem.text);
        meet_fixed_ranks(session, info);
    }
    restore_error(&problem);
    return status;
}

/* With the lock held. */
static vb_status open_session(struct session *session, const vb_config *config)
{
    TRY(settings_load(config, &session->settings));
    TRY(tuning_load_named(&session->settings, &session->tuning));
    log_line(LOG_VERSION, "version %s", VB_VERSION);
    TRY(loop_open(&session->service_loop));
    TRY(loop_open(&session->engine.loop));
    TRY(group_create(session, &session->world));
    TRY(membership_init(&session->membership));
    session->member_id = session->membership.id;

    Verbena__MemberInfo info = VERBENA__MEMBER_INFO__INIT;
    info.id = session->member_id;
    vb_status status = open_local_parts(session, &info);
    if (status == VB_OK)
        status = thread_start(&session->service_thread, "vb-service", serve, session);
    if (status != VB_OK)
        return send_regrets(session, info, status);
    session->service_started = true;

    TRY((session->settings.elastic ? meet_elastic_ranks : meet_fixed_ranks)(session, info));
    status = generation_enter(session);
    if (status != VB_OK) {
        wait_for_latecomers(session);
        return status;
    }
    status = memory_preallocate(session);
    if (status == VB_OK)
        return VB_OK;
    session_fail(session, status);
    return generation_await(session, CONTROL_FAILING);
}

/* ---- Closing ---- */

void session_let_go(struct session *session)
{
    bool last = --session->holders == 0;
    lock_release(&session->lock);
    if (last) {
        work_free_spares(&session->engine);
        free(session);
    }
}

/* Takes down whatever has been opened, and releases the lock. It keeps the last error. */
static void tear_down(struct session *session)
{
    struct kept_error cause = keep_error();
    engine_stop(&session->engine);
    if (session->service_started) {
        session->service_stopping = true;
        loop_wake(&session->service_loop);
        lock_release(&session->lock);
        pthread_join(session->service_thread, NULL);
        lock_acquire(&session->lock);
    }
    control_close(&session->control);
    membership_close(&session->membership);
    engine_halt(&session->engine);
    links_close(&session->links);
    list_for_each (comm, &session->groups, vb_comm, node)
        group_destroy(comm);

    recording_close(session);
    memory_close(session);
    for (int kind = 0; kind < TRANSPORT_COUNT; kind++)
        if (session->transports[kind])
            session->transports[kind]->ops->destroy(session->transports[kind]);
    if (session->executor)
        session->executor->ops->destroy(session->executor);
    if (session->pool)
        vb_pool_release(session->pool);
    roster_free(&session->roster);
    loop_close(&session->engine.loop);
    loop_close(&session->service_loop);
    session_let_go(session);
    restore_error(&cause);
}

vb_status session_close(struct session *session)
{
    control_leave(&session->control);
    vb_status status = session->failure_told ? VB_OK : generation_await(session, CONTROL_LEAVING);
    if (session->control.state == CONTROL_LEFT)
        membership_end(&session->membership, FATE_FINISHED);
    tear_down(session);
    return status;
}

vb_status vb_init(const vb_config *config, vb_comm **comm)
{
    if (!comm)
        return FAIL(VB_ERR_INVALID, "vb_init: comm is NULL");
    struct session *session = heap_calloc(1, sizeof *session);
    if (!session)
        return FAIL_WITHIN(VB_ERR_NOMEM, "vb_init");
    lock_init(&session->lock);
    list_init(&session->groups);
    engine_init(&session->engine);
    session->fork_depth = fd_fork_depth;
    session->holders = 1;
    session->service_loop = (struct loop){-1, -1};
    session->context = (struct transport_context){.settings = &session->settings,
                                                  .lock = &session->lock,
                                                  .counters = &session->counters,
                                                  .engine_loop = &session->engine.loop,
                                                  .link_loop = &session->service_loop,
                                                  .fault = generation_on_fault,
                                                  .owner = session};
    session->membership = (struct membership){.settings = &session->settings,
                                              .lock = &session->lock,
                                              .changed = &session->engine.changed,
                                              .loop = &session->service_loop,
                                              .roster = &session->roster,
                                              .control = &session->control,
                                              .wants_activities = report_send,
                                              .owner = session};
    control_init(&session->control, &session->service_loop, &session->roster, &session->settings,
                 &generation_control_handler, session);
    lock_acquire(&session->lock);
    vb_status status = open_session(session, config);
    if (status != VB_OK) {
        tear_down(session);
        return FAIL_WITHIN(status, "vb_init");
    }
    *comm = session->world;
    lock_release(&session->lock);
    return VB_OK;
}
