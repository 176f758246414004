/* When a lobby's applicants may found the job, which must never happen beside a running group. */
#pragma once

#include "config/settings.h"
#include "proto/rendezvous.pb-c.h"

struct founding {
    const struct settings *settings;
    bool knew_group;                       /* this lobby has had a member */
    int64_t unclaimed_since, enough_since; /* NEVER while that is not so */
    int64_t next_try;                      /* when only time is missing */
};

void founding_init(struct founding *founding, const struct settings *settings);
/* Into the order of their ranks: by RANK, and then host by host. */
void founding_sort(Verbena__Presence **joiners, size_t count);
/* VB_PENDING, with the last error saying what is missing, or the first generation. */
vb_status founding_try(struct founding *founding, Verbena__Presence **joiners, size_t count,
                       bool claimed, Verbena__Generation **generation);
