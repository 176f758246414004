/* Makes a fixed job's first generation, and answers questions about the present one. */
#include "bootstrap/roster.h"

#include <limits.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/message.h"

static vb_status read_cards(struct roster *draft, const struct blob *blobs)
{
    for (int rank = 0; rank < draft->size; rank++) {
        vb_status status = message_unpack(&verbena__card__descriptor, blobs[rank].data,
                                          blobs[rank].bytes, &draft->cards[rank]);
        const Verbena__Card *card = draft->cards[rank];
        if (status == VB_ERR_NOMEM)
            return status;
        if (!card_is_sound(card))
            return FAIL(VB_ERR_PEER, "the card of rank %d is malformed", rank);
        if (card->problem[0])
            return FAIL(VB_ERR_PEER, "%s cannot start: %s", roster_name(draft, rank).text,
                        card->problem);
        TRY(card_check_settings(draft->cards[0], roster_name(draft, 0).text, card,
                                roster_name(draft, rank).text));
    }
    return VB_OK;
}

vb_status roster_gather(struct rendezvous *rendezvous, const Verbena__Card *card, int size,
                        Verbena__Generation **generation)
{
    uint8_t packed[RENDEZVOUS_CARD_MAX];
    const struct blob *blobs;
    TRY(rendezvous_exchange(rendezvous, (struct blob){packed, verbena__card__pack(card, packed)},
                            &blobs));
    struct roster draft = {.size = size, .cards = heap_calloc(size, sizeof(Verbena__Card *))};
    if (!draft.cards)
        return VB_ERR_NOMEM;
    vb_status status = read_cards(&draft, blobs);
    if (status == VB_OK) {
        Verbena__Generation first = VERBENA__GENERATION__INIT;
        first.job = draft.cards[0]->id;
        first.members = draft.cards;
        first.n_members = size;
        status = generation_copy(first, NULL, generation);
    }
    for (int rank = 0; rank < size; rank++)
        message_free(&draft.cards[rank]);
    free(draft.cards);
    return status;
}

void roster_take(struct roster *roster, Verbena__Generation *generation, uint64_t member)
{
    roster_free(roster);
    roster->generation = generation;
    roster->cards = generation->members;
    roster->size = (int)generation->n_members;
    roster->rank = generation_find(generation, member);
}

void roster_free(struct roster *roster)
{
    message_free(&roster->generation);
}

struct short_text roster_name(const struct roster *roster, int rank)
{
    struct short_text name = {""};
    text_append(name.text, sizeof name.text, "rank %d (on %s)", rank,
                roster->cards[rank]->host_name);
    return name;
}

vb_status roster_fail_dead(const struct roster *roster, int rank)
{
    return FAIL(VB_ERR_PEER, "%s was lost: it died, or exited without vb_finalize (%s)",
                roster_name(roster, rank).text, vb_last_error());
}

vb_status roster_fail_silent(const struct roster *roster, int rank, int64_t timeout_ms)
{
    return FAIL(VB_ERR_PEER,
                "%s was lost: no heartbeat for %lld ms (VERBENA_HEARTBEAT_TIMEOUT_MS); it is "
                "stopped, or its host is down or cut off",
                roster_name(roster, rank).text, (long long)timeout_ms);
}

enum transport_kind roster_transport(const struct roster *roster, int one, int other)
{
    return card_transport(roster->cards[one], roster->cards[other]);
}

struct address roster_address(const struct roster *roster, int rank, int port)
{
    return card_address(roster->cards[rank]->address, port, &roster->store_host);
}

bool roster_crowded(const struct roster *roster, int rank)
{
    uint8_t cpus[CARD_CPUS_MAX / CHAR_BIT] = {0};
    int ranks = 0, cpu_count = 0;
    for (int other = 0; other < roster->size; other++) {
        const Verbena__Card *card = roster->cards[other];
        if (card->machine != roster->cards[rank]->machine)
            continue;
        ranks++;
        for (size_t i = 0; i < MIN(card->cpus.len, sizeof cpus); i++) {
            cpu_count += __builtin_popcount(card->cpus.data[i] & ~cpus[i]);
            cpus[i] |= card->cpus.data[i];
        }
    }
    return ranks > cpu_count;
}
