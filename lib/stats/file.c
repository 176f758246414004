#include "stats/file.h"

#include <errno.h>
#include <sys/resource.h>

bool file_may_have_size(size_t size)
{
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) != 0 || size <= limit.rlim_cur;
}

size_t file_parts_bytes(const struct iovec *parts, int count)
{
    size_t bytes = 0;
    for (int i = 0; i < count; i++)
        bytes += parts[i].iov_len;
    return bytes;
}

bool file_append(int fd, size_t size, const struct iovec *parts, int count)
{
    if (!file_may_have_size(size + file_parts_bytes(parts, count))) {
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
