#include "session/routes.h"

#include <inttypes.h>

#include "base/log.h"
#include "transport/shm/shm.h"
#include "transport/tcp/tcp.h"
#include "transport/verbs/verbs.h"

static unsigned allowed_transports(const struct session *session)
{
    return session->settings.transports ? session->settings.transports
                                        : (1U << TRANSPORT_COUNT) - 1;
}

static struct address local_address(uint64_t id)
{
    struct short_text name = {""};
    text_append(name.text, sizeof name.text, "verbena-%016" PRIx64, id);
    return address_abstract(name.text);
}

vb_status routes_open_device(struct session *session, const struct topo *topo)
{
    struct rdma_survey *survey = &session->survey;
    if (session->settings.world_size == 1 || !(allowed_transports(session) & 1U << TRANSPORT_VERBS))
        return VB_OK;
    vb_status status = verbs_transport_open(&session->context, topo, &survey->nic,
                                            &session->transports[TRANSPORT_VERBS]);
    if (status != VB_OK && session->settings.transports)
        return FAIL_WITHIN(status, "VERBENA_TRANSPORT asks for verbs");
    if (status != VB_OK)
        text_copy(survey->problem, sizeof survey->problem, vb_last_error());
    return VB_OK;
}

/* TCP takes over from rails that were lost. In the first generation none has been, and a pair that
 * no rail joins shows a mistake in the set-up. */
static vb_status find_fallback(void *owner, int rank, struct transport **transport)
{
    struct session *session = owner;
    const struct roster *roster = &session->roster;
    unsigned common = roster->members[roster->rank]->transports & roster->members[rank]->transports;
    if (!roster->generation->number || !(common & 1U << TRANSPORT_TCP) ||
        roster_transport(roster, roster->rank, rank) != TRANSPORT_VERBS)
        return VB_ERR_MISMATCH;
    if (!session->survey.warned)
        log_warn("using TCP in place of RDMA to %s: %s", roster_name(roster, rank).text,
                 vb_last_error());
    session->survey.warned = true;

    if (!session->transports[TRANSPORT_TCP]) {
        TRY(tcp_transport_create(&session->context, &session->transports[TRANSPORT_TCP]));
        unsigned in_use = 0;
        for (int kind = 0; kind < TRANSPORT_COUNT; kind++)
            in_use |= (unsigned)(session->transports[kind] != NULL) << kind;
        TRY(engine_start(&session->engine, in_use));
    }
    *transport = session->transports[TRANSPORT_TCP];
    return VB_OK;
}

vb_status routes_offer(struct session *session, const struct address *listen,
                       Verbena__MemberInfo *info)
{
    info->transports = allowed_transports(session);
    if (session->transports[TRANSPORT_VERBS])
        info->fabric = (char *)session->survey.nic.fabric;
    else
        info->transports &= ~(1U << TRANSPORT_VERBS);

    struct address local = local_address(info->id);
    TRY(links_listen(&session->links, &session->context, listen, &local));
    info->link_port = listener_port(&session->links.network);
    return VB_OK;
}

static struct short_text transports_text(const Verbena__MemberInfo *info)
{
    struct short_text text = {""};
    for (int kind = 0; kind < TRANSPORT_COUNT; kind++)
        if (info->transports & 1U << kind)
            text_append(text.text, sizeof text.text, "%s%s", text.text[0] ? "," : "",
                        transport_names[kind]);
    if (info->fabric[0])
        text_append(text.text, sizeof text.text, " (on %s)", info->fabric);
    return text;
}

static vb_status fail_unreachable(const struct roster *roster, int peer)
{
    const Verbena__MemberInfo *own = roster->members[roster->rank], *theirs = roster->members[peer];
    return FAIL(
        VB_ERR_MISMATCH,
        "no transport joins %s, which has %s, and %s, which has %s%s; check VERBENA_TRANSPORT",
        roster_name(roster, roster->rank).text, transports_text(own).text,
        roster_name(roster, peer).text, transports_text(theirs).text,
        own->host == theirs->host ? "" : ", on another host");
}

/* Of a pair that falls back, the rank that knows why speaks. */
static bool warn_of_fallback(const struct roster *roster, const struct rdma_survey *survey,
                             int peer)
{
    const char *own = roster->members[roster->rank]->fabric,
               *theirs = roster->members[peer]->fabric;
    if (survey->problem[0] && (survey->nic.present || theirs[0]))
        log_warn("using TCP in place of RDMA: %s", survey->problem);
    else if (own[0] && theirs[0] && roster->rank < peer)
        log_warn("using TCP in place of RDMA: this port is on %s, and that of %s is on %s", own,
                 roster_name(roster, peer).text, theirs);
    else
        return false;
    return true;
}

static vb_status count_peers(struct session *session, int peers[TRANSPORT_COUNT])
{
    const struct roster *roster = &session->roster;
    for (int peer = 0; peer < roster->size; peer++) {
        if (peer == roster->rank)
            continue;
        enum transport_kind kind = roster_transport(roster, roster->rank, peer);
        if (kind == TRANSPORT_COUNT)
            return fail_unreachable(roster, peer);
        peers[kind]++;
        if (kind == TRANSPORT_TCP && !session->survey.warned)
            session->survey.warned = warn_of_fallback(roster, &session->survey, peer);
    }
    log_info("peers: %d over shm, %d over verbs, %d over tcp", peers[TRANSPORT_SHM],
             peers[TRANSPORT_VERBS], peers[TRANSPORT_TCP]);
    return VB_OK;
}

static vb_status use_device(struct session *session, bool has_peers)
{
    struct rdma_survey *survey = &session->survey;
    struct transport *device = session->transports[TRANSPORT_VERBS];
    int survivors = 0;
    for (int rank = 0; rank < session->roster.size; rank++)
        survivors += session->roster.members[rank]->previous_rank != VB_NEWCOMER;
    TRY(device->ops->renew(device, has_peers, survivors < survey->members));
    if (survey->registers)
        return VB_OK;
    struct pool_registrar registrar = device->ops->registrar(device);
    TRY(pool_set_registrar(session->pool, &registrar));
    survey->registers = true;
    return VB_OK;
}

static void drop_transport(struct session *session, enum transport_kind kind)
{
    if (session->transports[kind])
        session->transports[kind]->ops->destroy(session->transports[kind]);
    session->transports[kind] = NULL;
}

/* A job that is not elastic can only lose peers. */
static void close_unneeded(struct session *session, const int peers[TRANSPORT_COUNT])
{
    if (!peers[TRANSPORT_VERBS] && !session->survey.registers)
        drop_transport(session, TRANSPORT_VERBS);
    if (!peers[TRANSPORT_SHM])
        listener_close(&session->links.local);
    if (!peers[TRANSPORT_VERBS] && !peers[TRANSPORT_TCP])
        listener_close(&session->links.network);
}

vb_status routes_settle(struct session *session, unsigned *in_use)
{
    int peers[TRANSPORT_COUNT] = {0};
    TRY(count_peers(session, peers));
    if (peers[TRANSPORT_VERBS] || session->survey.registers)
        TRY(use_device(session, peers[TRANSPORT_VERBS] > 0));
    session->survey.members = session->roster.size;
    if (peers[TRANSPORT_TCP])
        TRY(tcp_transport_create(&session->context, &session->transports[TRANSPORT_TCP]));
    if (peers[TRANSPORT_SHM])
        TRY(shm_transport_create(&session->context, &session->transports[TRANSPORT_SHM]));
    if (!session->settings.elastic)
        close_unneeded(session, peers);
    for (int kind = 0; kind < TRANSPORT_COUNT; kind++)
        *in_use |= (unsigned)(peers[kind] > 0) << kind;
    return VB_OK;
}

void routes_drop(struct session *session)
{
    drop_transport(session, TRANSPORT_SHM);
    drop_transport(session, TRANSPORT_TCP);
}

static struct route find_route(void *owner, int rank)
{
    struct session *session = owner;
    const struct roster *roster = &session->roster;
    enum transport_kind kind = roster_transport(roster, roster->rank, rank);
    return (struct route){session->transports[kind],
                          kind == TRANSPORT_SHM
                              ? local_address(roster->members[rank]->id)
                              : roster_address(roster, rank, roster->members[rank]->link_port)};
}

const struct links_handler routes_handler = {find_route, find_fallback};

enum transport_kind routes_transport(const struct session *session, int rank)
{
    const struct link *link = links_peek(&session->links, rank);
    return link && link->transport == session->transports[TRANSPORT_TCP]
               ? TRANSPORT_TCP
               : roster_transport(&session->roster, session->roster.rank, rank);
}
