/* The part of a session that lasts for one generation: links, communicators, messages, scratch and
 * the control connection. These run on the application's thread, with no lock held. */
#pragma once

#include "session/session.h"

/* Joins the generation that membership has just learnt of, and returns when all its ranks have. If
 * one is lost meanwhile, it re-forms, and goes on to the next. */
vb_status generation_enter(struct session *session);
/* After a failure, or when all ranks have left: ends all Work, takes part in choosing the next
 * generation, and joins that. */
vb_status generation_change(struct session *session, bool after_failure, bool leaving);
