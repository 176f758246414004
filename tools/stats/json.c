#include "tools/stats/json.h"

#include <inttypes.h>
#include <jansson.h>

#include "base/clock.h"

// clang-format off

static json_t *id_of(uint64_t id)
{
    return json_sprintf("%016" PRIx64, id);
}

static json_t *text_or_null(const char *text)
{
    return text[0] ? json_string(text) : json_null();
}

static json_t *micros(double nanos)
{
    return json_real(nanos / MICROSECOND);
}

/* Takes the object, and gives it back with the totals, or NULL. */
static json_t *with_totals(json_t *object, const struct totals *totals)
{
    double bandwidth = totals_bandwidth(totals);
    json_t *more = json_pack("{s:I, s:I, s:I, s:o, s:o, s:o, s:o}",
        "calls", (json_int_t)totals->calls,
        "failed", (json_int_t)totals->failed,
        "bytes", (json_int_t)totals->bytes,
        "queue_us", micros(totals->queue),
        "wait_us", micros(totals->wait),
        "transfer_us", micros(totals->transfer),
        "busbw", bandwidth > 0 ? json_real(bandwidth) : json_null());
    if (json_object_update_new(object, more) == 0)
        return object;
    json_decref(object);
    return NULL;
}

static json_t *describe_operation(const struct summary *summary, size_t index)
{
    const struct operation_row *row = summary->operations[index];
    return with_totals(json_pack("{s:s, s:o, s:o, s:o, s:s?}",
        "type", row->type,
        "size", row->is_rest ? json_null() : json_integer((json_int_t)row->bytes),
        "name", text_or_null(row->name),
        "group", text_or_null(row->group),
        "memory", row->is_rest ? NULL : row->on_device ? "device" : "host"), &row->totals);
}

static json_t *describe_group(const struct summary *summary, size_t index)
{
    const struct group_row *row = summary->groups[index];
    return with_totals(json_pack("{s:o}", "name", text_or_null(row->name)), &row->totals);
}

static json_t *describe_step(const struct summary *summary, size_t index)
{
    const struct step_row *step = &summary->steps[index];
    const struct blame *worst = step_row_worst(step);
    return with_totals(json_pack("{s:I, s:i, s:o, s:o}",
        "step", (json_int_t)step->number,
        "ended_by", step->ends,
        "time_us", step->ends ? micros(step_row_time(step)) : json_null(),
        "waited_for", !worst->member ? json_null() : json_pack("{s:i, s:o, s:o}",
            "rank", worst->rank,
            "member", id_of(worst->member->id),
            "others_waited_us", micros(worst->delay))), &step->totals);
}

static json_t *list_rails(const struct member_row *row)
{
    json_t *rails = json_array();
    for_each_rail (rail, row->rails)
        json_array_append_new(rails, json_pack("{s:s, s:s, s:I, s:I}",
            "name", rail->name,
            "state", rail_state_name(rail->state),
            "sent_bytes", (json_int_t)rail->sent_bytes,
            "failures", (json_int_t)rail->failures));
    return rails;
}

static json_t *describe_member(const struct summary *summary, size_t index)
{
    const struct member *member = &summary->folder->members[index];
    const struct member_row *row = &summary->members[index];
    return json_pack("{s:i, s:o, s:s, s:I, s:o, s:I, s:o, s:o, s:o, s:I, s:I, s:o}",
        "rank", member->rank,
        "member", id_of(member->id),
        "host", member->host,
        "steps", (json_int_t)row->steps,
        "waited_us", micros(row->wait),
        "came_last", (json_int_t)row->late,
        "others_waited_us", micros(row->delay),
        "sent_bytes", row->transfers ? json_integer((json_int_t)row->sent_bytes) : json_null(),
        "received_bytes",
            row->transfers ? json_integer((json_int_t)row->received_bytes) : json_null(),
        "pool_peak_bytes", (json_int_t)row->pool_peak[EVENT_HOST_POOL],
        "device_peak_bytes", (json_int_t)row->pool_peak[EVENT_DEVICE_POOL],
        "rails", list_rails(row));
}

static json_t *list(const struct summary *summary, size_t count,
                    json_t *(*describe)(const struct summary *summary, size_t index))
{
    json_t *items = json_array();
    for (size_t i = 0; i < count; i++) {
        if (json_array_append_new(items, describe(summary, i)) != 0) {
            json_decref(items);
            return NULL;
        }
    }
    return items;
}

vb_status summary_print_json(const struct summary *summary)
{
    const struct folder *folder = summary->folder;
    int straggler = summary_straggler(summary);
    json_t *root = json_pack("{s:o, s:o, s:i, s:I, s:o, s:I, s:I, s:I, s:b, s:o, s:o, s:o, s:o, s:o}",
        "run", id_of(folder->members->run),
        "job", text_or_null(folder->members->job),
        "ranks", summary->most_ranks,
        "generations", (json_int_t)summary->generations,
        "time_us", micros((double)(summary->last_time - folder->origin)),
        "calls", (json_int_t)summary->calls,
        "failed", (json_int_t)summary->failed,
        "dropped", (json_int_t)summary->dropped,
        "trimmed", folder->is_trimmed,
        "straggler", straggler < 0 ? json_null() : describe_member(summary, straggler),
        "groups", list(summary, summary->group_count, describe_group),
        "operations", list(summary, summary->operation_count, describe_operation),
        "steps", list(summary, summary->kept_steps, describe_step),
        "members", list(summary, folder->count, describe_member));
    if (!root)
        return FAIL(VB_ERR_NOMEM, "the heap has no room for the summary; try --last");
    json_dumpf(root, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    putchar('\n');
    json_decref(root);
    return VB_OK;
}
// clang-format on
