#include "session/rendezvous.h"

#include <inttypes.h>
#include <sys/resource.h>

#include "base/message.h"
#include "bootstrap/addresses.h"
#include "session/exchange.h"

#define SPARE_DESCRIPTORS 16
#define LATECOMER_PATIENCE SECOND

static bool uses_server(const struct settings *settings)
{
    return settings->elastic || (settings->world_size > 1 && !settings->agent_store &&
                                 !settings->bootstrap.allgather && !settings->bootstrap.get);
}

static vb_status check_descriptor_limit(int64_t ranks)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < (rlim_t)ranks + SPARE_DESCRIPTORS)
        return FAIL(VB_ERR_SYSTEM,
                    "the rendezvous server needs %" PRId64 " descriptors for %" PRId64
                    " ranks, but this process may open %ju; raise `ulimit -n`",
                    ranks + SPARE_DESCRIPTORS, ranks, (uintmax_t)limit.rlim_cur);
    return VB_OK;
}

vb_status rendezvous_open(struct rendezvous *rendezvous, struct control_plane *plane)
{
    const struct settings *settings = plane->membership.settings;
    *rendezvous = (struct rendezvous){plane, .deadline = clock_after_ms(settings->join_timeout_ms)};
    /* Before any wait, so that a bad VERBENA_SOCKET_IFNAME shows at once. */
    if (!settings->endpoints[0] || settings->socket_ifname[0] || settings->world_size == 1)
        TRY(addresses_choose(settings, NULL, NULL, &rendezvous->addresses));
    if (uses_server(settings)) {
        if (!settings->elastic && settings->rank == settings->store_rank)
            TRY(check_descriptor_limit(settings->world_size));
        /* In a job of a fixed size, the offer is chosen anew for each call to the server. */
        return addresses_locate(settings, settings->elastic, &rendezvous->addresses);
    }
    if (settings->world_size == 1 || settings->bootstrap.allgather)
        return VB_OK;
    if (settings->bootstrap.get) {
        if (settings->endpoints[0])
            TRY(addresses_locate(settings, true, &rendezvous->addresses));
        rendezvous->store = store_of_callbacks(settings);
        return VB_OK;
    }
    struct address own, agent;
    TRY(store_open_agent(settings, rendezvous->deadline, &rendezvous->store, &own, &agent));
    return addresses_choose(settings, &own, &agent, &rendezvous->addresses);
}

static vb_status wait_at_server(struct control_plane *plane)
{
    TRY(control_plane_start(plane));
    TRY(worker_open(plane->membership.settings, &plane->lock, &plane->worker));
    lock_acquire(&plane->lock);
    membership_join(&plane->membership, plane->worker);
    vb_status status = control_plane_await_change(plane);
    lock_release(&plane->lock);
    return status;
}

vb_status rendezvous_introduce(struct rendezvous *rendezvous, Verbena__MemberInfo draft)
{
    struct control_plane *plane = rendezvous->plane;
    const struct settings *settings = plane->membership.settings;
    Verbena__MemberInfo *info;
    draft.aliases = rendezvous->addresses.aliases;
    TRY(member_info_complete(draft, settings, &rendezvous->addresses.offer, &info));
    lock_acquire(&plane->lock);
    vb_status status = membership_introduce(&plane->membership, &rendezvous->addresses, info);
    lock_release(&plane->lock);
    return status;
}

vb_status rendezvous_attend(struct rendezvous *rendezvous)
{
    struct control_plane *plane = rendezvous->plane;
    const struct settings *settings = plane->membership.settings;
    if (uses_server(settings))
        return wait_at_server(plane);

    Verbena__Generation *first = NULL;
    vb_status status = exchange_run(settings, &rendezvous->store, rendezvous->deadline,
                                    plane->membership.info, &first);
    if (status == VB_OK) {
        lock_acquire(&plane->lock);
        membership_learn(&plane->membership, first);
        status = plane->membership.latest ? VB_OK : VB_ERR_NOMEM;
        lock_release(&plane->lock);
    }
    message_free(&first);
    return status;
}

void rendezvous_close(struct rendezvous *rendezvous, vb_status outcome)
{
    struct control_plane *plane = rendezvous->plane;
    if (rendezvous->store.close)
        rendezvous->store.close(rendezvous->store.state);
    lock_acquire(&plane->lock);
    /* Ranks that are about to call would otherwise learn only that this one is gone, and not why.
     */
    for (int64_t end = clock_now() + LATECOMER_PATIENCE;
         outcome != VB_OK && membership_expects_latecomers(&plane->membership) &&
         clock_now() < end;)
        signal_wait(&plane->changed, &plane->lock, clock_after_ms(5));
    bool has_met_for_good = plane->membership.latest && !plane->membership.settings->elastic;
    lock_release(&plane->lock);
    if (has_met_for_good) {
        worker_close(plane->worker);
        plane->worker = NULL;
    }
}
