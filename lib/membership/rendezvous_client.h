/* A rank's tie to the lobby of an elastic job: first as an applicant, and then as a member, which
 * keeps calling the job's endpoints so that no lobby there takes the job for unfounded.
 *
 * It has a thread, since resolving names and asking etcd block. That releases the session's lock
 * meanwhile, and raises the membership's signal when a field below changes. */
#pragma once

#include "base/error.h"
#include "config/endpoint.h"
#include "membership/failure_detector.h"
#include "membership/registry.h"
#include "membership/rendezvous_server.h"

/* What the client needs of its owner. */
struct rendezvous_context {
    const struct settings *settings;
    struct lock *lock;
    struct signal *changed;
    Verbena__MemberInfo *info;
    struct failure_detector *detector;
    /* As a member, with etcd: its lease now lasts at least until then. */
    void (*lease_renewed)(void *owner, int64_t end);
    void *owner;
};

/* To one place where a lobby may be. */
struct line {
    struct rendezvous_client *lobby;
    struct endpoint endpoint;
    struct connection *connection;
    bool answers;   /* on this connection */
    bool broke;     /* the last call did, or was refused */
    unsigned calls; /* since it last answered */
    int64_t next_call;
    Verbena__Queue *queue; /* the last news on this connection */
};

struct rendezvous_client {
    /* What the rest of the membership reads. */
    const Verbena__Queue *queue;      /* for a member: who waits; or NULL */
    Verbena__Generation *founded;     /* with this rank in it */
    vb_status status;                 /* an error ends the application */
    enum member_fate fate;            /* an applicant's, if the job has ended */
    char problem[ERROR_TEXT_MAX];     /* the error, or else why the last call failed */
    Verbena__Predecessor predecessor; /* as the lobby was told */
    bool enrolled;                    /* in etcd, as a member */
    int64_t revision;                 /* of etcd's generation, when no member was seen there */

    /* The lobby's own. */
    struct rendezvous_context context;
    struct rendezvous_addresses addresses;
    int64_t deadline;                     /* for founding */
    bool member, sees_members, saw_group; /* as in its Presence */
    bool stopping;
    pthread_t thread;
    struct loop loop;
    struct timer beat_timer, lines_timer, etcd_timer;
    struct rendezvous_server *host; /* if this process is it */
    struct registry registry;
    size_t line_count;
    struct line lines[ENDPOINTS_MAX];
};

/* Starts to apply. */
vb_status rendezvous_client_open(const struct rendezvous_context *context,
                                 const struct rendezvous_addresses *addresses, int64_t deadline,
                                 struct rendezvous_client **lobby);
/* Sets the pointer to NULL; does nothing if it is. */
void rendezvous_client_close(struct rendezvous_client **lobby);

/* Why an applicant still waits: what a lobby says, or else why none answers. */
const char *rendezvous_client_hindrance(const struct rendezvous_client *lobby);

/* From now on this rank is a member. */
void rendezvous_client_claim(struct rendezvous_client *lobby);
/* Fails the wait of an applicant that cannot be reached. */
void rendezvous_client_dismiss(struct rendezvous_client *lobby, uint64_t joiner);
/* Tells the applicants that the job is over. Unless the status is VB_OK, the last error is the
 * reason. */
void rendezvous_client_finish(struct rendezvous_client *lobby, vb_status status);

/* Between lobby.c and lobby_etcd.c. */
void rendezvous_client_on_etcd_timer(struct timer *timer, int64_t now);
/* Has the thread look at its lines again, after one has changed. */
void rendezvous_client_review_lines(struct rendezvous_client *lobby);
void rendezvous_client_try_hosting(struct rendezvous_client *lobby, const struct address *address);
void rendezvous_client_say_present(struct rendezvous_client *lobby);
void rendezvous_client_hang_up(struct line *line);
/* With the last error. VB_OK means that the wait goes on. */
void rendezvous_client_note_problem(struct rendezvous_client *lobby, vb_status status);
