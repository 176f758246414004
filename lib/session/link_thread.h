/* The thread "vb-links" does what the data plane must do even while the application makes no call.
 * It makes links, takes the device's events, acts on the control plane's, and keeps the rails'
 * metrics fresh. It runs under the engine's lock. */
#pragma once

#include "p2p/p2p.h"
#include "session/communicator.h"
#include "session/control_plane.h"

struct link_thread {
    /* Set by the owner. */
    struct engine *engine;
    struct control_plane *control_plane;
    struct communicators *communicators;
    struct p2p *const *p2p; /* the present generation's, or NULL */
    const struct routes *routes;
    struct loop loop;

    pthread_t thread;
    bool started, stopping;
};

vb_status link_thread_start(struct link_thread *thread);
/* With the engine's lock held, which it releases meanwhile. Safe if it has not started. */
void link_thread_stop(struct link_thread *thread);
