/* A config file on a file system that reads in pieces. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "tests/config/message.h"

static bool in_pieces;

/* The linker sends the library's read here. */
__typeof__(read) real_read __asm__("__real_read"), piecemeal_read __asm__("__wrap_read");

ssize_t piecemeal_read(int fd, void *data, size_t bytes)
{
    static int calls;
    if (!in_pieces)
        return real_read(fd, data, bytes);
    errno = EINTR;
    return calls++ % 2 ? -1 : real_read(fd, data, MIN(bytes, strlen("workers: 4\n")));
}

Test(file, short_and_interrupted_reads_lose_nothing)
{
    in_pieces = true;
    environment_replace(ENVIRONMENT("VERBENA_JOB=" SAMPLES "task.pbtxt"));
    expect_settings(NULL, "MIN_REPLICAS=1 MAX_REPLICAS=4 NPROC_PER_NODE=2 MAX_RESTARTS=3");
}
