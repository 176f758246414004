#include "base/log.h"

#include <errno.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/text.h"

static atomic_int threshold = LOG_WARN;
static atomic_int own_rank = -1;

void log_configure(enum log_level level, int rank)
{
    threshold = level;
    own_rank = rank;
}

void log_line(enum log_level level, const char *format, ...)
{
    if ((int)level > threshold)
        return;
    /* The line is put together here, since fprintf takes 8 KiB of stack for an unbuffered stream.
     */
    int saved_errno = errno, rank = own_rank;
    char line[ERROR_TEXT_MAX + 64] = "verbena";
    if (rank >= 0)
        text_append(line, sizeof line, "[%d]", rank);
    text_append(line, sizeof line, ": %s", level == LOG_WARN ? "warning: " : "");
    va_list arguments;
    va_start(arguments, format);
    errno = saved_errno;
    vsnprintf(line + strlen(line), ERROR_TEXT_MAX, format, arguments);
    va_end(arguments);
    text_append(line, sizeof line, "\n");
    fputs(line, stderr);
}
