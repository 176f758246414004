/* The verbs transport: for each link, a reliable-connected queue pair on each rail. */
#pragma once

#include "transport/transport.h"
#include "transport/verbs/ports.h"

/* Opens the port's device, and checks that it can be used. The port is the first rail. */
vb_status verbs_transport_create(struct transport_context *context, const struct verbs_port *port,
                                 struct transport **transport);
/* The same for a further port of that fabric, before the registrar is given out. After a failure,
 * the transport is as it was. */
vb_status verbs_add_rail(struct transport *transport, const struct verbs_port *port);
/* Give this to the pool before the first link, and retire the pool before `destroy`. */
struct pool_registrar verbs_registrar(struct transport *transport);
/* Makes a new or halted transport ready for a generation, on the rails that work now. The pool's
 * registrations stay. If no rank was lost, a rail on which a peer did not answer is to blame.
 * Once the pool has the registrar, a generation that has no peer over verbs must call this too. No
 * event of a device can fail that one. */
vb_status verbs_transport_renew(struct transport *transport, bool has_peers, bool ranks_lost);
/* The folders in sysfs that have the rails' counters, as a pattern for glob with GLOB_BRACE. */
void verbs_counters_folders(struct transport *transport, char *pattern, size_t capacity);
