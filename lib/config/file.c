#include "config/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/heap.h"
#include "base/text.h"

static vb_status read_whole(const char *path, int fd, size_t size, char **data, size_t *bytes)
{
    char *buffer = heap_calloc(size + 1, 1);
    if (!buffer)
        return VB_ERR_NOMEM;
    /* A network file system may give less than was asked for. */
    size_t length = 0;
    for (ssize_t got; (got = TEMP_FAILURE_RETRY(read(fd, buffer + length, size - length)));
         length += got) {
        if (got < 0) {
            free(buffer);
            return FAIL(VB_ERR_SYSTEM, "cannot read %s: %m", path);
        }
    }
    *data = buffer;
    *bytes = length;
    return VB_OK;
}

vb_status file_read(const char *path, const char *kind, size_t max_bytes, char **data,
                    size_t *bytes)
{
    /* Opening a pipe would otherwise wait for its writer. */
    int fd = fd_own(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat file;
    vb_status status;
    if (fd < 0 || fstat(fd, &file) != 0)
        status = FAIL(VB_ERR_INVALID, "cannot open %s: %m", path);
    else if (!S_ISREG(file.st_mode))
        status = FAIL(VB_ERR_INVALID, "%s is not a regular file", path);
    else if ((size_t)file.st_size > max_bytes)
        status = FAIL(VB_ERR_INVALID, "%s is longer than %s may be, %s", path, kind,
                      text_bytes(max_bytes).text);
    else
        status = read_whole(path, fd, file.st_size, data, bytes);
    fd_close(&fd);
    return status;
}
