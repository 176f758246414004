/* A rank's tie to the lobby of an elastic job: first as an applicant, and then as a member, which
 * keeps calling the job's endpoints so that no lobby there takes the job for unfounded.
 *
 * It has a thread, since resolving names and asking etcd block. That releases the session's lock
 * meanwhile, and raises the membership's signal when a field below changes. */
#pragma once

#include "config/endpoint.h"
#include "membership/membership.h"
#include "membership/registry.h"
#include "membership/rendezvous_server.h"

/* To one place where a lobby may be. */
struct line {
    struct lobby *lobby;
    struct endpoint endpoint;
    struct connection *connection;
    bool answers;   /* on this connection */
    bool broke;     /* the last call did, or was refused */
    unsigned calls; /* since it last answered */
    int64_t next_call;
    Verbena__Queue *queue; /* the last news on this connection */
};

struct lobby {
    /* What the rest of the membership reads. */
    const Verbena__Queue *queue;      /* for a member: who waits; or NULL */
    Verbena__Generation *founded;     /* with this rank in it */
    vb_status status;                 /* an error ends the application */
    enum vitals_fate fate;            /* an applicant's, if the job has ended */
    char problem[ERROR_TEXT_MAX];     /* the error, or else why the last call failed */
    Verbena__Predecessor predecessor; /* as the lobby was told */
    bool enrolled;                    /* in etcd, as a member */
    int64_t lease_end;                /* as a member, at the earliest; or NEVER */
    int64_t revision;                 /* of etcd's generation, when no member was seen there */

    /* The lobby's own. */
    struct membership *membership;
    struct rendezvous_addresses addresses;
    int64_t deadline;                     /* for founding */
    bool member, sees_members, saw_group; /* as in its Presence */
    bool stopping;
    pthread_t thread;
    struct loop loop;
    int64_t last_beat;
    int64_t next_look;       /* at etcd; or NEVER */
    struct lobby_host *host; /* if this process is it */
    struct registry registry;
    size_t line_count;
    struct line lines[ENDPOINTS_MAX];
};

/* Starts to apply. */
vb_status lobby_open(struct membership *membership, const struct rendezvous_addresses *addresses,
                     int64_t deadline, struct lobby **lobby);
/* Sets the pointer to NULL; does nothing if it is. */
void lobby_close(struct lobby **lobby);

/* Why an applicant still waits: what a lobby says, or else why none answers. */
const char *lobby_hindrance(const struct lobby *lobby);

/* From now on this rank is a member. */
void lobby_claim(struct lobby *lobby);
/* Fails the wait of an applicant that cannot be reached. */
void lobby_dismiss(struct lobby *lobby, uint64_t applicant);
/* Tells the applicants that the job is over. Unless the status is VB_OK, the last error is the
 * reason. */
void lobby_finish(struct lobby *lobby, vb_status status);

/* Between lobby.c and lobby_etcd.c. */
void lobby_tend_etcd(struct lobby *lobby);
void lobby_try_hosting(struct lobby *lobby, const struct address *address);
void lobby_say_present(struct lobby *lobby);
void lobby_hang_up(struct line *line);
/* With the last error. VB_OK means that the wait goes on. */
void lobby_note_problem(struct lobby *lobby, vb_status status);
