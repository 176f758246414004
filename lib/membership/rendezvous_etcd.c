/* The lobby thread's round of etcd: it keeps this rank's lease, sees whether the job has members,
 * and points the one line at the lobby that etcd names. Whoever finds none there, or a dead one,
 * offers its own. */
#include <stdlib.h>
#include <string.h>

#include "membership/rendezvous_client.h"

#define LOOK_INTERVAL (500 * MILLISECOND)

static struct short_text own_lobby(const struct rendezvous_client *lobby)
{
    struct short_text text = {""};
    if (lobby->host)
        text_append(text.text, sizeof text.text, "%d %s", rendezvous_server_port(lobby->host),
                    lobby->context.info->address);
    return text;
}

static void point_line(struct rendezvous_client *lobby, const char *place)
{
    char *host;
    int port = (int)strtol(place, &host, 10);
    struct address address =
        member_info_address(host + (*host == ' '), port, &lobby->addresses.store);
    struct endpoint endpoint = {.port = port};
    struct line *line = lobby->lines;
    if (!address.length)
        return;
    text_copy(endpoint.host, sizeof endpoint.host, address_host(&address).text);
    if (lobby->line_count && port == line->endpoint.port &&
        strcmp(endpoint.host, line->endpoint.host) == 0)
        return;
    rendezvous_client_hang_up(line);
    *line = (struct line){.lobby = lobby, .endpoint = endpoint};
    lobby->line_count = 1;
    rendezvous_client_review_lines(lobby);
}

/* A replacement also ends its predecessor's, which would hold up a founding until it ran out. */
static vb_status keep_lease(struct rendezvous_client *lobby)
{
    struct registry *registry = &lobby->registry;
    struct failure_detector *detector = lobby->context.detector;
    int64_t asked = clock_now();
    TRY(registry_renew(registry, lobby->member ? lobby->context.info->id : 0));
    detector->own->lease = registry->lease;
    if (registry->enrolled)
        lobby->context.lease_renewed(lobby->context.owner,
                                     asked + registry->lease_seconds * SECOND);
    int64_t dead_lease = detector->predecessor && liveness_is_gone(detector->predecessor)
                             ? atomic_exchange(&detector->predecessor->lease, 0)
                             : 0;
    if (dead_lease)
        registry_revoke(registry, dead_lease);
    return VB_OK;
}

static vb_status consult_etcd(struct rendezvous_client *lobby)
{
    struct registry *registry = &lobby->registry;
    struct registry_view view;
    TRY(keep_lease(lobby));
    TRY(registry_look(registry, &view));
    if (!view.lobby.text[0] || (lobby->lines->broke && lobby->lines->calls > 1)) {
        rendezvous_client_try_hosting(lobby, &lobby->addresses.listen);
        if (lobby->host)
            TRY(registry_offer_lobby(registry, &view, own_lobby(lobby).text));
        TRY(registry_look(registry, &view));
    }
    if (strcmp(view.lobby.text, own_lobby(lobby).text) != 0)
        rendezvous_server_close(&lobby->host);
    if (!lobby->member && !lobby->founded && !view.has_members)
        lobby->revision = view.revision;
    bool changed = lobby->sees_members != view.has_members;
    lobby->sees_members = view.has_members;
    lobby->enrolled = registry->enrolled;
    signal_raise(lobby->context.changed);
    point_line(lobby, view.lobby.text);
    if (changed)
        rendezvous_client_say_present(lobby);
    return VB_OK;
}

void rendezvous_client_on_etcd_timer(struct timer *timer, int64_t now)
{
    struct rendezvous_client *lobby = container_of(timer, struct rendezvous_client, etcd_timer);
    loop_set_timer(&lobby->loop, timer, clock_now() + LOOK_INTERVAL);
    vb_status status = consult_etcd(lobby);
    if (status != VB_OK)
        rendezvous_client_note_problem(
            lobby, status == VB_ERR_PEER && clock_now() < lobby->deadline ? VB_OK : status);
}
