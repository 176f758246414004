/* What a node of step statistics says. Much of it is in the label, "name = type(attributes)". */
#pragma once

#include "stats/format.h"

#define EVENT_TYPE_CAPACITY 32
#define EVENT_NAME_CAPACITY 72

/* In the order of a node's `memory`. */
enum event_pool { EVENT_HOST_POOL, EVENT_DEVICE_POOL, EVENT_POOLS };

/* Its type and names are printable. */
struct event {
    enum stats_thread thread;
    char type[EVENT_TYPE_CAPACITY];
    char name[EVENT_NAME_CAPACITY];       /* the user's, or empty */
    char group_name[EVENT_NAME_CAPACITY]; /* likewise */
    const char *attributes;               /* "name=value, name=value)", in the node */
    int64_t called, start, arrival, end;
    bool in_step, failed, on_device;
    uint64_t step, group, sequence, bytes, ranks, batch;
    size_t pools; /* how many of these it has */
    uint64_t pool_in_use[EVENT_POOLS], pool_peak[EVENT_POOLS];
};

/* False for a node of a kind that this version does not know. */
bool event_read(const Tensorflow__NodeExecStats *node, struct event *event);

struct attribute {
    char name[96], value[256];
};

/* Takes the next from the list, if it has one. */
bool attribute_next(const char **list, struct attribute *attribute);
/* Whether it has that name; if so, it gives the value. */
bool attribute_number(const struct attribute *attribute, const char *name, int base,
                      uint64_t *number);

/* A file's time, kept between 1970 and 2116, which leaves room to add two. */
static inline int64_t time_bounded(int64_t time)
{
    return MAX(0, MIN(time, INT64_MAX / 2));
}
