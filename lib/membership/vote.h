/* A member's vote on the next generation: a Paxos acceptor in one word of its vitals. It changes
 * only by compare-and-swap, so a dead member votes once, however many witnesses speak for it. */
#pragma once

#include "membership/liveness.h"

#define BALLOT_ROUNDS 254

struct vote {
    uint32_t promised, accepted; /* ballots; 0 for none */
    bool superseded;             /* the page is past that generation */
};

/* A later round beats an earlier one, and then a lower rank a higher one. Rounds count from 1. */
static inline uint32_t ballot_of(unsigned round, int rank)
{
    return round << 16 | (UINT16_MAX - rank);
}

static inline unsigned ballot_round(uint32_t ballot)
{
    return ballot >> 16;
}

/* More than half, or half with rank 0: any two of these share a rank. */
static inline bool is_quorum(int votes, bool with_rank_0, int size)
{
    return 2 * votes + with_rank_0 > size;
}

/* Each gives the vote as it then stands. The first only moves the page on to that generation, if it
 * is behind. A ballot below the promised one changes nothing. */
struct vote vote_enter(struct liveness_page *page, uint64_t generation);
struct vote vote_promise(struct liveness_page *page, uint64_t generation, uint32_t ballot);
struct vote vote_accept(struct liveness_page *page, uint64_t generation, uint32_t ballot);

/* Whether it has accepted anything since it entered its latest generation. */
bool vote_is_cast(const struct liveness_page *page);
/* Ends all voting, and gives what vote_is_cast would have until then. A replacement that founds the
 * job anew seals its predecessor's, so that the old group cannot go on with that vote. */
bool vote_seal(struct liveness_page *page);
