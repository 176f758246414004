/* The place that knows the cause words the error; callers add context in front of it. */
#pragma once

#include "base/util.h"
#include "verbena.h"

#define ERROR_TEXT_MAX 2048

/* Both take printf formats, with %m for errno, which they preserve. An argument may be the last
 * error itself. */
__attribute__((cold)) void error_set(const char *format, ...) PRINTF_LIKE(1);
__attribute__((cold)) void error_prefix(const char *format, ...) PRINTF_LIKE(1);

/* return FAIL(VB_ERR_INVALID, "root %d is not a rank", root); */
#define FAIL(status, ...) (error_set(__VA_ARGS__), (status))
/* Puts "context: " before the last error. */
#define FAIL_WITHIN(status, ...) (error_prefix(__VA_ARGS__), (status))
/* The same, only if the call fails: return WITHIN(reform(comm), "vb_reform"); */
#define WITHIN(call, ...)                                                                          \
    ({                                                                                             \
        vb_status within_status = (call);                                                          \
        likely(within_status == VB_OK) ? VB_OK : FAIL_WITHIN(within_status, __VA_ARGS__);          \
    })

/* For attempts whose failure is not the caller's, and so must not show in vb_last_error. */
struct kept_error {
    char text[ERROR_TEXT_MAX];
};
struct kept_error keep_error(void);
void restore_error(const struct kept_error *kept);

/* The error that another process's number stands for; one that is none counts as VB_ERR_PEER. */
static inline vb_status error_from_peer(int64_t status)
{
    return status > VB_OK && status < VB_PENDING ? (vb_status)status : VB_ERR_PEER;
}

#define TRY(call)                                                                                  \
    do {                                                                                           \
        vb_status try_status = (call);                                                             \
        if (unlikely(try_status != VB_OK))                                                         \
            return try_status;                                                                     \
    } while (0)
