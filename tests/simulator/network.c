/* base/connection.h and base/listener.h over a model of TCP.
 *
 * A socket sends its packets in order. While one cannot arrive it tries again ever more slowly, as
 * the kernel does. A kernel answers for a process that is stopped, and resets a connection that it
 * does not know. So a host that vanishes is noticed only by its silence, or once it is back. */
#include <arpa/inet.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/message.h"
#include "tests/simulator/world.h"

#define RETRY_FIRST (200 * MILLISECOND)
#define RETRY_LONGEST (30 * SECOND)
#define RETRIES_MAX 15
#define FIRST_PORT 40000
/* Two for each process. Half of the listeners take the first that is free, and so often a dead
 * process's. */
#define PORTS (2 * SLOTS_MAX)
#define SOCKETS_MAX (1 << 18)

struct packet {
    struct packet *next;
    struct task delivery;
    struct socket *receiver;
    enum { SYN, DATA, FIN, RST } kind;
    size_t bytes;
    uint8_t data[];
};

struct socket {
    struct connection *connection; /* NULL once its process has closed it */
    struct process *process;
    struct host *remote_host;
    int remote_port;
    struct socket *peer;
    struct listener *listener; /* until its first message */
    bool is_established, is_dead, is_proved, is_suspended;
    int call_error;              /* what the network has answered to its call, or 0 */
    struct list unread;          /* deliveries while it is suspended, the latest first */
    struct packet *first, *last; /* that have not arrived */
    struct timer sending;
    int retries;
};

static struct socket *sockets[SOCKETS_MAX];
static int socket_count;
static struct port {
    struct listener *listener;
    struct process *process;
} ports[HOSTS_MAX][PORTS + 1];

void network_start(void)
{
    socket_count = 0;
    memset(ports, 0, sizeof ports);
}

struct address host_address(const struct host *host, int port)
{
    return (struct address){sizeof(struct sockaddr_in),
                            .v4 = {AF_INET, htons(port), {htonl(0xc0000200 + 10 + host->number)}}};
}

static struct port *port_at(const struct host *host, int port)
{
    return &ports[host->number][port == ENDPOINT_PORT ? PORTS : port - FIRST_PORT];
}

static bool can_reach(const struct host *from, const struct host *to)
{
    return !from->is_down && !to->is_down && !to->is_deaf_to[from->number];
}

bool hosts_can_talk(const struct host *one, const struct host *other)
{
    return can_reach(one, other) && can_reach(other, one);
}

/* ---- In the receiving process ---- */

static void show(const struct process *process, const struct socket *from,
                 const ProtobufCMessage *message)
{
    const char *kind = "";
    if (message->descriptor == &verbena__control_frame__descriptor) {
        const Verbena__ControlFrame *frame = (const void *)message;
        if (frame->to_coordinator)
            message = &frame->to_coordinator->base;
        else if (frame->from_coordinator)
            message = &frame->from_coordinator->base;
    }
    for (unsigned i = 0; i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        if (field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF &&
            *(const uint32_t *)((const char *)message + field->quantifier_offset) == field->id)
            kind = field->name;
    }
    tell(process, "  <- p%d: %s %s", from->process->number, message->descriptor->short_name, kind);
}

static void deliver(struct task *task)
{
    struct packet *packet = container_of(task, struct packet, delivery);
    struct socket *socket = packet->receiver;
    struct connection *connection = socket->connection;
    if (!connection)
        return;
    if (socket->is_suspended) {
        list_prepend(&socket->unread, &task->node);
        return;
    }
    /* With a token, a caller that has given up before the callee ran never got to send anything. */
    socket->is_proved |= !socket->listener || !world.settings.token[0] || socket->peer->connection;
    if (packet->kind != DATA || !socket->is_proved) {
        connection->error = packet->kind != RST      ? 0
                            : socket->is_established ? ECONNRESET
: socket->call_error ?: ECONNREFUSED;
        error_set("%s", connection->error ? strerror(connection->error) : "the connection closed");
        connection->handler->broken(connection);
        return;
    }
    connection->heard = loop_now(connection->loop);
    if (!packet->bytes)
        return;
    ProtobufCMessage *message;
    if (message_unpack(connection->handler->descriptor, packet->data, packet->bytes, &message) !=
        VB_OK) {
        connection->handler->broken(connection);
        return;
    }
    if (world.shows_messages)
        show(socket->process, socket->peer, message);
    plan_note_message();
    connection->handler->received(connection, message);
    message_free(&message);
}

/* ---- In the kernels ---- */

static struct packet *make_packet(int kind, size_t bytes)
{
    struct packet *packet = world_allocate(sizeof *packet + bytes);
    *packet = (struct packet){.delivery.run = deliver, .kind = kind, .bytes = bytes};
    return packet;
}

static void hand_over(struct socket *receiver, struct packet *packet)
{
    packet->receiver = receiver;
    if (receiver->connection)
        process_post(receiver->process, &packet->delivery);
}

static void forget(struct socket *socket)
{
    socket->is_dead = true;
    socket->first = NULL;
    timers_cancel(&world.timers, &socket->sending);
}

static void reset(struct socket *socket)
{
    if (!socket->is_dead)
        hand_over(socket, make_packet(RST, 0));
    forget(socket);
}

static void send_packets(struct timer *timer, int64_t now);

static struct socket *open_socket(struct process *process, struct host *remote_host,
                                  const struct connection_handler *handler, void *owner)
{
    struct socket *socket = world_allocate(sizeof *socket);
    struct connection *connection = malloc(sizeof *connection);
    if (!connection || socket_count == SOCKETS_MAX)
        abort();
    *connection =
        (struct connection){handler, owner, .watch.fd = socket_count, .loop = &process->loop};
    list_init(&connection->node);
    *socket = (struct socket){connection, process, remote_host, .sending.expired = send_packets};
    if (socket_count == SOCKETS_MAX / 2)
        fail_run("livelock: the run takes more than %d sockets", socket_count);
    return sockets[socket_count++] = socket;
}

static void answer_call(struct socket *caller)
{
    struct port *port = port_at(caller->remote_host, caller->remote_port);
    if (!port->listener) {
        reset(caller);
        return;
    }
    struct socket *callee = open_socket(port->process, caller->process->host,
                                        &port->listener->pending_handler, port->listener);
    callee->listener = port->listener;
    list_append(&port->listener->pending, &callee->connection->node);
    callee->peer = caller;
    caller->peer = callee;
    caller->is_established = callee->is_established = true;
}

/* Either end may see it first, or both at once, and the packet may or may not get through. */
static void reset_in_passing(struct socket *socket, struct packet *packet)
{
    int64_t ends = 1 + draw(3);
    tell(NULL, "a connection from p%d to p%d is reset", socket->process->number,
         socket->peer->process->number);
    if (one_in(2))
        hand_over(socket->peer, packet);
    else
        ends |= 2; /* or else TCP would send it again */
    if (ends & 1)
        reset(socket);
    if (ends & 2)
        reset(socket->peer);
}

/* False if the packet is lost. */
static bool transmit(struct socket *socket, struct packet *packet)
{
    struct host *from = socket->process->host, *to = socket->remote_host;
    enum firewall firewall = packet->kind == SYN && socket->remote_port != ENDPOINT_PORT
                                 ? to->firewall[from->number]
                                 : OPEN;
    bool needs_answer = packet->kind == SYN || socket->peer->is_dead;
    /* For half of the hosts the network says so: an address fails to resolve, or an IPv6 router
     * prohibits the path. */
    if (packet->kind == SYN && !can_reach(from, to) && socket->retries && to->number % 2) {
        socket->call_error = socket->process->number % 2 ? EACCES : EHOSTUNREACH;
        reset(socket);
        return true;
    }
    if (!can_reach(from, to) || firewall == DROPS || (needs_answer && !can_reach(to, from)))
        return false;
    socket->first = packet->next;
    if (firewall == REJECTS || (packet->kind != SYN && socket->peer->is_dead))
        reset(socket);
    else if (packet->kind == SYN)
        answer_call(socket);
    else if (packet->kind == RST)
        reset(socket->peer);
    else if (packet->bytes && from != to && world.now < world.resets_until && one_in(8))
        reset_in_passing(socket, packet);
    else
        hand_over(socket->peer, packet);
    if (packet->kind == FIN || packet->kind == RST)
        forget(socket);
    return true;
}

static int64_t latency(const struct socket *socket)
{
    return socket->remote_host == socket->process->host
               ? draw(100 * MICROSECOND)
               : draw_delay(world.latency_max) + 50 * MICROSECOND;
}

/* Each packet takes its own time, so that a process may die between two. */
static void send_packets(struct timer *timer, int64_t now)
{
    struct socket *socket = container_of(timer, struct socket, sending);
    if (transmit(socket, socket->first)) {
        socket->retries = 0;
        if (socket->first)
            after(latency(socket) / 8, timer);
    } else if (socket->retries == RETRIES_MAX) {
        reset(socket);
    } else {
        int64_t pause = RETRY_FIRST << socket->retries++;
        after(MIN(pause, RETRY_LONGEST), timer);
    }
}

static void queue_packet(struct socket *socket, struct packet *packet)
{
    if (socket->is_dead)
        return;
    if (socket->first) {
        socket->last->next = packet;
    } else {
        socket->first = packet;
        after(latency(socket), &socket->sending);
    }
    socket->last = packet;
}

void network_drop_host(const struct host *host)
{
    for (int i = 0; i < socket_count; i++)
        if (sockets[i]->process->host == host)
            forget(sockets[i]);
}

void network_reset_some_connection(void)
{
    for (int i = 0, first = (int)draw(socket_count); i < socket_count; i++) {
        struct socket *socket = sockets[(first + i) % socket_count];
        if (socket->connection && socket->peer && !socket->is_dead &&
            socket->remote_host != socket->process->host) {
            tell(NULL, "a connection from p%d to p%d is reset", socket->process->number,
                 socket->peer->process->number);
            reset(socket);
            return;
        }
    }
}

/* ---- base/connection.h ---- */

vb_status connection_call(struct loop *loop, const struct address *address, const char *token,
                          enum service service, const struct connection_handler *handler,
                          void *owner, struct connection **connection)
{
    struct host *host = &world.hosts[(ntohl(address->v4.sin_addr.s_addr) & 0xff) - 10];
    struct socket *socket =
        open_socket(container_of(loop, struct process, loop), host, handler, owner);
    socket->remote_port = address_port(address);
    *connection = socket->connection;
    (*connection)->heard = (*connection)->opened = loop_now(loop);
    queue_packet(socket, make_packet(SYN, 0));
    return VB_OK;
}

void connection_send(struct connection *connection, const ProtobufCMessage *message)
{
    struct packet *packet =
        make_packet(DATA, message ? protobuf_c_message_get_packed_size(message) : 0);
    if (message)
        protobuf_c_message_pack(message, packet->data);
    queue_packet(sockets[connection->watch.fd], packet);
}

bool connection_flushed(const struct connection *connection)
{
    return true;
}

bool connection_is_established(const struct connection *connection)
{
    return sockets[connection->watch.fd]->is_established;
}

void connection_suspend(struct connection *connection)
{
    struct socket *socket = sockets[connection->watch.fd];
    socket->is_suspended = true;
    list_init(&socket->unread);
}

vb_status connection_resume(struct connection *connection)
{
    struct socket *socket = sockets[connection->watch.fd];
    socket->is_suspended = false;
    connection->heard = loop_now(connection->loop);
    list_for_each (task, &socket->unread, struct task, node)
        list_prepend(&socket->process->inbox, &task->node);
    process_wake(socket->process);
    return VB_OK;
}

void connection_stop_reading(struct connection *connection)
{
    hand_over(sockets[connection->watch.fd], make_packet(FIN, 0));
}

void connection_close(struct connection **connection)
{
    if (!*connection)
        return;
    struct socket *socket = sockets[(*connection)->watch.fd];
    list_remove(&(*connection)->node);
    free(*connection);
    *connection = socket->connection = NULL;
    /* A process that dies with unread data resets the connection. */
    if (socket->is_established)
        queue_packet(socket, make_packet(!socket->process->is_alive && one_in(4) ? RST : FIN, 0));
    else
        forget(socket);
}

/* ---- base/listener.h ---- */

static void on_hello(struct connection *connection, const void *message)
{
    struct listener *listener = connection->owner;
    sockets[connection->watch.fd]->listener = NULL;
    list_remove(&connection->node);
    listener->accepted(listener->owner, connection, message);
}

static void drop_pending(struct connection *connection)
{
    connection_close(&connection);
}

vb_status listener_open(struct listener *listener, struct loop *loop, const struct address *address,
                        const char *token, enum service service,
                        const ProtobufCMessageDescriptor *descriptor,
                        void (*accepted)(void *, struct connection *, const void *), void *owner)
{
    struct process *process = container_of(loop, struct process, loop);
    int port = address_port(address), first = one_in(2) ? 0 : (int)draw(PORTS);
    for (int i = 0; !port && i < PORTS; i++)
        if (!ports[process->host->number][(first + i) % PORTS].listener)
            port = FIRST_PORT + (first + i) % PORTS;
    if (!port || port_at(process->host, port)->listener)
        return FAIL(VB_ERR_SYSTEM, "Address already in use");
    *listener = (struct listener){.watch.fd = port,
                                  .loop = loop,
                                  .pending_handler = {descriptor, 0, on_hello, drop_pending},
                                  .accepted = accepted,
                                  .owner = owner};
    list_init(&listener->pending);
    *port_at(process->host, port) = (struct port){listener, process};
    return VB_OK;
}

int listener_port(const struct listener *listener)
{
    return listener->watch.fd;
}

void listener_close(struct listener *listener)
{
    if (!listener->loop)
        return;
    list_for_each (caller, &listener->pending, struct connection, node)
        connection_close(&caller);
    port_at(container_of(listener->loop, struct process, loop)->host, listener->watch.fd)
        ->listener = NULL;
    listener->loop = NULL;
}
