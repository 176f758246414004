#include "call.h"

#include "errors.h"

int call_end(struct call *call, vb_status status)
{
    if (status != VB_OK)
        call->error = error_from_verbena(status);
    if (!call->error && call->output)
        call->error = staging_unpack(call->output);
    staging_free(call->input);
    staging_free(call->output);
    return call->error;
}
