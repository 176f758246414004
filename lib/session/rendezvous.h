/* How vb_init meets the other ranks: it waits while the membership gets a first generation. */
#pragma once

#include "bootstrap/store.h"
#include "session/control_plane.h"

struct rendezvous {
    struct control_plane *plane;
    struct rendezvous_addresses addresses;
    struct store store; /* the application's or torchrun's, or zeroed */
    int64_t deadline;   /* for that */
};

/* None of these needs a lock. The first finds the addresses. */
vb_status rendezvous_open(struct rendezvous *rendezvous, struct control_plane *plane);
/* Completes this rank's member info. It may be called again after a failure. */
vb_status rendezvous_introduce(struct rendezvous *rendezvous, Verbena__MemberInfo draft);
/* Returns once the membership has a generation. */
vb_status rendezvous_attend(struct rendezvous *rendezvous);
/* Once that runs or something has failed, which may be rendezvous_open. It keeps the last error. */
void rendezvous_close(struct rendezvous *rendezvous, vb_status outcome);
