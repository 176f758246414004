/* One thread serves all clients without blocking, so a slow one holds up no other. */
#include "tools/metrics/server.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/heap.h"
#include "base/list.h"
#include "base/loop.h"
#include "tools/command.h"
#include "tools/metrics/exposition.h"

#define CLIENTS_MAX 64
#define CLIENT_PATIENCE (30 * SECOND)
#define REQUEST_MAX (8 * KIB)
#define ACCEPT_PAUSE_US 100000

struct server {
    struct loop loop;
    struct watch listener;
    struct list clients; /* oldest first */
    int client_count;
    scrape_fn *scrape;
    void *context;
};

struct client {
    struct server *server;
    struct list node;
    struct watch watch;
    int64_t deadline;
    char request[REQUEST_MAX + 1];
    size_t received;
    char *response; /* NULL until the request is whole */
    size_t length, sent;
};

static void drop(struct client *client)
{
    client->server->client_count--;
    loop_remove(&client->server->loop, &client->watch);
    list_remove(&client->node);
    fd_close(&client->watch.fd);
    free(client->response);
    free(client);
}

/* ---- Answering ---- */

/* Writes the body, and gives the status. */
static const char *route(const struct server *server, const char *request, FILE *body)
{
    char method[8], path[64];
    if (sscanf(request, "%7s %63[^? \r\n]", method, path) != 2 || !strstr(request, " HTTP/1.")) {
        fputs("This is an HTTP server.\n", body);
        return "400 Bad Request";
    }
    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0) {
        fputs("Use GET.\n", body);
        return "405 Method Not Allowed";
    }
    if (strcmp(path, "/metrics") != 0) {
        fputs("The metrics are at /metrics.\n", body);
        return "404 Not Found";
    }
    if (server->scrape(server->context, body) == VB_OK)
        return "200 OK";
    fprintf(body, "%s\n", vb_last_error());
    return "500 Internal Server Error";
}

/* False if memory has run out. */
static bool prepare_response(struct client *client, bool request_is_whole)
{
    char *body = NULL;
    size_t length = 0;
    FILE *stream = open_memstream(&body, &length);
    if (!stream)
        return false;
    const char *status = request_is_whole ? route(client->server, client->request, stream)
                                          : "431 Request Header Fields Too Large";
    bool failed = ferror(stream);
    int total = fclose(stream) != 0 || failed
                    ? -1
                    : asprintf(&client->response,
                               "HTTP/1.1 %s\r\nContent-Type: " EXPOSITION_CONTENT_TYPE "\r\n"
                               "Content-Length: %zu\r\nAllow: GET, HEAD\r\n"
                               "Connection: close\r\n\r\n%s",
                               status, length, strncmp(client->request, "HEAD ", 5) ? body : "");
    free(body);
    if (total < 0)
        client->response = NULL;
    client->length = MAX(total, 0);
    return total >= 0;
}

/* ---- Clients. These give false when the client is done with. ---- */

static bool may_go_on(ssize_t outcome)
{
    return outcome > 0 || (outcome < 0 && (errno == EAGAIN || errno == EINTR));
}

static bool read_request(struct client *client)
{
    ssize_t got =
        read(client->watch.fd, client->request + client->received, REQUEST_MAX - client->received);
    if (got <= 0)
        return may_go_on(got);
    client->received += got;
    bool is_whole = memmem(client->request, client->received, "\n\r\n", 3) ||
                    memmem(client->request, client->received, "\n\n", 2);
    if (!is_whole && client->received < REQUEST_MAX)
        return true;
    loop_modify(&client->server->loop, &client->watch, EPOLLOUT);
    return prepare_response(client, is_whole);
}

static bool write_response(struct client *client)
{
    ssize_t sent = send(client->watch.fd, client->response + client->sent,
                        client->length - client->sent, MSG_NOSIGNAL);
    client->sent += MAX(sent, 0);
    if (client->sent == client->length) {
        shutdown(client->watch.fd, SHUT_WR);
        loop_modify(&client->server->loop, &client->watch, EPOLLIN);
    }
    return may_go_on(sent);
}

/* Closing with bytes unread would reset the connection, and the answer could be lost. */
static bool await_hangup(struct client *client)
{
    return may_go_on(read(client->watch.fd, client->request, REQUEST_MAX));
}

static void on_client_ready(struct watch *watch, uint32_t events)
{
    struct client *client = container_of(watch, struct client, watch);
    bool goes_on = !client->response               ? read_request(client)
                   : client->sent < client->length ? write_response(client)
                                                   : await_hangup(client);
    if (!goes_on)
        drop(client);
}

/* The oldest also goes if there are too many. It gives the next deadline. */
static int64_t drop_overdue(struct server *server)
{
    list_for_each (client, &server->clients, struct client, node) {
        if (client->deadline > clock_now() && server->client_count <= CLIENTS_MAX)
            return client->deadline;
        drop(client);
    }
    return NEVER;
}

static void on_caller(struct watch *watch, uint32_t events)
{
    struct server *server = container_of(watch, struct server, listener);
    int fd = socket_accept(watch->fd);
    if (fd < 0 && errno != EAGAIN)
        usleep(ACCEPT_PAUSE_US); /* out of descriptors, say: the listener stays ready */
    struct client *client = fd < 0 ? NULL : heap_calloc(1, sizeof *client);
    if (client)
        client->watch = (struct watch){fd, on_client_ready};
    if (!client || loop_add(&server->loop, &client->watch, EPOLLIN) != VB_OK) {
        fd_close(&fd);
        free(client);
        return;
    }
    client->server = server;
    client->deadline = clock_now() + CLIENT_PATIENCE;
    list_append(&server->clients, &client->node);
    server->client_count++;
}

vb_status server_run(const struct address *address, scrape_fn *scrape, void *context)
{
    struct server server = {.listener = {-1, on_caller}, .scrape = scrape, .context = context};
    list_init(&server.clients);
    TRY(loop_open(&server.loop));
    TRY(socket_listen(address, &server.listener.fd));
    TRY(loop_add(&server.loop, &server.listener, EPOLLIN));
    struct address own = socket_own_address(server.listener.fd);
    command_complain("serving http://%s/metrics", address_text(&own).text);
    for (;;)
        loop_run(&server.loop, drop_overdue(&server), NULL);
}
