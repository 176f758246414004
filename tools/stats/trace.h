/* A trace in Chrome's JSON format, for Perfetto. Each member is a process. */
#pragma once

#include "tools/stats/event.h"
#include "tools/stats/files.h"

struct trace {
    const struct folder *folder;
    const char *path;
    FILE *file; /* NULL if there is no trace; then the calls below do nothing */
    struct track *tracks;
    uint64_t events;
};

/* The path may be NULL. trace_close follows in any case. */
vb_status trace_open(struct trace *trace, const struct folder *folder, const char *path);
void trace_add_piece(struct trace *trace, const struct piece *piece);
void trace_add_event(struct trace *trace, const struct member *member, const struct event *event);
vb_status trace_close(struct trace *trace);
