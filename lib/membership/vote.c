/* The word holds, from the top: a bit that is set once the member has a generation, 15 bits of that
 * generation's number, and 24 each for the promised and the accepted ballot. */
#include "membership/vote.h"

#define STARTED (UINT64_C(1) << 63)
#define BALLOT_BITS 24
#define BALLOT_MASK ((1U << BALLOT_BITS) - 1)
#define SEALED UINT64_MAX

/* The word's number less that one, where both wrap at 15 bits. */
static int generations_ahead(uint64_t word, uint64_t generation)
{
    return (int16_t)(((word >> 2 * BALLOT_BITS) - generation) << 1) / 2;
}

static struct vote decode(uint64_t word, uint64_t generation)
{
    if (word == SEALED || (word && generations_ahead(word, generation) > 0))
        return (struct vote){.superseded = true};
    if (generations_ahead(word, generation) < 0)
        return (struct vote){0};
    return (struct vote){word >> BALLOT_BITS & BALLOT_MASK, word & BALLOT_MASK};
}

static struct vote cast(struct liveness_page *page, uint64_t generation, uint32_t ballot,
                        bool accepts)
{
    for (uint64_t word = page->vote;;) {
        struct vote vote = decode(word, generation);
        if (vote.superseded || ballot < vote.promised || ballot_round(ballot) > BALLOT_ROUNDS)
            return vote;
        vote = (struct vote){ballot, accepts ? ballot : vote.accepted};
        uint64_t next = (generation << BALLOT_BITS | vote.promised) << BALLOT_BITS | vote.accepted;
        if (atomic_compare_exchange_strong(&page->vote, &word, next | STARTED))
            return vote;
    }
}

struct vote vote_enter(struct liveness_page *page, uint64_t generation)
{
    return cast(page, generation, 0, false);
}

struct vote vote_promise(struct liveness_page *page, uint64_t generation, uint32_t ballot)
{
    return cast(page, generation, ballot, false);
}

struct vote vote_accept(struct liveness_page *page, uint64_t generation, uint32_t ballot)
{
    return cast(page, generation, ballot, true);
}

static bool is_cast(uint64_t word, uint64_t generation)
{
    struct vote vote = decode(word, generation);
    return word != SEALED && (vote.superseded || vote.accepted);
}

bool vote_is_cast(const struct liveness_page *page)
{
    return is_cast(page->vote, page->generation);
}

bool vote_seal(struct liveness_page *page)
{
    return is_cast(atomic_exchange(&page->vote, SEALED), page->generation);
}
