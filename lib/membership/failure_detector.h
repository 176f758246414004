/* The liveness pages that a member maps: its own, and those of the members whose deaths it can
 * prove, which are its neighbours on the host and its predecessor. */
#pragma once

#include "bootstrap/roster.h"
#include "membership/liveness.h"

/* A member watches the next few on its host, so that the cost does not grow with the host. */
#define NEIGHBOURS_MAX 16

struct neighbour {
    struct liveness_page *page;
    int rank;
    bool reported; /* by failure_detector_next_loss */
};

struct failure_detector {
    struct liveness_page *own;
    int fd;                            /* of its own */
    struct liveness_page *predecessor; /* the member that this one replaces, or NULL */
    struct neighbour neighbours[NEIGHBOURS_MAX];
    int count;
};

vb_status failure_detector_open(struct failure_detector *detector, const struct settings *settings,
                                uint64_t member);
/* Safe on a zeroed struct. */
void failure_detector_close(struct failure_detector *detector);

/* Puts the generation in the member's own liveness page. */
void failure_detector_publish(struct failure_detector *detector,
                              const Verbena__Generation *generation, int rank);
/* Takes up the roster's neighbours. Gives a rank whose process was gone before that, or -1. */
int failure_detector_watch(struct failure_detector *detector, const struct roster *roster);
/* A neighbour that has gone, once; or -1. */
int failure_detector_next_loss(struct failure_detector *detector);
/* The pages of all that are gone; gives how many. */
int failure_detector_list_gone(struct failure_detector *detector,
                               struct liveness_page *gone[NEIGHBOURS_MAX + 1]);
