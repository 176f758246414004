/* A member's file of step statistics. It grows by whole pieces. Once a write has failed, which
 * costs one warning, it takes no more. */
#pragma once

#include <limits.h>
#include <sys/uio.h>

#include "base/util.h"
#include "verbena.h"

struct step_file {
    int fd; /* -1 if there is no file, or no longer */
    size_t bytes;
    char path[PATH_MAX];
};

/* Makes the folder if it is missing. An empty name means no file. A full disk is no error. */
vb_status step_file_open(struct step_file *file, const char *folder, uint64_t member);
/* An empty file is removed. */
void step_file_close(struct step_file *file);

void step_file_append(struct step_file *file, const struct iovec *parts, int count);
void step_file_clear(struct step_file *file);
