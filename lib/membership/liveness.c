/* The page is a memfd, which other processes of the user open as /proc/PID/fd/FD. */
#include "membership/liveness.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"

static vb_status map_page(int fd, struct vitals **vitals)
{
    void *page = mmap(NULL, sizeof **vitals, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED)
        return FAIL(VB_ERR_NOMEM, "cannot map a page: %m");
    *vitals = page;
    return VB_OK;
}

vb_status vitals_create(struct vitals **vitals, int *fd)
{
    int made = fd_own(memfd_create(VITALS_NAME, MFD_CLOEXEC));
    vb_status status = made < 0 || ftruncate(made, sizeof **vitals)
                           ? FAIL(VB_ERR_SYSTEM, "cannot make a memfd: %m; check `ulimit -n`")
                           : map_page(made, vitals);
    if (status != VB_OK) {
        fd_close(&made);
        return status;
    }
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&(*vitals)->pulse, &attributes);
    pthread_mutexattr_destroy(&attributes);
    *fd = made;
    return VB_OK;
}

struct short_text vitals_path(int pid, int fd)
{
    struct short_text path = {""};
    text_append(path.text, sizeof path.text, "/proc/%d/fd/%d", pid, fd);
    return path;
}

vb_status vitals_open(const char *path, struct vitals **vitals, int *fd)
{
    /* The name first, since merely opening some other file may disturb its owner. */
    char target[64] = "";
    if (readlink(path, target, sizeof target - 1) < 0)
        return FAIL(VB_ERR_SYSTEM, "cannot read %s: %m", path);
    if (strcmp(target, "/memfd:" VITALS_NAME " (deleted)") != 0)
        return FAIL(VB_ERR_INVALID, "%s is not a rank's vitals", path);

    struct stat file;
    int opened = fd_own(open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK));
    vb_status status =
        opened < 0 || fstat(opened, &file) ? FAIL(VB_ERR_SYSTEM, "cannot open %s: %m", path)
        : file.st_size != sizeof **vitals  ? FAIL(VB_ERR_INVALID, "%s is not a rank's vitals", path)
                                           : map_page(opened, vitals);
    if (status == VB_OK && fd)
        *fd = opened;
    else
        fd_close(&opened);
    return status;
}

void vitals_unmap(struct vitals **vitals)
{
    if (*vitals)
        munmap(*vitals, sizeof **vitals);
    *vitals = NULL;
}

void vitals_hold(struct vitals *vitals)
{
    pthread_mutex_lock(&vitals->pulse);
}

void vitals_let_go(struct vitals *vitals)
{
    vitals->gone = true;
    pthread_mutex_unlock(&vitals->pulse);
}

/* The kernel tells only the first to try the mutex, so that one leaves word for the rest. */
bool vitals_gone(struct vitals *vitals)
{
    int outcome = vitals->gone ? EBUSY : pthread_mutex_trylock(&vitals->pulse);
    if (outcome == EOWNERDEAD)
        vitals->gone = true;
    if (outcome == EOWNERDEAD || outcome == 0)
        pthread_mutex_unlock(&vitals->pulse);
    return vitals->gone;
}
