#include "transport/push.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/heap.h"

#define OFFERS_MAX 16 /* unanswered, on one channel */
/* A channel's budget is 16 of the longest eager messages, or 256 of the shortest. */
#define BUDGET_IN_LONGEST 16
#define BUDGET_IN_SHORTEST 256

/* An eager message that waits for its receive. */
struct parcel {
    struct list node;
    struct packet packet;
    _Alignas(CACHE_LINE) char payload[];
};

struct offer {
    uint64_t call_hash;
    uint32_t bytes, token;
    struct target target;
};

/* Eager and large messages keep their order among themselves; the length tells which one a request
 * is. */
struct push_channel {
    struct channel channel;
    struct push_link *link;
    struct list link_node, talker_node;
    uint64_t id;
    uint32_t token;
    bool closed, said_closed, peer_closed;

    struct list eager_sends, large_sends;
    size_t spent; /* of the budget at the peer */
    struct offer offers[OFFERS_MAX];
    unsigned offers_got, offers_used;

    struct list eager_receives, parcels;
    size_t owed; /* budget to give back */
    struct list unoffered, offered;
    unsigned offers_out;
};

static struct push_channel *as_push(struct channel *channel)
{
    return container_of(channel, struct push_channel, channel);
}

static struct transport_context *context_of(const struct push_link *link)
{
    return link->link.transport->context;
}

static size_t budget_of(const struct push_link *link)
{
    return link->eager_limit * BUDGET_IN_LONGEST;
}

static size_t eager_cost(const struct push_link *link, size_t bytes)
{
    return MAX(bytes, budget_of(link) / BUDGET_IN_SHORTEST);
}

static struct request *first_request(struct list *queue)
{
    return list_first(queue, struct request, node);
}

static struct request *dequeue(struct push_link *link, struct request *request)
{
    list_remove(&request->node);
    link->waiting--;
    return request;
}

static void wants_to_talk(struct push_channel *channel)
{
    list_enlist(&channel->link->talkers, &channel->talker_node);
    list_enlist(channel->link->busy_links, &channel->link->busy_node);
}

/* ---- Channels ---- */

void push_link_init(struct push_link *link, struct transport *transport, int peer,
                    struct list *busy_links)
{
    *link = (struct push_link){.link = {transport, peer}, .busy_links = busy_links};
    list_init(&link->channels);
    list_init(&link->talkers);
    list_init(&link->busy_node);
}

static struct push_channel *find_channel(struct push_link *link, uint64_t id)
{
    list_for_each (channel, &link->channels, struct push_channel, link_node) {
        if (channel->id != id)
            continue;
        if (link->channels.next != &channel->link_node) {
            list_remove(&channel->link_node);
            list_prepend(&link->channels, &channel->link_node);
        }
        return channel;
    }
    return NULL;
}

/* The peer's first packet may come before this rank opens the channel. */
static struct push_channel *find_or_add_channel(struct push_link *link, uint64_t id)
{
    struct push_channel *channel = find_channel(link, id);
    if (channel || !(channel = heap_calloc(1, sizeof *channel)))
        return channel;
    channel->channel = (struct channel){.ops = link->link.transport->ops, .lands = true};
    channel->link = link;
    channel->id = id;
    channel->token = ++link->last_token & PUSH_TOKEN_MAX;
    list_init(&channel->talker_node);
    list_init(&channel->eager_sends);
    list_init(&channel->large_sends);
    list_init(&channel->eager_receives);
    list_init(&channel->parcels);
    list_init(&channel->unoffered);
    list_init(&channel->offered);
    list_prepend(&link->channels, &channel->link_node);
    return channel;
}

vb_status push_channel_open(struct link *link, uint64_t id, struct channel **channel)
{
    struct push_channel *found =
        find_or_add_channel(container_of(link, struct push_link, link), id);
    if (!found)
        return VB_ERR_NOMEM;
    *channel = &found->channel;
    return VB_OK;
}

void push_channel_close(struct link *base, uint64_t id)
{
    struct push_link *link = container_of(base, struct push_link, link);
    struct push_channel *channel = find_or_add_channel(link, id);
    if (!channel)
        return;
    list_for_each (request, &channel->eager_receives, struct request, node)
        dequeue(link, request);
    list_for_each (parcel, &channel->parcels, struct parcel, node)
        pool_scratch_free(context_of(link)->pool, parcel);
    list_init(&channel->parcels);
    channel->closed = true;
    link->waiting++;
    wants_to_talk(channel);
}

/* Each end's CLOSE is its last packet. */
static void free_if_both_closed(struct push_channel *channel)
{
    if (!channel->said_closed || !channel->peer_closed)
        return;
    channel->link->waiting--;
    list_remove(&channel->talker_node);
    list_remove(&channel->link_node);
    free(channel);
}

/* Parcels go with the pool's scratch. */
void push_link_free_channels(struct push_link *link)
{
    list_for_each (channel, &link->channels, struct push_channel, link_node)
        free(channel);
}

/* ---- Requests ---- */

static void enqueue(struct push_channel *channel, struct list *queue, struct request *request)
{
    request->done = request->mismatched = false;
    request->scratch = NULL;
    list_append(queue, &request->node);
    channel->link->waiting++;
    list_enlist(channel->link->busy_links, &channel->link->busy_node);
}

void push_send(struct channel *base, struct request *request)
{
    struct push_channel *channel = as_push(base);
    bool eager = request->bytes <= channel->link->eager_limit;
    enqueue(channel, eager ? &channel->eager_sends : &channel->large_sends, request);
    wants_to_talk(channel);
}

/* Budget rides on the next packet, and gets one of its own only when half of it is owed. */
static void owe_budget(struct push_channel *channel, size_t bytes)
{
    channel->owed += eager_cost(channel->link, bytes);
    if (channel->owed >= budget_of(channel->link) / 2)
        wants_to_talk(channel);
}

static void hand_out_parcel(struct push_channel *channel)
{
    struct parcel *parcel = list_first(&channel->parcels, struct parcel, node);
    struct request *request = first_request(&channel->eager_receives);
    if (!parcel || !request)
        return;
    list_remove(&parcel->node);
    dequeue(channel->link, request);
    if (request->any_length)
        request->bytes = parcel->packet.bytes;
    request->mismatched =
        parcel->packet.call_hash != request->call_hash || parcel->packet.bytes != request->bytes;
    request->scratch = parcel;
    request->data = parcel->payload;
    request->done = true;
    owe_budget(channel, parcel->packet.bytes);
}

vb_status push_redirect(struct push_link *link, struct request *request)
{
    TRY(pool_scratch_alloc(context_of(link)->pool, request->bytes, &request->scratch));
    request->data = request->scratch;
    return VB_OK;
}

static vb_status choose_landing(struct push_link *link, struct request *request)
{
    if (!request->buffer && request->bytes > sizeof request->tiny)
        return push_redirect(link, request);
    request->data = request->buffer ? request->buffer : request->tiny;
    return VB_OK;
}

void push_receive(struct channel *base, struct request *request)
{
    struct push_channel *channel = as_push(base);
    if (request->any_length || request->bytes <= channel->link->eager_limit) {
        enqueue(channel, &channel->eager_receives, request);
        hand_out_parcel(channel);
        return;
    }
    enqueue(channel, &channel->unoffered, request);
    vb_status status = choose_landing(channel->link, request);
    if (status == VB_OK) {
        wants_to_talk(channel);
    } else {
        dequeue(channel->link, request);
        link_fault(&channel->link->link, status);
    }
}

void push_release(struct channel *base, struct request *request)
{
    if (request->scratch)
        pool_scratch_free(context_of(as_push(base)->link)->pool, request->scratch);
}

/* ---- Packets out ---- */

static bool describe(struct outgoing *outgoing, enum packet_kind kind, struct request *request)
{
    outgoing->packet =
        (struct packet){.kind = kind, .call_hash = request->call_hash, .bytes = request->bytes};
    outgoing->request = request;
    return true;
}

static bool next_offer(struct push_channel *channel, struct outgoing *outgoing)
{
    struct request *request = first_request(&channel->unoffered);
    if (!request || channel->offers_out == OFFERS_MAX)
        return false;
    list_remove(&request->node);
    list_append(&channel->offered, &request->node);
    channel->offers_out++;
    describe(outgoing, PACKET_OFFER, request);
    outgoing->packet.token = channel->token;
    return true;
}

static bool next_eager(struct push_channel *channel, struct outgoing *outgoing)
{
    struct request *request = first_request(&channel->eager_sends);
    if (!request)
        return false;
    size_t cost = eager_cost(channel->link, request->bytes);
    /* A peer that has closed drops what comes, and gives no budget back. */
    if (channel->spent + cost > budget_of(channel->link) && !channel->peer_closed)
        return false;
    channel->spent += cost;
    return describe(outgoing, PACKET_EAGER, dequeue(channel->link, request));
}

static bool next_data(struct push_channel *channel, struct outgoing *outgoing)
{
    struct request *request = first_request(&channel->large_sends);
    if (!request || channel->offers_used == channel->offers_got)
        return false;
    const struct offer *offer = &channel->offers[channel->offers_used % OFFERS_MAX];
    if (offer->call_hash != request->call_hash || offer->bytes != request->bytes) {
        /* Both stay queued, so that no later send takes this offer. */
        request->done = request->mismatched = true;
        return false;
    }
    channel->offers_used++;
    describe(outgoing, PACKET_DATA, dequeue(channel->link, request));
    outgoing->packet.token = offer->token;
    outgoing->target = offer->target;
    return true;
}

static bool next_budget(struct push_channel *channel, struct outgoing *outgoing)
{
    if (channel->owed < budget_of(channel->link) / 2)
        return false;
    *outgoing = (struct outgoing){.packet.kind = PACKET_BUDGET};
    return true;
}

static bool next_close(struct push_channel *channel, struct outgoing *outgoing)
{
    list_remove(&channel->talker_node);
    *outgoing = (struct outgoing){.packet = {.channel = channel->id, .kind = PACKET_CLOSE}};
    channel->said_closed = true;
    free_if_both_closed(channel);
    return true;
}

bool push_next(struct push_link *link, struct outgoing *outgoing)
{
    list_for_each (channel, &link->talkers, struct push_channel, talker_node) {
        if (unlikely(channel->closed))
            return next_close(channel, outgoing);
        /* Offers go first: behind a large message, the peer would get them late. */
        if (!next_offer(channel, outgoing) && !next_eager(channel, outgoing) &&
            !next_data(channel, outgoing) && !next_budget(channel, outgoing)) {
            list_remove(&channel->talker_node);
            continue;
        }
        outgoing->packet.channel = channel->id;
        if (outgoing->packet.kind != PACKET_DATA) { /* whose header a wire may leave out */
            outgoing->packet.budget = channel->owed;
            channel->owed = 0;
        }
        return true;
    }
    return false;
}

/* ---- Packets in ---- */

static vb_status breach(const char *what)
{
    return FAIL(VB_ERR_PEER, "it broke the protocol with %s", what);
}

static vb_status arrive_eager(struct push_channel *channel, const struct packet *packet,
                              void **landing)
{
    struct push_link *link = channel->link;
    if (packet->bytes > link->eager_limit)
        return breach("an eager message over the limit");
    struct request *request = first_request(&channel->eager_receives);
    if (request && !request->any_length && request->call_hash == packet->call_hash &&
        request->bytes == packet->bytes) {
        TRY(choose_landing(link, request));
        link->filling = dequeue(link, request);
        owe_budget(channel, packet->bytes);
        *landing = (void *)request->data;
        return VB_OK;
    }
    void *memory;
    TRY(pool_scratch_alloc(context_of(link)->pool, sizeof(struct parcel) + packet->bytes, &memory));
    context_of(link)->counters->staged_bytes += packet->bytes;
    link->parcel = memory;
    link->parcel->packet = *packet;
    *landing = link->parcel->payload;
    return VB_OK;
}

static vb_status arrive_offer(struct push_channel *channel, const struct packet *packet,
                              const struct target *target)
{
    if (channel->offers_got - channel->offers_used == OFFERS_MAX)
        return breach("too many offers");
    channel->offers[channel->offers_got++ % OFFERS_MAX] =
        (struct offer){packet->call_hash, packet->bytes, packet->token, *target};
    if (!list_empty(&channel->large_sends))
        wants_to_talk(channel);
    return VB_OK;
}

static vb_status arrive_data(struct push_link *link, uint32_t token)
{
    list_for_each (channel, &link->channels, struct push_channel, link_node) {
        if (channel->token != token || list_empty(&channel->offered))
            continue;
        link->filling = dequeue(link, first_request(&channel->offered));
        channel->offers_out--;
        if (!list_empty(&channel->unoffered))
            wants_to_talk(channel);
        return VB_OK;
    }
    return breach("data that was not asked for");
}

vb_status push_arrive(struct push_link *link, const struct packet *packet,
                      const struct target *target, void **landing)
{
    *landing = NULL;
    if (packet->kind == PACKET_DATA) {
        TRY(arrive_data(link, packet->token));
        if (link->filling->bytes != packet->bytes)
            return breach("data of the wrong length");
        *landing = (void *)link->filling->data;
        return VB_OK;
    }
    struct push_channel *channel = find_or_add_channel(link, packet->channel);
    if (!channel)
        return VB_ERR_NOMEM;
    channel->spent -= MIN(packet->budget, channel->spent);
    if (!list_empty(&channel->eager_sends))
        wants_to_talk(channel);

    switch (packet->kind) {
    case PACKET_EAGER:
        return arrive_eager(channel, packet, landing);
    case PACKET_OFFER:
        return arrive_offer(channel, packet, target);
    case PACKET_BUDGET:
        return VB_OK;
    case PACKET_CLOSE:
        channel->peer_closed = true;
        free_if_both_closed(channel);
        return VB_OK;
    default:
        return breach("an unknown packet");
    }
}

void push_finish(struct push_link *link)
{
    if (link->filling) {
        link->filling->done = true;
        link->filling = NULL;
        return;
    }
    struct push_channel *channel = find_channel(link, link->parcel->packet.channel);
    if (channel && !channel->closed) {
        list_append(&channel->parcels, &link->parcel->node);
        hand_out_parcel(channel);
    } else {
        pool_scratch_free(context_of(link)->pool, link->parcel);
    }
}

vb_status push_written(struct push_link *link, uint32_t token)
{
    TRY(arrive_data(link, token));
    push_finish(link);
    return VB_OK;
}
