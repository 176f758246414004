/* A group of ranks in one generation, as operations see it. */
#pragma once

#include "base/list.h"
#include "engine/call.h"

#define GROUP_NAME_MAX 64

struct group {
    uint64_t id; /* the same on every member, and for no other group */
    int rank, size;
    int *members; /* rank in the group -> rank in the job */

    size_t unfinished;         /* Work, until its callback has returned */
    struct list collectives;   /* Work, in order; the first is running, or about to */
    struct list messages;      /* sends and receives, oldest first */
    char name[GROUP_NAME_MAX]; /* printable; it may be empty */
    struct history history;
};
