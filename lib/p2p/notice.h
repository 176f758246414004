/* What ranks tell each other through the coordinator. A peer reads its channel only while it has a
 * send or receive pending, but it always gets these. */
#pragma once

#include "p2p/state.h"

enum notice_kind {
    NOTICE_WATCH,  /* say when you have finalized the group */
    NOTICE_CLOSED, /* I have, and nothing of it follows my first `messages` */
    NOTICE_READ,   /* read my first `messages`, so that I can free them */
    NOTICE_PROBE,  /* the start of a struct probe: see deadlock.c */
};

struct notice {
    uint64_t kind, group, messages;
};

static inline void notice_send(struct p2p *p2p, int rank, struct notice notice)
{
    p2p->engine->hooks->relay(p2p->engine->owner, rank, &notice, sizeof notice);
}
