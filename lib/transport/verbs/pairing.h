/* Which of two ranks' ports are joined. Both ends work it out alike, from their endpoint info. */
#pragma once

#include "transport/verbs/ports.h"

#define DATA_QPS_MAX 32 /* of a link */
#define OFFERED_QPS_MAX (RAILS_MAX + DATA_QPS_MAX)

enum rail_health {
    RAIL_UP,
    RAIL_SUSPECT, /* it claims to be up, but has failed to reach a rank that was alive */
    RAIL_DOWN,
};

/* One end of a queue pair, as the endpoint info gives it. A rail that is down has only its address.
 */
struct qp_info {
    uint8_t gid[16];
    uint32_t qp_number, first_psn;
    uint32_t max_message;
    uint32_t mbits;
    uint32_t ece_vendor, ece_options; /* what ibv_query_ece offers, or 0 */
    uint16_t lid, pkey;               /* as in struct verbs_port */
    uint8_t mtu, depth, reads;
    uint8_t needs_grh;
    uint8_t subnet_bits, position; /* as in struct verbs_port */
    uint8_t health;
};

/* On each rail, flow 0 is a queue pair that could be the link's primary, and the others are for
 * data. `ends` has flow 0, and the others differ from that only in their numbers. */
struct qp_info_list {
    uint8_t count, flows; /* a narrow link has one flow */
    uint16_t peer_rank;   /* the other end's rank: the lower of the two picks the primary rail */
    uint8_t fails_over;
    uint8_t shift;          /* see pair_rails */
    uint16_t has_lost_rail; /* in this generation, so it may soon be back */
    struct qp_info ends[RAILS_MAX];
    uint32_t qp_numbers[OFFERED_QPS_MAX]; /* by flow, and then by rail; 0 where there is none */
};

/* Indexes into the two lists. */
struct rail_pair {
    uint8_t own, theirs;
};

/* Gives their number, which may be 0. The two ends get the same pairs in the same order.
 *
 * The lower rank's shift, from 0 to the larger count, chooses among ports that could pair in
 * several ways: 0 goes by position, and n takes ports whose indexes are n apart. */
unsigned pair_rails(const struct qp_info_list *own, const struct qp_info_list *theirs,
                    bool ethernet, struct rail_pair pairs[RAILS_MAX]);

bool qp_same_subnet(const struct qp_info *one, const struct qp_info *other, bool ethernet);
/* Two limited members of a partition cannot talk to each other. */
bool qp_keys_match(const struct qp_info *one, const struct qp_info *other);
