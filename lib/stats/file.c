#include "stats/file.h"

#include <errno.h>
#include <sys/resource.h>

/* A write past the limit would raise SIGXFSZ, which kills the process. */
static bool within_size_limit(size_t size, const struct iovec *parts, int count)
{
    for (int i = 0; i < count; i++)
        size += parts[i].iov_len;
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) != 0 || size <= limit.rlim_cur;
}

bool file_append(int fd, size_t size, const struct iovec *parts, int count)
{
    if (!within_size_limit(size, parts, count)) {
        errno = EFBIG;
        return false;
    }
    /* After a short write, the next one tells why. */
    for (size_t done = 0; count;) {
        struct iovec rest = {(char *)parts->iov_base + done, parts->iov_len - done};
        ssize_t written = done ? writev(fd, &rest, 1) : writev(fd, parts, count);
        if (written < 0 && errno != EINTR)
            return false;
        for (done += MAX(written, 0); count && done >= parts->iov_len; parts++, count--)
            done -= parts->iov_len;
    }
    return true;
}
