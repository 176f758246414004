#include "mem/page_watch.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/thread.h"

/* Older headers lack these. */
#define USER_MODE_ONLY 1 /* which needs no privilege */
#define FEATURE_OF_LINUX_5_19 (1 << 12)
#define REQUEST_CONTINUE _IOWR(UFFDIO, 7, uint64_t[4])

/* Reads a line of /proc/self/maps. */
static bool read_mapping(FILE *maps, struct range *mapping, bool *is_anonymous, bool *is_writable)
{
    uint64_t inode;
    char access[5];
    if (fscanf(maps, "%" SCNxPTR "-%" SCNxPTR " %4s %*s %*s %" SCNu64 "%*[^\n]", &mapping->start,
               &mapping->end, access, &inode) != 4)
        return false;
    *is_anonymous = !inode && access[3] == 'p';
    *is_writable = access[0] == 'r' && access[1] == 'w';
    return true;
}

bool find_private_mappings(const void *start, size_t bytes, struct range *mappings)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return false;
    struct range buffer = range_of((uintptr_t)start, bytes), next;
    bool is_anonymous, is_writable;
    *mappings = range_of(buffer.start, 0);
    while (mappings->end < buffer.end && read_mapping(maps, &next, &is_anonymous, &is_writable)) {
        if (next.end <= mappings->end)
            continue;
        if (next.start > mappings->end || !is_anonymous || !is_writable)
            break;
        *mappings = (struct range){MIN(mappings->start, next.start), next.end};
    }
    fclose(maps);
    return mappings->end >= buffer.end;
}

/* Reading a notice lets its cause go on, so the lock is held from before that until it is told. */
static void take_notices(struct page_watch *watch)
{
    struct uffd_msg notice;
    pthread_mutex_lock(watch->lock);
    if (read(watch->notices, &notice, sizeof notice) == sizeof notice) {
        if (notice.event == UFFD_EVENT_REMAP)
            watch->lost(watch->owner, notice.arg.remap.from, notice.arg.remap.len);
        else
            watch->lost(watch->owner, notice.arg.remove.start,
                        notice.arg.remove.end - notice.arg.remove.start);
    }
    pthread_mutex_unlock(watch->lock);
}

/* It closes the descriptor itself: a thread's end frees its stack, which may be watched. */
static void *watch_main(void *argument)
{
    struct page_watch *watch = argument;
    struct pollfd waits[] = {{watch->notices, POLLIN}, {watch->stop, POLLIN}};
    while (!waits[1].revents && !(waits[0].revents & ~POLLIN))
        if (poll(waits, COUNT_OF(waits), -1) > 0 && waits[0].revents == POLLIN)
            take_notices(watch);
    pthread_mutex_lock(watch->lock);
    fd_close(&watch->notices);
    pthread_mutex_unlock(watch->lock);
    return NULL;
}

/* Before Linux 5.19, a write could give a process a copy of a pinned page, with no notice. */
static vb_status open_descriptors(struct page_watch *watch)
{
    struct uffdio_api api = {UFFD_API, UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE |
                                           UFFD_FEATURE_EVENT_REMAP | FEATURE_OF_LINUX_5_19};
    watch->notices = fd_own((int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | USER_MODE_ONLY));
    if (watch->notices < 0)
        return FAIL(VB_ERR_SYSTEM, "userfaultfd failed: %m");
    if (ioctl(watch->notices, UFFDIO_API, &api))
        return FAIL(VB_ERR_SYSTEM, "userfaultfd lacks the features of Linux 5.19");
    watch->stop = fd_own(eventfd(0, EFD_CLOEXEC));
    return watch->stop < 0 ? FAIL(VB_ERR_SYSTEM, "eventfd failed: %m") : VB_OK;
}

vb_status page_watch_start(struct page_watch *watch)
{
    watch->stop = -1;
    vb_status status =
        open_descriptors(watch) ?: thread_start(&watch->thread, "vb-pages", watch_main, watch);
    if (status != VB_OK) {
        fd_close(&watch->notices);
        fd_close(&watch->stop);
    }
    return status;
}

/* In this mode only a page that has been write-protected would fault, and none is. */
bool page_watch_add(struct page_watch *watch, struct range mappings)
{
    struct uffdio_register request = {{mappings.start, mappings.end - mappings.start},
                                      UFFDIO_REGISTER_MODE_WP};
    return ioctl(watch->notices, UFFDIO_REGISTER, &request) == 0;
}

/* The kernel refuses any request with EAGAIN from before a mapping changes until its notice has
 * been read. Only otherwise does it see that this one is empty. */
static int probe(struct page_watch *watch)
{
    return ioctl(watch->notices, UFFDIO_ZEROPAGE, &(struct uffdio_zeropage){0}) ? errno : 0;
}

bool page_watch_is_current(struct page_watch *watch)
{
    return probe(watch) == EINVAL;
}

/* Anonymous memory refuses this request, with ENOENT if no userfaultfd has it. */
static bool may_be_watched(struct page_watch *watch, struct range mapping)
{
    uint64_t request[4] = {mapping.start, getpagesize()};
    return ioctl(watch->notices, REQUEST_CONTINUE, request) == 0 || errno != ENOENT;
}

/* Closing is not enough: a child from clone or _Fork may still have the descriptor, and munmap
 * would then wait for a reader for ever. Watched mappings may have moved or grown, so this looks at
 * all. Adding one fails if it is the application's own userfaultfd that has it. */
static void remove_all(struct page_watch *watch)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return;
    struct range mapping;
    for (bool is_anonymous, is_writable; read_mapping(maps, &mapping, &is_anonymous, &is_writable);)
        if (is_anonymous && may_be_watched(watch, mapping) && page_watch_add(watch, mapping))
            ioctl(watch->notices, UFFDIO_UNREGISTER,
                  &(struct uffdio_range){mapping.start, mapping.end - mapping.start});
    fclose(maps);
    for (int64_t deadline = clock_now() + SECOND; probe(watch) == EAGAIN && clock_now() < deadline;)
        sched_yield();
}

void page_watch_stop(struct page_watch *watch)
{
    remove_all(watch);
    pthread_mutex_lock(watch->lock); /* orders the use of the descriptor before its closing */
    eventfd_write(watch->stop, 1);
    pthread_mutex_unlock(watch->lock);
    pthread_join(watch->thread, NULL);
    fd_close(&watch->stop);
}
