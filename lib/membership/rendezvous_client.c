/* The lobby's client. It keeps a *line* to each place where a lobby may be: the job's endpoints, or
 * the one that etcd names (lobby_etcd.c). On each it says who this rank is, and hears who waits or
 * that the job has been founded. Before it calls an endpoint on its own host, it tries to host the
 * lobby there itself (lobby_host.c). */
#include "membership/rendezvous_client.h"

#include <poll.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/log.h"
#include "base/message.h"
#include "base/thread.h"
#include "bootstrap/addresses.h"
#include "bootstrap/failure.h"
#include "control/heartbeat.h"
#include "membership/vote.h"

#define FIRST_PAUSE (2 * MILLISECOND) /* between calls; it doubles */
#define CONNECT_PATIENCE_MS 500

/* ---- Talking ---- */

static const struct settings *settings_of(const struct rendezvous_client *lobby)
{
    return lobby->context.settings;
}

static void say(struct line *line, Verbena__ToRendezvous message)
{
    message.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&verbena__to_rendezvous__descriptor);
    if (line->connection)
        connection_send(line->connection, &message.base);
}

static void say_to_all(struct rendezvous_client *lobby, Verbena__ToRendezvous message)
{
    for (size_t i = 0; i < lobby->line_count; i++)
        say(&lobby->lines[i], message);
}

static void say_present(struct line *line)
{
    struct rendezvous_client *lobby = line->lobby;
    Verbena__Presence presence = VERBENA__PRESENCE__INIT;
    presence.job_name = (char *)settings_of(lobby)->job_id;
    presence.info = lobby->context.info;
    presence.member = lobby->member;
    presence.order = (int32_t)settings_of(lobby)->rank;
    presence.restarts = lobby->context.detector->own->restarts;
    presence.predecessor = lobby->predecessor.size ? &lobby->predecessor : NULL;
    presence.sees_members = lobby->sees_members;
    presence.saw_group = lobby->saw_group;
    say(line, (Verbena__ToRendezvous){.kind_case = VERBENA__TO_RENDEZVOUS__KIND_PRESENCE,
                                      .presence = &presence});
}

void rendezvous_client_say_present(struct rendezvous_client *lobby)
{
    for (size_t i = 0; i < lobby->line_count; i++)
        say_present(&lobby->lines[i]);
}

/* ---- Why an applicant waits ---- */

void rendezvous_client_note_problem(struct rendezvous_client *lobby, vb_status status)
{
    if (lobby->status != VB_OK)
        return;
    lobby->status = status;
    text_copy(lobby->problem, sizeof lobby->problem, vb_last_error());
    if (status != VB_OK)
        signal_raise(lobby->context.changed);
}

/* A stopped process keeps its port, so no other on its host can take the lobby over. */
static void note_silence(struct rendezvous_client *lobby, const char *place)
{
    error_set("nothing answers at %s: that host is down or cut off, or the process that listens "
              "there is stopped, and must be continued or killed",
              place);
    rendezvous_client_note_problem(lobby, VB_OK);
}

const char *rendezvous_client_hindrance(const struct rendezvous_client *lobby)
{
    for (size_t i = 0; i < lobby->line_count; i++)
        if (lobby->lines[i].queue)
            return lobby->lines[i].queue->hindrance;
    return lobby->problem;
}

/* ---- Listening ---- */

/* Applicants gather at the first lobby that answers. */
static void choose_queue(struct rendezvous_client *lobby)
{
    lobby->queue = NULL;
    for (size_t i = 0; i < lobby->line_count && !lobby->queue; i++)
        if (lobby->lines[i].queue && lobby->lines[i].queue->n_joiners)
            lobby->queue = lobby->lines[i].queue;
    signal_raise(lobby->context.changed);
}

void rendezvous_client_review_lines(struct rendezvous_client *lobby)
{
    loop_set_timer(&lobby->loop, &lobby->lines_timer, 0);
}

void rendezvous_client_hang_up(struct line *line)
{
    connection_close(&line->connection);
    message_free(&line->queue);
    choose_queue(line->lobby);
    line->answers = false;
    line->next_call =
        clock_now() + MIN(FIRST_PAUSE << MIN(line->calls, 16), RENDEZVOUS_CALL_INTERVAL);
}

static void on_news(struct connection *connection, const void *received)
{
    const Verbena__FromRendezvous *news = received;
    struct line *line = connection->owner;
    struct rendezvous_client *lobby = line->lobby;
    line->answers = true;
    line->broke = false;
    rendezvous_client_review_lines(lobby);
    switch (news->kind_case) {
    case VERBENA__FROM_RENDEZVOUS__KIND_QUEUE:
        line->calls = 0;
        message_free(&line->queue);
        line->queue = message_copy(news->queue);
        lobby->saw_group |= news->queue->claimed;
        choose_queue(lobby);
        break;
    case VERBENA__FROM_RENDEZVOUS__KIND_FOUNDED:
        if (!lobby->founded && generation_is_sound(news->founded) &&
            generation_find(news->founded, lobby->context.info->id) >= 0)
            lobby->founded = message_copy(news->founded);
        signal_raise(lobby->context.changed);
        break;
    case VERBENA__FROM_RENDEZVOUS__KIND_REFUSAL:
        error_set("the lobby at %s refuses this rank: %s", line->endpoint.host,
                  news->refusal->text);
        rendezvous_client_note_problem(
            lobby, news->refusal->status == VB_ERR_PEER ? VB_ERR_PEER : VB_ERR_MISMATCH);
        break;
    case VERBENA__FROM_RENDEZVOUS__KIND_FINISH:
        lobby->fate = news->finish->status ? FATE_STOPPED : FATE_UNNEEDED;
        error_set("the job ended before this rank was taken in%s%s",
                  news->finish->status ? ": " : "", news->finish->text);
        rendezvous_client_note_problem(lobby, VB_ERR_ABORTED);
        break;
    default:
        break;
    }
}

static void on_broken(struct connection *connection)
{
    struct line *line = connection->owner;
    error_set("no lobby answers at %s, port %d: %s; one of the job's ranks must run on the host of "
              "that endpoint",
              line->endpoint.host, line->endpoint.port, vb_last_error());
    rendezvous_client_note_problem(line->lobby, connection->denied ? VB_ERR_MISMATCH : VB_OK);
    line->broke = true;
    rendezvous_client_hang_up(line);
    rendezvous_client_review_lines(line->lobby);
}

/* ---- Calling ---- */

void rendezvous_client_try_hosting(struct rendezvous_client *lobby, const struct address *address)
{
    if (!lobby->host &&
        rendezvous_server_open(settings_of(lobby), &lobby->loop, address, &lobby->host) == VB_OK)
        log_info("hosting the lobby at port %d", rendezvous_server_port(lobby->host));
}

/* Names are resolved afresh, since a host may come back at another address. */
static void call(struct line *line)
{
    static const struct connection_handler handler = {&verbena__from_rendezvous__descriptor,
                                                      CONNECTION_MESSAGE_MAX, on_news, on_broken};
    struct rendezvous_client *lobby = line->lobby;
    const struct settings *settings = settings_of(lobby);
    struct address found[RESOLVED_MAX], hosting = {0};
    lock_release(lobby->context.lock);
    size_t count = addresses_resolve(&line->endpoint, found);
    const struct address *address = count ? &found[line->calls % count] : NULL;
    if (address && !settings_use_etcd(settings) && address_is_on_this_host(*address))
        hosting = addresses_for_server(settings);
    lock_acquire(lobby->context.lock);

    if (hosting.length)
        rendezvous_client_try_hosting(lobby, &hosting);
    line->calls++;
    if (address && connection_call(&lobby->loop, address, settings->token, &handler, line,
                                   &line->connection) == VB_OK) {
        say_present(line);
    } else {
        rendezvous_client_note_problem(lobby, VB_OK);
        rendezvous_client_hang_up(line);
    }
}

/* A host that is down answers nothing, and the kernel would try again ever more slowly. */
static void hang_up_if_silent(struct line *line)
{
    int64_t timeout_ms = settings_of(line->lobby)->heartbeat_timeout_ms;
    bool connected = socket_wait(line->connection->watch.fd, POLLOUT, 0);
    if (!connection_is_silent(line->connection,
                              connected ? timeout_ms : MIN(timeout_ms, CONNECT_PATIENCE_MS)))
        return;
    char place[HOST_NAME_CAPACITY + 16] = "";
    endpoint_format(&line->endpoint, place, sizeof place);
    note_silence(line->lobby, place);
    rendezvous_client_hang_up(line);
}

/* A member wants every line, and an applicant only those up to the first that answers. */
static int64_t tend_lines(struct rendezvous_client *lobby)
{
    int64_t next = NEVER;
    bool wanted = true;
    for (struct line *line = lobby->lines; line < lobby->lines + lobby->line_count; line++) {
        if (line->connection && !wanted)
            rendezvous_client_hang_up(line);
        if (line->connection)
            hang_up_if_silent(line);
        if (!line->connection && wanted && clock_now() >= line->next_call)
            call(line);
        if (wanted && !line->answers)
            next = MIN(next,
                       line->connection ? clock_now() + RENDEZVOUS_CALL_INTERVAL : line->next_call);
        wanted &= lobby->member || !line->answers;
    }
    return next;
}

/* ---- The thread ---- */

/* Reads its vitals, and gives whether that differs from what the lobby was told. */
static bool describe_predecessor(struct rendezvous_client *lobby)
{
    struct liveness_page *page = lobby->context.detector->predecessor;
    Verbena__Predecessor *told = &lobby->predecessor;
    if (!page || page->fate == FATE_FINISHED || lobby->founded || lobby->member ||
        (told->size && told->voted == vote_is_cast(page)))
        return false;
    told->job = page->job;
    told->generation = page->generation;
    told->rank = page->rank;
    told->size = page->size;
    told->voted = vote_is_cast(page);
    return true;
}

static void on_lines_timer(struct timer *timer, int64_t now)
{
    struct rendezvous_client *lobby = container_of(timer, struct rendezvous_client, lines_timer);
    if (describe_predecessor(lobby))
        rendezvous_client_say_present(lobby);
    int64_t next = tend_lines(lobby);
    /* Another thread may have asked for a review while a name was looked up. */
    if (!timer_is_set(&lobby->loop.timers, timer))
        loop_set_timer(&lobby->loop, timer, next);
}

static void on_beat_timer(struct timer *timer, int64_t now)
{
    struct rendezvous_client *lobby = container_of(timer, struct rendezvous_client, beat_timer);
    for (size_t i = 0; i < lobby->line_count; i++)
        if (lobby->lines[i].connection)
            connection_send(lobby->lines[i].connection, NULL);
    rendezvous_client_review_lines(lobby);
    loop_set_timer(&lobby->loop, timer, now + heartbeat_interval(settings_of(lobby)));
}

static void *attend(void *argument)
{
    struct rendezvous_client *lobby = argument;
    lock_acquire(lobby->context.lock);
    while (!lobby->stopping)
        loop_run(&lobby->loop, NEVER, lobby->context.lock);
    lock_release(lobby->context.lock);
    return NULL;
}

static void destroy(struct rendezvous_client *lobby)
{
    for (size_t i = 0; i < lobby->line_count; i++)
        rendezvous_client_hang_up(&lobby->lines[i]);
    rendezvous_server_close(&lobby->host);
    registry_close(&lobby->registry);
    loop_close(&lobby->loop);
    message_free(&lobby->founded);
    free(lobby);
}

static vb_status start(struct rendezvous_client *lobby)
{
    const struct settings *settings = settings_of(lobby);
    struct endpoint endpoints[ENDPOINTS_MAX];
    TRY(loop_open(&lobby->loop));
    if (settings_use_etcd(settings)) {
        if (!settings->job_id[0])
            log_warn("VERBENA_JOB_ID is not set, so any other job without one in this etcd counts "
                     "as the same job");
        TRY(registry_open(&lobby->registry, settings, lobby->context.lock));
        loop_set_timer(&lobby->loop, &lobby->etcd_timer, 0);
    } else {
        lobby->line_count = endpoints_parse(settings->endpoints, endpoints);
    }
    for (size_t i = 0; i < ENDPOINTS_MAX; i++)
        lobby->lines[i].lobby = lobby;
    for (size_t i = 0; i < lobby->line_count; i++)
        lobby->lines[i].endpoint = endpoints[i];
    loop_set_timer(&lobby->loop, &lobby->beat_timer, 0);
    return thread_start(&lobby->thread, "vb-lobby", attend, lobby);
}

vb_status rendezvous_client_open(const struct rendezvous_context *context,
                                 const struct rendezvous_addresses *addresses, int64_t deadline,
                                 struct rendezvous_client **lobby)
{
    struct rendezvous_client *made = heap_calloc(1, sizeof *made);
    if (!made)
        return VB_ERR_NOMEM;
    made->context = *context;
    made->addresses = *addresses;
    made->deadline = deadline;
    made->beat_timer.expired = on_beat_timer;
    made->lines_timer.expired = on_lines_timer;
    made->etcd_timer.expired = rendezvous_client_on_etcd_timer;
    verbena__predecessor__init(&made->predecessor);
    note_silence(made, context->settings->endpoints);
    vb_status status = start(made);
    if (status == VB_OK)
        *lobby = made;
    else
        destroy(made);
    return status;
}

void rendezvous_client_close(struct rendezvous_client **lobby)
{
    struct rendezvous_client *old = *lobby;
    if (!old)
        return;
    *lobby = NULL;
    old->stopping = true;
    loop_wake(&old->loop);
    lock_release(old->context.lock);
    pthread_join(old->thread, NULL);
    lock_acquire(old->context.lock);
    destroy(old);
}

void rendezvous_client_claim(struct rendezvous_client *lobby)
{
    if (lobby->member)
        return;
    lobby->member = true;
    if (lobby->registry.etcd)
        loop_set_timer(&lobby->loop, &lobby->etcd_timer, 0);
    rendezvous_client_say_present(lobby);
    rendezvous_client_review_lines(lobby);
}

void rendezvous_client_dismiss(struct rendezvous_client *lobby, uint64_t joiner)
{
    say_to_all(lobby, (Verbena__ToRendezvous){.kind_case = VERBENA__TO_RENDEZVOUS__KIND_DISMISS,
                                              .dismiss = joiner});
}

void rendezvous_client_finish(struct rendezvous_client *lobby, vb_status status)
{
    struct kept_error reason = keep_error();
    Verbena__Failure failure = failure_of(status, status == VB_OK ? "" : reason.text);
    say_to_all(lobby, (Verbena__ToRendezvous){.kind_case = VERBENA__TO_RENDEZVOUS__KIND_FINISH,
                                              .finish = &failure});
    /* This process may end before its lobby has read that. */
    if (lobby->host)
        rendezvous_server_finish(lobby->host, &failure);
}
