#include "stats/metrics_page.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "stats/file.h"

/* Nobody can cut the file short, which would be a SIGBUS for whoever has mapped it. */
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

// clang-format off
const int64_t histogram_bounds[HISTOGRAM_BOUNDS] = {
    MICROSECOND, 3 * MICROSECOND, 10 * MICROSECOND, 30 * MICROSECOND, 100 * MICROSECOND,
    300 * MICROSECOND,
    MILLISECOND, 3 * MILLISECOND, 10 * MILLISECOND, 30 * MILLISECOND, 100 * MILLISECOND,
    300 * MILLISECOND,
    SECOND, 3 * SECOND, 10 * SECOND, 30 * SECOND, 100 * SECOND,
};
// clang-format on

vb_status metrics_page_create(struct metrics_page **page, int *fd)
{
    if (!file_may_have_size(METRICS_PAGE_BYTES))
        return FAIL(VB_ERR_SYSTEM, "cannot make shared memory; raise `ulimit -f`");
    int made = fd_own(memfd_create(METRICS_MEMFD_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (made < 0)
        return FAIL(VB_ERR_SYSTEM, "cannot make a memfd: %m; check `ulimit -n`");
    void *mapped = MAP_FAILED;
    /* In a daemon that has closed its standard streams, this may be descriptor 2. At the end of a
     * file that cannot grow, what the program prints is refused. */
    if (ftruncate(made, METRICS_PAGE_BYTES) == 0 && fcntl(made, F_ADD_SEALS, SEALS) == 0 &&
        lseek(made, 0, SEEK_END) >= 0)
        mapped = mmap(NULL, METRICS_PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, made, 0);
    if (mapped == MAP_FAILED) {
        error_set("cannot map a page for the live metrics: %m");
        fd_close(&made);
        return VB_ERR_NOMEM;
    }
    *page = mapped;
    *fd = made;
    return VB_OK;
}

void metrics_page_unmap(struct metrics_page *page)
{
    munmap(page, METRICS_PAGE_BYTES);
}

/* ---- Reading ---- */

static bool leads_to_page(const char *path)
{
    char target[64] = "";
    return readlink(path, target, sizeof target - 1) > 0 &&
           strcmp(target, "/memfd:" METRICS_MEMFD_NAME " (deleted)") == 0;
}

/* Merely opening some other file may disturb its owner, and a process may give the descriptor's
 * number to another file at any time. So the name is checked again on a handle that opens nothing.
 */
static int open_page(const char *path)
{
    int handle = leads_to_page(path) ? open(path, O_PATH | O_CLOEXEC) : -1;
    if (handle < 0)
        return -1;
    char own[32];
    snprintf(own, sizeof own, "/proc/self/fd/%d", handle);
    int fd = leads_to_page(own) ? open(own, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    close(handle);
    return fd;
}

bool metrics_page_read(const char *path, struct metrics_page *copy)
{
    int fd = open_page(path);
    if (fd < 0)
        return false;
    struct stat file;
    int seals = fcntl(fd, F_GET_SEALS);
    bool is_sound = seals >= 0 && (seals & SEALS) == SEALS && fstat(fd, &file) == 0 &&
                    file.st_size == METRICS_PAGE_BYTES;
    void *page =
        is_sound ? mmap(NULL, METRICS_PAGE_BYTES, PROT_READ, MAP_SHARED, fd, 0) : MAP_FAILED;
    close(fd);
    if (page == MAP_FAILED)
        return false;

    /* What `size` vouches for is read after it. */
    uint64_t size = ((const struct metrics_page *)page)->member.size;
    for (size_t at = 0; at < sizeof *copy; at += sizeof(uint64_t)) {
        uint64_t word = __atomic_load_n((uint64_t *)((char *)page + at), __ATOMIC_RELAXED);
        memcpy((char *)copy + at, &word, sizeof word);
    }
    metrics_page_unmap(page);
    copy->member.size = size;
    copy->member.host[sizeof copy->member.host - 1] = '\0';
    copy->member.job[sizeof copy->member.job - 1] = '\0';
    for (struct rail_metrics *rail = copy->rails; rail < copy->rails + STATS_RAILS_MAX; rail++)
        rail->name[sizeof rail->name - 1] = '\0';
    return true;
}
