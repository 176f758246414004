/* The hub runs on rank 0, and every rank has a control connection to it. It tells when all have
 * joined and left, watches for ranks that die or fall silent, runs inquiries, and passes the first
 * failure on to all, so that every rank gives the same cause. */
#pragma once

#include "base/connection.h"
#include "base/error.h"
#include "bootstrap/roster.h"

#define SUSPECTS_MAX 256

struct seat {
    struct hub *hub;
    struct connection *connection;
    bool joined, left;
};

struct hub {
    const struct roster *roster;
    const struct settings *settings;
    struct seat *seats; /* by rank */
    int joined, left;
    int64_t deadline; /* for all to join, and later for all to leave */
    int64_t patience_ms;
    int64_t last_beat;
    bool was_away; /* before that beat, for longer than the ranks wait */

    struct list inquiries;
    uint64_t last_question;

    bool ended; /* all have left, or `failure` is set */
    Verbena__Failure failure;
    char failure_text[ERROR_TEXT_MAX];
    int suspects[SUSPECTS_MAX];
};

vb_status hub_serve(struct hub *hub, const struct roster *roster, const struct settings *settings);
/* Takes the connection of a rank that has come to the door. */
void hub_seat(struct hub *hub, struct connection *connection, const Verbena__Join *join);
/* Safe on a zeroed hub. */
void hub_close(struct hub *hub);

/* Sends heartbeats, and gives up on ranks last heard before that time. */
void hub_beat(struct hub *hub, int64_t heard_since);
/* Acts on deadlines that have passed, and gives the next. */
int64_t hub_tick(struct hub *hub, int64_t now);

/* For inquiry.c. */
void hub_tell(struct hub *hub, int rank, Verbena__FromHub__BodyCase kind, const void *body);
void hub_fail(struct hub *hub, vb_status status, int evicted); /* with the last error */
