/* Hierarchical: ranks combine their data inside each host, so that it crosses the network once.
 *
 * The ranks with one local index, one on each host, form a column. An allreduce gives each column a
 * slice:
 *
 *        host 0     host 1     host 2
 *        a  b  c    d  e       f  g        1. each host reduces each slice onto its column
 *        |  |       |  |       |  |
 *        +--|-------+--|-------+  |        2. each column reduces its slice across hosts
 *           +----------+----------+        3. each column hands its result to the rest of the host
 *
 * There are at most as many columns as the smallest host has ranks. Here, columns exchange by
 * doubling, which suits small operations. Large ones, allgather and reduce-scatter go round a ring
 * of hosts: see host_ring.c. Broadcast and barrier use one column.
 */
#include "sched/hierarchical.h"

/* Doubling sends the whole buffer log2(hosts) times, and the ring makes two hops for each host.
 * Two hops take about as long as sending this. */
#define RING_BYTES_PER_HOST (64 * KIB)

#define HOST_SUM_SLOT DOUBLING_SLOTS

static void allreduce_round(const struct plan *plan, size_t chunk, struct step_sink *sink)
{
    int columns = (int)plan->slices, local_index = local_index_of(plan->layout, plan->rank);

    for (int column = 0; column < columns; column++)
        if (column != local_index)
            yield_send(sink, input(plan, piece_of(plan, column, chunk)), local_peer(plan, column));

    if (local_index < columns) {
        struct team team = team_of_column(plan, local_index);
        struct piece piece = piece_of(plan, local_index, chunk);
        struct data sum = partial(plan, HOST_SUM_SLOT, piece), result = output(plan, piece);
        struct fold fold;

        fold_begin(&fold, sink, sum);
        fold_add_host(&fold, plan, piece);
        fold_end(&fold, sum);
        doubling_allreduce(plan, &team, sum, last_use_if(alone_on_host(plan), result), sink);
        yield_send_to_host(sink, plan, result);
    }

    for (int column = 0; column < columns; column++)
        if (column != local_index)
            yield_recv(sink, local_peer(plan, column),
                       last_use(output(plan, piece_of(plan, column, chunk))));
}

static void broadcast_round(const struct plan *plan, size_t chunk, struct step_sink *sink)
{
    struct team column = team_of_column(plan, local_index_of(plan->layout, plan->root));
    struct data data = output(plan, chunk_of(plan, chunk));
    int leader = local_peer(plan, column.local_index);

    if (plan->rank != leader) {
        yield_recv(sink, leader, last_use(data));
        return;
    }
    binomial_broadcast(&column, plan->layout->host_of[plan->root],
                       last_use_if(alone_on_host(plan), data), sink);
    yield_send_to_host(sink, plan, data);
}

static void barrier_round(const struct plan *plan, size_t round, struct step_sink *sink)
{
    struct team column = team_of_column(plan, 0);
    int leader = local_peer(plan, 0);

    if (plan->rank != leader) {
        yield_send(sink, nothing(), leader);
        yield_recv(sink, leader, nothing());
        return;
    }
    for (int local_index = 1; local_index < own_host_size(plan); local_index++)
        yield_recv(sink, local_peer(plan, local_index), nothing());
    doubling_barrier(&column, sink);
    yield_send_to_host(sink, plan, nothing());
}

static bool suits_doubling(const struct plan *plan)
{
    int hosts = plan->layout->hosts;
    return plan_bytes(plan) * log2_up(hosts) <= hosts * RING_BYTES_PER_HOST;
}

static struct critical_path path_across(int local_hops, int crossings)
{
    return (struct critical_path){.hops = local_hops + crossings, .crossings = crossings};
}

void hierarchical_prepare(struct plan *plan)
{
    int hosts = plan->layout->hosts;

    if (plan->collective == COLLECTIVE_BARRIER) {
        plan->rounds = plan->chunks = 1;
        plan->scratch_bytes = 0;
        plan->path = path_across(2, log2_up(hosts));
        plan->yield_round = barrier_round;
    } else if (plan->collective == COLLECTIVE_BROADCAST) {
        cut_chunks(plan, plan->chunk_bytes);
        plan->rounds = plan->chunks;
        plan->scratch_bytes = 0;
        plan->path = path_across(1, log2_down(hosts));
        plan->yield_round = broadcast_round;
    } else if (plan->collective == COLLECTIVE_ALLREDUCE && suits_doubling(plan)) {
        cut_plan(plan, count_columns(plan, SLICE_MIN_BYTES), 1, plan->chunk_bytes);
        plan->rounds = plan->chunks;
        plan->scratch_bytes = (HOST_SUM_SLOT + 1) * plan->slot_bytes;
        plan->path = path_across(2, doubling_hops(hosts));
        plan->yield_round = allreduce_round;
    } else {
        host_ring_prepare(plan);
    }
}
