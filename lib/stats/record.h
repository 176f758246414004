/* What the data path records. A record has a fixed size, holds its times as ticks, and points only
 * to constants, so it stays valid after its group and generation have ended. */
#pragma once

#include "base/util.h"
#include "stats/rails.h"

#define RECORD_NAME_MAX 64

/* The step in which an operation was called. */
struct step_mark {
    uint64_t number;
    bool marked; /* false while the program has marked no step */
};

/* Bytes in use, now and at most. */
struct pool_level {
    uint64_t in_use, peak;
};

struct pool_levels {
    struct pool_level host, device;
};

struct operation_record {
    uint64_t called, started, arrived;
    const char *type;
    uint64_t group, sequence; /* a collective's sequence counts from 1, once it has started */
    int64_t tag;
    uint64_t bytes; /* the size from which bandwidth follows */

    /* The output, or the input where this rank has none. */
    uint64_t address, elements;
    uint64_t allocation, allocated_bytes; /* the id and size of its chunk, or 0 outside the pool */
    uint64_t scratch_bytes;
    struct pool_levels pools;

    int32_t ranks, peer;
    uint32_t batch; /* how many operations fusion ran with it as one, or 0 */
    uint8_t dtype, op, algo, status;
    bool reduces, has_root, is_message, has_output;
    bool on_device; /* that buffer */
    char name[RECORD_NAME_MAX];
    char group_name[RECORD_NAME_MAX]; /* printable */
};

struct transfer_record {
    uint64_t posted, bytes;
    int32_t peer; /* in the job */
    uint8_t transport;
    bool sends;
};

struct allocation_record {
    int64_t bytes; /* negative for a free */
    struct pool_levels pools;
    bool on_device;
};

/* The member's generation and rank, which apply to the records that follow. */
struct rank_place {
    uint64_t run, generation;
    int32_t rank, ranks;
    int64_t clock_offset;
};

struct rail_record {
    int index;
    struct rail_metrics totals;
};

enum record_kind {
    RECORD_OPERATION,
    RECORD_TRANSFER,
    RECORD_ALLOCATION,
    RECORD_PLACE,
    RECORD_RAIL,
    RECORD_DEPARTURE, /* of another member */
    RECORD_RESTART,   /* the program has marked its first step: drop the earlier records */
    RECORD_BEGIN,     /* these two have counters */
    RECORD_END,       /* of a step, or of a run that marks none */
};

struct record {
    enum record_kind kind;
    uint64_t ticks; /* when it ended */
    struct step_mark step;
    union {
        struct operation_record operation;
        struct transfer_record transfer;
        struct allocation_record allocation;
        struct rank_place place;
        struct rail_record rail;
        uint64_t departed;
        vb_counters counters;
    };
};
