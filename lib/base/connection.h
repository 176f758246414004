/* Protobuf messages over a socket, driven by a loop. A frame is the bytes "VBN", a version byte, a
 * 32-bit big-endian length and the message. An empty frame is only a heartbeat. The messages of
 * proof.h come first, in frames that start with "VBP". With a token, each later frame ends in a
 * tag, which its length leaves out. */
#pragma once

#include <errno.h>
#include <protobuf-c/protobuf-c.h>

#include "base/list.h"
#include "base/loop.h"
#include "base/proof.h"
#include "base/socket.h"

#define CONNECTION_MESSAGE_MAX (64 * MIB)

struct connection;
struct dialer;

/* Either callback may close or detach the connection. */
struct connection_handler {
    const ProtobufCMessageDescriptor *descriptor;
    size_t limit; /* a longer message breaks the connection */
    void (*received)(struct connection *connection, const void *message);
    /* The last error says why. The callback must close the connection. */
    void (*broken)(struct connection *connection);
    int burst; /* how many frames it takes before other connections have a turn; 0 counts as 1 */
};

struct connection {
    /* The owner may change these at any time. */
    const struct connection_handler *handler;
    void *owner;
    struct list node; /* for the owner's list, which closing leaves */
    /* Right after a call to an address with alternates, for socket_set_path_timeout. With 0, the
     * connection waits for its path to return. */
    int64_t path_timeout_ms;

    int64_t heard; /* when it opened, or its last frame came, on the loop's clock */
    bool denied;   /* for `broken`: the ends' tokens differ, so calling again is of no use */
    int error;     /* for `broken`: the socket's errno, or 0 if the peer closed it or misspoke */
    struct watch watch;
    struct loop *loop;
    uint8_t header[8];
    uint8_t *body;
    size_t received; /* of header and body */
    uint8_t *outbox;
    size_t outbox_capacity, outbox_used, outbox_tagged, outbox_sent;
    bool awaits_room;
    int send_error;
    int64_t opened;
    struct proof proof;
    struct address callee; /* of connection_call */
    struct dialer *dialer; /* NULL unless that has alternates */
    unsigned alternate;    /* the one that has answered, counted as in struct alternates */
    bool is_connecting, is_answered;
};

/* Takes the socket, which may still be connecting, even on failure. */
vb_status connection_open(struct loop *loop, int fd, const struct connection_handler *handler,
                          void *owner, struct connection **connection);
/* Connects to a listener. With a token, which must outlive the connection, both ends prove that
 * they hold it before any message passes; messages may be sent at once, and wait for that. */
vb_status connection_call(struct loop *loop, const struct address *address, const char *token,
                          enum service service, const struct connection_handler *handler,
                          void *owner, struct connection **connection);
/* Closes a listener's end that has delivered no message. The caller calls again by itself. */
void connection_turn_away(struct connection *connection);
/* Sends what the socket takes now, and the rest from the loop. A failure shows as `broken`. NULL
 * sends an empty frame. */
void connection_send(struct connection *connection, const ProtobufCMessage *message);
/* Whether all that was sent has reached the kernel. */
bool connection_flushed(const struct connection *connection);
/* Whether the callee's kernel has answered the call, even if the process there is stopped. */
bool connection_is_established(const struct connection *connection);
/* Leaves all that comes unread, also the connection's end, until it is resumed. Nothing may be sent
 * meanwhile. After a failure to resume, it must be closed. */
void connection_suspend(struct connection *connection);
vb_status connection_resume(struct connection *connection);
/* What has come already is still delivered, and then the connection breaks. */
void connection_stop_reading(struct connection *connection);
/* Sets the pointer to NULL; does nothing if it is. */
void connection_close(struct connection **connection);
/* Closes all but the socket, from which no byte past the last message has been read. */
int connection_detach(struct connection **connection);

/* For `broken`. That may be the network's doing, and says nothing of the peer. */
static inline bool connection_was_reset(const struct connection *connection)
{
    int error = connection->error;
    return error == ECONNRESET || error == EPIPE || error == ECONNABORTED;
}

/* For `broken`: the peer's host has neither refused, reset nor closed the call, so the peer may
 * well be alive. Errors of the path vary: what is EHOSTUNREACH over IPv4 may be EACCES over IPv6.
 */
static inline bool connection_found_no_path(const struct connection *connection)
{
    int error = connection->error;
    return error && error != ECONNREFUSED && !connection_was_reset(connection);
}

/* For `broken`. A rail's address need be unique only on its own fabric, so the call may have
 * reached another host. This gives the next call's alternates.first, or 0 if it went to no such
 * address. */
static inline unsigned connection_next_alternate(const struct connection *connection)
{
    unsigned usual = connection->callee.alternates.usual[0] != '\0';
    return connection->alternate > usual ? connection->alternate + 1 : 0;
}

/* Whether nothing has come for that long, on the loop's clock. */
static inline bool connection_is_silent(const struct connection *connection, int64_t timeout_ms)
{
    return loop_now(connection->loop) > clock_add_ms(connection->heard, timeout_ms);
}
