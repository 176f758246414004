#include "p2p/rendezvous.h"

#include <string.h>

#include "session/communicator.h"

#define PIECE_BYTES (256 * KIB)

static vb_work *first_work(struct freight *freight)
{
    return list_first(&freight->queue, vb_work, node);
}

void freight_init(struct freight *freight)
{
    list_init(&freight->queue);
}

void freight_add(struct freight *freight, vb_work *work)
{
    list_remove(&work->node);
    list_append(&freight->queue, &work->node);
    work->bytes_started = 0;
    if (!freight->starting)
        freight->starting = work;
}

static void start_piece(struct freight *freight, struct channel *channel)
{
    vb_work *work = freight->starting;
    const struct operation *operation = work->operation;
    bool sending = operation->call.kind == CALL_SEND;
    size_t limit = (size_t)work->session->settings.chunk_bytes ?: PIECE_BYTES;

    struct freight_piece *piece = &freight->pieces[freight->started++ % FREIGHT_PIECES];
    piece->at = work->bytes
                    ? (sending ? operation->in.base : operation->out.base) + work->bytes_started
                    : NULL;
    piece->request = (struct request){.buffer = piece->at,
                                      .bytes = MIN(work->bytes - work->bytes_started, limit),
                                      .call_hash = work->message};
    work->bytes_started += piece->request.bytes;
    piece->last = work->bytes_started == work->bytes;
    if (piece->last)
        freight->starting = work->node.next == &freight->queue
                                ? NULL
                                : container_of(work->node.next, vb_work, node);
    if (timing_is_on(&work->timing))
        piece->posted = ticks_now();
    (sending ? channel->ops->send : channel->ops->receive)(channel, &piece->request);
}

static bool finish_piece(struct freight *freight, struct channel *channel, int peer)
{
    struct freight_piece *piece = &freight->pieces[freight->finished % FREIGHT_PIECES];
    struct request *request = &piece->request;
    if (freight->finished == freight->started || !request->done)
        return false;
    vb_work *work = first_work(freight);
    if (request->mismatched) {
        session_fail(work->session,
                     FAIL(VB_ERR_PEER, "a peer sent another message than it announced"));
        return false;
    }
    if (work->operation->call.kind == CALL_RECV) {
        if (request->bytes && request->data != piece->at)
            memcpy(piece->at, request->data, request->bytes);
        channel->ops->release(channel, request);
    }
    if (timing_is_on(&work->timing))
        recording_add_transfer(work->comm, &work->timing, peer, request->bytes,
                               work->operation->call.kind == CALL_SEND, piece->posted);
    freight->finished++;
    if (piece->last && session_sound(work->session))
        mail_end(work);
    return true;
}

bool freight_advance(struct freight *freight, vb_comm *comm, int peer)
{
    struct channel *channel =
        list_empty(&freight->queue) ? NULL : group_channel(comm, peer, LANE_FREIGHT);
    if (!channel)
        return false;
    bool moved = false;
    while (freight->starting && freight->started - freight->finished < FREIGHT_PIECES) {
        start_piece(freight, channel);
        moved = true;
    }
    while (session_sound(comm->session) && finish_piece(freight, channel, peer))
        moved = true;
    return moved;
}

bool freight_loop_back(struct freight *sends, struct freight *receives)
{
    vb_work *send = first_work(sends), *receive = first_work(receives);
    if (!send || !receive)
        return false;
    size_t offset = send->bytes_started, bytes = MIN(send->bytes - offset, PIECE_BYTES);
    memmove(receive->operation->out.base + offset, send->operation->in.base + offset, bytes);
    if ((send->bytes_started += bytes) < send->bytes)
        return true;
    mail_end(send);
    mail_end(receive);
    return true;
}
