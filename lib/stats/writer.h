/* Turns a member's records into pieces of StepStats for its file, and keeps the last step for the
 * API. One thread at a time uses it. */
#pragma once

#include "config/settings.h"
#include "stats/node.h"
#include "stats/sampler.h"
#include "stats/step_file.h"

/* The nodes of a step, or of a stretch outside any. */
struct section {
    struct step_mark step;
    int64_t begin, end; /* the end is 0 until a step has one */
    struct rank_place place;
    uint64_t missing; /* nodes that were dropped, or not kept */
    uint8_t *nodes;
    size_t bytes, capacity;
};

struct stats_writer {
    uint64_t member;
    unsigned threads; /* a bit for each enum stats_thread that is recorded */
    char host[HOST_NAME_MAX + 1], job[SETTING_TEXT_MAX];
    int64_t job_version;

    struct tick_scale scale;
    struct step_file file;
    struct counter_sampler sampler;
    struct record opening; /* when the counters were last sampled */
    bool marks_steps, warned;
    uint64_t serial;
    /* The latest totals, and those that the file's pieces add up to. */
    struct rail_metrics rails[STATS_RAILS_MAX], rails_written[STATS_RAILS_MAX];

    struct section current, last;
    /* The current section's nodes from this offset on form the next piece. */
    size_t piece_start, piece_bytes_max;
    uint64_t piece_nodes, piece_dropped;
};

/* stats_writer_close follows, whatever this returns. */
vb_status stats_writer_open(struct stats_writer *writer, const struct settings *settings,
                            uint64_t member, unsigned threads, const char *port_folders);
void stats_writer_close(struct stats_writer *writer);

/* The scale must have been updated since the record was made. */
void stats_writer_take(struct stats_writer *writer, const struct record *record);
void stats_writer_count_dropped(struct stats_writer *writer, uint64_t records);
/* Writes what has gathered outside steps. */
void stats_writer_flush(struct stats_writer *writer);

vb_status stats_writer_last_step(const struct stats_writer *writer, vb_stats_message message,
                                 void **data, size_t *bytes);
