#include "transport/tcp/stripes.h"

#include <errno.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/fd.h"
#include "transport/tcp/bad_buffer.h"

/* While a request is here, its `sequence` is the number of its parts. */
static struct iovec rest_of_part(const struct stripe *stripe, const struct request *request)
{
    size_t index = stripe - stripe->all->sockets;
    size_t each = divide_up(request->bytes, request->sequence);
    size_t start = MIN(index * each, request->bytes), end = MIN(start + each, request->bytes);
    char *payload = stripe->all->sends ? request->buffer : request->data.at;
    return (struct iovec){payload + start + stripe->bytes_done, end - start - stripe->bytes_done};
}

static vb_status send_some(struct stripe *stripe, struct iovec rest, size_t *bytes)
{
    ssize_t sent = send(stripe->watch.fd, rest.iov_base, rest.iov_len, MSG_NOSIGNAL);
    if (sent < 0 && errno == EFAULT)
        return fail_unreadable(rest.iov_base, rest.iov_len);
    if (sent < 0)
        return errno == EAGAIN ? VB_PENDING : FAIL(VB_ERR_PEER, "cannot send over TCP: %m");
    *bytes = sent;
    stripe->all->link->transport->context->counters->tcp_bytes += sent;
    return VB_OK;
}

static vb_status receive_some(struct stripe *stripe, struct iovec rest, size_t *bytes)
{
    ssize_t got = recv(stripe->watch.fd, rest.iov_base, rest.iov_len, 0);
    if (got == 0)
        return FAIL(VB_ERR_PEER, "its TCP connection closed");
    if (got < 0 && errno == EFAULT)
        return fail_unwritable(rest.iov_base, rest.iov_len);
    if (got < 0)
        return errno == EAGAIN ? VB_PENDING : FAIL(VB_ERR_PEER, "cannot receive over TCP: %m");
    *bytes = got;
    return VB_OK;
}

/* VB_PENDING if the socket is full, or empty, with work left. */
static vb_status move_parts(struct stripe *stripe)
{
    for (; stripe->current != &stripe->all->requests; stripe->current = stripe->current->next) {
        struct iovec rest =
            rest_of_part(stripe, container_of(stripe->current, struct request, node));
        size_t bytes = 0;
        if (rest.iov_len)
            TRY((stripe->all->sends ? send_some : receive_some)(stripe, rest, &bytes));
        *stripe->all->moved = true;
        stripe->bytes_done += bytes;
        if (bytes < rest.iov_len)
            return VB_PENDING;
        stripe->bytes_done = 0;
    }
    return VB_OK;
}

/* Only while it has work. Otherwise a payload that came before its header would keep the loop
 * spinning, and so would a hang-up. */
static vb_status set_watched(struct stripe *stripe, bool watched)
{
    struct loop *loop = stripe->all->link->transport->context->engine_loop;
    if (watched && !stripe->watched)
        TRY(loop_add(loop, &stripe->watch, stripe->all->sends ? EPOLLOUT : EPOLLIN));
    if (!watched && stripe->watched)
        loop_remove(loop, &stripe->watch);
    stripe->watched = watched;
    return VB_OK;
}

static bool all_have_passed(const struct stripes *stripes, const struct request *first)
{
    for (unsigned i = 0; i < stripes->count; i++)
        if (stripes->sockets[i].current == &first->node)
            return false;
    return true;
}

static void advance_stripe(struct stripe *stripe)
{
    struct stripes *stripes = stripe->all;
    vb_status status = move_parts(stripe);
    if (status == VB_OK || status == VB_PENDING)
        status = set_watched(stripe, status == VB_PENDING);
    if (status != VB_OK) {
        link_fault(stripes->link, status);
        stripes_stop(stripes);
        return;
    }
    list_for_each (request, &stripes->requests, struct request, node) {
        if (!all_have_passed(stripes, request))
            break;
        list_remove(&request->node);
        request->done = true;
    }
}

static void on_ready(struct watch *watch, uint32_t events)
{
    advance_stripe(container_of(watch, struct stripe, watch));
}

void stripes_init(struct stripes *stripes, struct link *link, bool sends, bool *moved)
{
    *stripes = (struct stripes){.link = link, .sends = sends, .moved = moved};
    list_init(&stripes->requests);
}

void stripes_add_socket(struct stripes *stripes, int socket)
{
    if (stripes->count == TCP_STRIPES_MAX)
        fd_close(&socket);
    else
        stripes->sockets[stripes->count++] =
            (struct stripe){stripes, {socket, on_ready}, .current = &stripes->requests};
}

void stripes_start(struct stripes *stripes, struct request *request, unsigned parts)
{
    if (stripes->stopped)
        return;
    request->sequence = parts;
    list_append(&stripes->requests, &request->node);
    for (unsigned i = 0; i < stripes->count; i++)
        if (stripes->sockets[i].current == &stripes->requests)
            stripes->sockets[i].current = &request->node;
}

void stripes_advance(struct stripes *stripes)
{
    for (unsigned i = 0; i < stripes->count && stripes_are_busy(stripes); i++)
        advance_stripe(&stripes->sockets[i]);
}

void stripes_stop(struct stripes *stripes)
{
    stripes->stopped = true;
    list_init(&stripes->requests);
    for (unsigned i = 0; i < stripes->count; i++)
        set_watched(&stripes->sockets[i], false);
}

void stripes_close(struct stripes *stripes)
{
    stripes_stop(stripes);
    while (stripes->count)
        fd_close(&stripes->sockets[--stripes->count].watch.fd);
}
