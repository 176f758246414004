/* Reads a folder of step statistics piece by piece, so that its size does not matter. */
#pragma once

#include <stdio.h>

#include "base/error.h"
#include "stats/format.h"

/* One file. Its place is that of the piece read last. */
struct member {
    char *path;
    FILE *file;
    size_t size, offset;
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
    int64_t origin; /* the earliest time */
};

struct piece {
    struct member *member;
    bool in_step;
    uint64_t step, dropped;
    int64_t begin, end; /* the end is 0 unless the piece ends its step */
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
