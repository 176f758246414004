/* An error as it travels to another rank. */
#pragma once

#include "base/error.h"
#include "proto/control.pb-c.h"

/* It blames no rank, and borrows the text. A send that fails sets the last error, so for more than
 * one send, give it a kept one. */
static inline Verbena__Failure failure_of(vb_status status, const char *text)
{
    Verbena__Failure failure = VERBENA__FAILURE__INIT;
    failure.status = status;
    failure.text = (char *)text;
    failure.origin = failure.evicted = -1;
    return failure;
}

static inline vb_status failure_to_error(const Verbena__Failure *failure)
{
    return FAIL(error_from_peer(failure->status), "%s", failure->text);
}
