/* Reads a folder of step statistics piece by piece, so that its size does not matter. */
#pragma once

#include <stdio.h>

#include "base/error.h"
#include "stats/format.h"
#include "stats/rails.h"

struct stats_file {
    char *path;
    FILE *stream;
    size_t size;
    uint64_t part;           /* how many of its member's came before it */
    struct stats_file *next; /* a later one of the same member */
};

struct position {
    struct stats_file *file; /* NULL at the end */
    size_t offset;
};

/* Its place is that of the piece read last. */
struct member {
    struct stats_file *files;
    struct position at;
    int index;
    int64_t reached; /* the latest time that has been read */

    uint64_t id, run;
    int rank, ranks;
    uint64_t generation;
    char host[72], job[128];
};

struct folder {
    struct member *members; /* by first generation and rank */
    int count;
    int64_t origin;  /* the earliest time */
    bool is_trimmed; /* a limit has made some member drop its oldest records */
};

struct piece {
    struct member *member;
    struct position position;
    bool in_step;
    uint64_t step, dropped;
    int64_t begin, end;                         /* the end is 0 unless the piece ends its step */
    struct rail_metrics rails[STATS_RAILS_MAX]; /* with their changes since the last piece */
    Tensorflow__DeviceStepStats *device;
};

/* Whether the path has the ending of such a file. */
bool names_statistics(const char *path);

/* The run is an id, or NULL if there must be only one. folder_close follows in any case. */
vb_status folder_open(struct folder *folder, const char *path, const uint64_t *run);
void folder_close(struct folder *folder);

/* The next piece of the member that is furthest behind. At the end, it has no device. */
vb_status folder_next(struct folder *folder, struct piece *piece);
void piece_free(struct piece *piece);

/* The member's next piece without its nodes, which is far quicker. folder_start_at must follow. */
vb_status member_next_header(struct member *member, struct piece *piece);
/* Has each member go on from its position. One whose position has no file is left out. */
vb_status folder_start_at(struct folder *folder, const struct position *starts);
