/* The payloads of accepted messages, in one direction between two ranks, piece by piece. */
#pragma once

#include "engine/work.h"

#define FREIGHT_PIECES 4

struct freight_piece {
    struct request request;
    char *at;
    bool last;
    uint64_t posted; /* in ticks, if its Work is recorded */
};

struct freight {
    struct list queue; /* Work, of `bytes` each; it leaves when its last piece has finished */
    vb_work *starting; /* the first that has pieces left to start, or NULL */
    unsigned started, finished;
    struct freight_piece pieces[FREIGHT_PIECES];
};

void freight_init(struct freight *freight);
void freight_add(struct freight *freight, vb_work *work);
/* Whether anything happened. */
bool freight_advance(struct freight *freight, vb_comm *comm, int peer);
/* The same for messages to this rank itself. */
bool freight_loop_back(struct freight *sends, struct freight *receives);
