/* Turns a member's records into pieces of StepStats for its file, and keeps the last step for the
 * API. One thread at a time uses it. */
#pragma once

#include "config/settings.h"
#include "stats/archive.h"
#include "stats/meters.h"
#include "stats/node.h"

/* The nodes of a step, or of a stretch outside any. */
struct chapter {
    struct step_mark step;
    int64_t begin, end; /* the end is 0 until a step has one */
    struct standing place;
    uint64_t missing; /* nodes that were dropped, or not kept */
    uint8_t *nodes;
    size_t bytes, capacity;
};

struct journal {
    uint64_t member;
    unsigned threads; /* a bit for each enum stats_thread that is recorded */
    char host[HOST_NAME_MAX + 1], job[SETTING_TEXT_MAX];
    int64_t job_version;

    struct tick_scale scale;
    struct archive archive;
    struct meters meters;
    struct record opening; /* where the meters were last read */
    bool marks_steps, warned;
    uint64_t serial;

    struct chapter current, last;
    /* The current chapter's nodes from this offset on form the next piece. */
    size_t piece_start;
    uint64_t piece_nodes, piece_dropped;
};

/* journal_close follows, whatever this returns. */
vb_status journal_open(struct journal *journal, const struct settings *settings, uint64_t member,
                       unsigned threads, const char *port_folders);
void journal_close(struct journal *journal);

/* The scale must have been updated since the record was made. */
void journal_take(struct journal *journal, const struct record *record);
void journal_count_dropped(struct journal *journal, uint64_t records);
/* Writes what has gathered outside steps. */
void journal_flush(struct journal *journal);

vb_status journal_last_step(const struct journal *journal, vb_stats_message message, void **data,
                            size_t *bytes);
