/* A member's file of step statistics. It grows by whole pieces. Once a write has failed, which
 * costs one warning, it takes no more.
 *
 * Under a limit, the file comes in parts of half that size. A full one is renamed to be the older
 * part, which replaces the one before it. Files are only ever found by a member's id, so no other
 * job's can be lost. */
#pragma once

#include <limits.h>
#include <sys/uio.h>

#include "base/util.h"
#include "verbena.h"

#define STEP_FILE_PATH_MAX (PATH_MAX + 64)

struct step_file {
    int fd; /* -1 if there is no file, or no longer */
    size_t bytes;
    size_t part_bytes; /* the most, or 0 for no limit */
    uint64_t member, part;
    const char *given_folder; /* for messages */
    char folder[PATH_MAX];    /* absolute, since the program may change its directory */
    char path[STEP_FILE_PATH_MAX];

    /* Members that have left the job, and the part during which they did. */
    struct departure {
        uint64_t member, part;
    } * departures;
    size_t departure_count;
};

/* Makes the folder if it is missing. An empty name means no file. A full disk is no error. The
 * name must outlive the file. The limit is on both parts together, and may be 0. */
vb_status step_file_open(struct step_file *file, const char *folder, uint64_t member, size_t limit);
/* An empty file is removed. */
void step_file_close(struct step_file *file);

/* Before each append: starts the next part, if that many more bytes would not fit in this one. */
void step_file_make_room(struct step_file *file, size_t bytes);
void step_file_append(struct step_file *file, const struct iovec *parts, int count);
void step_file_clear(struct step_file *file);

/* That member's files go when this member drops the part that it is writing now. */
void step_file_note_departure(struct step_file *file, uint64_t member);
