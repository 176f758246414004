/* A channel is two FIFOs of slots. Each lies in its sender's memory, and the receiver maps it.
 *
 *   shm_send      fills the next slot, and then stores its sequence number, which publishes it
 *   shm_receive   finds that number, now or in a later shm_poll, and points the request at the data
 *   shm_release   counts the message as consumed, which frees the sender's slot and buffer
 *
 * A small message is copied into its slot. For a larger one the slot says where it lies in the
 * sender's pool, and the receiver reads it there. If it lies outside the pool, the executor first
 * copies it to scratch, which is called staging. */
#include <stdlib.h>

#include "base/error.h"
#include "base/heap.h"
#include "transport/shm/link.h"

#define SLOTS 16
#define SLOT_PAYLOAD (2 * KIB)
/* Enough staged chunks to keep the receiver busy, and few enough to stay in the cache. Two are
 * always allowed, so that one is copied while the other is read. */
#define STAGING_LIMIT MIB
/* A slot keeps a staging buffer of up to this size for its next message, since allocating one takes
 * as long as filling it. All channels together keep at most STAGING_LIMIT. */
#define KEPT_BUFFER_MAX (32 * KIB)
/* A longer copy gains nothing from a prefetch, and may use streaming stores. */
#define PREFETCH_BYTES_MAX (8 * KIB)
/* The lines of a message up to this long are fetched as soon as it is seen, ahead of their use. */
#define READ_AHEAD_BYTES_MAX KIB
/* Above this, glibc's memcpy takes x86's string instruction. */
#define VECTOR_COPY_BYTES_MAX (2 * KIB)
/* So many channels of a link stay out of its change log, which would add a cache miss to each of
 * their messages. */
#define UNLOGGED_CHANNELS_MAX 4

struct slot {
    _Alignas(CACHE_LINE) atomic_uint sequence; /* the message's number, from 1; stored last */
    uint32_t bytes;
    uint64_t call_hash;
    union {
        char tiny[CACHE_LINE - 16]; /* arrives with the flag, in one cache miss */
        struct location location;
    };
    char payload[SLOT_PAYLOAD];
};
_Static_assert(SLOT_PAYLOAD >= TRANSPORT_EAGER_BYTES, "an eager message fits in its slot");
_Static_assert(SLOT_PAYLOAD < EXEC_SMALL_BYTES, "a slot is filled with no task");
_Static_assert(PREFETCH_BYTES_MAX < EXEC_SMALL_BYTES, "so is a buffer that was prefetched");

struct fifo {
    atomic_uint consumed; /* of the peer's messages */
    bool logged;          /* its owner adds each change to the log at `log` */
    struct location log;
    _Alignas(2 * CACHE_LINE) struct slot slots[SLOTS];
};

struct staging_buffer {
    void *scratch;
    struct location location;
    uint32_t capacity;
    uint32_t bytes; /* of its message; 0 if it is only kept */
};

struct shm_channel {
    struct channel channel;
    struct shm_link *link;
    struct fifo *own;          /* NULL until this rank opens it */
    const struct fifo *theirs; /* NULL until the peer does */
    uint32_t sent, returned;   /* messages of ours: published, and known to be consumed */
    uint32_t seen, consumed;   /* messages of theirs: matched, and released */
    struct list sends;         /* waiting for a slot or for staging */
    struct list zero_copy;     /* published, and still being read */
    struct list receives;
    struct list busy_node, parked_node;
    bool logs;     /* own->logged, but on a cache line that the peer does not read */
    bool may_park; /* theirs->logged, or the peer has yet to open the channel */

    size_t staged_bytes;
    struct staging_buffer staging[SLOTS];
    bool copying; /* the executor is staging the first of `sends` */
    struct exec_task copy;

    uint32_t last_copied;   /* the latest message whose copy was worth a prefetch */
    const char *next_copy;  /* where the next such is likely to go; it may have been freed since */
    size_t next_copy_bytes; /* to prefetch there; 0 once that is done */

    struct hash_node by_id;
    bool closed, peer_closed;
};

static struct shm_channel *as_channel(struct channel *channel)
{
    return container_of(channel, struct shm_channel, channel);
}

struct shm_link *shm_link_of(struct channel *channel)
{
    return as_channel(channel)->link;
}

static struct transport_context *context_of(const struct shm_channel *channel)
{
    return channel->link->link.transport->context;
}

/* The next flush wakes the peer, if it sleeps. */
static inline void announce_change(struct shm_channel *channel)
{
    struct shm_link *link = channel->link;
    if (unlikely(channel->logs))
        change_log_add(link->own_log, channel->by_id.key);
    list_enlist(&shm_of(link)->links_to_wake, &link->wake_node);
}

static void wait_in(struct shm_channel *channel, struct list *queue, struct request *request)
{
    list_append(queue, &request->node);
    list_enlist(&shm_of(channel->link)->busy_channels, &channel->busy_node);
}

static char *slot_payload(const struct slot *slot, size_t bytes)
{
    return (char *)(bytes <= sizeof slot->tiny ? slot->tiny : slot->payload);
}

/* ---- Sending ---- */

static void free_kept(struct shm_channel *channel, struct staging_buffer *buffer)
{
    shm_of(channel->link)->kept_bytes -= buffer->capacity;
    pool_scratch_free(context_of(channel)->pool, buffer->scratch);
    *buffer = (struct staging_buffer){0};
}

static void end_staging(struct shm_channel *channel, struct staging_buffer *buffer)
{
    struct shm_transport *shm = shm_of(channel->link);
    if (!buffer->bytes)
        return;
    channel->staged_bytes -= buffer->bytes;
    shm->staged_bytes -= buffer->bytes;
    buffer->bytes = 0;
    shm->kept_bytes += buffer->capacity;
    if (buffer->capacity > KEPT_BUFFER_MAX || shm->kept_bytes > STAGING_LIMIT)
        free_kept(channel, buffer);
}

/* Takes back the slots and buffers of the messages that the peer has released. */
static bool reclaim(struct shm_channel *channel)
{
    if (!channel->theirs)
        return false;
    uint32_t consumed = atomic_load_explicit(&channel->theirs->consumed, memory_order_acquire);
    if (consumed == channel->returned)
        return false;
    for (uint32_t number = channel->returned; channel->staged_bytes && number != consumed; number++)
        end_staging(channel, &channel->staging[number % SLOTS]);
    channel->returned = consumed;
    list_for_each (request, &channel->zero_copy, struct request, node) {
        if ((int32_t)(consumed - request->sequence) < 0)
            break;
        list_remove(&request->node);
        request->done = true;
    }
    return true;
}

static vb_status take_buffer(struct shm_channel *channel, struct staging_buffer *buffer,
                             size_t bytes)
{
    if (buffer->capacity >= bytes) {
        shm_of(channel->link)->kept_bytes -= buffer->capacity;
    } else {
        free_kept(channel, buffer);
        TRY(pool_scratch_alloc(context_of(channel)->pool, bytes, &buffer->scratch));
        TRY(shm_export_scratch(channel->link, buffer->scratch, &buffer->location));
        buffer->capacity = bytes;
    }
    buffer->bytes = bytes;
    return VB_OK;
}

/* For lines that this core already owns, where vector stores are a quarter faster than the string
 * instruction. That one wins where it must take the lines from the peer. */
static void copy_to_prefetched(char *to, const char *from, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += VECTOR_COPY_BYTES_MAX)
        exec_copy_small(to + at, from + at, MIN(bytes - at, VECTOR_COPY_BYTES_MAX));
}

static bool was_prefetched(const struct shm_channel *channel, const struct staging_buffer *buffer)
{
    return buffer->scratch == channel->next_copy && !channel->next_copy_bytes &&
           buffer->bytes <= PREFETCH_BYTES_MAX;
}

/* Scratch is taken back only once all channels together hold the limit. Reading the peer's count of
 * consumed messages misses the cache, and makes its next release miss too. And lines that the peer
 * has only just read are the slowest to write. */
static vb_status start_staging(struct shm_channel *channel, const struct request *request,
                               struct staging_buffer *buffer)
{
    struct shm_transport *shm = shm_of(channel->link);
    if (channel->staged_bytes && shm->staged_bytes + request->bytes > STAGING_LIMIT)
        reclaim(channel);
    if (channel->staged_bytes + request->bytes > MAX(STAGING_LIMIT, 2 * request->bytes))
        return VB_PENDING;
    TRY(take_buffer(channel, buffer, request->bytes));
    channel->staged_bytes += request->bytes;
    shm->staged_bytes += request->bytes;
    if (was_prefetched(channel, buffer)) {
        copy_to_prefetched(buffer->scratch, request->buffer, request->bytes);
        return VB_OK;
    }
    channel->copying = true;
    exec_describe_copy(&channel->copy, (struct memory_ref){buffer->scratch},
                       (struct memory_ref){request->buffer}, request->bytes);
    store_choice_apply(&channel->link->staging_stores, &channel->copy);
    exec_submit(context_of(channel)->executor, &channel->copy);
    return VB_OK;
}

/* Copies the message to scratch, which the peer can map. It gives VB_PENDING until there is room
 * and the executor has finished. */
static vb_status stage(struct shm_channel *channel, const struct request *request,
                       struct location *location)
{
    struct staging_buffer *buffer = &channel->staging[channel->sent % SLOTS];
    if (!channel->copying)
        TRY(start_staging(channel, request, buffer));
    if (channel->copying) {
        if (!channel->copy.done)
            return VB_PENDING;
        channel->copying = false;
        store_choice_learn(&channel->link->staging_stores, &channel->copy);
    }
    *location = buffer->location;
    return VB_OK;
}

/* The peer read the lines of a slot last, so a copy must first take each back from its cache. That
 * can be done between two calls: programs repeat themselves, so the next long message is likely to
 * come as many messages later as this one did. */
static void predict_next_copy(struct shm_channel *channel, size_t bytes)
{
    uint32_t stride = channel->sent - channel->last_copied;
    unsigned index = (channel->sent - 1 + stride) % SLOTS;
    channel->last_copied = channel->sent;
    const struct staging_buffer *buffer = &channel->staging[index];
    channel->next_copy = bytes <= SLOT_PAYLOAD       ? channel->own->slots[index].payload
                         : bytes <= buffer->capacity ? buffer->scratch
                                                     : NULL;
    if (stride % SLOTS == 0) /* the slot just filled, which the peer has yet to read */
        channel->next_copy = NULL;
    channel->next_copy_bytes = channel->next_copy ? bytes : 0;
}

/* False if the request must be tried again later. */
static bool try_send(struct shm_channel *channel, struct request *request)
{
    if (channel->sent - channel->returned == SLOTS && !reclaim(channel))
        return request->done = channel->peer_closed && request->bytes <= TRANSPORT_EAGER_BYTES;
    struct transport_context *context = context_of(channel);
    struct slot *slot = &channel->own->slots[channel->sent % SLOTS];
    size_t bytes = request->bytes;
    bool zero_copy = false;

    if (bytes > SLOT_PAYLOAD) {
        struct pool_span span;
        struct location location;
        zero_copy =
            !channel->copying && pool_find_region(context->pool, request->buffer, bytes, &span);
        vb_status status = zero_copy ? shm_export(channel->link, &span, request->buffer, &location)
                                     : stage(channel, request, &location);
        if (status == VB_PENDING)
            return false;
        if (status != VB_OK) {
            link_fault(&channel->link->link, status);
            return true;
        }
        slot->location = location;
    } else {
        exec_copy_small(slot_payload(slot, bytes), request->buffer, bytes);
    }
    slot->bytes = bytes;
    slot->call_hash = request->call_hash;
    atomic_store_explicit(&slot->sequence, ++channel->sent, memory_order_release);
    announce_change(channel);

    context->counters->shm_bytes += bytes;
    if (zero_copy) {
        request->sequence = channel->sent;
        wait_in(channel, &channel->zero_copy, request);
    } else {
        context->counters->staged_bytes += bytes;
        if (bytes > sizeof slot->tiny && bytes <= PREFETCH_BYTES_MAX)
            predict_next_copy(channel, bytes);
        request->done = true;
    }
    return true;
}

void shm_send(struct channel *base, struct request *request)
{
    struct shm_channel *channel = as_channel(base);
    /* In an exchange, the peer's message may be there already. Its cache miss overlaps the send. */
    if (likely(channel->theirs))
        __builtin_prefetch(&channel->theirs->slots[channel->seen % SLOTS]);
    request->done = request->mismatched = false;
    if (!list_empty(&channel->sends) || !try_send(channel, request))
        wait_in(channel, &channel->sends, request);
}

static bool retry_sends(struct shm_channel *channel)
{
    bool moved = false, was_copying = channel->copying;
    list_for_each (request, &channel->sends, struct request, node) {
        list_remove(&request->node);
        if (!try_send(channel, request)) {
            list_prepend(&channel->sends, &request->node);
            break;
        }
        moved = true;
    }
    return moved || channel->copying != was_copying;
}

/* ---- Receiving ---- */

/* The slot of the peer's next message, or NULL if that has not come. */
static inline const struct slot *arrived_slot(const struct shm_channel *channel)
{
    if (unlikely(!channel->theirs))
        return NULL;
    const struct slot *slot = &channel->theirs->slots[channel->seen % SLOTS];
    bool arrived = atomic_load_explicit(&slot->sequence, memory_order_acquire) == channel->seen + 1;
    return arrived ? slot : NULL;
}

static bool try_receive(struct shm_channel *channel, struct request *request)
{
    const struct slot *slot = arrived_slot(channel);
    if (!slot)
        return false;
    size_t bytes = slot->bytes;
    if (request->any_length && bytes <= TRANSPORT_EAGER_BYTES)
        request->bytes = bytes;
    request->mismatched = bytes != request->bytes || slot->call_hash != request->call_hash;

    if (bytes > sizeof slot->tiny && bytes <= READ_AHEAD_BYTES_MAX)
        for (size_t at = 0; at < bytes; at += CACHE_LINE)
            __builtin_prefetch(&slot->payload[at]);

    vb_status status = VB_OK;
    if (bytes <= SLOT_PAYLOAD)
        request->data = (struct memory_ref){slot_payload(slot, bytes)};
    else
        status = shm_resolve_message(channel->link, slot->location, bytes, request);
    if (unlikely(status == VB_PENDING))
        return false;
    if (unlikely(status != VB_OK))
        link_fault(&channel->link->link, status);
    channel->seen++;
    request->done = status == VB_OK;
    return true;
}

void shm_receive(struct channel *base, struct request *request)
{
    struct shm_channel *channel = as_channel(base);
    request->done = false;
    if (!list_empty(&channel->receives) || !try_receive(channel, request))
        wait_in(channel, &channel->receives, request);
}

void shm_release(struct channel *base, struct request *request)
{
    struct shm_channel *channel = as_channel(base);
    if (request->bytes > SLOT_PAYLOAD && shm_reads_are_void(channel->link))
        link_fault(&channel->link->link, FAIL(VB_ERR_PEER, "it gave the operation up"));
    atomic_store_explicit(&channel->own->consumed, ++channel->consumed, memory_order_release);
    announce_change(channel);
    /* Right after the send, this would delay the reading of the peer's answer. */
    if (unlikely(channel->next_copy_bytes)) {
        prefetch_for_writing(channel->next_copy, channel->next_copy_bytes);
        channel->next_copy_bytes = 0;
    }
}

/* ---- Parking ----
 *
 * A channel that only waits for its peer is parked: polls skip it until the peer's change log names
 * it, or a control message concerns it. So a poll's cost does not grow with the waiting channels.
 */

static struct shm_channel *find_channel(struct shm_link *link, uint64_t id)
{
    return hash_table_get(&link->channels, id, struct shm_channel, by_id);
}

static void park_unless_busy(struct shm_channel *channel)
{
    /* The log does not tell when a copy ends, or when a message's region has been mapped. */
    if (channel->copying || (!list_empty(&channel->receives) && arrived_slot(channel)))
        return;
    struct shm_link *link = channel->link;
    list_remove(&channel->busy_node);
    list_enlist(&link->parked_channels, &channel->parked_node);
    if (channel->theirs)
        list_enlist(&shm_of(link)->links_with_parked, &link->parked_node);
}

static void unpark(struct shm_channel *channel)
{
    if (!channel || list_empty(&channel->parked_node))
        return;
    list_remove(&channel->parked_node);
    list_enlist(&shm_of(channel->link)->busy_channels, &channel->busy_node);
}

__attribute__((noinline)) static void unpark_changed_channels(struct shm_transport *shm)
{
    list_for_each (link, &shm->links_with_parked, struct shm_link, parked_node) {
        uint64_t id;
        enum change_log_result result;
        while ((result = change_log_read(link->their_log, &link->log_position, &id)) ==
               CHANGE_LOG_ENTRY)
            unpark(find_channel(link, id));
        if (result == CHANGE_LOG_OVERRUN)
            list_for_each (channel, &link->parked_channels, struct shm_channel, parked_node)
                unpark(channel);
        if (list_empty(&link->parked_channels))
            list_remove(&link->parked_node);
    }
}

/* ---- Polling ---- */

bool shm_poll(struct transport *transport)
{
    bool moved = false;
    if (unlikely(!list_empty(&as_shm(transport)->links_with_parked)))
        unpark_changed_channels(as_shm(transport));
    list_for_each (channel, &as_shm(transport)->busy_channels, struct shm_channel, busy_node) {
        list_for_each (request, &channel->receives, struct request, node) {
            if (!try_receive(channel, request))
                break;
            list_remove(&request->node);
            moved = true;
        }
        if (!list_empty(&channel->zero_copy))
            moved |= reclaim(channel);
        if (!list_empty(&channel->sends))
            moved |= retry_sends(channel);
        if (list_empty(&channel->receives) && list_empty(&channel->zero_copy) &&
            list_empty(&channel->sends))
            list_remove(&channel->busy_node);
        else if (unlikely(channel->may_park))
            park_unless_busy(channel);
    }
    return moved;
}

/* ---- Opening and closing ---- */

static struct shm_channel *find_or_add_channel(struct shm_link *link, uint64_t id)
{
    struct shm_channel *channel = find_channel(link, id);
    if (channel || !(channel = heap_calloc(1, sizeof *channel)))
        return channel;
    channel->channel.ops = link->link.transport->ops;
    channel->link = link;
    channel->may_park = true;
    list_init(&channel->sends);
    list_init(&channel->zero_copy);
    list_init(&channel->receives);
    list_init(&channel->busy_node);
    list_init(&channel->parked_node);
    hash_table_insert(&link->channels, &channel->by_id, id);
    return channel;
}

static vb_status choose_logging(struct shm_channel *channel)
{
    struct shm_link *link = channel->link;
    channel->logs = channel->own->logged = link->unlogged_channels == UNLOGGED_CHANNELS_MAX;
    if (!channel->logs) {
        link->unlogged_channels++;
        return VB_OK;
    }
    if (!link->own_log) {
        TRY(pool_scratch_alloc(context_of(channel)->pool, sizeof *link->own_log,
                               (void **)&link->own_log));
        atomic_init(&link->own_log->count, 0);
    }
    return shm_export_scratch(link, link->own_log, &channel->own->log);
}

vb_status shm_channel_open(struct link *base, uint64_t id, struct channel **opened)
{
    struct shm_link *link = container_of(base, struct shm_link, link);
    shm_read_control(link); /* rather than wait for the link thread to get a core */
    struct shm_channel *channel = find_or_add_channel(link, id);
    if (!channel)
        return VB_ERR_NOMEM;
    TRY(pool_scratch_alloc(context_of(channel)->pool, sizeof(struct fifo), (void **)&channel->own));
    atomic_init(&channel->own->consumed, 0);
    for (int i = 0; i < SLOTS; i++)
        atomic_init(&channel->own->slots[i].sequence, 0);
    TRY(choose_logging(channel));

    struct control_message control = {.kind = CONTROL_OPEN, .value = id};
    TRY(shm_export_scratch(link, channel->own, &control.location));
    TRY(shm_send_control(link, control, -1));
    *opened = &channel->channel;
    return VB_OK;
}

vb_status shm_peer_opened(struct shm_link *link, uint64_t id, struct location fifo)
{
    struct shm_channel *channel = find_or_add_channel(link, id);
    if (!channel)
        return VB_ERR_NOMEM;
    /* Once this end has closed, the peer may have freed that FIFO and reused its memory. */
    if (channel->closed)
        return VB_OK;
    const struct fifo *theirs;
    TRY(shm_resolve(link, fifo, sizeof *theirs, (const void **)&theirs));
    if (theirs->logged)
        TRY(shm_resolve(link, theirs->log, sizeof *link->their_log,
                        (const void **)&link->their_log));
    channel->theirs = theirs;
    channel->may_park = theirs->logged;
    unpark(channel);
    return VB_OK;
}

/* A FIFO outlives its owner's closing, since the peer may not have read it yet. */
static void free_if_both_closed(struct shm_channel *channel)
{
    if (!channel->closed || !channel->peer_closed)
        return;
    for (int i = 0; i < SLOTS; i++) {
        end_staging(channel, &channel->staging[i]);
        free_kept(channel, &channel->staging[i]);
    }
    pool_scratch_free(context_of(channel)->pool, channel->own);
    hash_table_remove(&channel->link->channels, &channel->by_id);
    free(channel);
}

void shm_channel_close(struct link *base, uint64_t id)
{
    struct shm_link *link = container_of(base, struct shm_link, link);
    struct shm_channel *channel = find_or_add_channel(link, id);
    if (!channel)
        return;
    list_remove(&channel->busy_node);
    list_remove(&channel->parked_node);
    link->unlogged_channels -= channel->own && !channel->logs;
    channel->closed = true;
    /* If this fails, the peer is gone, which the socket shows. */
    shm_send_control(link, (struct control_message){.kind = CONTROL_CLOSE, .value = id}, -1);
    free_if_both_closed(channel);
}

vb_status shm_peer_closed(struct shm_link *link, uint64_t id)
{
    struct shm_channel *channel = find_or_add_channel(link, id);
    if (!channel)
        return VB_ERR_NOMEM;
    channel->peer_closed = true;
    unpark(channel);
    free_if_both_closed(channel);
    return VB_OK;
}

static void free_channel(struct hash_node *node)
{
    free(container_of(node, struct shm_channel, by_id));
}

/* Their FIFOs and staged messages lie in scratch, which the pool drops as a whole. */
void shm_free_channels(struct shm_link *link)
{
    hash_table_clear(&link->channels, free_channel);
}
