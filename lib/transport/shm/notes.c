/* A link's socket, and the regions that are mapped through it. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/heap.h"
#include "base/socket.h"
#include "mem/region.h"
#include "transport/shm/link.h"

struct waiting_note {
    struct list node;
    struct note note;
    int fd;
};

union descriptor_room {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

static struct transport_context *context_of(const struct shm_link *link)
{
    return link->link.transport->context;
}

static struct mapping *find_mapping(const struct mappings *mappings, uint32_t region)
{
    for (size_t i = 0; i < mappings->count; i++)
        if (mappings->items[i].region == region)
            return &mappings->items[i];
    return NULL;
}

static vb_status add_mapping(struct mappings *mappings, struct mapping mapping)
{
    struct mapping *items = heap_resize(mappings->items, mappings->count + 1, sizeof *items);
    if (!items)
        return VB_ERR_NOMEM;
    items[mappings->count++] = mapping;
    mappings->items = items;
    return VB_OK;
}

static void remove_mapping(struct mappings *mappings, struct mapping *mapping)
{
    if (mapping->base)
        munmap((void *)mapping->base, mapping->bytes);
    *mapping = mappings->items[--mappings->count];
}

/* ---- This rank's regions ---- */

static vb_status write_note(struct shm_link *link, struct note note, int fd)
{
    union descriptor_room room = {.header = {.cmsg_len = CMSG_LEN(sizeof fd),
                                             .cmsg_level = SOL_SOCKET,
                                             .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&room.header), &fd, sizeof fd);
    struct msghdr message = {.msg_iov = &(struct iovec){&note, sizeof note},
                             .msg_iovlen = 1,
                             .msg_control = fd < 0 ? NULL : &room,
                             .msg_controllen = fd < 0 ? 0 : sizeof room};
    if (sendmsg(link->watch.fd, &message, MSG_NOSIGNAL) >= 0)
        return VB_OK;
    return errno == EAGAIN ? VB_PENDING : FAIL(VB_ERR_PEER, "cannot write to its Unix socket: %m");
}

/* It never waits: a peer that is stopped would hold up this rank's heartbeats too. */
vb_status shm_send_note(struct shm_link *link, struct note note, int fd)
{
    vb_status status = list_empty(&link->backlog) ? write_note(link, note, fd) : VB_PENDING;
    if (status != VB_PENDING)
        return status;
    struct waiting_note *waiting = heap_calloc(1, sizeof *waiting);
    if (!waiting)
        return VB_ERR_NOMEM;
    waiting->note = note;
    waiting->fd = fd < 0 ? -1 : fd_own(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    if (fd >= 0 && waiting->fd < 0) {
        free(waiting);
        return FAIL(VB_ERR_SYSTEM, "no descriptor is free to share memory; raise `ulimit -n`");
    }
    list_append(&link->backlog, &waiting->node);
    loop_modify(context_of(link)->link_loop, &link->watch, EPOLLIN | EPOLLOUT);
    return VB_OK;
}

static void drop_waiting(struct waiting_note *waiting)
{
    list_remove(&waiting->node);
    fd_close(&waiting->fd);
    free(waiting);
}

/* A write fails only if the peer is gone, which reading shows. */
void shm_flush_notes(struct shm_link *link)
{
    list_for_each (waiting, &link->backlog, struct waiting_note, node) {
        if (write_note(link, waiting->note, waiting->fd) == VB_PENDING)
            return;
        drop_waiting(waiting);
    }
    loop_modify(context_of(link)->link_loop, &link->watch, EPOLLIN);
}

vb_status shm_share(struct shm_link *link, const struct pool_span *span, const void *pointer,
                    struct location *location)
{
    *location = (struct location){span->id, (const char *)pointer - span->base};
    if (likely(find_mapping(&link->shared, span->id)))
        return VB_OK;
    TRY(shm_send_note(link, (struct note){NOTE_REGION, *location, span->bytes}, span->fd));
    return add_mapping(&link->shared, (struct mapping){.region = span->id});
}

vb_status shm_share_scratch(struct shm_link *link, const void *pointer, struct location *location)
{
    struct pool_span span;
    pool_find(context_of(link)->pool, pointer, 1, &span);
    return shm_share(link, &span, pointer, location);
}

void shm_forget_released(struct transport *transport)
{
    list_for_each (link, &as_shm(transport)->links, struct shm_link, node) {
        for (size_t i = link->shared.count; link->watched && i-- > 0;) {
            struct mapping *mapping = &link->shared.items[i];
            if (pool_has_region(transport->context->pool, mapping->region))
                continue;
            /* If this fails, the peer is gone, which the socket shows. */
            shm_send_note(link, (struct note){NOTE_FORGET, {mapping->region}}, -1);
            remove_mapping(&link->shared, mapping);
        }
    }
}

/* ---- The peer's regions ---- */

static vb_status map_region(struct shm_link *link, uint32_t region, size_t bytes, int fd)
{
    char *base;
    vb_status status = region_map(fd, bytes, PROT_READ, &base);
    if (status != VB_OK)
        return FAIL_WITHIN(status, "for the pool of rank %d", link->link.peer);
    status = add_mapping(&link->mapped, (struct mapping){region, base, bytes});
    if (status != VB_OK)
        munmap(base, bytes);
    return status;
}

vb_status shm_resolve(struct shm_link *link, struct location location, size_t bytes,
                      const void **pointer)
{
    const struct mapping *mapping = find_mapping(&link->mapped, location.region);
    if (unlikely(!mapping)) {
        shm_read_notes(link);
        if (!(mapping = find_mapping(&link->mapped, location.region)))
            return VB_PENDING;
    }
    if (location.offset > mapping->bytes || bytes > mapping->bytes - location.offset)
        return FAIL(VB_ERR_PEER, "it named memory that it has not shared");
    *pointer = mapping->base + location.offset;
    return VB_OK;
}

void shm_free_notes_and_mappings(struct shm_link *link)
{
    list_for_each (waiting, &link->backlog, struct waiting_note, node)
        drop_waiting(waiting);
    while (link->mapped.count)
        remove_mapping(&link->mapped, link->mapped.items);
    free(link->mapped.items);
    free(link->shared.items);
}

/* Sets *fd to -1 if it keeps the descriptor. */
static vb_status take_note(struct shm_link *link, const struct note *note, int *fd)
{
    switch (note->kind) {
    case NOTE_BEACON:
        link->wake_fd = *fd;
        *fd = -1;
        return shm_resolve(link, note->location, sizeof *link->beacon,
                           (const void **)&link->beacon);
    case NOTE_REGION:
        return map_region(link, note->location.region, note->value, *fd);
    case NOTE_FORGET: {
        struct mapping *mapping = find_mapping(&link->mapped, note->location.region);
        if (mapping)
            remove_mapping(&link->mapped, mapping);
        return VB_OK;
    }
    case NOTE_OPEN:
        return shm_peer_opened(link, note->value, note->location);
    case NOTE_CLOSE:
        return shm_peer_closed(link, note->value);
    }
    return FAIL(VB_ERR_PEER, "it sent an unknown note");
}

static vb_status read_note(struct shm_link *link)
{
    struct note note;
    union descriptor_room room;
    struct msghdr message = {.msg_iov = &(struct iovec){&note, sizeof note},
                             .msg_iovlen = 1,
                             .msg_control = &room,
                             .msg_controllen = sizeof room};
    ssize_t got = recvmsg(link->watch.fd, &message, MSG_CMSG_CLOEXEC);
    if (got < 0 && errno == EAGAIN)
        return VB_PENDING;
    if (got != sizeof note)
        return FAIL(VB_ERR_PEER, "its Unix socket closed");
    if (message.msg_flags & MSG_CTRUNC)
        return FAIL(VB_ERR_SYSTEM, "no descriptor is free for a peer's memory; raise `ulimit -n`");

    int fd = -1;
    if (message.msg_controllen)
        memcpy(&fd, CMSG_DATA(&room.header), sizeof fd);
    fd = fd_own(fd);
    shm_of(link)->noted = true;
    vb_status status = take_note(link, &note, &fd);
    fd_close(&fd);
    return status;
}

void shm_stop_watching(struct shm_link *link)
{
    if (link->watched)
        loop_remove(context_of(link)->link_loop, &link->watch);
    link->watched = false;
}

void shm_read_notes(struct shm_link *link)
{
    vb_status status = link->watched ? VB_OK : VB_PENDING;
    while (status == VB_OK)
        status = read_note(link);
    if (status != VB_PENDING) {
        link_fault(&link->link, status);
        shm_stop_watching(link);
    }
}
