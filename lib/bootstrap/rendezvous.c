/* Through a store, every rank sets its member info, and rank 0 gathers them and sets one roster,
 * which the others wait for. That makes three requests for each rank, not one for each pair. */
#include "bootstrap/rendezvous.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/message.h"
#include "bootstrap/failure.h"
#include "bootstrap/store_server.h"

#define MEMBER_INFO_PREFIX "card/" /* as released: applications see the keys in their stores */

struct rendezvous {
    const struct settings *settings;
    size_t rank, ranks;
    int64_t deadline;
    struct rendezvous_addresses addresses;
    struct store_server *server; /* on the rank that hosts the built-in store */
    struct store *store;         /* NULL with an allgather, alone, and after the exchange */

    struct blob *infos; /* they point into one of the next two */
    Verbena__Store__Roster *roster;
    uint8_t *gathered;
};

/* ---- Naming the ranks that never came ---- */

/* Writes them as "2, 5-7", and counts them. */
static size_t list_absent(const bool *present, size_t ranks, char *text, size_t capacity)
{
    size_t absent = 0;
    for (size_t first = 0, end; first < ranks; first = end + 1) {
        for (end = first; end < ranks && !present[end];)
            end++;
        if (end == first)
            continue;
        if (strlen(text) + sizeof ", 65535-65535, ..." < capacity) {
            text_append(text, capacity, "%s%zu", absent ? ", " : "", first);
            if (end - first > 1)
                text_append(text, capacity, "-%zu", end - 1);
        } else if (!strchr(text, '.')) {
            text_append(text, capacity, ", ...");
        }
        absent += end - first;
    }
    return absent;
}

static void word_deadline(const struct rendezvous *rendezvous, const bool *present, size_t surveyed)
{
    char list[ERROR_TEXT_MAX / 2] = "", tally[128] = "";
    size_t absent = list_absent(present, surveyed, list, sizeof list);
    int64_t limit = rendezvous->settings->join_timeout_ms;
    if (surveyed < rendezvous->ranks)
        text_append(tally, sizeof tally, "those from %zu on were not checked", surveyed);
    else
        text_append(tally, sizeof tally, "%zu of %zu came", surveyed - absent, surveyed);
    if (absent)
        error_set("%s %s never came within %" PRId64 " ms (VERBENA_JOIN_TIMEOUT_MS); %s",
                  absent == 1 ? "rank" : "ranks", list, limit, tally);
    else
        error_set("rank 0 did not publish the list of ranks within %" PRId64
                  " ms (VERBENA_JOIN_TIMEOUT_MS); %s",
                  limit, tally);
}

static vb_status explain_deadline(struct rendezvous *rendezvous)
{
    bool *present = heap_calloc(rendezvous->ranks, sizeof *present);
    if (!present)
        return VB_ERR_NOMEM;
    size_t surveyed;
    vb_status status =
        rendezvous->store->ops->survey(rendezvous->store, MEMBER_INFO_PREFIX, present, &surveyed);
    if (status == VB_OK)
        word_deadline(rendezvous, present, surveyed);
    free(present);
    return status == VB_OK ? VB_ERR_TIMEOUT : status;
}

/* ---- Through a store ---- */

static vb_status set_message(struct rendezvous *rendezvous, const char *key,
                             const ProtobufCMessage *message)
{
    struct blob value;
    if (!(value.data = message_pack(message, &value.bytes)))
        return VB_ERR_NOMEM;
    vb_status status =
        rendezvous->store->ops->set(rendezvous->store, key, value, rendezvous->deadline);
    free(value.data);
    return status;
}

static vb_status get_message(struct rendezvous *rendezvous, const char *key,
                             const ProtobufCMessageDescriptor *descriptor,
                             ProtobufCMessage **message)
{
    struct blob value;
    vb_status status =
        rendezvous->store->ops->get(rendezvous->store, key, rendezvous->deadline, &value);
    if (status == VB_PENDING)
        return explain_deadline(rendezvous);
    TRY(status);
    status = message_unpack(descriptor, value.data, value.bytes, message);
    free(value.data);
    return status == VB_ERR_PEER ? FAIL(status, "the store's \"%s\" is malformed", key) : status;
}

static vb_status refuse_size(size_t rank, size_t size, size_t size_on_rank_0)
{
    return FAIL(VB_ERR_MISMATCH,
                "rank %zu has WORLD_SIZE %zu, but rank 0 has %zu; give all ranks the same", rank,
                size, size_on_rank_0);
}

static vb_status gather_and_publish(struct rendezvous *rendezvous)
{
    /* Made as protobuf-c would, so that it is freed like the one that the others unpack. */
    Verbena__Store__Roster *roster = rendezvous->roster = heap_calloc(1, sizeof *roster);
    if (!roster)
        return VB_ERR_NOMEM;
    verbena__store__roster__init(roster);
    if (!(roster->infos = heap_calloc(rendezvous->ranks, sizeof(Verbena__Store__MemberInfo *))))
        return VB_ERR_NOMEM;
    for (size_t rank = 0; rank < rendezvous->ranks; rank++) {
        ProtobufCMessage *message = NULL;
        TRY(get_message(rendezvous, store_rank_key(MEMBER_INFO_PREFIX, rank).text,
                        &verbena__store__member_info__descriptor, &message));
        Verbena__Store__MemberInfo *info = (Verbena__Store__MemberInfo *)message;
        roster->infos[roster->n_infos++] = info;
        if (info->world_size != rendezvous->ranks)
            return refuse_size(rank, info->world_size, rendezvous->ranks);
    }
    return set_message(rendezvous, STORE_ROSTER_KEY, &roster->base);
}

static vb_status await_roster(struct rendezvous *rendezvous)
{
    ProtobufCMessage *message = NULL;
    TRY(get_message(rendezvous, STORE_ROSTER_KEY, &verbena__store__roster__descriptor, &message));
    const Verbena__Store__Roster *roster = rendezvous->roster = (Verbena__Store__Roster *)message;
    if (roster->failure)
        return failure_to_error(roster->failure);
    if (roster->n_infos != rendezvous->ranks)
        return refuse_size(rendezvous->rank, rendezvous->ranks, roster->n_infos);
    return VB_OK;
}

static vb_status swap_through_store(struct rendezvous *rendezvous, struct blob data)
{
    Verbena__Store__MemberInfo own = VERBENA__STORE__MEMBER_INFO__INIT;
    own.world_size = rendezvous->ranks;
    own.nonce = hash_mix(hash_mix(0, gettid()), clock_now());
    own.data = (ProtobufCBinaryData){data.bytes, data.data};
    TRY(set_message(rendezvous, store_rank_key(MEMBER_INFO_PREFIX, rendezvous->rank).text,
                    &own.base));
    TRY(rendezvous->rank == 0 ? gather_and_publish(rendezvous) : await_roster(rendezvous));

    Verbena__Store__MemberInfo **infos = rendezvous->roster->infos;
    if (infos[rendezvous->rank]->nonce != own.nonce)
        return FAIL(VB_ERR_MISMATCH,
                    "two processes have rank %zu, or the store holds the keys of an earlier "
                    "vb_init; give each vb_init a VERBENA_JOB_ID of its own",
                    rendezvous->rank);
    for (size_t rank = 0; rank < rendezvous->ranks; rank++)
        rendezvous->infos[rank] = (struct blob){infos[rank]->data.data, infos[rank]->data.len};
    return VB_OK;
}

/* Spares the others their wait, as far as the store allows. Keeps the last error. */
static void tell_others(struct rendezvous *rendezvous, vb_status status)
{
    struct kept_error kept = keep_error();
    if (status != VB_ERR_TIMEOUT && status != VB_ERR_MISMATCH)
        status = FAIL_WITHIN(VB_ERR_PEER, "rank %zu failed", rendezvous->rank);
    Verbena__Failure failure = failure_of(status, vb_last_error());
    if (rendezvous->store->ops->abandon) {
        rendezvous->store->ops->abandon(rendezvous->store, &failure);
    } else if (rendezvous->rank == 0) {
        Verbena__Store__Roster roster = VERBENA__STORE__ROSTER__INIT;
        roster.failure = &failure;
        set_message(rendezvous, STORE_ROSTER_KEY, &roster.base);
    }
    restore_error(&kept);
}

static void close_store(struct rendezvous *rendezvous)
{
    if (rendezvous->store)
        rendezvous->store->ops->close(rendezvous->store);
    rendezvous->store = NULL;
}

/* ---- Through the application's allgather ---- */

/* Leaves all ranks' blocks in `gathered`. Each is the data, padded to `stride`. */
static vb_status allgather(struct rendezvous *rendezvous, struct blob data, size_t stride)
{
    free(rendezvous->gathered);
    if (!(rendezvous->gathered = heap_calloc(rendezvous->ranks + 1, stride)))
        return VB_ERR_NOMEM;
    uint8_t *own = rendezvous->gathered + rendezvous->ranks * stride;
    if (data.bytes)
        memcpy(own, data.data, data.bytes);
    if (rendezvous->ranks == 1) {
        memcpy(rendezvous->gathered, own, stride);
        return VB_OK;
    }
    const struct bootstrap *application = &rendezvous->settings->bootstrap;
    int result = application->allgather(application->context, own, rendezvous->gathered, stride);
    return result ? FAIL(VB_ERR_SYSTEM, "the application's allgather returned %d", result) : VB_OK;
}

/* An allgather takes blocks of one size, so the lengths go first. */
static vb_status swap_through_allgather(struct rendezvous *rendezvous, struct blob data)
{
    struct {
        uint32_t rank, ranks, bytes;
    } header = {htonl(rendezvous->rank), htonl(rendezvous->ranks), htonl(data.bytes)};
    TRY(allgather(rendezvous, (struct blob){(uint8_t *)&header, sizeof header}, sizeof header));
    size_t stride = 1;
    for (size_t rank = 0; rank < rendezvous->ranks; rank++) {
        memcpy(&header, rendezvous->gathered + rank * sizeof header, sizeof header);
        if (ntohl(header.rank) != rank || ntohl(header.ranks) != rendezvous->ranks ||
            ntohl(header.bytes) > MEMBER_INFO_BYTES_MAX)
            return FAIL(VB_ERR_MISMATCH,
                        "block %zu of %zu in the application's allgather is from rank %u of %u; "
                        "give vb_config_use_allgather the rank and size that the allgather uses",
                        rank, rendezvous->ranks, ntohl(header.rank), ntohl(header.ranks));
        rendezvous->infos[rank].bytes = ntohl(header.bytes);
        stride = MAX(stride, rendezvous->infos[rank].bytes);
    }
    TRY(allgather(rendezvous, data, stride));
    for (size_t rank = 0; rank < rendezvous->ranks; rank++)
        rendezvous->infos[rank].data = rendezvous->gathered + rank * stride;
    return VB_OK;
}

/* ---- The interface ---- */

static vb_status open_store(struct rendezvous *rendezvous)
{
    const struct settings *settings = rendezvous->settings;
    /* Before any wait, so that a bad VERBENA_SOCKET_IFNAME shows at once. */
    if (!settings->endpoints[0] || settings->socket_ifname[0])
        TRY(addresses_choose(settings, NULL, NULL, &rendezvous->addresses));
    if (rendezvous->ranks == 1 || settings->bootstrap.allgather)
        return VB_OK;
    if (settings->bootstrap.get)
        return store_open_callbacks(settings, &rendezvous->store);

    if (!settings->agent_store && settings->rank == settings->store_rank)
        TRY(store_server_start(settings, &rendezvous->server));
    struct address own, peer;
    TRY((settings->agent_store ? store_open_agent : store_open_tcp)(
        settings, rendezvous->deadline, &rendezvous->store, &own, &peer));
    return addresses_choose(settings, &own, &peer, &rendezvous->addresses);
}

vb_status rendezvous_open(const struct settings *settings, struct rendezvous **rendezvous)
{
    struct rendezvous *made = heap_calloc(1, sizeof *made);
    if (!made)
        return VB_ERR_NOMEM;
    made->settings = settings;
    made->rank = settings->rank;
    made->ranks = settings->world_size;
    made->deadline = clock_after_ms(settings->join_timeout_ms);
    vb_status status = open_store(made);
    if (status == VB_OK)
        *rendezvous = made;
    else
        rendezvous_close(made);
    return status;
}

const struct rendezvous_addresses *rendezvous_addresses(const struct rendezvous *rendezvous)
{
    return &rendezvous->addresses;
}

vb_status rendezvous_exchange(struct rendezvous *rendezvous, struct blob info,
                              const struct blob **infos)
{
    if (rendezvous->infos)
        return FAIL(VB_ERR_INVALID, "the ranks have exchanged their member infos already");
    if (info.bytes > MEMBER_INFO_BYTES_MAX)
        return FAIL(VB_ERR_INVALID, "this rank's member info has %zu bytes, over the limit of %zu",
                    info.bytes, MEMBER_INFO_BYTES_MAX);
    if (!(rendezvous->infos = heap_calloc(rendezvous->ranks, sizeof *rendezvous->infos)))
        return VB_ERR_NOMEM;
    vb_status status = rendezvous->store ? swap_through_store(rendezvous, info)
                                         : swap_through_allgather(rendezvous, info);
    if (status != VB_OK && rendezvous->store)
        tell_others(rendezvous, status);
    /* Now, since its host's rendezvous_close waits for the others to leave the store. */
    close_store(rendezvous);
    if (status == VB_OK)
        *infos = rendezvous->infos;
    return status;
}

void rendezvous_close(struct rendezvous *rendezvous)
{
    if (!rendezvous)
        return;
    close_store(rendezvous);
    store_server_stop(rendezvous->server);
    verbena__store__roster__free_unpacked(rendezvous->roster, NULL);
    free(rendezvous->gathered);
    free(rendezvous->infos);
    free(rendezvous);
}
