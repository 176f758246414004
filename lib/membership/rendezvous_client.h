/* A rank's connections to the rendezvous servers of its job. It first waits there as a joiner. As a
 * member of an elastic job it keeps calling the endpoints, so that any server there knows that the
 * job is running, and does not start it a second time. */
#pragma once

#include "base/error.h"
#include "membership/failure_detector.h"
#include "membership/rendezvous_server.h"
#include "membership/worker.h"

/* What the client needs of its owner. */
struct rendezvous_context {
    const struct settings *settings;
    struct loop *loop;
    struct worker *worker;
    const struct rendezvous_addresses *addresses;
    Verbena__MemberInfo *info;
    struct failure_detector *detector;
    Verbena__Generation *const *latest; /* this rank is a member once there is one */
    const char *etcd_problem;           /* or empty */
    /* Something that the owner reads has changed. A generation, if one is given, may be news. */
    void (*changed)(void *owner, const Verbena__Generation *heard);
    void *owner;
};

/* One place where a server may be, and the connection to it. */
struct server_contact {
    struct rendezvous_client *client;
    struct worker_request lookup; /* with the endpoint, and the calls since it last answered */
    bool is_looking_up;
    struct connection *connection;
    bool answers;      /* on this connection */
    bool has_answered; /* on any */
    bool broke;        /* the last call did, or was refused; or a member's was not answered */
    int64_t silences;  /* calls that were accepted, and then not answered */
    int64_t next_call;
    struct server_contact *twin; /* the server has taken that one's call in place of this one's */
    Verbena__Queue *queue;       /* the last news on this connection */
};

struct rendezvous_client {
    /* What the owner reads. */
    Verbena__Generation *first_generation; /* with this rank in it */
    struct address met_at;                 /* where that came from */
    vb_status status;                      /* an error ends a joiner's wait */
    char problem[ERROR_TEXT_MAX];          /* the error, or else why the last call failed */
    Verbena__Predecessor predecessor;      /* as the server was told */

    struct rendezvous_context context;
    bool sees_members, saw_group; /* as in its Presence */
    int64_t deadline;             /* for a joiner */
    bool has_given_up;
    bool is_spare; /* the job has filled its predecessor's place, or was started anew since */
    struct timer timer;
    struct rendezvous_server *server; /* if this process hosts it */
    size_t contact_count;
    struct server_contact contacts[ENDPOINTS_MAX];
};

/* Starts to call the server, as a joiner, for up to VERBENA_JOIN_TIMEOUT_MS. */
vb_status rendezvous_client_open(const struct rendezvous_context *context,
                                 struct rendezvous_client **client);
/* After the worker has closed. Sets the pointer to NULL; does nothing if it is. */
void rendezvous_client_close(struct rendezvous_client **client);
void rendezvous_client_beat(struct rendezvous_client *client);

/* For a member: who waits. NULL if nobody does, or if the client is NULL. */
const Verbena__Queue *rendezvous_client_queue(const struct rendezvous_client *client);
/* Once this rank has become a member. Each time, a server that knows of a generation without it
 * says so. */
void rendezvous_client_claim(struct rendezvous_client *client);
/* Fails the wait of a joiner that cannot be reached. */
void rendezvous_client_dismiss(struct rendezvous_client *client, uint64_t joiner);
/* Tells the joiners that the job is over. Unless the status is VB_OK, the last error is the
 * reason. */
void rendezvous_client_finish(struct rendezvous_client *client, vb_status status);

/* With etcd there is one contact: the place that etcd names, as "PORT HOST", or an empty text. */
void rendezvous_client_point(struct rendezvous_client *client, const char *place,
                             bool sees_members);
/* If there is no such place, or its server is dead, this hosts a server and gives its place. */
struct short_text rendezvous_client_offer(struct rendezvous_client *client);
