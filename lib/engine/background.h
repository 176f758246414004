/* The thread "vb-progress", which drives the engine while Work is pending and no caller does. */
#pragma once

#include "engine/engine.h"

struct background {
    pthread_t thread;
    bool started;
};

/* Both need the engine's lock, and do nothing if it is so already. Stopping releases the lock
 * meanwhile. */
vb_status background_start(struct background *background, struct engine *engine);
void background_stop(struct background *background, struct engine *engine);
