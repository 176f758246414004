#include "tools/stats/trace.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/heap.h"

/* Slices on one thread must not overlap, so each kind of node is dealt out to lanes. What finds no
 * lane becomes an asynchronous slice, which the viewer places. */
#define LANES 64
/* Fifteen digits keep the nanoseconds for 11 days. */
#define JSON_FLAGS (JSON_COMPACT | JSON_REAL_PRECISION(15))

struct track {
    int64_t busy_until[THREAD_COUNT][LANES];
    uint64_t pool_in_use[EVENT_POOLS];
};

static double micros(int64_t nanos)
{
    return (double)nanos / MICROSECOND;
}

static int thread_id(enum stats_thread thread, int lane)
{
    return 1 + thread * LANES + lane;
}

/* Takes the object. A failure shows when the file is closed. */
static void emit(struct trace *trace, const struct member *member, json_t *event)
{
    json_object_set_new(event, "pid", json_integer(member->index + 1));
    fputs(trace->events++ ? ",\n" : "\n", trace->file);
    json_dumpf(event, trace->file, JSON_FLAGS);
    json_decref(event);
}

static void emit_name(struct trace *trace, const struct member *member, const char *what,
                      int thread, json_t *name)
{
    emit(trace, member,
         json_pack("{ss ss si s{so}}", "ph", "M", "name", what, "tid", thread, "args", "name",
                   name));
}

static void emit_slice(struct trace *trace, const struct member *member, int thread,
                       const char *category, const char *name, int64_t start, int64_t end,
                       json_t *arguments)
{
    emit(trace, member,
         json_pack("{ss ss ss si sf sf so*}", "ph", "X", "cat", category, "name", name, "tid",
                   thread, "ts", micros(start - trace->folder->origin), "dur", micros(end - start),
                   "args", arguments));
}

static void emit_async_slice(struct trace *trace, const struct member *member, const char *name,
                             const struct event *event, json_t *arguments)
{
    json_int_t id = trace->events;
    for (int ends = 0; ends < 2; ends++)
        emit(trace, member,
             json_pack("{ss ss ss si sI sf so*}", "ph", ends ? "e" : "b", "cat",
                       stats_thread_names[event->thread], "name", name, "tid",
                       thread_id(event->thread, 0), "id", id, "ts",
                       micros((ends ? event->end : event->start) - trace->folder->origin), "args",
                       ends ? NULL : arguments));
}

static json_t *arguments_of(const struct event *event)
{
    json_t *arguments = json_pack("{ss}", "type", event->type);
    struct attribute attribute;
    for (const char *list = event->attributes; attribute_next(&list, &attribute);) {
        bool is_id = strcmp(attribute.name, "group") == 0;
        json_t *number = is_id ? NULL : json_loads(attribute.value, JSON_DECODE_ANY, NULL);
        json_object_set_new(arguments, attribute.name,
                            number ? number : json_string(attribute.value));
    }
    if (event->group_name[0])
        json_object_set_new(arguments, "group_name", json_string(event->group_name));
    if (event->thread == THREAD_OPERATIONS)
        json_object_update_new(
            arguments, json_pack("{sf sf sf}", "queue_us", micros(event->start - event->called),
                                 "wait_us", micros(event->arrival - event->start), "transfer_us",
                                 micros(event->end - event->arrival)));
    return arguments;
}

/* The thread of a lane that is free from the event's start, or 0. */
static int take_lane(struct trace *trace, const struct member *member, const struct event *event)
{
    int64_t *busy_until = trace->tracks[member->index].busy_until[event->thread];
    for (int lane = 0; lane < LANES; lane++) {
        if (busy_until[lane] > event->start)
            continue;
        if (!busy_until[lane])
            emit_name(trace, member, "thread_name", thread_id(event->thread, lane),
                      json_string(stats_thread_names[event->thread]));
        busy_until[lane] = event->end;
        return thread_id(event->thread, lane);
    }
    return 0;
}

void trace_add_event(struct trace *trace, const struct member *member, const struct event *event)
{
    if (!trace->file)
        return;
    char name[sizeof event->name + 16];
    snprintf(name, sizeof name, "%s%s", event->name[0] ? event->name : event->type,
             event->failed ? " (failed)" : "");
    int thread = take_lane(trace, member, event);
    if (thread)
        emit_slice(trace, member, thread, stats_thread_names[event->thread], name, event->start,
                   event->end, arguments_of(event));
    else
        emit_async_slice(trace, member, name, event, arguments_of(event));
    if (thread && event->arrival > event->start)
        emit_slice(trace, member, thread, "waits", "wait", event->start, event->arrival, NULL);

    struct track *track = &trace->tracks[member->index];
    for (size_t pool = 0; pool < event->pools; pool++) {
        if (event->pool_in_use[pool] == track->pool_in_use[pool])
            continue;
        track->pool_in_use[pool] = event->pool_in_use[pool];
        emit(trace, member,
             json_pack("{ss ss sf s{sI}}", "ph", "C", "name",
                       pool == EVENT_DEVICE_POOL ? "device pool" : "pool", "ts",
                       micros(event->end - trace->folder->origin), "args", "bytes in use",
                       (json_int_t)event->pool_in_use[pool]));
    }
}

void trace_add_piece(struct trace *trace, const struct piece *piece)
{
    if (!trace->file || !piece->in_step || !piece->end)
        return;
    const struct member *member = piece->member;
    char name[32];
    snprintf(name, sizeof name, "step %" PRIu64, piece->step);
    emit_slice(
        trace, member, thread_id(THREAD_HEADER, 0), "steps", name, piece->begin, piece->end,
        json_pack("{si sI}", "rank", member->rank, "generation", (json_int_t)member->generation));
}

vb_status trace_open(struct trace *trace, const struct folder *folder, const char *path)
{
    *trace = (struct trace){folder, path};
    if (!path)
        return VB_OK;
    if (!(trace->tracks = heap_calloc(folder->count, sizeof *trace->tracks)))
        return VB_ERR_NOMEM;
    if (!(trace->file = fopen(path, "we")))
        return FAIL(VB_ERR_SYSTEM, "cannot write %s: %m", path);
    fprintf(trace->file,
            "{\"displayTimeUnit\":\"ns\",\"otherData\":{\"origin_unix_nanos\":\"%" PRId64
            "\"},\"traceEvents\":[",
            folder->origin);
    for (int i = 0; i < folder->count; i++) {
        const struct member *member = &folder->members[i];
        emit_name(trace, member, "process_name", 0,
                  json_sprintf("rank %d on %s, member %016" PRIx64, member->rank, member->host,
                               member->id));
        emit_name(trace, member, "thread_name", thread_id(THREAD_HEADER, 0), json_string("steps"));
    }
    return VB_OK;
}

vb_status trace_close(struct trace *trace)
{
    free(trace->tracks);
    if (!trace->file)
        return VB_OK;
    fputs("\n]}\n", trace->file);
    bool failed = ferror(trace->file);
    return fclose(trace->file) != 0 || failed
               ? FAIL(VB_ERR_SYSTEM, "cannot write %s: %m", trace->path)
               : VB_OK;
}
