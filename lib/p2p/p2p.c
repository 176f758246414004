#include "p2p/p2p.h"

#include <stdlib.h>
#include <string.h>

#include "base/heap.h"
#include "p2p/rendezvous.h"
#include "session/communicator.h"

/* The limits that verbena.h states. Credits come back in batches, so there is one batch more. */
#define SMALL_BYTES 1024
#define CREDIT_BATCH 64
#define CREDITS (256 + CREDIT_BATCH)
#define SENDS_MAX 65536
#define PIGEONHOLES 512

enum letter_kind {
    LETTER_MESSAGE,
    LETTER_ANNOUNCE,
    LETTER_ACCEPT,
    LETTER_DECLINE,
    LETTER_PAYLOAD,
    LETTER_CREDITS
};

/* A small message's payload follows it. */
struct envelope {
    int64_t tag;
    uint64_t bytes;
    uint64_t message; /* the announcement's number */
    uint32_t credits;
    uint16_t kind, dtype;
};
_Static_assert(sizeof(struct envelope) + SMALL_BYTES <= TRANSPORT_EAGER_BYTES, "letters are eager");

/* A letter in scratch, on its way out or waiting for a receive. */
struct letter {
    struct list node;
    int source;
    struct request request;
    _Alignas(struct envelope) char content[];
};

struct partner {
    struct list node;
    int rank;
    struct request listening;
    bool listens;
    struct list unposted, posted; /* our letters */
    int credits;                  /* every small send takes one, so they may go below 0 */
    unsigned credits_owed;
    struct list held; /* small sends that are announced, oldest first */
    int held_count;
    size_t send_count;
    struct freight outbound, inbound;
};

/* What waits for a match, hashed so that any order of tags is quick. Each list is in order. */
struct pigeonhole {
    struct list receives, letters; /* by tag */
    struct list announced;         /* sends, by their number */
};

static struct pigeonhole *pigeonhole(const vb_comm *comm, uint64_t key)
{
    return &comm->mailbox.pigeonholes[hash_mix(0, key) % PIGEONHOLES];
}

static struct envelope *envelope_of(struct letter *letter)
{
    return (struct envelope *)letter->content;
}

static size_t payload_bytes(const struct envelope *envelope)
{
    return envelope->kind == LETTER_MESSAGE || envelope->kind == LETTER_PAYLOAD ? envelope->bytes
                                                                                : 0;
}

static struct letter *write_letter(vb_comm *comm, const struct envelope *envelope,
                                   const void *payload)
{
    struct letter *letter;
    size_t bytes = sizeof *envelope + payload_bytes(envelope);
    vb_status status =
        pool_scratch_alloc(comm->session->pool, sizeof *letter + bytes, (void **)&letter);
    if (status != VB_OK) {
        session_fail(comm->session, status);
        return NULL;
    }
    letter->request = (struct request){.buffer = letter->content, .bytes = bytes};
    *envelope_of(letter) = *envelope;
    if (payload && payload_bytes(envelope))
        memcpy(envelope_of(letter) + 1, payload, envelope->bytes);
    return letter;
}

static void discard(vb_comm *comm, struct letter *letter)
{
    list_remove(&letter->node);
    pool_scratch_free(comm->session->pool, letter);
}

static void mail(vb_comm *comm, struct partner *partner, struct envelope envelope,
                 const void *payload)
{
    envelope.credits = partner->credits_owed;
    partner->credits_owed = 0;
    struct letter *letter = write_letter(comm, &envelope, payload);
    if (letter) {
        list_append(&partner->unposted, &letter->node);
        comm->mailbox.tasks++;
    }
}

void mail_end(vb_work *work)
{
    vb_comm *comm = work->comm;
    if (!session_sound(comm->session)) {
        work->problem[0] = '\0';
        return; /* the engine ends it, with the cause */
    }
    comm->mailbox.tasks--;
    if (work->operation->call.kind == CALL_SEND)
        comm->mailbox.partners[work->operation->call.peer]->send_count--;
    work_end(work, work->problem[0] ? VB_ERR_MISMATCH : VB_OK);
}

/* ---- Sending ---- */

static void mail_send(vb_work *send, enum letter_kind kind)
{
    const struct operation *operation = send->operation;
    mail(send->comm, send->comm->mailbox.partners[operation->call.peer],
         (struct envelope){operation->call.tag, send->bytes, send->message, 0, kind,
                           operation->call.dtype},
         operation->in.base);
    if (timing_is_on(&send->timing) && kind != LETTER_ANNOUNCE)
        recording_add_transfer(send->comm, &send->timing, operation->call.peer, send->bytes, true,
                               ticks_now());
}

static void submit_send(vb_comm *comm, vb_work *send)
{
    struct partner *partner = comm->mailbox.partners[send->operation->call.peer];
    partner->send_count++;
    send->bytes = send->operation->call.count * send->operation->element_size;
    if (send->bytes <= SMALL_BYTES && partner->credits-- > 0 && !partner->held_count) {
        if (timing_is_on(&send->timing))
            send->timing.arrived = send->timing.started; /* it waits for nobody */
        mail_send(send, LETTER_MESSAGE);
        mail_end(send);
        return;
    }
    send->message = ++comm->mailbox.last_message;
    mail_send(send, LETTER_ANNOUNCE);
    list_append(&pigeonhole(comm, send->message)->announced, &send->node);
    if (send->bytes <= SMALL_BYTES) {
        list_append(&partner->held, &send->held_node);
        partner->held_count++;
    }
}

static void end_held(struct partner *partner, vb_work *send, bool wanted)
{
    list_remove(&send->held_node);
    partner->held_count--;
    if (wanted)
        mail_send(send, LETTER_PAYLOAD);
    mail_end(send);
}

static void take_credits(struct partner *partner, unsigned credits)
{
    partner->credits += credits;
    while (partner->held_count && partner->credits + partner->held_count > 0)
        end_held(partner, container_of(partner->held.next, vb_work, held_node), true);
}

/* A credit may have ended the send already. */
static void take_reply(vb_comm *comm, struct partner *partner, const struct envelope *reply)
{
    list_for_each (send, &pigeonhole(comm, reply->message)->announced, vb_work, node) {
        if (send->message != reply->message)
            continue;
        if (timing_is_on(&send->timing))
            send->timing.arrived = ticks_now();
        if (send->bytes <= SMALL_BYTES)
            end_held(partner, send, reply->kind == LETTER_ACCEPT);
        else if (reply->kind == LETTER_ACCEPT)
            freight_add(&partner->outbound, send);
        else
            mail_end(send);
        return;
    }
}

/* ---- Receiving ---- */

static bool matches(const vb_work *receive, int source, const struct envelope *envelope)
{
    const struct call *call = &receive->operation->call;
    return !receive->message && call->tag == envelope->tag &&
           (call->peer == source || call->peer == VB_ANY_SOURCE);
}

static bool fits(vb_work *receive, int source, const struct envelope *envelope)
{
    const struct operation *operation = receive->operation;
    size_t count = envelope->bytes / vb_dtype_size(envelope->dtype);
    if (operation->received)
        *operation->received = (vb_received){source, count};
    if (envelope->dtype == operation->call.dtype && count <= operation->call.count)
        return true;
    text_append(receive->problem, sizeof receive->problem,
                "%s sent %zu %s, which does not fit; the message is dropped",
                roster_name(&receive->session->roster, receive->comm->members[source]).text, count,
                dtype_names[envelope->dtype]);
    return false;
}

static void fill(vb_work *receive, const void *payload, size_t bytes)
{
    if (bytes)
        memcpy(receive->operation->out.base, payload, bytes);
    if (timing_is_on(&receive->timing))
        recording_add_transfer(receive->comm, &receive->timing, receive->timing.source, bytes,
                               false, receive->timing.arrived);
    mail_end(receive);
}

static void deliver(vb_comm *comm, vb_work *receive, int source, const struct envelope *envelope,
                    const void *payload)
{
    struct partner *partner = comm->mailbox.partners[source];
    bool wanted = fits(receive, source, envelope), announced = envelope->kind == LETTER_ANNOUNCE;
    if (timing_is_on(&receive->timing)) {
        receive->timing.arrived = ticks_now();
        receive->timing.matched = true;
        receive->timing.source = source;
        receive->timing.received_bytes = envelope->bytes;
    }
    partner->credits_owed += envelope->bytes <= SMALL_BYTES;
    if (announced)
        mail(comm, partner,
             (struct envelope){.kind = wanted ? LETTER_ACCEPT : LETTER_DECLINE,
                               .message = envelope->message},
             NULL);
    else if (partner->credits_owed >= CREDIT_BATCH)
        mail(comm, partner, (struct envelope){.kind = LETTER_CREDITS}, NULL);

    if (!wanted || !announced) {
        fill(receive, payload, wanted ? envelope->bytes : 0);
        return;
    }
    receive->source = source;
    receive->message = envelope->message;
    receive->bytes = envelope->bytes;
    if (receive->bytes > SMALL_BYTES)
        freight_add(&partner->inbound, receive);
}

/* The letter goes before `next` in its list. */
static void keep_letter(vb_comm *comm, struct list *next, int source,
                        const struct envelope *envelope, const void *payload)
{
    struct letter *letter = write_letter(comm, envelope, payload);
    if (letter) {
        letter->source = source;
        list_append(next, &letter->node);
    }
}

static void take_message(vb_comm *comm, int source, const struct envelope *envelope,
                         const void *payload)
{
    struct pigeonhole *hole = pigeonhole(comm, envelope->tag);
    list_for_each (receive, &hole->receives, vb_work, node) {
        if (matches(receive, source, envelope)) {
            deliver(comm, receive, source, envelope, payload);
            return;
        }
    }
    keep_letter(comm, &hole->letters, source, envelope, payload);
}

/* It fills the receive that accepted it, or takes its announcement's place, or was declined. */
static void take_payload(vb_comm *comm, int source, const struct envelope *envelope,
                         const void *payload)
{
    struct pigeonhole *hole = pigeonhole(comm, envelope->tag);
    list_for_each (receive, &hole->receives, vb_work, node) {
        if (receive->message == envelope->message && receive->source == source) {
            fill(receive, payload, MIN(envelope->bytes, receive->bytes));
            return;
        }
    }
    list_for_each (letter, &hole->letters, struct letter, node) {
        if (letter->source == source && envelope_of(letter)->message == envelope->message) {
            keep_letter(comm, &letter->node, source, envelope, payload);
            discard(comm, letter);
            return;
        }
    }
}

static void submit_receive(vb_comm *comm, vb_work *receive)
{
    struct pigeonhole *hole = pigeonhole(comm, receive->operation->call.tag);
    list_append(&hole->receives, &receive->node);
    list_for_each (letter, &hole->letters, struct letter, node) {
        if (matches(receive, letter->source, envelope_of(letter))) {
            deliver(comm, receive, letter->source, envelope_of(letter), envelope_of(letter) + 1);
            discard(comm, letter);
            return;
        }
    }
}

/* ---- Moving letters ---- */

static void read_letter(vb_comm *comm, struct partner *partner, const char *content, size_t bytes)
{
    struct envelope envelope = {0};
    memcpy(&envelope, content, MIN(bytes, sizeof envelope));
    if (bytes < sizeof envelope || bytes - sizeof envelope != payload_bytes(&envelope) ||
        envelope.dtype >= DTYPE_COUNT) {
        session_fail(comm->session, FAIL(VB_ERR_PEER, "a malformed message came from rank %d",
                                         comm->members[partner->rank]));
        return;
    }
    if (envelope.kind == LETTER_MESSAGE || envelope.kind == LETTER_ANNOUNCE)
        take_message(comm, partner->rank, &envelope, content + sizeof envelope);
    else if (envelope.kind == LETTER_PAYLOAD)
        take_payload(comm, partner->rank, &envelope, content + sizeof envelope);
    else if (envelope.kind != LETTER_CREDITS)
        take_reply(comm, partner, &envelope);
    take_credits(partner, envelope.credits);
}

static bool read_letters(vb_comm *comm, struct partner *partner, struct channel *channel)
{
    for (bool moved = false;; moved = true) {
        if (!partner->listens) {
            partner->listening = (struct request){.any_length = true};
            channel->ops->receive(channel, &partner->listening);
            partner->listens = true;
        }
        if (!partner->listening.done || !session_sound(comm->session))
            return moved;
        read_letter(comm, partner, partner->listening.data, partner->listening.bytes);
        channel->ops->release(channel, &partner->listening);
        partner->listens = false;
    }
}

static bool post_letters(vb_comm *comm, struct partner *partner, struct channel *channel)
{
    bool moved = !list_empty(&partner->unposted);
    list_for_each (letter, &partner->unposted, struct letter, node) {
        list_remove(&letter->node);
        list_append(&partner->posted, &letter->node);
        channel->ops->send(channel, &letter->request);
    }
    list_for_each (letter, &partner->posted, struct letter, node) {
        if (!letter->request.done)
            break;
        discard(comm, letter);
        comm->mailbox.tasks--;
        moved = true;
    }
    return moved;
}

static bool advance_self(vb_comm *comm, struct partner *self)
{
    bool moved = false;
    struct letter *letter;
    while ((letter = list_first(&self->unposted, struct letter, node))) {
        read_letter(comm, self, letter->content, letter->request.bytes);
        discard(comm, letter);
        comm->mailbox.tasks--;
        moved = true;
    }
    return freight_loop_back(&self->outbound, &self->inbound) | moved;
}

static bool advance_partner(vb_comm *comm, struct partner *partner)
{
    struct channel *channel = group_channel(comm, partner->rank, LANE_LETTERS);
    if (!channel)
        return false;
    bool moved = read_letters(comm, partner, channel);
    moved |= post_letters(comm, partner, channel);
    moved |= freight_advance(&partner->inbound, comm, partner->rank);
    return freight_advance(&partner->outbound, comm, partner->rank) | moved;
}

bool mail_advance(vb_comm *comm)
{
    bool moved = false;
    list_for_each (partner, &comm->mailbox.active, struct partner, node)
        moved |= partner->rank == comm->rank ? advance_self(comm, partner)
                                             : advance_partner(comm, partner);
    return moved;
}

/* ---- New Work ---- */

static vb_status add_partner(struct mailbox *mailbox, int rank)
{
    if (mailbox->partners[rank])
        return VB_OK;
    struct partner *partner = heap_calloc(1, sizeof *partner);
    if (!partner)
        return VB_ERR_NOMEM;
    partner->rank = rank;
    partner->credits = CREDITS;
    list_init(&partner->unposted);
    list_init(&partner->posted);
    list_init(&partner->held);
    freight_init(&partner->outbound);
    freight_init(&partner->inbound);
    list_append(&mailbox->active, &partner->node);
    mailbox->partners[rank] = partner;
    return VB_OK;
}

static vb_status open_mailbox(struct mailbox *mailbox, int ranks)
{
    if (!mailbox->partners && !(mailbox->partners = heap_calloc(ranks, sizeof(struct partner *))))
        return VB_ERR_NOMEM;
    if (!(mailbox->pigeonholes = heap_calloc(PIGEONHOLES, sizeof *mailbox->pigeonholes)))
        return VB_ERR_NOMEM;
    for (int i = 0; i < PIGEONHOLES; i++) {
        list_init(&mailbox->pigeonholes[i].receives);
        list_init(&mailbox->pigeonholes[i].letters);
        list_init(&mailbox->pigeonholes[i].announced);
    }
    return VB_OK;
}

vb_status mail_admit(vb_comm *comm, const struct operation *operation)
{
    struct mailbox *mailbox = &comm->mailbox;
    int peer = operation->call.peer;
    if (!mailbox->pigeonholes)
        TRY(open_mailbox(mailbox, comm->size));
    if (peer == VB_ANY_SOURCE) {
        for (int rank = 0; rank < comm->size && !mailbox->hears_all; rank++)
            TRY(add_partner(mailbox, rank));
        mailbox->hears_all = true;
        return VB_OK;
    }
    TRY(add_partner(mailbox, peer));
    if (operation->call.kind == CALL_SEND && mailbox->partners[peer]->send_count == SENDS_MAX)
        return FAIL(VB_ERR_INVALID,
                    "%d sends to rank %d are pending, which is the limit; wait for some", SENDS_MAX,
                    peer);
    return VB_OK;
}

void mail_submit(vb_comm *comm, vb_work *work)
{
    comm->mailbox.tasks++;
    work->message = 0;
    list_init(&work->node);
    if (timing_is_on(&work->timing))
        work->timing.started = ticks_now();
    if (!session_sound(comm->session))
        return; /* the engine ends it, with the cause */
    if (work->operation->call.kind == CALL_SEND)
        submit_send(comm, work);
    else
        submit_receive(comm, work);
}

void mail_init(struct mailbox *mailbox)
{
    list_init(&mailbox->active);
}

void mail_close(vb_comm *comm)
{
    for (int i = 0; comm->mailbox.pigeonholes && i < PIGEONHOLES; i++)
        list_for_each (letter, &comm->mailbox.pigeonholes[i].letters, struct letter, node)
            discard(comm, letter);
    list_for_each (partner, &comm->mailbox.active, struct partner, node) {
        if (!partner->listens || !partner->listening.done)
            continue;
        struct channel *channel = group_channel(comm, partner->rank, LANE_LETTERS);
        channel->ops->release(channel, &partner->listening);
    }
}

void mail_free(vb_comm *comm)
{
    list_for_each (partner, &comm->mailbox.active, struct partner, node)
        free(partner);
    free(comm->mailbox.partners);
    free(comm->mailbox.pigeonholes);
}
