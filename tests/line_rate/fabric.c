/* Ports on one switch that never blocks, and drops only at a port that is down.
 *
 * A port sends one burst at a time, and its busy queue pairs take turns, as a NIC's do. So a short
 * message waits behind the long ones of its own queue pair, and hardly behind another's. A burst
 * arrives a latency after it has left, or later if the receiving port is still taking another. The
 * acknowledgement of a work request takes a latency more. */
#include <stdatomic.h>
#include <string.h>

#include "tests/line_rate/model.h"

#define BURST_BYTES (16 * KIB)
#define QUEUE_PAIRS_MAX (1 << 18)
#define HEAP_BYTES ((size_t)16 << 30) /* of addresses; only what is in flight is ever touched */

struct wire_qp {
    int rank, rail;
    atomic_bool is_closed;
    struct wire_qp *peer, *next_busy;
    struct transfer *first, *last;
};

struct port {
    atomic_bool is_down;
    picoseconds sends_until, receives_until;
    picoseconds next_start; /* of a burst, if any queue pair is busy */
    struct wire_qp *busy;   /* in the order of their turns */
};

static struct {
    atomic_uint qp_count;
    struct wire_qp qps[QUEUE_PAIRS_MAX];
    struct port ports[MODEL_RANKS_MAX * MODEL_RAILS_MAX];
    char *unused;
    void *free_blocks[64]; /* by the logarithm of their size */
} * fabric;

void fabric_create(void)
{
    fabric = model_share(sizeof *fabric);
    fabric->unused = model_share(HEAP_BYTES);
}

/* ---- Memory for what is in flight ---- */

static int size_class(size_t bytes)
{
    return 64 - __builtin_clzll(MAX(bytes, CACHE_LINE) - 1);
}

static void *duplicate(const void *original, size_t bytes)
{
    void **free_blocks = &fabric->free_blocks[size_class(bytes)], *block = *free_blocks;
    if (block) {
        *free_blocks = *(void **)block;
    } else {
        block = fabric->unused;
        fabric->unused += (size_t)1 << size_class(bytes);
    }
    return memcpy(block, original, bytes);
}

static void release(void *block, size_t bytes)
{
    void **free_blocks = &fabric->free_blocks[size_class(bytes)];
    *(void **)block = *free_blocks;
    *free_blocks = block;
}

void fabric_free(struct transfer *transfer)
{
    if (transfer->payload)
        release(transfer->payload, transfer->bytes);
    release(transfer, sizeof *transfer);
}

/* ---- Queue pairs ---- */

int fabric_port(int rank, int rail)
{
    return rank / cluster.ranks_per_nic * cluster.rails + rail;
}

static struct port *port_of(const struct wire_qp *qp)
{
    return &fabric->ports[fabric_port(qp->rank, qp->rail)];
}

uint32_t fabric_add_qp(int rail)
{
    uint32_t number = ++fabric->qp_count;
    if (number >= QUEUE_PAIRS_MAX)
        model_fail("the ranks have made more than %d queue pairs", QUEUE_PAIRS_MAX);
    fabric->qps[number] = (struct wire_qp){own_rank, rail};
    return number;
}

void fabric_connect(uint32_t qp, uint32_t peer_qp)
{
    fabric->qps[qp].peer = &fabric->qps[peer_qp];
}

void fabric_close(uint32_t qp)
{
    fabric->qps[qp].is_closed = true;
}

void fabric_set_port(int port, bool up)
{
    fabric->ports[port].is_down = !up;
}

bool fabric_port_is_up(int port)
{
    return !fabric->ports[port].is_down;
}

void fabric_find_peer(uint32_t qp, int *rank, int *rail)
{
    *rank = fabric->qps[qp].peer->rank;
    *rail = fabric->qps[qp].peer->rail;
}

/* ---- Sending ---- */

static void take_last_turn(struct port *port, struct wire_qp *qp)
{
    struct wire_qp **end = &port->busy;
    while (*end)
        end = &(*end)->next_busy;
    *end = qp;
    qp->next_busy = NULL;
}

static void plan_next_burst(struct port *port)
{
    picoseconds ready = NO_TIME;
    for (const struct wire_qp *qp = port->busy; qp; qp = qp->next_busy)
        ready = MIN(ready, qp->first->time);
    port->next_start = MAX(ready, port->sends_until);
}

static void come_first(struct wire_qp *qp, struct transfer *transfer, picoseconds time)
{
    qp->first = transfer;
    if (transfer)
        transfer->time = MAX(transfer->time, time) + transfer->stall;
}

void fabric_post(const struct transfer *request, const void *payload)
{
    struct wire_qp *qp = &fabric->qps[request->source_qp];
    struct transfer *transfer = duplicate(request, sizeof *request);
    transfer->time = clock_virtual();
    transfer->target_qp = qp->peer - fabric->qps;
    transfer->payload = payload ? duplicate(payload, request->bytes) : NULL;
    if (qp->first) {
        qp->last->next = transfer;
    } else {
        come_first(qp, transfer, 0);
        take_last_turn(port_of(qp), qp);
        plan_next_burst(port_of(qp));
    }
    qp->last = transfer;
}

static void put_in_inbox(int rank, struct transfer *transfer, picoseconds time)
{
    struct transfer **place = &ranks[rank].inbox;
    while (*place && (*place)->time <= time)
        place = &(*place)->next;
    transfer->time = time;
    transfer->next = *place;
    *place = transfer;
}

static void deliver(struct wire_qp *qp, picoseconds arrival)
{
    struct transfer *transfer = qp->first;
    come_first(qp, transfer->next, port_of(qp)->sends_until);
    /* Nothing is sent again, so nothing may follow a loss. */
    if (qp->is_closed || qp->peer->is_closed || port_of(qp)->is_down ||
        port_of(qp->peer)->is_down) {
        qp->is_closed = true;
        fabric_free(transfer);
        return;
    }
    struct transfer *acknowledgement = duplicate(transfer, sizeof *transfer);
    acknowledgement->is_acknowledgement = true;
    acknowledgement->payload = NULL;
    put_in_inbox(qp->peer->rank, transfer, arrival);
    put_in_inbox(qp->rank, acknowledgement, arrival + cluster.latency);
}

static void send_burst(struct port *port)
{
    picoseconds start = port->next_start;
    struct wire_qp **turn = &port->busy;
    while ((*turn)->first->time > start)
        turn = &(*turn)->next_busy;
    struct wire_qp *qp = *turn;
    *turn = qp->next_busy;

    struct transfer *transfer = qp->first;
    struct port *target = port_of(qp->peer);
    size_t bytes = MIN(transfer->bytes - transfer->bytes_sent, BURST_BYTES);
    picoseconds duration = time_for(bytes, cluster.gbits / 8);
    port->sends_until = start + duration;
    target->receives_until = MAX(target->receives_until, start + cluster.latency) + duration;
    ranks[qp->rank].account.wire += duration;
    transfer->bytes_sent += bytes;
    if (transfer->bytes_sent == transfer->bytes)
        deliver(qp, target->receives_until);
    if (qp->first)
        take_last_turn(port, qp);
    plan_next_burst(port);
}

bool fabric_step(picoseconds before)
{
    struct port *earliest = NULL, *end = &fabric->ports[fabric_port(cluster.ranks, 0)];
    for (struct port *port = fabric->ports; port < end; port++) {
        if (port->busy && port->next_start < before) {
            earliest = port;
            before = port->next_start;
        }
    }
    if (earliest)
        send_burst(earliest);
    return earliest != NULL;
}

struct transfer *fabric_take(void)
{
    struct transfer *first = ranks[own_rank].inbox;
    if (!first || first->time > clock_virtual())
        return NULL;
    ranks[own_rank].inbox = first->next;
    return first;
}
