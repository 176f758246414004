/* What the rendezvous client does in etcd, twice a second: it renews this rank's lease, sees
 * whether the job has members, and points its one contact at the server that etcd names. A rank
 * that finds no server there, or a dead one, offers its own. */
#include <stdlib.h>
#include <string.h>

#include "membership/rendezvous_client.h"

#define LOOK_INTERVAL (500 * MILLISECOND)

static struct short_text own_server(const struct rendezvous_client *client)
{
    struct short_text text = {""};
    if (client->server)
        text_append(text.text, sizeof text.text, "%d %s", rendezvous_server_port(client->server),
                    client->context.info->address);
    return text;
}

static void point_contact(struct rendezvous_client *client, const char *place)
{
    char *host;
    int port = (int)strtol(place, &host, 10);
    struct address address =
        member_info_address(host + (*host == ' '), port, &client->addresses.store);
    struct endpoint endpoint = {.port = port};
    struct server_contact *contact = client->contacts;
    if (!address.length)
        return;
    text_copy(endpoint.host, sizeof endpoint.host, address_host(&address).text);
    if (client->contact_count && port == contact->endpoint.port &&
        strcmp(endpoint.host, contact->endpoint.host) == 0)
        return;
    rendezvous_client_hang_up(contact);
    *contact = (struct server_contact){.client = client, .endpoint = endpoint};
    client->contact_count = 1;
    rendezvous_client_review_contacts(client);
}

/* A replacement also revokes its predecessor's lease, which would otherwise hold up a new first
 * generation until it ran out. */
static vb_status keep_lease(struct rendezvous_client *client)
{
    struct registry *registry = &client->registry;
    struct failure_detector *detector = client->context.detector;
    int64_t asked = clock_now();
    TRY(registry_renew(registry, client->member ? client->context.info->id : 0));
    detector->own->lease = registry->lease;
    if (registry->enrolled)
        client->context.lease_renewed(client->context.owner,
                                      asked + registry->lease_seconds * SECOND);
    int64_t dead_lease = detector->predecessor && liveness_is_gone(detector->predecessor)
                             ? atomic_exchange(&detector->predecessor->lease, 0)
                             : 0;
    if (dead_lease)
        registry_revoke(registry, dead_lease);
    return VB_OK;
}

static vb_status consult_etcd(struct rendezvous_client *client)
{
    struct registry *registry = &client->registry;
    struct registry_view view;
    TRY(keep_lease(client));
    TRY(registry_look(registry, &view));
    if (!view.server.text[0] || (client->contacts->broke && client->contacts->calls > 1)) {
        rendezvous_client_try_hosting(client, &client->addresses.listen);
        if (client->server)
            TRY(registry_offer_server(registry, &view, own_server(client).text));
        TRY(registry_look(registry, &view));
    }
    if (strcmp(view.server.text, own_server(client).text) != 0)
        rendezvous_server_close(&client->server);
    if (!client->member && !client->first_generation && !view.has_members)
        client->revision = view.revision;
    bool changed = client->sees_members != view.has_members;
    client->sees_members = view.has_members;
    client->enrolled = registry->enrolled;
    signal_raise(client->context.changed);
    point_contact(client, view.server.text);
    if (changed)
        rendezvous_client_send_presence(client);
    return VB_OK;
}

void rendezvous_client_on_etcd_timer(struct timer *timer, int64_t now)
{
    struct rendezvous_client *client = container_of(timer, struct rendezvous_client, etcd_timer);
    loop_set_timer(&client->loop, timer, clock_now() + LOOK_INTERVAL);
    vb_status status = consult_etcd(client);
    if (status != VB_OK)
        rendezvous_client_note_problem(
            client, status == VB_ERR_PEER && clock_now() < client->deadline ? VB_OK : status);
}
