/* The part of a session that lasts for one generation: links, groups and the control connection.
 * All run with the lock held. */
#pragma once

#include "session/session.h"

/* Makes the voter's latest generation the session's, and returns when all its ranks have. If one
 * is lost meanwhile, it re-forms, and goes on to the next. */
vb_status generation_enter(struct session *session);
/* After a failure, or when all ranks have left: ends all Work, and fences the links. */
void generation_wind_up(struct session *session);

/* Waits while the control connection is in that state, or has no verdict; gives its failure. */
vb_status generation_await(struct session *session, enum control_state passing);
/* For transport_context. */
void generation_on_fault(void *owner, vb_status status, int peer);

extern const struct control_handler generation_control_handler;
