/* What the data path tells the step statistics. All of it needs the engine's lock. */
#pragma once

#include "engine/group.h"
#include "engine/operation.h"
#include "engine/timing.h"
#include "stats/recorder.h"

struct routes;

struct recording {
    /* Set by the owner. */
    struct recorder *recorder;
    const _Atomic int64_t *clock_offset; /* to rank 0's clock */
    enum transport_kind (*transport_to)(const struct routes *routes, int rank);
    const struct routes *routes;

    struct rank_place place;
    bool moved; /* the recorder has not been told of this place yet */
};

/* For each generation. The recorder hears of it with the first record. */
void recording_set_place(struct recording *recording, struct rank_place place);
/* Before a call of the recorder that makes a record. */
void recording_catch_up(struct recording *recording);

/* The call is the operation's, with its algorithm settled. */
void recording_add_operation(struct recording *recording, const struct group *group,
                             const struct operation *operation, const struct call *call,
                             const struct timing *timing, vb_status status);
/* A message with that rank of the group, which is done now. */
void recording_add_transfer(struct recording *recording, const struct group *group,
                            const struct timing *timing, int peer, size_t bytes, bool sends,
                            uint64_t posted);
