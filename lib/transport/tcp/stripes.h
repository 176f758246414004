/* Extra sockets that carry a link's large payloads in one direction.
 *
 * A DATA packet's header still takes the link's own socket, and gives the number of stripes. The
 * payload is cut into that many equal parts, and socket i carries part i with no header. Both ends
 * see the headers in one order, so both know what comes next on every socket.
 *
 *     own socket    A/2   B/3   C/2
 *     socket 0      A0    B0    C0
 *     socket 1      A1    B1    C1
 *     socket 2            B2
 */
#pragma once

#include "transport/transport.h"

struct stripe {
    struct stripes *all;
    struct watch watch;
    bool watched;
    struct list *current; /* the request that it has come to; past the last, the list's head */
    size_t bytes_done;    /* of its part of that */
};

struct stripes {
    struct link *link;
    bool sends;
    bool stopped;
    bool *moved; /* the transport's, which is set when a byte moves */
    struct list requests;
    unsigned count;
    struct stripe sockets[TCP_STRIPES_MAX];
};

void stripes_init(struct stripes *stripes, struct link *link, bool sends, bool *moved);
/* Takes the socket, and closes it if there are enough. */
void stripes_add_socket(struct stripes *stripes, int socket);
/* For a request whose header has been sent or has arrived. There are at least `parts` sockets. */
void stripes_start(struct stripes *stripes, struct request *request, unsigned parts);
/* Moves what the sockets take or have, and finishes requests in order. */
void stripes_advance(struct stripes *stripes);
/* Touches no request from here on. */
void stripes_stop(struct stripes *stripes);
void stripes_close(struct stripes *stripes);

static inline bool stripes_are_busy(const struct stripes *stripes)
{
    return !list_empty(&stripes->requests);
}
