/* The vitals that a member maps: its own, and those whose deaths it can prove. */
#pragma once

#include "bootstrap/roster.h"
#include "membership/liveness.h"

/* A member watches the next few on its host, so that the cost does not grow with the host. */
#define NEIGHBOURS_MAX 16

struct neighbour {
    struct vitals *vitals;
    int rank;
    bool reported; /* by witness_next_loss */
};

struct witness {
    struct vitals *own;
    int fd;                     /* of its own */
    struct vitals *predecessor; /* the member that this one replaces, or NULL */
    struct neighbour neighbours[NEIGHBOURS_MAX];
    int count;
};

vb_status witness_open(struct witness *witness, const struct settings *settings, uint64_t member);
/* Safe on a zeroed struct. */
void witness_close(struct witness *witness);

/* Puts the generation in the member's own vitals. */
void witness_note(struct witness *witness, const Verbena__Generation *generation, int rank);
/* Takes up the roster's neighbours. Gives a rank whose process was gone before that, or -1. */
int witness_watch(struct witness *witness, const struct roster *roster);
/* A neighbour that has gone, once; or -1. */
int witness_next_loss(struct witness *witness);
/* The vitals of all that are gone; gives how many. */
int witness_list_gone(struct witness *witness, struct vitals *gone[NEIGHBOURS_MAX + 1]);
