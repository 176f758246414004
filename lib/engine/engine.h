/* The engine advances all of a session's operations. One thread drives it at a time: a caller that
 * waits, or else the background thread. Other callers sleep until their Work ends, or the driver's
 * does. Everything here is called with the session's lock held. */
#pragma once

#include "base/list.h"
#include "base/loop.h"
#include "transport/transport.h"

struct engine {
    struct transport *transports[TRANSPORT_COUNT + 1]; /* those in use; ends in NULL */
    struct list busy_groups;
    struct list pending;   /* every Work that has not ended */
    struct list callbacks; /* Work that has ended, and whose callback has not run */
    struct list spares;    /* released Work */
    uint64_t serials;      /* the latest Work's; `pending` is in their order */
    int64_t next_alarm;    /* no pending Work needs a look before this */

    bool driven, asleep;
    bool oversubscribed; /* a spinning thread would hold up a rank that it waits for */
    bool halted;
    int callers; /* that wait */
    struct signal changed;
    struct loop loop;

    pthread_t background;
    struct signal background_wanted;
    bool background_started, stopping;
};

/* Over all transports; whether anything happened. */
static inline bool engine_flush(struct engine *engine)
{
    bool moved = false;
    for (struct transport **transport = engine->transports; *transport; transport++)
        moved |= (*transport)->ops->flush(*transport);
    return moved;
}

static inline bool engine_poll(struct engine *engine)
{
    bool moved = false;
    for (struct transport **transport = engine->transports; *transport; transport++)
        moved |= (*transport)->ops->poll(*transport);
    return moved;
}

void engine_init(struct engine *engine);
/* For each generation, with a bit for each of the session's transports that it uses. */
vb_status engine_start(struct engine *engine, unsigned transports);
/* Ends the background thread. */
void engine_stop(struct engine *engine);
/* After a failure: returns when all Work has ended, and no thread drives. */
void engine_drain(struct engine *engine);
/* Fences the links for the rest of the generation. */
void engine_halt(struct engine *engine);
/* Before they are destroyed. */
void engine_forget_transports(struct engine *engine);

/* Returns when *remaining is 0, or at that time. A blocking call passes its Work, whose clock
 * starts only if it turns out to take a while. */
void engine_wait(struct engine *engine, const size_t *remaining, int64_t until, vb_work *untimed);
/* Makes sure that some thread looks at what has changed. */
void engine_nudge(struct engine *engine);
