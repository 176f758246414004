/* A rank's connections to the rendezvous servers of an elastic job. It first waits there as a
 * joiner. As a member it keeps calling the job's endpoints, so that any server there knows that the
 * job is running, and does not start it a second time.
 *
 * The client has a thread of its own, since resolving names and asking etcd block. That thread
 * releases the control lock meanwhile, and raises `changed` when a field below changes. */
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

/* One place where a server may be, and the connection to it. */
struct server_contact {
    struct rendezvous_client *client;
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
    const Verbena__Queue *queue;           /* for a member: who waits; or NULL */
    Verbena__Generation *first_generation; /* with this rank in it */
    vb_status status;                      /* an error ends the application */
    enum member_fate fate;                 /* a joiner's, if the job has ended */
    char problem[ERROR_TEXT_MAX];          /* the error, or else why the last call failed */
    Verbena__Predecessor predecessor;      /* as the server was told */
    bool enrolled;                         /* in etcd, as a member */
    int64_t revision;                      /* of etcd's generation, when no member was seen there */

    /* The client's own. */
    struct rendezvous_context context;
    struct rendezvous_addresses addresses;
    int64_t deadline;                     /* for being taken in */
    bool member, sees_members, saw_group; /* as in its Presence */
    bool stopping;
    pthread_t thread;
    struct loop loop;
    struct timer beat_timer, contacts_timer, etcd_timer;
    struct rendezvous_server *server; /* if this process hosts it */
    struct registry registry;
    size_t contact_count;
    struct server_contact contacts[ENDPOINTS_MAX];
};

/* Starts the thread, which calls the server as a joiner. */
vb_status rendezvous_client_open(const struct rendezvous_context *context,
                                 const struct rendezvous_addresses *addresses, int64_t deadline,
                                 struct rendezvous_client **client);
/* Sets the pointer to NULL; does nothing if it is. */
void rendezvous_client_close(struct rendezvous_client **client);

/* Why a joiner still waits: what a server says, or else why none answers. */
const char *rendezvous_client_wait_reason(const struct rendezvous_client *client);

/* From now on this rank is a member. */
void rendezvous_client_claim(struct rendezvous_client *client);
/* Fails the wait of a joiner that cannot be reached. */
void rendezvous_client_dismiss(struct rendezvous_client *client, uint64_t joiner);
/* Tells the joiners that the job is over. Unless the status is VB_OK, the last error is the
 * reason. */
void rendezvous_client_finish(struct rendezvous_client *client, vb_status status);

/* Between rendezvous_client.c and rendezvous_etcd.c. */
void rendezvous_client_on_etcd_timer(struct timer *timer, int64_t now);
/* Has the thread look at its contacts again, after one has changed. */
void rendezvous_client_review_contacts(struct rendezvous_client *client);
void rendezvous_client_try_hosting(struct rendezvous_client *client, const struct address *address);
void rendezvous_client_send_presence(struct rendezvous_client *client);
void rendezvous_client_hang_up(struct server_contact *contact);
/* With the last error. VB_OK means that the wait goes on. */
void rendezvous_client_note_problem(struct rendezvous_client *client, vb_status status);
