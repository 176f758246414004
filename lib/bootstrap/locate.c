/* With no connection yet whose address it could offer, a rank asks the kernel for the route. */
#include "bootstrap/locate.h"

#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"

#define RESOLVE_PAUSE_US 250000

static bool find_any_route(const struct endpoint *endpoints, size_t count, struct address *target,
                           struct address *own)
{
    for (size_t i = 0; i < count; i++) {
        struct address found[RESOLVED_MAX];
        size_t resolved = addresses_resolve(&endpoints[i], found);
        for (size_t j = 0; j < resolved; j++)
            if (addresses_find_route(&found[j], own) == VB_OK) {
                *target = found[j];
                return true;
            }
    }
    return false;
}

vb_status locate_rank(const struct settings *settings, bool waits,
                      struct rendezvous_addresses *addresses)
{
    struct endpoint endpoints[ENDPOINTS_MAX];
    size_t count = endpoints_parse(settings->endpoints, endpoints);
    struct address target, own;
    /* A pod's name appears only once it runs. */
    for (int64_t deadline = clock_after_ms(settings->join_timeout_ms);
         !find_any_route(endpoints, count, &target, &own); usleep(RESOLVE_PAUSE_US)) {
        if (!waits) {
            addresses_choose_provisional(settings, addresses);
            return VB_OK;
        }
        if (clock_now() >= deadline)
            return FAIL_WITHIN(VB_ERR_TIMEOUT,
                               "found no way to %s within %lld ms (VERBENA_JOIN_TIMEOUT_MS)",
                               settings->bootstrap.get ? "VERBENA_STORE_ADDR"
                                                       : "MASTER_ADDR or VERBENA_RDZV_ENDPOINT",
                               (long long)settings->join_timeout_ms);
    }
    TRY(addresses_choose(settings, &own, &target, addresses));
    /* Peers take loopback to mean the endpoint's host, which says nothing if there are several. */
    if (count > 1 && address_is_loopback(&addresses->offer) &&
        !address_is_loopback(&addresses->listen))
        return addresses_choose(settings, NULL, &target, addresses);
    return VB_OK;
}
