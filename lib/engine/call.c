#include "engine/call.h"

#include <inttypes.h>

const char *call_kind_name(const struct call *call)
{
    static const char *const names[] = {
        [COLLECTIVE_ALLREDUCE] = "allreduce",
        [COLLECTIVE_REDUCE] = "reduce",
        [COLLECTIVE_REDUCE_SCATTER] = "reduce_scatter",
        [COLLECTIVE_BROADCAST] = "broadcast",
        [COLLECTIVE_ALLGATHER] = "allgather",
        [COLLECTIVE_GATHER] = "gather",
        [COLLECTIVE_SCATTER] = "scatter",
        [COLLECTIVE_ALLTOALL] = "alltoall",
        [COLLECTIVE_BARRIER] = "barrier",
        [CALL_SEND] = "send",
        [CALL_RECV] = "recv",
        [CALL_FINALIZE] = "vb_finalize",
    };
    return call->form == CALL_SPLIT ? "vb_split" : names[call->kind];
}

static void describe_arguments(const struct call *call, char text[CALL_TEXT_MAX])
{
    if (call->form != CALL_UNEVEN)
        text_append(text, CALL_TEXT_MAX, "count %zu", call->count);
    else if (call->kind == COLLECTIVE_ALLTOALL)
        text_append(text, CALL_TEXT_MAX, "uneven counts");
    else
        text_append(text, CALL_TEXT_MAX, "uneven counts up to %zu with checksum %04x", call->count,
                    (unsigned)(call->digest & 0xffff));
    text_append(text, CALL_TEXT_MAX, ", %s", dtype_names[call->dtype]);

    if (call_reduces(call))
        text_append(text, CALL_TEXT_MAX, ", %s", op_names[call->op]);
    if (call->form == CALL_FUSIBLE)
        text_append(text, CALL_TEXT_MAX, ", asynchronous with fusion");
    if (call_has_root(call))
        text_append(text, CALL_TEXT_MAX, ", root %d", call->peer);
    if (call_is_collective(call))
        text_append(text, CALL_TEXT_MAX, ", %s", algo_names[call->algo]);
    else if (call->peer == VB_ANY_SOURCE)
        text_append(text, CALL_TEXT_MAX, ", from any rank, tag %" PRId64, call->tag);
    else
        text_append(text, CALL_TEXT_MAX, ", %s rank %d, tag %" PRId64,
                    call->kind == CALL_SEND ? "to" : "from", call->peer, call->tag);
}

void call_describe(const struct call *call, const char *name, char text[CALL_TEXT_MAX])
{
    text_copy(text, CALL_TEXT_MAX, call_kind_name(call));
    if (name)
        text_append(text, CALL_TEXT_MAX, " \"%.*s\"", CALL_NAME_MAX - 1, name);
    if (call->kind == CALL_FINALIZE || call->form == CALL_SPLIT)
        return;
    text_append(text, CALL_TEXT_MAX, " (");
    if (call->kind == COLLECTIVE_BARRIER)
        text_append(text, CALL_TEXT_MAX, "%s", algo_names[call->algo]);
    else
        describe_arguments(call, text);
    text_append(text, CALL_TEXT_MAX, ")");
}

void history_recall(const struct history *history, uint64_t sequence, struct call_history *recalled)
{
    uint64_t last = MIN(sequence, history->sequence);
    recalled->latest = history->sequence;
    for (uint64_t number = last - MIN(last, INQUIRY_CALLS) + 1; number <= last; number++) {
        if (history->sequence - number >= HISTORY_CALLS)
            continue;
        size_t entry = number % HISTORY_CALLS, told = recalled->count++;
        recalled->calls[told].sequence = number;
        recalled->calls[told].call_hash = history->call_hashes[entry];
        call_describe(&history->calls[entry], history->named[entry] ? history->names[entry] : NULL,
                      recalled->calls[told].text);
    }
}
