/* What the writer and the readers of step statistics agree on. The files are a released format,
 * which docs/statistics.md describes. */
#pragma once

#include "base/util.h"
#include "proto/tensorflow/step_stats.pb-c.h"

#define STATS_FORMAT 1
#define STATS_FILE_ENDING ".step_stats.pb"
#define DUMP_FILE_ENDING ".memory_dump.pb"
#define STATS_DEVICE_PREFIX "/member:"
/* The two pools have these names in memory dumps too. */
#define STATS_POOL_ALLOCATOR "verbena_pool"
#define STATS_DEVICE_POOL_ALLOCATOR "verbena_device_pool"
#define STATS_OTHER_ALLOCATOR "host"
#define STATS_OTHER_DEVICE_ALLOCATOR "device"

/* A file is a row of pieces. Each is a StepStats of one device, so it starts with this byte: field
 * 1, and a length to follow. */
#define STATS_PIECE_TAG 0x0a
#define STATS_PIECE_MAX (64 * MIB)

/* In a group's name these are written as in a URL, since they are the syntax of a label. */
#define STATS_ESCAPED_CHARACTERS "%,=()"
/* A header's attribute for a rail: rail.NAME=STATE/BYTES/FAILURES */
#define STATS_RAIL_PREFIX "rail."

/* A node's thread_id. No node is on the first, whose name describes the piece. */
enum stats_thread {
    THREAD_HEADER,
    THREAD_OPERATIONS,
    THREAD_TRANSFERS,
    THREAD_COUNTERS,
    THREAD_ALLOCATIONS,
    THREAD_COUNT
};

extern const char *const stats_thread_names[THREAD_COUNT];
