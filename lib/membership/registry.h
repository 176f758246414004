/* What an elastic job keeps in etcd:
 *
 *     generation    the latest; compare-and-swap on it decides the next
 *     members/ID    one for each member, under its lease: while there is one, no rank starts anew
 *     lobby         where the rendezvous server is, under the lease of its host
 *
 * A lease lasts as long as the heartbeat timeout. A member that cannot renew it in time ends its
 * generation, since the job may then be started anew.
 *
 * Every call releases the lock while it waits for etcd. VB_ERR_PEER means to try again. */
#pragma once

#include "base/lock.h"
#include "base/text.h"
#include "bootstrap/etcd.h"
#include "proto/control.pb-c.h"

struct registry {
    struct etcd *etcd;
    struct lock *lock;
    int64_t lease_seconds, lease;
    bool enrolled; /* under this lease */
};

struct registry_view {
    int64_t revision; /* of the generation, from before the members were counted */
    bool has_members;
    struct short_text server; /* "PORT HOST", or empty */
    int64_t server_revision;
};

vb_status registry_open(struct registry *registry, const struct settings *settings,
                        struct lock *lock);
/* Takes this process's keys away. Safe on a zeroed struct. */
void registry_close(struct registry *registry);

/* Keeps the lease, and with an id other than 0 that member's key. */
vb_status registry_renew(struct registry *registry, uint64_t member);
/* If this fails, the lease still runs out. */
void registry_revoke(struct registry *registry, int64_t lease);
vb_status registry_look(struct registry *registry, struct registry_view *view);
/* In place of the one in the view, if nobody else has done so. */
vb_status registry_offer_server(struct registry *registry, const struct registry_view *view,
                                const char *server);

/* An error if the job has had another generation since that revision. */
vb_status registry_store_first(const struct settings *settings, struct lock *lock,
                               const Verbena__Generation *generation, int64_t revision);
/* If another generation is there first, that replaces the proposal. */
vb_status registry_decide(const struct settings *settings, struct lock *lock,
                          Verbena__Generation **proposal);
