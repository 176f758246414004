/* The server's clients are joiners, which wait, and members. A member's connection *claims* the
 * server for a running job. An unclaimed server forms the first generation once first_generation.c
 * allows it. A claimed one only tells the members who waits, and their next vote takes those in.
 *
 * In a job of a fixed size, nobody is taken in later. The first thing that dooms such a job fails
 * all its ranks, also those that call afterwards. */
#include "membership/rendezvous_server.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/message.h"
#include "bootstrap/failure.h"
#include "bootstrap/member_info.h"
#include "control/heartbeat.h"
#include "membership/first_generation.h"

/* Changes that come together reach the members as one. */
#define NEWS_INTERVAL (5 * MILLISECOND)
/* How many copies of a first generation may wait for room in their sockets. */
#define UNFLUSHED_MAX 16
/* A rank that has only lost its connection calls again within this time. */
#define RETURN_PATIENCE (500 * MILLISECOND)

/* A joiner or a member. */
struct client {
    struct rendezvous_server *server;
    struct list node;
    struct connection *connection;
    Verbena__Presence *presence;
    bool informed;    /* of the present queue */
    bool is_owed;     /* the first generation */
    int64_t due_back; /* once it has departed */
};

struct rendezvous_server {
    const struct settings *settings;
    struct loop *loop;
    Verbena__Generation *const *latest;
    struct listener listener;
    struct list members, joiners;
    struct first_generation first_generation;
    Verbena__Generation *first; /* that was formed here, while any member is connected */
    ProtobufCBinaryData packed_first;
    int64_t missing; /* how many more joiners would make the job's maximum */
    bool finished;
    bool changed; /* a client has come, changed or gone since the last news */
    int64_t last_news;
    uint64_t told_job; /* that the joiners know to be running */
    struct timer news_timer;

    /* In a job of a fixed size. */
    struct list departed; /* joiners that have lost their connections */
    vb_status failure;
    struct kept_error reason;
    int64_t told_count;
    bool told[]; /* of the failure, by rank */
};

static void send_to(struct client *client, Verbena__FromRendezvous__KindCase kind, const void *body)
{
    Verbena__FromRendezvous message = VERBENA__FROM_RENDEZVOUS__INIT;
    message.kind_case = kind;
    message.queue = (void *)body; /* every case is a pointer in one union */
    if (kind == VERBENA__FROM_RENDEZVOUS__KIND_FIRST_GENERATION)
        message.first_generation = client->server->packed_first;
    if (client->connection)
        connection_send(client->connection, &message.base);
}

static void schedule_news(struct rendezvous_server *server)
{
    loop_set_timer(server->loop, &server->news_timer,
                   server->changed ? server->last_news + NEWS_INTERVAL
                                   : server->first_generation.next_try);
}

static void note_change(struct rendezvous_server *server)
{
    server->changed = true;
    schedule_news(server);
}

static void note_new_queue(struct rendezvous_server *server)
{
    note_change(server);
    list_for_each (member, &server->members, struct client, node)
        member->informed = false;
}

static void drop(struct client *client)
{
    if (client->presence && !client->presence->member)
        note_new_queue(client->server);
    note_change(client->server);
    list_remove(&client->node);
    connection_close(&client->connection);
    message_free(&client->presence);
    free(client);
}

/* With the last error. */
static void refuse(struct client *client, vb_status status)
{
    Verbena__Failure failure = failure_of(status, vb_last_error());
    send_to(client, VERBENA__FROM_RENDEZVOUS__KIND_REFUSAL, &failure);
    drop(client);
}

/* A caller that is no rank may be `verbena run`, which must learn whose ranks have the port. */
static void send_away(struct client *client)
{
    const struct settings *settings = client->server->settings;
    Verbena__FromRendezvous message = VERBENA__FROM_RENDEZVOUS__INIT;
    message.kind_case = VERBENA__FROM_RENDEZVOUS__KIND_JOB_NAME;
    message.job_name = (char *)settings->job_id;
    message.min_nodes = (uint32_t)settings->min_replicas;
    message.max_nodes = (uint32_t)settings->max_replicas;
    connection_send(client->connection, &message.base);
    drop(client);
}

/* ---- The failure of a job of a fixed size ---- */

/* A rank that calls again after it was told wants the next server at this port, and goes on calling
 * if it gets no answer. After a mismatch, though, the caller may be one more with that rank. */
static void tell_failure(struct client *client, uint32_t rank)
{
    struct rendezvous_server *server = client->server;
    bool is_known = rank < server->settings->world_size, is_news = is_known && !server->told[rank];
    Verbena__Failure failure = failure_of(server->failure, server->reason.text);
    if (is_news || !is_known || server->failure == VB_ERR_MISMATCH)
        send_to(client, VERBENA__FROM_RENDEZVOUS__KIND_FAILURE, &failure);
    if (is_news)
        server->told[rank] = true;
    server->told_count += is_news;
    drop(client);
}

/* With the last error. */
static void fail_all(struct rendezvous_server *server, vb_status status)
{
    server->failure = status == VB_ERR_NOMEM ? VB_ERR_PEER : status;
    server->reason = keep_error();
    list_for_each (joiner, &server->joiners, struct client, node)
        tell_failure(joiner, joiner->presence->order);
    list_for_each (joiner, &server->departed, struct client, node)
        tell_failure(joiner, joiner->presence->order);
}

static void check_departures(struct rendezvous_server *server, int64_t now)
{
    list_for_each (joiner, &server->departed, struct client, node) {
        if (now <= joiner->due_back)
            continue;
        fail_all(server,
                 FAIL(VB_ERR_PEER, "rank %d (%s) left before all ranks had met; see its output",
                      joiner->presence->order, member_info_name(joiner->presence->info).text));
        return;
    }
}

bool rendezvous_server_expects_latecomers(const struct rendezvous_server *server)
{
    return server->failure == VB_ERR_MISMATCH ||
           (server->failure == VB_ERR_PEER && server->told_count < server->settings->world_size);
}

/* ---- Clients ---- */

static vb_status check_fit(const Verbena__MemberInfo *joiner, const struct client *other)
{
    const Verbena__MemberInfo *info = other->presence->info;
    struct short_text name = member_info_name(info);
    TRY(member_info_check_settings(joiner, "this rank", info, name.text));
    if (member_info_transport(joiner, info) == TRANSPORT_COUNT)
        return FAIL(VB_ERR_MISMATCH, "no transport joins this rank and %s; check VERBENA_TRANSPORT",
                    name.text);
    return VB_OK;
}

/* Refuses a joiner whose settings or transports do not fit the others'. It would otherwise fail the
 * generation that takes it in. */
static vb_status check_joiner(const struct rendezvous_server *server, const struct client *joiner)
{
    list_for_each (member, &server->members, struct client, node)
        TRY(check_fit(joiner->presence->info, member));
    list_for_each (other, &server->joiners, struct client, node) {
        if (other == joiner)
            break;
        TRY(check_fit(joiner->presence->info, other));
    }
    return VB_OK;
}

/* A member that was cut off for long may know of no rank that is left to tell it so. */
static void tell_if_left_out(struct client *member)
{
    const Verbena__Generation *latest = *member->server->latest;
    if (latest && latest->job == member->presence->job &&
        generation_find(latest, member->presence->info->id) < 0)
        send_to(member, VERBENA__FROM_RENDEZVOUS__KIND_LATER, latest);
}

static void note_new_member(struct rendezvous_server *server, struct client *member)
{
    server->first_generation.knew_group = true;
    member->informed = false;
    list_remove(&member->node);
    list_append(&server->members, &member->node);
    tell_if_left_out(member);
    list_for_each (joiner, &server->joiners, struct client, node) {
        vb_status status = check_fit(joiner->presence->info, member);
        if (status != VB_OK)
            refuse(joiner, status);
    }
}

/* The rank has called again, and the end of its last connection has not shown here yet. Or two of
 * its endpoints lead here, which it must learn, or each call would end the other for ever. */
static void drop_namesake(struct list *clients, const Verbena__Presence *presence)
{
    Verbena__FromRendezvous message = VERBENA__FROM_RENDEZVOUS__INIT;
    message.kind_case = VERBENA__FROM_RENDEZVOUS__KIND_REPLACED_BY;
    message.replaced_by = presence->endpoint;
    list_for_each (client, clients, struct client, node) {
        if (client->presence->info->id != presence->info->id)
            continue;
        connection_send(client->connection, &message.base);
        drop(client);
    }
}

static void make_first_member(struct rendezvous_server *server, struct client *client)
{
    client->is_owed = true;
    client->presence->member = true;
    client->presence->job = server->first->job;
    list_remove(&client->node);
    list_append(&server->members, &client->node);
}

static vb_status check_job(const struct settings *settings, const Verbena__Presence *presence)
{
    if (strcmp(presence->job_name, settings->job_id) != 0)
        return FAIL(VB_ERR_MISMATCH,
                    "it serves the job \"%.200s\", and this rank's VERBENA_JOB_ID is \"%.200s\"; "
                    "give each job a port of its own, and all its ranks the same id",
                    settings->job_id, presence->job_name);
    if (settings->elastic == (presence->world_size > 0) || (presence->member && !settings->elastic))
        return FAIL(VB_ERR_MISMATCH, "only one of the two has VERBENA_MIN_REPLICAS or "
                                     "VERBENA_MAX_REPLICAS; set them alike on all ranks");
    return VB_OK;
}

static void add_joiner(struct rendezvous_server *server, struct client *client)
{
    list_enlist(&server->joiners, &client->node);
    list_for_each (old, &server->departed, struct client, node)
        if (old->presence->order == client->presence->order)
            drop(old);
    if (--server->missing == 0) /* the job may start at once */
        server->last_news = 0;
    note_new_queue(server);
    vb_status status = server->settings->elastic ? check_joiner(server, client) : VB_OK;
    if (status != VB_OK)
        refuse(client, status);
}

static void on_presence(struct client *client, const Verbena__Presence *presence)
{
    struct rendezvous_server *server = client->server;
    /* A member repeats itself while it lacks a quorum. A rank of the first generation may also say
     * once more that it waits, before it has read that it is a member. Or it has lost that message
     * with its connection. */
    if (client->presence && client->presence->member) {
        tell_if_left_out(client);
        return;
    }
    bool is_sound = member_info_is_sound(presence->info);
    bool has_missed_it = is_sound && !presence->member && server->first &&
                         generation_find(server->first, presence->info->id) >= 0;
    /* After the finish, a joiner is for the next job here, and calls again. */
    if (server->finished && !has_missed_it) {
        drop(client);
        return;
    }
    vb_status status = check_job(server->settings, presence);
    if (status != VB_OK) {
        refuse(client, status);
        return;
    }
    if (server->failure != VB_OK) {
        tell_failure(client, presence->order);
        return;
    }
    Verbena__Presence *copy = is_sound ? message_copy(presence) : NULL;
    if (!copy) {
        drop(client);
        return;
    }
    if (!client->presence) {
        drop_namesake(&server->members, presence);
        drop_namesake(&server->joiners, presence);
    }
    if (client->presence)
        note_new_queue(server);
    note_change(server);
    message_free(&client->presence);
    client->presence = copy;
    if (presence->member)
        note_new_member(server, client);
    else if (has_missed_it)
        make_first_member(server, client);
    else
        add_joiner(server, client);
}

static void on_dismiss(struct rendezvous_server *server, const Verbena__MemberInfo *proposer,
                       uint64_t id)
{
    list_for_each (joiner, &server->joiners, struct client, node)
        if (joiner->presence->info->id == id)
            refuse(joiner,
                   FAIL(VB_ERR_PEER,
                        "the job's ranks on %s got no answer from this one at %s; if it was "
                        "running, set VERBENA_SOCKET_IFNAME",
                        proposer->host_name, joiner->presence->info->address));
}

void rendezvous_server_finish(struct rendezvous_server *server, const Verbena__Failure *failure)
{
    server->finished = true;
    list_for_each (joiner, &server->joiners, struct client, node) {
        send_to(joiner, VERBENA__FROM_RENDEZVOUS__KIND_FINISH, failure);
        drop(joiner);
    }
}

static void on_message(struct connection *connection, const void *received)
{
    const Verbena__ToRendezvous *message = received;
    struct client *client = connection->owner;
    bool member = client->presence && client->presence->member;
    if (message->kind_case == VERBENA__TO_RENDEZVOUS__KIND_PRESENCE)
        on_presence(client, message->presence);
    else if (message->kind_case == VERBENA__TO_RENDEZVOUS__KIND_DISMISS && member)
        on_dismiss(client->server, client->presence->info, message->dismiss);
    else if (message->kind_case == VERBENA__TO_RENDEZVOUS__KIND_FINISH && member)
        rendezvous_server_finish(client->server, message->finish);
    else
        send_away(client);
}

static void on_broken(struct connection *connection)
{
    struct client *client = connection->owner;
    struct rendezvous_server *server = client->server;
    if (server->settings->elastic || server->finished) {
        drop(client);
        return;
    }
    /* The joiner may notice a reset only with its next heartbeat. */
    client->due_back = loop_now(server->loop) + RETURN_PATIENCE +
                       (connection->error ? heartbeat_interval(server->settings) : 0);
    connection_close(&client->connection);
    list_remove(&client->node);
    list_append(&server->departed, &client->node);
}

static void on_hello(void *owner, struct connection *connection, const void *message)
{
    static const struct connection_handler handler = {&verbena__to_rendezvous__descriptor, 64 * KIB,
                                                      on_message, on_broken};
    struct client *client = heap_calloc(1, sizeof *client);
    if (!client) {
        connection_close(&connection);
        return;
    }
    *client = (struct client){.server = owner, .connection = connection};
    list_init(&client->node);
    connection->handler = &handler;
    connection->owner = client;
    on_message(connection, message);
}

/* ---- News ---- */

static void forget_first_generation(struct rendezvous_server *server)
{
    message_free(&server->first);
    free(server->packed_first.data);
    server->packed_first.data = NULL;
}

static void send_first_generation(struct rendezvous_server *server)
{
    int unflushed = 0;
    list_for_each (member, &server->members, struct client, node) {
        if (member->is_owed && unflushed < UNFLUSHED_MAX) {
            send_to(member, VERBENA__FROM_RENDEZVOUS__KIND_FIRST_GENERATION, NULL);
            member->is_owed = false;
        }
        unflushed += !connection_flushed(member->connection);
        server->changed |= member->is_owed; /* to go on soon */
    }
}

static vb_status form(struct rendezvous_server *server, Verbena__Presence **queue, size_t length)
{
    bool claimed = !list_empty(&server->members);
    if (!claimed)
        forget_first_generation(server);
    TRY(first_generation_try(&server->first_generation, queue, length, claimed, server->last_news,
                             &server->first));
    if (!(server->packed_first.data = message_pack(server->first, &server->packed_first.len))) {
        message_free(&server->first);
        return VB_ERR_NOMEM;
    }
    bool takes_all = server->first->n_members == length;
    list_for_each (joiner, &server->joiners, struct client, node)
        if (takes_all || generation_find(server->first, joiner->presence->info->id) >= 0)
            make_first_member(server, joiner);
    server->first_generation.knew_group = true;
    server->finished = !server->settings->elastic;
    note_new_queue(server);
    return VB_OK;
}

/* Tells the joiners why they wait, which is the last error, and the members who waits. `infos` is
 * room for the latter. */
static void report(struct rendezvous_server *server, Verbena__Presence **queue, size_t length,
                   Verbena__MemberInfo **infos, bool beats)
{
    Verbena__Queue news = VERBENA__QUEUE__INIT;
    news.wait_reason = (char *)vb_last_error();
    int64_t members = 0;
    list_for_each (member, &server->members, struct client, node) {
        news.job = member->presence->job;
        members++;
    }
    news.claimed = members > 0;
    news.full = members >= server->settings->max_ranks;
    list_for_each (joiner, &server->joiners, struct client, node) {
        if (beats || !joiner->informed || news.job != server->told_job)
            send_to(joiner, VERBENA__FROM_RENDEZVOUS__KIND_QUEUE, &news);
        joiner->informed = true;
        joiner->presence->saw_group |= news.claimed;
    }
    server->told_job = news.job;

    news.wait_reason = "";
    news.joiners = infos;
    /* A replacement is listed even if it cannot get in, since it holds its predecessor's vote. It
     * names none if a stale member here has made it take itself for a spare. */
    for (size_t i = 0; i < length; i++)
        if ((int64_t)i < server->settings->max_ranks || queue[i]->predecessor || queue[i]->restarts)
            infos[news.n_joiners++] = queue[i]->info;
    list_for_each (member, &server->members, struct client, node) {
        if (member->is_owed)
            continue;
        if (!member->informed)
            send_to(member, VERBENA__FROM_RENDEZVOUS__KIND_QUEUE, &news);
        else if (beats)
            connection_send(member->connection, NULL);
        member->informed = true;
    }
}

/* It runs at each heartbeat, so its arrays stay out of the count of heap allocations. */
static void review_queue(struct rendezvous_server *server, bool beats)
{
    size_t length = 0;
    list_for_each (joiner, &server->joiners, struct client, node)
        length++;
    Verbena__Presence **queue = calloc(length + 1, sizeof(Verbena__Presence *)), **next = queue;
    Verbena__MemberInfo **infos = calloc(length + 1, sizeof(Verbena__MemberInfo *));
    server->last_news = loop_now(server->loop);
    server->changed = !queue || !infos; /* to try again */
    server->missing = server->settings->world_size - (int64_t)length;
    bool is_open = server->settings->elastic || (!server->finished && server->failure == VB_OK);
    if (queue && infos && is_open) {
        list_for_each (joiner, &server->joiners, struct client, node)
            *next++ = joiner->presence;
        vb_status status = form(server, queue, length);
        if (status == VB_PENDING || (status != VB_OK && server->settings->elastic))
            report(server, queue, length, infos, beats);
        else if (status != VB_OK)
            fail_all(server, status);
    }
    send_first_generation(server);
    free(infos);
    free(queue);
    schedule_news(server);
}

static void on_news_timer(struct timer *timer, int64_t now)
{
    review_queue(container_of(timer, struct rendezvous_server, news_timer), false);
}

static void drop_silent(struct rendezvous_server *server, struct list *clients)
{
    list_for_each (client, clients, struct client, node)
        if (connection_is_silent(client->connection, server->settings->heartbeat_timeout_ms))
            drop(client);
}

void rendezvous_server_beat(struct rendezvous_server *server)
{
    /* A job of a fixed size has no other rank to take, so it waits for one that is stopped. */
    if (server->settings->elastic) {
        drop_silent(server, &server->members);
        drop_silent(server, &server->joiners);
    }
    review_queue(server, true);
    check_departures(server, loop_now(server->loop));
}

vb_status rendezvous_server_open(const struct settings *settings, struct loop *loop, uint64_t host,
                                 Verbena__Generation *const *latest, const struct address *address,
                                 struct rendezvous_server **server)
{
    struct rendezvous_server *made =
        heap_calloc(1, sizeof *made + settings->world_size * sizeof *made->told);
    if (!made)
        return VB_ERR_NOMEM;
    *made = (struct rendezvous_server){
        settings, loop, latest,
        .first_generation = {settings, false, NEVER, NEVER, NEVER, .seed = host},
        .news_timer.expired = on_news_timer};
    list_init(&made->members);
    list_init(&made->joiners);
    list_init(&made->departed);
    vb_status status =
        listener_open(&made->listener, loop, address, settings->token, SERVICE_ENDPOINT,
                      &verbena__to_rendezvous__descriptor, on_hello, made);
    if (status != VB_OK) {
        free(made);
        return status;
    }
    *server = made;
    return VB_OK;
}

int rendezvous_server_port(const struct rendezvous_server *server)
{
    return listener_port(&server->listener);
}

void rendezvous_server_close(struct rendezvous_server **server)
{
    if (!*server)
        return;
    listener_close(&(*server)->listener);
    list_for_each (client, &(*server)->joiners, struct client, node)
        drop(client);
    list_for_each (client, &(*server)->members, struct client, node)
        drop(client);
    list_for_each (client, &(*server)->departed, struct client, node)
        drop(client);
    forget_first_generation(*server);
    loop_set_timer((*server)->loop, &(*server)->news_timer, NEVER);
    free(*server);
    *server = NULL;
}
