/* The steps of vb_init, from a zeroed session with an engine to its first generation. */
#pragma once

#include "session/session.h"

/* Hands each part its context. This cannot fail, and after it the session can be destroyed. */
void startup_connect_parts(struct session *session);
/* With no lock held. */
vb_status startup_run(struct session *session, const vb_config *config);
