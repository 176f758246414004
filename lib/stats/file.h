/* Writing files from inside another program, which must not get a signal for it. */
#pragma once

#include <sys/uio.h>

#include "base/util.h"

/* Writes all the parts at the position of a file that has `size` bytes so far. On failure errno
 * says why; it is EFBIG, with nothing written, if the file would pass `ulimit -f`. */
bool file_append(int fd, size_t size, const struct iovec *parts, int count);
size_t file_parts_bytes(const struct iovec *parts, int count);

/* Growing a file past `ulimit -f` would raise SIGXFSZ, which kills the process. */
bool file_may_have_size(size_t size);
