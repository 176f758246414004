#include "transport/tcp/bad_buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"

bool buffer_is_mapped(const void *start, size_t bytes)
{
    size_t offset = (uintptr_t)start % getpagesize();
    /* With MS_ASYNC, msync only looks for gaps. */
    return msync((char *)start - offset, offset + bytes, MS_ASYNC) == 0;
}

vb_status fail_unreadable(const void *source, size_t bytes)
{
    if (buffer_is_mapped(source, bytes))
        return FAIL(VB_ERR_SYSTEM,
                    "its send buffer is not readable; check the pointer and the count");
    return FAIL(VB_ERR_SYSTEM,
                "its send buffer is not all mapped, in the %zu bytes at %p; check the pointer and "
                "the count",
                bytes, source);
}

vb_status fail_unwritable(const void *destination, size_t bytes)
{
    return FAIL(VB_ERR_SYSTEM,
                "its receive buffer is not all %s, in the %zu bytes at %p; check the pointer and "
                "the count",
                buffer_is_mapped(destination, bytes) ? "writable" : "mapped", bytes, destination);
}
