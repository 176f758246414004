/* The job's members, and what follows from their member infos. Every rank derives the same. */
#pragma once

#include "bootstrap/addresses.h"
#include "bootstrap/member_info.h"

struct roster {
    int rank, size;
    Verbena__MemberInfo **members;   /* by rank */
    struct address store_host;       /* see rendezvous_addresses */
    Verbena__Generation *generation; /* which holds the member infos; NULL until there is one */
};

/* Takes over a generation that has the member in it, in place of the last. */
void roster_take(struct roster *roster, Verbena__Generation *generation, uint64_t member);
/* Safe on a zeroed roster. */
void roster_free(struct roster *roster);

/* "rank 3 (on node7)" */
struct short_text roster_name(const struct roster *roster, int rank);
/* These word the last error, and give VB_ERR_PEER. The first wraps its connection's error. */
vb_status roster_fail_dead(const struct roster *roster, int rank);
vb_status roster_fail_silent(const struct roster *roster, int rank, int64_t timeout_ms);
/* The best transport that both have, or TRANSPORT_COUNT. */
enum transport_kind roster_transport(const struct roster *roster, int one, int other);
/* Where this rank reaches that one's port. */
struct address roster_address(const struct roster *roster, int rank, int port);
/* Whether the rank's machine has more of the job's ranks than CPUs for them. */
bool roster_oversubscribed(const struct roster *roster, int rank);
/* Warns if a borrowed VERBENA_SOCKET_IFNAME is passed over for some peer. */
void roster_check_borrowed_interface(const struct roster *roster, const struct settings *settings);
