/* The client has a contact for each place where a server may be: the job's endpoints, or the one
 * address that etcd names. It tells each server who this rank is, and hears who
 * waits, or that a first generation has been formed. Before it calls an endpoint on its own host,
 * it tries to host the server there itself. */
#include "membership/rendezvous_client.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/log.h"
#include "base/message.h"
#include "bootstrap/failure.h"
#include "membership/vote.h"

#define FIRST_PAUSE (200 * MICROSECOND) /* between calls, times the square of their count */
#define RESETS_MAX 16                   /* in a row; after more, the server counts as dead */
#define CONNECT_PATIENCE_MS 500
#define MEMBER_PATIENCE_MS 2000
#define TURN_MS 1000 /* for one of several addresses; it grows, in case the server is only slow */
/* How long past the deadline a server may take to name the absent ranks. */
#define LAST_ANSWER_PATIENCE (2 * SECOND)

/* ---- Talking ---- */

static const struct settings *settings_of(const struct rendezvous_client *client)
{
    return client->context.settings;
}

static bool is_member(const struct rendezvous_client *client)
{
    return *client->context.latest;
}

/* In a job of a fixed size, a rank has no more business with the server after its answer. */
static bool is_done(const struct rendezvous_client *client)
{
    return !settings_of(client)->elastic && (client->first_generation || client->status != VB_OK);
}

static void send_to(struct server_contact *contact, Verbena__ToRendezvous message)
{
    message.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&verbena__to_rendezvous__descriptor);
    if (contact->connection)
        connection_send(contact->connection, &message.base);
}

static void send_to_all(struct rendezvous_client *client, Verbena__ToRendezvous message)
{
    for (size_t i = 0; i < client->contact_count; i++)
        send_to(&client->contacts[i], message);
}

static void send_presence(struct server_contact *contact)
{
    struct rendezvous_client *client = contact->client;
    if (!contact->connection) /* the worker may be writing the lookup */
        return;
    Verbena__Presence presence = VERBENA__PRESENCE__INIT;
    presence.endpoint = contact - client->contacts;
    presence.job_name = (char *)settings_of(client)->job_id;
    presence.min_nodes = (uint32_t)settings_of(client)->min_replicas;
    presence.max_nodes = (uint32_t)settings_of(client)->max_replicas;
    /* Which of a rank's addresses is right depends on which of the server's answers. */
    const struct rendezvous_addresses *addresses = &contact->lookup.addresses;
    Verbena__MemberInfo info = *client->context.info;
    struct short_text offer;
    if (addresses->offer.length &&
        strcmp(address_host(&addresses->listen).text,
               address_host(&client->context.addresses->listen).text) == 0) {
        offer = address_host(&addresses->offer);
        info.address = offer.text;
        info.aliases = (char *)addresses->aliases;
    }
    presence.info = &info;
    presence.world_size = settings_of(client)->elastic ? 0 : settings_of(client)->world_size;
    presence.gave_up_after_ms = client->has_given_up ? settings_of(client)->join_timeout_ms : 0;
    presence.member = is_member(client);
    presence.job = presence.member ? (*client->context.latest)->job : 0;
    presence.order = (int32_t)settings_of(client)->rank;
    presence.restarts = client->context.detector->own->restarts;
    presence.predecessor = client->predecessor.size ? &client->predecessor : NULL;
    presence.sees_members = client->sees_members;
    presence.saw_group = client->saw_group;
    send_to(contact, (Verbena__ToRendezvous){.kind_case = VERBENA__TO_RENDEZVOUS__KIND_PRESENCE,
                                             .presence = &presence});
}

static void send_presence_to_all(struct rendezvous_client *client)
{
    for (size_t i = 0; i < client->contact_count; i++)
        send_presence(&client->contacts[i]);
}

/* ---- Why a joiner waits ---- */

/* With the last error. VB_OK means that the wait goes on. */
static void note_problem(struct rendezvous_client *client, vb_status status)
{
    if (client->status != VB_OK)
        return;
    client->status = status;
    text_copy(client->problem, sizeof client->problem, vb_last_error());
    if (status != VB_OK)
        client->context.changed(client->context.owner, NULL);
}

/* A stopped process keeps its port, so no other on its host can take the server over. */
static void note_silence(struct rendezvous_client *client, const char *place)
{
    error_set("nothing answers at %s: that host is down or cut off, or the process that listens "
              "there is stopped, and must be continued or killed",
              place);
    note_problem(client, VB_OK);
}

/* Of a job of a fixed size. */
static struct short_text name_host(const struct settings *settings)
{
    return settings->store_rank < 0 ? text_format("the first node's first rank")
                                    : text_format("rank %" PRId64, settings->store_rank);
}

/* In a job of a fixed size: has the server fail all ranks. Gives whether it may still answer, and
 * words the last error for the case that it does not. */
static bool give_up(struct rendezvous_client *client)
{
    const struct settings *settings = settings_of(client);
    bool may_answer = client->server, has_answered = false;
    if (!client->has_given_up) {
        client->has_given_up = true;
        send_presence_to_all(client);
    }
    for (size_t i = 0; i < client->contact_count; i++) {
        may_answer |= !client->contacts[i].broke;
        has_answered |= client->contacts[i].has_answered;
    }
    struct short_text host = name_host(settings);
    if (has_answered)
        error_set("%s's rendezvous server at %.300s has stopped answering", host.text,
                  settings->endpoints);
    else
        error_set("%s %s at %.300s within %" PRId64 " ms (VERBENA_JOIN_TIMEOUT_MS): %s; check that "
                  "MASTER_ADDR or VERBENA_RDZV_ENDPOINT names %s's host, and that no firewall "
                  "blocks the port",
                  host.text,
                  client->server ? "did not reach its own rendezvous server"
                                 : "never came: found no rendezvous server",
                  settings->endpoints, settings->join_timeout_ms, client->problem, host.text);
    return may_answer;
}

/* Ends a joiner's wait at its deadline, and gives when to look again. A replacement waits for as
 * long as the job runs. Its failure would use up a restart, and after the last one its launcher
 * would end the healthy ranks beside it. */
static int64_t check_deadline(struct rendezvous_client *client, int64_t now)
{
    const struct rendezvous_context *context = &client->context;
    int64_t timeout_ms = context->settings->join_timeout_ms;
    const char *reason = client->problem;
    bool job_runs = false;
    for (size_t i = client->contact_count; i--;) {
        const Verbena__Queue *queue = client->contacts[i].queue;
        reason = queue ? queue->wait_reason : reason;
        job_runs |= queue && queue->claimed;
    }
    client->deadline = context->detector->predecessor && job_runs
                           ? NEVER
                           : MIN(client->deadline, clock_add_ms(now, timeout_ms));
    if (now < client->deadline)
        return client->deadline;
    if (context->settings->elastic)
        error_set("this rank was not taken into the job within %" PRId64
                  " ms (VERBENA_JOIN_TIMEOUT_MS): %s",
                  timeout_ms, context->etcd_problem[0] ? context->etcd_problem : reason);
    else if (give_up(client) && now < client->deadline + LAST_ANSWER_PATIENCE)
        return client->deadline + LAST_ANSWER_PATIENCE;
    note_problem(client, VB_ERR_TIMEOUT);
    return NEVER;
}

/* ---- Listening ---- */

/* Joiners gather at the first server that answers. */
const Verbena__Queue *rendezvous_client_queue(const struct rendezvous_client *client)
{
    for (size_t i = 0; client && i < client->contact_count; i++)
        if (client->contacts[i].queue && client->contacts[i].queue->n_joiners)
            return client->contacts[i].queue;
    return NULL;
}

static void review_soon(struct rendezvous_client *client)
{
    loop_set_timer(client->context.loop, &client->timer, 0);
}

static void hang_up(struct server_contact *contact)
{
    connection_close(&contact->connection);
    message_free(&contact->queue);
    contact->answers = false;
    int64_t calls = MIN(contact->lookup.attempt + 1, 100);
    contact->next_call = loop_now(contact->client->context.loop) +
                         MIN(FIRST_PAUSE * calls * calls, RENDEZVOUS_CALL_INTERVAL);
}

/* A predecessor's death says nothing of a group that has been made whole without this rank. */
static void note_group(struct rendezvous_client *client, const Verbena__Queue *queue)
{
    bool is_surplus =
        client->predecessor.size && (queue->full || queue->job != client->predecessor.job);
    if (client->saw_group && !is_surplus)
        return;
    client->saw_group = true;
    client->is_spare |= is_surplus;
    if (is_surplus)
        client->predecessor.size = 0;
    send_presence_to_all(client);
}

static void take_first_generation(struct server_contact *contact, ProtobufCBinaryData packed)
{
    struct rendezvous_client *client = contact->client;
    vb_status status = generation_unpack(packed, &client->first_generation);
    if (status != VB_OK || generation_find(client->first_generation, client->context.info->id) < 0)
        message_free(&client->first_generation);
    if (status == VB_ERR_NOMEM)
        note_problem(client, status);
    client->met_at = contact->lookup.addresses.store;
}

static void on_news(struct connection *connection, const void *received)
{
    const Verbena__FromRendezvous *news = received;
    struct server_contact *contact = connection->owner;
    struct rendezvous_client *client = contact->client;
    const Verbena__Generation *heard = NULL;
    contact->answers = contact->has_answered = true;
    contact->broke = false;
    review_soon(client);
    switch (news->kind_case) {
    case VERBENA__FROM_RENDEZVOUS__KIND_QUEUE:
        contact->lookup.attempt = 0;
        message_free(&contact->queue);
        contact->queue = message_copy(news->queue);
        if (news->queue->claimed && !is_member(client) && !client->first_generation)
            note_group(client, news->queue);
        break;
    case VERBENA__FROM_RENDEZVOUS__KIND_FIRST_GENERATION:
        if (!client->first_generation)
            take_first_generation(contact, news->first_generation);
        break;
    case VERBENA__FROM_RENDEZVOUS__KIND_FAILURE:
        note_problem(client, failure_to_error(news->failure));
        break;
    case VERBENA__FROM_RENDEZVOUS__KIND_LATER:
        heard = generation_is_sound(news->later) ? news->later : NULL;
        break;
    case VERBENA__FROM_RENDEZVOUS__KIND_REPLACED_BY:
        contact->twin = &client->contacts[news->replaced_by % client->contact_count];
        hang_up(contact);
        break;
    case VERBENA__FROM_RENDEZVOUS__KIND_REFUSAL:
        error_set("the rendezvous server at %s refuses this rank: %s",
                  contact->lookup.endpoint.host, news->refusal->text);
        note_problem(client, news->refusal->status == VB_ERR_PEER ? VB_ERR_PEER : VB_ERR_MISMATCH);
        break;
    case VERBENA__FROM_RENDEZVOUS__KIND_FINISH:
        if (!is_member(client))
            client->context.detector->own->fate =
                news->finish->status ? FATE_STOPPED : FATE_UNNEEDED;
        error_set("the job ended before this rank was taken in%s%s",
                  news->finish->status ? ": " : "", news->finish->text);
        note_problem(client, VB_ERR_ABORTED);
        break;
    default:
        break;
    }
    client->context.changed(client->context.owner, heard);
}

static void on_broken(struct connection *connection)
{
    struct server_contact *contact = connection->owner;
    struct rendezvous_client *client = contact->client;
    const struct settings *settings = settings_of(client);
    bool is_turned_away =
        !contact->answers && (!connection->error || connection->error == ECONNREFUSED);
    if (!settings->elastic && contact->has_answered && is_turned_away)
        note_problem(client, FAIL(VB_ERR_PEER,
                                  "%s, which ran the rendezvous server, left before all ranks had "
                                  "met; see its output",
                                  name_host(settings).text));
    const struct endpoint *endpoint = &contact->lookup.endpoint;
    if (connection->denied)
        error_prefix("this rank is refused at %s, port %d", endpoint->host, endpoint->port);
    else
        error_set("no rendezvous server answers at %s, port %d: %s%s", endpoint->host,
                  endpoint->port, vb_last_error(),
                  !contact->answers && !connection->error
                      ? "; another program may listen there, or another release of Verbena"
                  : settings->elastic
                      ? "; one of the job's ranks must run on the host of that endpoint"
                      : "");
    note_problem(client, connection->denied ? VB_ERR_MISMATCH : VB_OK);
    contact->broke |= !connection_was_reset(connection) || contact->lookup.attempt > RESETS_MAX;
    hang_up(contact);
    review_soon(contact->client);
}

/* ---- Calling ---- */

static void try_hosting(struct rendezvous_client *client, const struct address *address)
{
    const struct rendezvous_context *context = &client->context;
    if (client->server)
        return;
    errno = 0;
    vb_status status = rendezvous_server_open(context->settings, context->loop, context->info->id,
                                              context->latest, address, &client->server);
    if (status == VB_OK)
        log_info("hosting the rendezvous server at port %d",
                 rendezvous_server_port(client->server));
    if (status == VB_OK || context->settings->elastic)
        return;
    if (errno == EADDRINUSE || errno == EACCES)
        error_set("%s; choose a free port with MASTER_PORT or VERBENA_RDZV_ENDPOINT%s",
                  vb_last_error(),
                  errno == EADDRINUSE ? ", and check that no other process has this RANK" : "");
    note_problem(client, FAIL_WITHIN(status, "%s cannot start the rendezvous server",
                                     name_host(context->settings).text));
}

static void call(struct server_contact *contact, vb_status lookup_status)
{
    static const struct connection_handler handler = {&verbena__from_rendezvous__descriptor,
                                                      CONNECTION_MESSAGE_MAX, on_news, on_broken};
    struct rendezvous_client *client = contact->client;
    if (lookup_status != VB_OK)
        note_problem(client, VB_OK);
    if (contact->lookup.hosting.length && !is_done(client))
        try_hosting(client, &contact->lookup.hosting);
    if (is_done(client))
        return;
    contact->lookup.attempt++;
    if (lookup_status == VB_OK &&
        connection_call(client->context.loop, &contact->lookup.address, settings_of(client)->token,
                        SERVICE_ENDPOINT, &handler, contact, &contact->connection) == VB_OK) {
        send_presence(contact);
        return;
    }
    if (lookup_status == VB_OK)
        note_problem(client, VB_OK);
    contact->broke |= !settings_of(client)->elastic;
    hang_up(contact);
}

static void on_looked_up(struct worker_request *lookup, vb_status status)
{
    struct server_contact *contact = container_of(lookup, struct server_contact, lookup);
    contact->is_looking_up = false;
    call(contact, status);
    review_soon(contact->client);
}

/* Names are looked up afresh, since a host may come back at another address. The server of a job
 * of a fixed size never does. */
static void start_call(struct server_contact *contact)
{
    const struct settings *settings = settings_of(contact->client);
    contact->twin = NULL;
    if (settings_use_etcd(settings) || (!settings->elastic && contact->has_answered)) {
        call(contact, VB_OK);
        return;
    }
    contact->is_looking_up = true;
    contact->lookup.done = on_looked_up;
    worker_submit(contact->client->context.worker, &contact->lookup);
}

/* A host that is down answers nothing, and the kernel tries again ever more slowly. So a member
 * soon calls afresh: the host may be back any moment, with a server that knows nothing of the job.
 */
static void hang_up_if_silent(struct server_contact *contact)
{
    struct rendezvous_client *client = contact->client;
    int64_t timeout_ms = settings_of(client)->heartbeat_timeout_ms;
    if (is_member(client))
        timeout_ms = MIN(timeout_ms, MEMBER_PATIENCE_MS);
    if (!contact->answers && !connection_is_established(contact->connection))
        timeout_ms = MIN(timeout_ms, CONNECT_PATIENCE_MS);
    if (!contact->has_answered && contact->lookup.has_other_addresses)
        timeout_ms = MIN(timeout_ms, TURN_MS * (1 + contact->silences));
    if (!connection_is_silent(contact->connection, timeout_ms))
        return;
    contact->silences += connection_is_established(contact->connection);
    char place[HOST_NAME_CAPACITY + 16] = "";
    endpoint_format(&contact->lookup.endpoint, place, sizeof place);
    note_silence(client, place);
    contact->broke |= is_member(client);
    hang_up(contact);
}

/* Reads the predecessor's liveness page. Gives whether that differs from what the server was
 * told. */
static bool describe_predecessor(struct rendezvous_client *client)
{
    struct liveness_page *page = client->context.detector->predecessor;
    Verbena__Predecessor *told = &client->predecessor;
    if (!page || !page->size || page->fate == FATE_FINISHED || client->first_generation ||
        is_member(client) || client->is_spare || (told->size && told->voted == vote_is_cast(page)))
        return false;
    told->job = page->job;
    told->generation = page->generation;
    told->rank = page->rank;
    told->size = page->size;
    told->voted = vote_is_cast(page);
    return true;
}

/* Whether another contact is connected to the same server. The twins may form a circle. */
static bool has_connected_twin(const struct server_contact *contact)
{
    for (int steps = ENDPOINTS_MAX; steps-- && (contact = contact->twin);)
        if (contact->connection)
            return true;
    return false;
}

/* A member wants every contact, and a joiner only those up to the first that answers. */
static void review(struct timer *timer, int64_t now)
{
    struct rendezvous_client *client = container_of(timer, struct rendezvous_client, timer);
    int64_t next = NEVER;
    bool wanted = !is_done(client);
    if (describe_predecessor(client))
        send_presence_to_all(client);
    for (struct server_contact *contact = client->contacts;
         contact < client->contacts + client->contact_count; contact++) {
        if (has_connected_twin(contact))
            continue;
        if (contact->connection && !wanted)
            hang_up(contact);
        if (contact->connection)
            hang_up_if_silent(contact);
        if (wanted && !contact->connection && !contact->is_looking_up && now >= contact->next_call)
            start_call(contact);
        if (wanted && !contact->answers && !contact->is_looking_up)
            next = MIN(next,
                       contact->connection ? now + RENDEZVOUS_CALL_INTERVAL : contact->next_call);
        wanted &= is_member(client) || !contact->answers;
    }
    if (!is_member(client) && !is_done(client)) {
        int64_t due = check_deadline(client, now);
        next = MIN(next, due);
    }
    loop_set_timer(client->context.loop, timer, next);
}

void rendezvous_client_beat(struct rendezvous_client *client)
{
    for (size_t i = 0; i < client->contact_count; i++)
        if (client->contacts[i].connection)
            connection_send(client->contacts[i].connection, NULL);
    if (client->server)
        rendezvous_server_beat(client->server);
    review_soon(client);
}

/* ---- With etcd ---- */

static struct short_text own_place(const struct rendezvous_client *client)
{
    if (!client->server)
        return (struct short_text){""};
    return text_format("%d %s", rendezvous_server_port(client->server),
                       client->context.info->address);
}

struct short_text rendezvous_client_offer(struct rendezvous_client *client)
{
    /* While the job has members, they judge: a joiner may be the one that is cut off. */
    bool is_dead = client->contacts->broke && client->contacts->lookup.attempt > 1 &&
                   (is_member(client) || !client->sees_members);
    if (client->contact_count && !is_dead)
        return (struct short_text){""};
    try_hosting(client, &client->context.addresses->listen);
    if (!client->server) {
        error_prefix("this rank cannot start the rendezvous server");
        note_problem(client, VB_OK);
    }
    return own_place(client);
}

void rendezvous_client_point(struct rendezvous_client *client, const char *place, bool sees_members)
{
    struct server_contact *contact = client->contacts;
    char *host;
    int port = (int)strtol(place, &host, 10);
    struct address address =
        member_info_address(host + (*host == ' '), port, &client->context.addresses->store);
    if (!is_member(client) && client->sees_members != sees_members) {
        client->sees_members = sees_members;
        send_presence_to_all(client);
    }
    if (place[0] && strcmp(place, own_place(client).text) != 0)
        rendezvous_server_close(&client->server);
    if (client->contact_count && address.length &&
        memcmp(&address.any, &contact->lookup.address.any, address.length) == 0)
        return;
    hang_up(contact);
    *contact = (struct server_contact){client, {.endpoint.port = port, .address = address}};
    client->contact_count = address.length > 0;
    if (address.length)
        text_copy(contact->lookup.endpoint.host, sizeof contact->lookup.endpoint.host,
                  address_host(&address).text);
    review_soon(client);
}

/* ---- The rest ---- */

vb_status rendezvous_client_open(const struct rendezvous_context *context,
                                 struct rendezvous_client **client)
{
    const struct settings *settings = context->settings;
    struct endpoint endpoints[ENDPOINTS_MAX];
    struct rendezvous_client *made = *client = heap_calloc(1, sizeof *made);
    if (!made)
        return VB_ERR_NOMEM;
    made->context = *context;
    made->timer.expired = review;
    made->deadline = NEVER;
    verbena__predecessor__init(&made->predecessor);
    note_silence(made, settings->endpoints);
    if (!settings_use_etcd(settings))
        made->contact_count = endpoints_parse(settings->endpoints, endpoints);
    for (size_t i = 0; i < ENDPOINTS_MAX; i++)
        made->contacts[i].client = made;
    for (size_t i = 0; i < made->contact_count; i++)
        made->contacts[i].lookup.endpoint = endpoints[i];
    review_soon(made);
    return VB_OK;
}

void rendezvous_client_close(struct rendezvous_client **client)
{
    struct rendezvous_client *old = *client;
    if (!old)
        return;
    for (size_t i = 0; i < old->contact_count; i++)
        hang_up(&old->contacts[i]);
    rendezvous_server_close(&old->server);
    loop_set_timer(old->context.loop, &old->timer, NEVER);
    message_free(&old->first_generation);
    free(old);
    *client = NULL;
}

void rendezvous_client_claim(struct rendezvous_client *client)
{
    if (!is_done(client))
        send_presence_to_all(client);
    review_soon(client);
}

void rendezvous_client_dismiss(struct rendezvous_client *client, uint64_t joiner)
{
    send_to_all(client, (Verbena__ToRendezvous){.kind_case = VERBENA__TO_RENDEZVOUS__KIND_DISMISS,
                                                .dismiss = joiner});
}

void rendezvous_client_finish(struct rendezvous_client *client, vb_status status)
{
    struct kept_error reason = keep_error();
    Verbena__Failure failure = failure_of(status, status == VB_OK ? "" : reason.text);
    send_to_all(client, (Verbena__ToRendezvous){.kind_case = VERBENA__TO_RENDEZVOUS__KIND_FINISH,
                                                .finish = &failure});
    /* This process may end before its own server has read that. */
    if (client->server)
        rendezvous_server_finish(client->server, &failure);
}
