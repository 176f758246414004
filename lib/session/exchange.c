/* Each rank gives the Presence that it would send to a rendezvous server. After an allgather, every
 * rank then applies the server's rule by itself. In a store, rank 0 does, and sets the server's
 * answer there. That makes three requests for each rank, not one for each pair. */
#include "session/exchange.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "base/heap.h"
#include "base/message.h"
#include "base/proof.h"
#include "bootstrap/failure.h"
#include "membership/first_generation.h"
#include "membership/given_ranks.h"

#define PRESENCE_KEY "card/%zu" /* as released: applications see the keys in their stores */

struct exchange {
    const struct settings *settings;
    size_t rank, ranks;
    struct store *store;
    int64_t deadline;
    Verbena__Presence **joiners; /* by rank */
    size_t count;
    Verbena__Generation **first;
};

static vb_status add_joiner(struct exchange *exchange, struct blob packed)
{
    size_t rank = exchange->count++;
    Verbena__Presence **joiner = &exchange->joiners[rank];
    if (message_unpack(&verbena__presence__descriptor, packed.data, packed.bytes, joiner) ==
        VB_ERR_NOMEM)
        return VB_ERR_NOMEM;
    if (!*joiner || !member_info_is_sound((*joiner)->info) || (size_t)(*joiner)->order != rank)
        return FAIL(VB_ERR_PEER,
                    "the member info of rank %zu is malformed; all ranks must run the same release "
                    "of Verbena",
                    rank);
    return VB_OK;
}

/* An application's allgather or store lets in a rank with the wrong token. Rank 0 would refuse that
 * rank's connection later, and go on waiting for it. So the ranks first compare a digest of their
 * tokens, or 0 for none. It has only 16 bits, since others may be able to read the store. */
static vb_status make_token_check(const char *token, uint32_t *check)
{
    uint8_t key[PROOF_BYTES];
    if (token[0]) {
        TRY(proof_derive_key(token, "token check", key));
        *check = 1 + (key[0] << 8 | key[1]);
    }
    return VB_OK;
}

static vb_status compare_tokens(const Verbena__Presence *first, const Verbena__Presence *other)
{
    if (first->token_check == other->token_check)
        return VB_OK;
    return FAIL(VB_ERR_MISMATCH,
                "rank 0 (on %s) has %s VERBENA_TOKEN, but rank %d (on %s) has %s; give all ranks "
                "of a job the same (Open MPI passes it on only with -x VERBENA_TOKEN)",
                first->info->host_name, first->token_check ? "a" : "no", other->order,
                other->info->host_name,
                !other->token_check  ? "none"
                : first->token_check ? "another"
                                     : "one");
}

static vb_status form(struct exchange *exchange)
{
    for (size_t rank = 1; rank < exchange->count; rank++)
        TRY(compare_tokens(exchange->joiners[0], exchange->joiners[rank]));
    struct first_generation rule = {exchange->settings, .seed = exchange->joiners[0]->info->id};
    return first_generation_try(&rule, exchange->joiners, exchange->count, false, 0,
                                exchange->first);
}

/* ---- Through a store ---- */

static vb_status name_absent_ranks(struct exchange *exchange)
{
    bool *present = heap_calloc(exchange->ranks, sizeof *present);
    vb_status status = present ? VB_OK : VB_ERR_NOMEM;
    size_t rank = 0;
    for (int64_t end = clock_now() + STORE_GRACE;
         status == VB_OK && rank < exchange->ranks && clock_now() < end; rank++) {
        struct blob value;
        status = exchange->store->get(exchange->store->state, text_format(PRESENCE_KEY, rank).text,
                                      0, &value);
        present[rank] = status == VB_OK;
        if (status == VB_OK)
            free(value.data);
        if (status == VB_PENDING)
            status = VB_OK;
    }
    if (status == VB_OK)
        status = given_ranks_fail_absent(exchange->settings, present, rank,
                                         exchange->settings->join_timeout_ms);
    free(present);
    return status;
}

static vb_status get(struct exchange *exchange, const char *key, struct blob *value)
{
    vb_status status = exchange->store->get(exchange->store->state, key, exchange->deadline, value);
    return status == VB_PENDING ? name_absent_ranks(exchange) : status;
}

/* A rank with another size ends the wait, since the rest may never come. */
static vb_status gather_and_form(struct exchange *exchange)
{
    do {
        struct blob value;
        TRY(get(exchange, text_format(PRESENCE_KEY, exchange->count).text, &value));
        vb_status status = add_joiner(exchange, value);
        free(value.data);
        TRY(status);
    } while (exchange->count < exchange->ranks &&
             exchange->joiners[exchange->count - 1]->world_size == exchange->ranks);
    return form(exchange);
}

static vb_status set_answer(struct exchange *exchange, const Verbena__FromRendezvous *answer)
{
    struct blob value;
    if (!(value.data = message_pack(answer, &value.bytes)))
        return VB_ERR_NOMEM;
    vb_status status = exchange->store->set(exchange->store->state, STORE_ROSTER_KEY, value);
    free(value.data);
    return status;
}

static vb_status publish_generation(struct exchange *exchange)
{
    Verbena__FromRendezvous answer = VERBENA__FROM_RENDEZVOUS__INIT;
    answer.kind_case = VERBENA__FROM_RENDEZVOUS__KIND_FIRST_GENERATION;
    answer.first_generation.data = message_pack(*exchange->first, &answer.first_generation.len);
    vb_status status = answer.first_generation.data ? set_answer(exchange, &answer) : VB_ERR_NOMEM;
    free(answer.first_generation.data);
    return status;
}

/* Spares the others their wait. Keeps the last error. */
static void publish_failure(struct exchange *exchange, vb_status status)
{
    struct kept_error kept = keep_error();
    if (status != VB_ERR_TIMEOUT && status != VB_ERR_MISMATCH && status != VB_ERR_PEER)
        status = FAIL_WITHIN(VB_ERR_PEER, "rank 0 failed");
    Verbena__Failure failure = failure_of(status, vb_last_error());
    Verbena__FromRendezvous answer = VERBENA__FROM_RENDEZVOUS__INIT;
    answer.kind_case = VERBENA__FROM_RENDEZVOUS__KIND_FAILURE;
    answer.failure = &failure;
    set_answer(exchange, &answer);
    restore_error(&kept);
}

static vb_status await_answer(struct exchange *exchange)
{
    struct blob value;
    Verbena__FromRendezvous *answer = NULL;
    TRY(get(exchange, STORE_ROSTER_KEY, &value));
    vb_status status =
        message_unpack(&verbena__from_rendezvous__descriptor, value.data, value.bytes, &answer);
    free(value.data);
    if (status == VB_OK && answer->kind_case == VERBENA__FROM_RENDEZVOUS__KIND_FIRST_GENERATION)
        status = generation_unpack(answer->first_generation, exchange->first);
    else if (status == VB_OK && answer->kind_case == VERBENA__FROM_RENDEZVOUS__KIND_FAILURE)
        status = failure_to_error(answer->failure);
    else if (status != VB_ERR_NOMEM)
        status =
            FAIL(VB_ERR_PEER, "the store's \"" STORE_ROSTER_KEY
                              "\" is malformed; all ranks must run the same release of Verbena");
    message_free(&answer);
    return status;
}

static vb_status swap_through_store(struct exchange *exchange, struct blob own)
{
    vb_status status = exchange->store->set(exchange->store->state,
                                            text_format(PRESENCE_KEY, exchange->rank).text, own);
    if (exchange->rank)
        return status == VB_OK ? await_answer(exchange) : status;
    if (status == VB_OK)
        status = gather_and_form(exchange);
    if (status == VB_OK)
        status = publish_generation(exchange);
    if (status != VB_OK)
        publish_failure(exchange, status);
    return status;
}

/* ---- Through the application's allgather ---- */

/* The caller frees the blocks. Each is the data, padded to `stride`. */
static vb_status allgather(struct exchange *exchange, struct blob data, size_t stride,
                           uint8_t **blocks)
{
    if (!(*blocks = heap_calloc(exchange->ranks + 1, stride)))
        return VB_ERR_NOMEM;
    uint8_t *own = memcpy(*blocks + exchange->ranks * stride, data.data, data.bytes);
    const struct bootstrap *application = &exchange->settings->bootstrap;
    int result = application->allgather(application->context, own, *blocks, stride);
    return result ? FAIL(VB_ERR_SYSTEM, "the application's allgather returned %d", result) : VB_OK;
}

/* An allgather takes blocks of one size, so the lengths go first. */
static vb_status swap_through_allgather(struct exchange *exchange, struct blob own,
                                        uint8_t **headers, uint8_t **blocks)
{
    struct header {
        uint32_t rank, ranks, bytes;
    } header = {htonl(exchange->rank), htonl(exchange->ranks), htonl(own.bytes)};
    TRY(allgather(exchange, (struct blob){(uint8_t *)&header, sizeof header}, sizeof header,
                  headers));
    const struct header *all = (const void *)*headers;
    size_t stride = own.bytes;
    for (size_t rank = 0; rank < exchange->ranks; rank++) {
        if (ntohl(all[rank].rank) != rank || ntohl(all[rank].ranks) != exchange->ranks ||
            ntohl(all[rank].bytes) > MEMBER_INFO_BYTES_MAX)
            return FAIL(VB_ERR_MISMATCH,
                        "block %zu of %zu in the application's allgather is from rank %u of %u; "
                        "give vb_config_use_allgather the rank and size that the allgather uses",
                        rank, exchange->ranks, ntohl(all[rank].rank), ntohl(all[rank].ranks));
        stride = MAX(stride, ntohl(all[rank].bytes));
    }
    TRY(allgather(exchange, own, stride, blocks));
    for (size_t rank = 0; rank < exchange->ranks; rank++)
        TRY(add_joiner(exchange, (struct blob){*blocks + rank * stride, ntohl(all[rank].bytes)}));
    return VB_OK;
}

static vb_status swap(struct exchange *exchange, struct blob own)
{
    if (own.bytes > MEMBER_INFO_BYTES_MAX)
        return FAIL(VB_ERR_INVALID, "this rank's member info has %zu bytes, over the limit of %zu",
                    own.bytes, MEMBER_INFO_BYTES_MAX);
    if (exchange->store->get)
        return swap_through_store(exchange, own);
    uint8_t *headers = NULL, *blocks = NULL;
    vb_status status = exchange->ranks == 1
                           ? add_joiner(exchange, own)
                           : swap_through_allgather(exchange, own, &headers, &blocks);
    free(headers);
    free(blocks);
    return status == VB_OK ? form(exchange) : status;
}

vb_status exchange_run(const struct settings *settings, struct store *store, int64_t deadline,
                       Verbena__MemberInfo *info, Verbena__Generation **first)
{
    struct exchange exchange = {settings, settings->rank, settings->world_size,
                                store,    deadline,       .first = first};
    Verbena__Presence presence = VERBENA__PRESENCE__INIT;
    presence.info = info;
    presence.order = (int32_t)exchange.rank;
    presence.world_size = exchange.ranks;
    TRY(make_token_check(settings->token, &presence.token_check));
    struct blob own;
    own.data = message_pack(&presence, &own.bytes);
    exchange.joiners = heap_calloc(exchange.ranks, sizeof(Verbena__Presence *));
    vb_status status = own.data && exchange.joiners ? swap(&exchange, own) : VB_ERR_NOMEM;
    for (size_t rank = 0; rank < exchange.count; rank++)
        message_free(&exchange.joiners[rank]);
    free(exchange.joiners);
    free(own.data);
    TRY(status);
    if ((*first)->n_members != exchange.ranks)
        return FAIL(VB_ERR_MISMATCH,
                    "rank %zu has WORLD_SIZE %zu, but rank 0 has %zu; give all ranks the same",
                    exchange.rank, exchange.ranks, (*first)->n_members);
    if ((*first)->members[exchange.rank]->id != info->id)
        return FAIL(VB_ERR_MISMATCH,
                    "two processes have rank %zu, or the store holds the keys of an earlier "
                    "vb_init; give each vb_init a VERBENA_JOB_ID of its own",
                    exchange.rank);
    return VB_OK;
}
