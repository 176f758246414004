/* Each call is a few requests to etcd, made with the lock released. So a `struct registry` belongs
 * to the rendezvous client's thread alone, and others read only what registry_open has set. */
#include "membership/registry.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/message.h"
#include "bootstrap/member_info.h"

#define GENERATION_KEY "generation"
#define MEMBERS_PREFIX "members/"
#define SERVER_KEY "lobby"
#define FIRST_GENERATION_TRIES 3
#define LEASE_SECONDS_MIN 5
#define LEASE_SECONDS_MAX 86400

#define UNLOCKED(lock, call)                                                                       \
    ({                                                                                             \
        lock_release(lock);                                                                        \
        vb_status unlocked_status = (call);                                                        \
        lock_acquire(lock);                                                                        \
        unlocked_status;                                                                           \
    })

vb_status registry_open(struct registry *registry, const struct settings *settings,
                        struct lock *lock)
{
    int64_t seconds = settings->heartbeat_timeout_ms / 1000;
    *registry = (struct registry){
        .lock = lock, .lease_seconds = MIN(MAX(seconds, LEASE_SECONDS_MIN), LEASE_SECONDS_MAX)};
    return UNLOCKED(lock, etcd_open(settings, &registry->etcd)); /* it loads libcurl */
}

void registry_close(struct registry *registry)
{
    if (!registry->etcd)
        return;
    lock_release(registry->lock);
    if (registry->lease)
        etcd_lease_revoke(registry->etcd, registry->lease);
    etcd_close(registry->etcd);
    lock_acquire(registry->lock);
}

static vb_status renew(struct registry *registry, uint64_t member)
{
    bool alive = false, swapped;
    if (registry->lease)
        TRY(etcd_lease_renew(registry->etcd, registry->lease, &alive));
    if (!alive) {
        registry->enrolled = false;
        TRY(etcd_lease_grant(registry->etcd, registry->lease_seconds, &registry->lease));
    }
    if (!member || registry->enrolled)
        return VB_OK;
    struct short_text key = {""};
    text_append(key.text, sizeof key.text, MEMBERS_PREFIX "%016" PRIx64, member);
    TRY(etcd_swap(registry->etcd, key.text, 0, (struct blob){0}, registry->lease, &swapped));
    registry->enrolled = true;
    return VB_OK;
}

void registry_revoke(struct registry *registry, int64_t lease)
{
    UNLOCKED(registry->lock, etcd_lease_revoke(registry->etcd, lease));
}

vb_status registry_renew(struct registry *registry, uint64_t member)
{
    return UNLOCKED(registry->lock, renew(registry, member));
}

/* A member that is enrolled need not count: it knows of one. */
static vb_status look(struct etcd *etcd, bool counts_members, struct registry_view *view)
{
    struct etcd_entry generation = {0}, server;
    int64_t members = 1;
    if (counts_members) {
        TRY(etcd_get(etcd, GENERATION_KEY, &generation));
        free(generation.value.data);
        TRY(etcd_count(etcd, MEMBERS_PREFIX, &members));
    }
    TRY(etcd_get(etcd, SERVER_KEY, &server));
    *view = (struct registry_view){generation.revision, members > 0, {""}, server.revision};
    if (server.value.bytes && server.value.bytes < sizeof view->server.text)
        memcpy(view->server.text, server.value.data, server.value.bytes);
    free(server.value.data);
    return VB_OK;
}

vb_status registry_look(struct registry *registry, struct registry_view *view)
{
    return UNLOCKED(registry->lock, look(registry->etcd, !registry->enrolled, view));
}

vb_status registry_offer_server(struct registry *registry, const struct registry_view *view,
                                const char *server)
{
    struct blob value = {(uint8_t *)server, strlen(server)};
    bool swapped;
    return UNLOCKED(registry->lock, etcd_swap(registry->etcd, SERVER_KEY, view->server_revision,
                                              value, registry->lease, &swapped));
}

/* ---- Generations. The application's thread asks, through a client of its own. ---- */

static vb_status put_generation(struct etcd *etcd, const Verbena__Generation *generation,
                                int64_t revision, bool *swapped)
{
    struct blob value;
    if (!(value.data = message_pack(generation, &value.bytes)))
        return VB_ERR_NOMEM;
    vb_status status = etcd_swap(etcd, GENERATION_KEY, revision, value, 0, swapped);
    free(value.data);
    return status;
}

/* The caller frees the generation, which is NULL if there is none that makes sense. */
static vb_status get_generation(struct etcd *etcd, Verbena__Generation **generation,
                                int64_t *revision)
{
    struct etcd_entry entry;
    TRY(etcd_get(etcd, GENERATION_KEY, &entry));
    *generation = NULL;
    vb_status status = message_unpack(&verbena__generation__descriptor, entry.value.data,
                                      entry.value.bytes, generation);
    free(entry.value.data);
    if (status == VB_ERR_NOMEM)
        return status;
    if (!entry.revision || !generation_is_sound(*generation))
        message_free(generation);
    *revision = entry.revision;
    return VB_OK;
}

static vb_status put_first_generation(struct etcd *etcd, const Verbena__Generation *generation,
                                      int64_t revision)
{
    bool swapped = false;
    for (int tries = 0; tries < FIRST_GENERATION_TRIES; tries++)
        if (put_generation(etcd, generation, revision, &swapped) != VB_ERR_PEER)
            break;
    if (swapped)
        return VB_OK;
    /* A swap whose answer was lost may have taken effect. */
    Verbena__Generation *stored;
    TRY(get_generation(etcd, &stored, &revision));
    bool ours = stored && stored->job == generation->job;
    message_free(&stored);
    return ours ? VB_OK : FAIL(VB_ERR_PEER, "other ranks started the job at the same moment");
}

vb_status registry_store_first(const struct settings *settings, struct lock *lock,
                               const Verbena__Generation *generation, int64_t revision)
{
    struct etcd *etcd = NULL;
    lock_release(lock);
    vb_status status = etcd_open(settings, &etcd);
    if (status == VB_OK)
        status = put_first_generation(etcd, generation, revision);
    etcd_close(etcd);
    lock_acquire(lock);
    return status;
}

/* Sets *other if that, and not the proposal, follows the last generation. */
static vb_status decide(struct etcd *etcd, const Verbena__Generation *proposal,
                        Verbena__Generation **other)
{
    for (bool swapped = false; !swapped;) {
        int64_t revision;
        TRY(get_generation(etcd, other, &revision));
        if (revision && (!*other || (*other)->job != proposal->job))
            return FAIL(VB_ERR_EVICTED, "etcd says that the job has been started afresh");
        if (revision && (*other)->number >= proposal->number)
            return VB_OK;
        message_free(other);
        TRY(put_generation(etcd, proposal, revision, &swapped));
    }
    return VB_OK;
}

vb_status registry_decide(const struct settings *settings, struct lock *lock,
                          Verbena__Generation **proposal)
{
    struct etcd *etcd = NULL;
    Verbena__Generation *other = NULL;
    lock_release(lock);
    vb_status status = etcd_open(settings, &etcd);
    if (status == VB_OK)
        status = decide(etcd, *proposal, &other);
    etcd_close(etcd);
    lock_acquire(lock);
    if (status == VB_OK && other) {
        message_free(proposal);
        *proposal = other;
    } else {
        message_free(&other);
    }
    return status;
}
