#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

static __thread char last_error[ERROR_TEXT_MAX];

void error_set(const char *format, ...)
{
    int saved_errno = errno;
    char text[ERROR_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text_copy(last_error, sizeof last_error, text);
    errno = saved_errno;
}

void error_prefix(const char *format, ...)
{
    int saved_errno = errno;
    char text[ERROR_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text_append(text, sizeof text, ": %s", last_error);
    text_copy(last_error, sizeof last_error, text);
    errno = saved_errno;
}

struct kept_error keep_error(void)
{
    struct kept_error kept;
    text_copy(kept.text, sizeof kept.text, last_error);
    return kept;
}

void restore_error(const struct kept_error *kept)
{
    text_copy(last_error, sizeof last_error, kept->text);
}

const char *vb_last_error(void)
{
    return last_error;
}

const char *vb_status_name(vb_status status)
{
#define NAME(constant) [constant] = #constant
    static const char *const names[] = {
        NAME(VB_OK),         NAME(VB_ERR_INVALID), NAME(VB_ERR_NOMEM),    NAME(VB_ERR_TIMEOUT),
        NAME(VB_ERR_PEER),   NAME(VB_ERR_EVICTED), NAME(VB_ERR_MISMATCH), NAME(VB_ERR_ABORTED),
        NAME(VB_ERR_SYSTEM), NAME(VB_PENDING),
    };
#undef NAME
    return (size_t)status < COUNT_OF(names) ? names[status] : "unknown status";
}
