/* Its guests are applicants, which wait, and members, whose presence *claims* the lobby for a
 * running job. An unclaimed lobby founds the job once founding.c allows it. A claimed one only
 * tells the members who waits; taking those in is up to their next vote. */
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

/* An applicant or a member. */
struct guest {
    struct rendezvous_server *host;
    struct list node;
    struct connection *connection;
    Verbena__Presence *presence;
    bool informed; /* of the present queue */
};

struct rendezvous_server {
    const struct settings *settings;
    struct loop *loop;
    struct listener listener;
    struct list members, joiners;
    struct founding founding;
    bool finished;
    bool stirred; /* a guest has come, changed or gone since the last news */
    int64_t last_news;
    struct timer news_timer, beat_timer;
};

static void tell(struct guest *guest, Verbena__FromRendezvous__KindCase kind, const void *body)
{
    Verbena__FromRendezvous message = VERBENA__FROM_RENDEZVOUS__INIT;
    message.kind_case = kind;
    message.queue = (void *)body; /* every case is a pointer in one union */
    connection_send(guest->connection, &message.base);
}

static void schedule_news(struct rendezvous_server *host)
{
    loop_set_timer(host->loop, &host->news_timer,
                   host->stirred ? host->last_news + NEWS_INTERVAL : host->founding.next_try);
}

static void note_change(struct rendezvous_server *host)
{
    host->stirred = true;
    schedule_news(host);
}

static void note_new_queue(struct rendezvous_server *host)
{
    note_change(host);
    list_for_each (member, &host->members, struct guest, node)
        member->informed = false;
}

static void drop(struct guest *guest)
{
    if (guest->presence && !guest->presence->member)
        note_new_queue(guest->host);
    note_change(guest->host);
    list_remove(&guest->node);
    connection_close(&guest->connection);
    message_free(&guest->presence);
    free(guest);
}

/* With the last error. */
static void refuse(struct guest *guest, vb_status status)
{
    Verbena__Failure failure = failure_of(status, vb_last_error());
    tell(guest, VERBENA__FROM_RENDEZVOUS__KIND_REFUSAL, &failure);
    drop(guest);
}

/* ---- Guests ---- */

static vb_status check_fit(const Verbena__MemberInfo *joiner, const struct guest *other)
{
    const Verbena__MemberInfo *info = other->presence->info;
    struct short_text name = {""};
    text_append(name.text, sizeof name.text, "pid %lld on %s", (long long)info->pid,
                info->host_name);
    TRY(member_info_check_settings(joiner, "this rank", info, name.text));
    if (member_info_transport(joiner, info) == TRANSPORT_COUNT)
        return FAIL(VB_ERR_MISMATCH, "no transport joins this rank and %s; check VERBENA_TRANSPORT",
                    name.text);
    return VB_OK;
}

/* One misfit would otherwise fail the generation that takes it in. */
static vb_status check_joiner(const struct rendezvous_server *host, const struct guest *joiner)
{
    list_for_each (member, &host->members, struct guest, node)
        TRY(check_fit(joiner->presence->info, member));
    list_for_each (other, &host->joiners, struct guest, node) {
        if (other == joiner)
            break;
        TRY(check_fit(joiner->presence->info, other));
    }
    return VB_OK;
}

static void note_new_member(struct rendezvous_server *host, struct guest *member)
{
    host->founding.knew_group = true;
    member->informed = false;
    list_remove(&member->node);
    list_append(&host->members, &member->node);
    list_for_each (joiner, &host->joiners, struct guest, node) {
        vb_status status = check_fit(joiner->presence->info, member);
        if (status != VB_OK)
            refuse(joiner, status);
    }
}

static void on_presence(struct guest *guest, const Verbena__Presence *presence)
{
    struct rendezvous_server *host = guest->host;
    bool was_member = guest->presence && guest->presence->member;
    if (strcmp(presence->job_name, host->settings->job_id) != 0) {
        refuse(guest, FAIL(VB_ERR_MISMATCH,
                           "it serves the job \"%.200s\", and this rank's VERBENA_JOB_ID is "
                           "\"%.200s\"; give each job a port of its own",
                           host->settings->job_id, presence->job_name));
        return;
    }
    /* A founder may say once more that it waits, before it has read that it need not. */
    if (was_member)
        return;
    /* After the finish, an applicant is for the next job here, and calls again. */
    Verbena__Presence *copy =
        member_info_is_sound(presence->info) && !host->finished ? message_copy(presence) : NULL;
    if (!copy) {
        drop(guest);
        return;
    }
    if (guest->presence || !presence->member)
        note_new_queue(host);
    note_change(host);
    message_free(&guest->presence);
    guest->presence = copy;
    if (presence->member) {
        note_new_member(host, guest);
        return;
    }
    list_enlist(&host->joiners, &guest->node);
    vb_status status = check_joiner(host, guest);
    if (status != VB_OK)
        refuse(guest, status);
}

static void on_dismiss(struct rendezvous_server *host, const Verbena__MemberInfo *convener,
                       uint64_t id)
{
    list_for_each (joiner, &host->joiners, struct guest, node)
        if (joiner->presence->info->id == id)
            refuse(joiner,
                   FAIL(VB_ERR_PEER,
                        "the job's ranks on %s got no answer from this one at %s; if it was "
                        "running, set VERBENA_SOCKET_IFNAME",
                        convener->host_name, joiner->presence->info->address));
}

void rendezvous_server_finish(struct rendezvous_server *host, const Verbena__Failure *failure)
{
    host->finished = true;
    list_for_each (joiner, &host->joiners, struct guest, node) {
        tell(joiner, VERBENA__FROM_RENDEZVOUS__KIND_FINISH, failure);
        drop(joiner);
    }
}

static void on_message(struct connection *connection, const void *received)
{
    const Verbena__ToRendezvous *message = received;
    struct guest *guest = connection->owner;
    bool member = guest->presence && guest->presence->member;
    if (message->kind_case == VERBENA__TO_RENDEZVOUS__KIND_PRESENCE)
        on_presence(guest, message->presence);
    else if (message->kind_case == VERBENA__TO_RENDEZVOUS__KIND_DISMISS && member)
        on_dismiss(guest->host, guest->presence->info, message->dismiss);
    else if (message->kind_case == VERBENA__TO_RENDEZVOUS__KIND_FINISH && member)
        rendezvous_server_finish(guest->host, message->finish);
    else
        drop(guest);
}

static void on_broken(struct connection *connection)
{
    drop(connection->owner);
}

static void on_greeting(void *owner, struct connection *connection, const void *message)
{
    static const struct connection_handler handler = {&verbena__to_rendezvous__descriptor, 64 * KIB,
                                                      on_message, on_broken};
    struct guest *guest = heap_calloc(1, sizeof *guest);
    if (!guest) {
        connection_close(&connection);
        return;
    }
    *guest = (struct guest){.host = owner, .connection = connection};
    list_init(&guest->node);
    connection->handler = &handler;
    connection->owner = guest;
    on_message(connection, message);
}

/* ---- News ---- */

static void announce_founding(struct rendezvous_server *host, Verbena__Generation *generation)
{
    list_for_each (joiner, &host->joiners, struct guest, node) {
        if (generation_find(generation, joiner->presence->info->id) < 0)
            continue;
        tell(joiner, VERBENA__FROM_RENDEZVOUS__KIND_FOUNDED, generation);
        joiner->presence->member = true;
        list_remove(&joiner->node);
        list_append(&host->members, &joiner->node);
    }
    host->founding.knew_group = true;
    note_new_queue(host);
    message_free(&generation);
}

/* Founds the job if it may. Otherwise it tells the applicants why not, and the members who waits;
 * `member infos` is room for that. */
static void spread_news(struct rendezvous_server *host, Verbena__Presence **queue, size_t length,
                        Verbena__MemberInfo **infos, bool beats)
{
    Verbena__Generation *generation = NULL;
    if (founding_try(&host->founding, queue, length, !list_empty(&host->members), &generation) ==
        VB_OK) {
        announce_founding(host, generation);
        return;
    }
    Verbena__Queue news = VERBENA__QUEUE__INIT;
    news.hindrance = (char *)vb_last_error();
    news.claimed = !list_empty(&host->members);
    list_for_each (joiner, &host->joiners, struct guest, node) {
        if (beats || !joiner->informed)
            tell(joiner, VERBENA__FROM_RENDEZVOUS__KIND_QUEUE, &news);
        joiner->informed = true;
        joiner->presence->saw_group |= news.claimed;
    }

    news.hindrance = "";
    news.joiners = infos;
    for (; news.n_joiners < MIN(length, (size_t)host->settings->max_ranks); news.n_joiners++)
        infos[news.n_joiners] = queue[news.n_joiners]->info;
    list_for_each (member, &host->members, struct guest, node) {
        if (!member->informed)
            tell(member, VERBENA__FROM_RENDEZVOUS__KIND_QUEUE, &news);
        else if (beats)
            connection_send(member->connection, NULL);
        member->informed = true;
    }
}

/* It runs at each heartbeat, so its arrays stay out of the count of heap allocations. */
static void take_stock(struct rendezvous_server *host, bool beats)
{
    size_t length = 0;
    list_for_each (joiner, &host->joiners, struct guest, node)
        length++;
    Verbena__Presence **queue = calloc(length + 1, sizeof(Verbena__Presence *)), **next = queue;
    Verbena__MemberInfo **infos = calloc(length + 1, sizeof(Verbena__MemberInfo *));
    host->last_news = clock_now();
    host->stirred = !queue || !infos; /* to try again */
    if (queue && infos) {
        list_for_each (joiner, &host->joiners, struct guest, node)
            *next++ = joiner->presence;
        founding_sort(queue, length);
        spread_news(host, queue, length, infos, beats);
    }
    free(infos);
    free(queue);
    schedule_news(host);
}

static void on_news_timer(struct timer *timer, int64_t now)
{
    take_stock(container_of(timer, struct rendezvous_server, news_timer), false);
}

static void drop_silent(struct rendezvous_server *host, struct list *guests)
{
    list_for_each (guest, guests, struct guest, node)
        if (connection_is_silent(guest->connection, host->settings->heartbeat_timeout_ms))
            drop(guest);
}

static void on_beat_timer(struct timer *timer, int64_t now)
{
    struct rendezvous_server *host = container_of(timer, struct rendezvous_server, beat_timer);
    drop_silent(host, &host->members);
    drop_silent(host, &host->joiners);
    take_stock(host, true);
    loop_set_timer(host->loop, timer, now + heartbeat_interval(host->settings));
}

vb_status rendezvous_server_open(const struct settings *settings, struct loop *loop,
                                 const struct address *address, struct rendezvous_server **host)
{
    struct rendezvous_server *made = heap_calloc(1, sizeof *made);
    if (!made)
        return VB_ERR_NOMEM;
    made->settings = settings;
    made->loop = loop;
    made->news_timer.expired = on_news_timer;
    made->beat_timer.expired = on_beat_timer;
    list_init(&made->members);
    list_init(&made->joiners);
    founding_init(&made->founding, settings);
    vb_status status = listener_open(&made->listener, loop, address, settings->token,
                                     &verbena__to_rendezvous__descriptor, on_greeting, made);
    if (status != VB_OK) {
        free(made);
        return status;
    }
    loop_set_timer(loop, &made->beat_timer, 0);
    *host = made;
    return VB_OK;
}

int rendezvous_server_port(const struct rendezvous_server *host)
{
    return listener_port(&host->listener);
}

void rendezvous_server_close(struct rendezvous_server **host)
{
    if (!*host)
        return;
    listener_close(&(*host)->listener);
    list_for_each (guest, &(*host)->joiners, struct guest, node)
        drop(guest);
    list_for_each (guest, &(*host)->members, struct guest, node)
        drop(guest);
    loop_set_timer((*host)->loop, &(*host)->news_timer, NEVER);
    loop_set_timer((*host)->loop, &(*host)->beat_timer, NEVER);
    free(*host);
    *host = NULL;
}
