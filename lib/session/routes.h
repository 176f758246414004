/* Which transports a session opens, and which one leads to each rank. */
#pragma once

#include "session/session.h"

/* Opens the rails, if they are wanted and work. A problem is an error only if the user asked for
 * verbs. */
vb_status routes_open_device(struct session *session, const struct topo *topo);
/* Starts to listen, and puts the transports and the port on the member info. */
vb_status routes_offer(struct session *session, const struct address *listen,
                       Verbena__MemberInfo *info);
/* For each generation: opens what some peer needs, and sets a bit for each such transport. What no
 * later generation can need is closed. */
vb_status routes_settle(struct session *session, unsigned *in_use);
/* At its end, with the links halted. The device stays open, since it holds the registrations. */
void routes_drop(struct session *session);
extern const struct links_handler routes_handler;
/* The transport to that rank of the job, which is TCP once their link has taken a detour. */
enum transport_kind routes_transport(const struct session *session, int rank);
