/* The Paxos acceptor: a member's part in the vote on the next generation, whoever proposes it.
 * proposer.c explains the whole procedure. The acceptor runs on the control thread, so a rank votes
 * even while its application is stuck. */
#pragma once

#include "base/connection.h"
#include "base/error.h"
#include "proto/membership.pb-c.h"

#define ACCEPTOR_BUSY VERBENA__RESPONSE__STATUS__BUSY
#define ACCEPTOR_READY VERBENA__RESPONSE__STATUS__READY
#define ACCEPTOR_LEAVING VERBENA__RESPONSE__STATUS__LEAVING

struct membership;

struct acceptor {
    /* The latest generation that it knows of; NULL while it waits for its first. Once that is
     * adopted, the roster owns it. */
    Verbena__Generation *latest;
    bool adopted;
    Verbena__Generation *accepted; /* the proposal for the next that it has accepted */

    Verbena__Response__Status status;
    bool saw_failure;       /* it re-forms after one, and not for vb_admit */
    vb_status abort_status; /* with the reason, if a proposer has given up */
    char reason[ERROR_TEXT_MAX];
    struct list proposers;
};

void acceptor_init(struct acceptor *acceptor);
void acceptor_close(struct acceptor *acceptor);

/* Takes the connection of a proposer that has called the control listener. */
void acceptor_add_proposer(struct membership *membership, struct connection *connection);
/* Copies a generation that has been decided, if it is news and concerns this rank. */
void acceptor_learn(struct membership *membership, const Verbena__Generation *generation);
/* These tell every proposer the acceptor's present status and votes. */
void acceptor_set_status(struct membership *membership, Verbena__Response__Status status);
void acceptor_respond_to_all(struct membership *membership);
/* Sends heartbeats, and drops proposers that have fallen silent. */
void acceptor_beat(struct membership *membership);
/* Whether the proposer with the best ballot is still there. */
bool acceptor_has_leader(struct membership *membership);
