/* A member's part in a vote, whoever convenes it; convener.c has the whole procedure. It runs
 * on the service thread, so a rank votes even while its application is stuck. */
#pragma once

#include "base/connection.h"
#include "base/error.h"
#include "proto/door.pb-c.h"

#define STANCE_BUSY VERBENA__RESPONSE__STANCE__BUSY
#define STANCE_READY VERBENA__RESPONSE__STANCE__READY
#define STANCE_LEAVING VERBENA__RESPONSE__STANCE__LEAVING

struct membership;

struct voter {
    /* The latest generation that it knows of; NULL while it waits for its first. Once that is
     * adopted, the roster owns it. */
    Verbena__Generation *latest;
    bool adopted;
    Verbena__Generation *accepted; /* to follow that one */

    Verbena__Response__Stance stance;
    bool saw_failure;    /* it re-forms after one, and not for vb_admit */
    vb_status adjourned; /* with the reason, if a convener has given up */
    char reason[ERROR_TEXT_MAX];
    struct list conveners;
};

void voter_init(struct voter *voter);
void voter_close(struct voter *voter);

/* Takes the connection of a convener that has come to the door. */
void voter_admit(struct membership *membership, struct connection *connection);
/* Copies a generation that has been decided, if it is news and concerns this rank. */
void voter_learn(struct membership *membership, const Verbena__Generation *generation);
/* These tell every convener where the voter now stands. */
void voter_take_stance(struct membership *membership, Verbena__Response__Stance stance);
void voter_respond_to_all(struct membership *membership);
/* Sends heartbeats, and drops conveners that have fallen silent. */
void voter_beat(struct membership *membership);
/* Whether the convener with the best ballot is still there. */
bool voter_is_led(struct membership *membership);
