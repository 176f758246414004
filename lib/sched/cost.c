/* The cost model: it prices an algorithm by the steps that it really yields.
 *
 *     time = the critical path's latency + the busiest resource's time + filling the pipeline
 *
 * The resources are each rank's processor, and each direction of a host's NICs. To stay cheap at
 * any scale, it prices a sample: a few rounds, of a few ranks, of two hosts. Sums are in
 * picoseconds, and wide enough for any count.
 */
#include "sched/cut.h"
#include "sched/sched.h"
#include "sched/team.h"

#define EDGE_ROUNDS 2
#define SAMPLED_ROUNDS_MIN 4
#define SAMPLED_ROUNDS_MAX 32
#define SAMPLED_STEPS 128 /* of a rank; between those limits, this sets the number of rounds */
#define SAMPLED_LOCAL_RANKS 8

/* A rank that waits on an oversubscribed machine has to be scheduled again. */
#define CONTEXT_SWITCH_NS 5000
#define STEP_NS 10

typedef unsigned __int128 picoseconds;
#define PS_PER_NS ((picoseconds)1000)

/* A byte takes 8 microseconds at 1 Mb/s, and headers add a sixteenth. */
#define PS_PER_BYTE_AT_1_MBIT 8500000
#define ASSUMED_MBITS 100000
#define RDMA_EAGER_BYTES (8 * KIB)
/* All ranks must choose alike, but do not know each other's number of threads. So it is inferred
 * from the NIC's rate: a host with a faster NIC has more cores, and a rank takes more of them. */
#define MBITS_PER_THREAD 100000
#define STEP_BYTES_PER_THREAD (32 * KIB) /* a shorter step is shared among fewer threads */
#define THREAD_WAKE_NS 30000             /* once in a collective */

struct costs sched_default_costs(struct interconnect network)
{
    struct link_cost roce = {
        .latency_ns = 2000,
        .overhead_ns = 200,
        .ps_per_byte = MAX(PS_PER_BYTE_AT_1_MBIT / (network.mbits ?: ASSUMED_MBITS), 1),
    };
    struct link_cost tcp = {.latency_ns = 20000, .overhead_ns = 4000, .ps_per_byte = 500};
    return (struct costs){
        .local = {.latency_ns = 200, .overhead_ns = 40, .ps_per_byte = 80},
        .network = network.rdma ? roce : tcp,
        .reduce_ps_per_byte = 40,
        .rendezvous_bytes = network.rdma ? RDMA_EAGER_BYTES : 0,
        .threads = (int)(network.mbits / MBITS_PER_THREAD),
        .nics = network.nics,
    };
}

struct load {
    picoseconds processor; /* of one thread that does it all */
    picoseconds shared;    /* the part of that which other threads take over */
    picoseconds nic_out, nic_in;
};

struct meter {
    struct step_sink sink;
    const struct plan *plan;
    const struct costs *costs;
    struct load load;
    size_t steps;
};

static picoseconds slice_bytes(const struct plan *plan, const struct step *step, struct slice slice)
{
    size_t width = slice.form == FORM_PARTIAL ? plan->partial_size : plan->element_size;
    return (picoseconds)step->count * width;
}

static void price_work(struct meter *meter, picoseconds bytes, uint64_t ps_per_byte)
{
    picoseconds threads = MIN(bytes / STEP_BYTES_PER_THREAD, (size_t)meter->costs->threads);
    picoseconds time = bytes * ps_per_byte;
    meter->load.processor += time;
    meter->load.shared += time - time / MAX(1, threads);
}

static void price_message(struct meter *meter, int peer, picoseconds bytes, bool is_outgoing)
{
    const int *host_of = meter->plan->layout->host_of;
    bool is_local = host_of[peer] == host_of[meter->plan->rank];
    const struct link_cost *link = is_local ? &meter->costs->local : &meter->costs->network;
    picoseconds transfer = bytes * link->ps_per_byte;

    meter->load.processor += link->overhead_ns * PS_PER_NS;
    if (is_local) /* the receiver pulls */
        price_work(meter, is_outgoing ? 0 : bytes, link->ps_per_byte);
    else if (is_outgoing)
        meter->load.nic_out += transfer;
    else
        meter->load.nic_in += transfer;
}

static void price_step(struct step_sink *sink, const struct step *step)
{
    struct meter *meter = container_of(sink, struct meter, sink);

    meter->steps++;
    meter->load.processor += STEP_NS * PS_PER_NS;
    for (int i = 0; i < step->inputs; i++) {
        picoseconds bytes = slice_bytes(meter->plan, step, step->from[i]);
        if (step->from[i].place == PLACE_PEER)
            price_message(meter, step->from[i].index, bytes, false);
        if (step->kind == STEP_SEND)
            price_message(meter, step->to.index, bytes, true);
        else if (step->kind != STEP_RECV)
            price_work(meter, bytes, meter->costs->reduce_ps_per_byte);
    }
}

static void price_round(struct meter *meter, size_t round, size_t weight, struct load *total)
{
    meter->load = (struct load){0};
    meter->plan->yield_round(meter->plan, round, &meter->sink);
    total->processor += weight * meter->load.processor;
    total->shared += weight * meter->load.shared;
    total->nic_out += weight * meter->load.nic_out;
    total->nic_in += weight * meter->load.nic_in;
}

/* A pipeline's first and last rounds have less work, so each is priced by itself. Every other
 * sample is counted for a run of rounds. If the rounds repeat, the samples spread over the
 * period. */
static struct load price_rank(const struct plan *plan, const struct costs *costs)
{
    struct meter meter = {{price_step}, plan, costs};
    struct load total = {0};
    size_t head = MIN(plan->rounds, EDGE_ROUNDS), tail = MIN(plan->rounds - head, EDGE_ROUNDS);
    size_t middle = plan->rounds - head - tail;

    for (size_t round = 0; round < head; round++)
        price_round(&meter, round, 1, &total);
    for (size_t round = head + middle; round < plan->rounds; round++)
        price_round(&meter, round, 1, &total);

    size_t affordable = SAMPLED_STEPS * (head + tail) / MAX(1, meter.steps);
    size_t samples = MIN(middle, MAX(SAMPLED_ROUNDS_MIN, MIN(affordable, SAMPLED_ROUNDS_MAX)));
    for (size_t i = 0; i < samples; i++) {
        struct piece stretch = cut_part(middle, samples, i);
        size_t round = stretch.offset + stretch.count / 2, period = plan->path.period;
        if (period > 0 && samples < middle)
            round = (round - round % period + (2 * i + 1) * period / (2 * samples)) % middle;
        price_round(&meter, head + round, stretch.count, &total);
    }
    return total;
}

/* The time that a host is busy. Its first and last ranks often have special work, so each is priced
 * by itself. Every other sample is counted for a run of neighbouring ranks. */
static picoseconds price_host(vb_algo algo, struct plan *plan, const struct costs *costs, int host)
{
    int ranks = host_size(plan->layout, host), samples = MIN(ranks, SAMPLED_LOCAL_RANKS);
    struct load total = {0};
    picoseconds busiest_rank = 0; /* on its NIC */
    picoseconds with_threads = 0; /* the longest processor time, less what other threads save */

    for (int i = 0, local_index = 0; i < samples; i++) {
        bool is_end = i == 0 || i == samples - 1;
        int run = is_end ? 1 : (int)cut_part(ranks - 2, samples - 2, i - 1).count;
        plan->rank = host_rank(plan->layout, host, local_index);
        local_index += run;

        sched_prepare(algo, plan);
        struct load load = price_rank(plan, costs);
        total.processor = MAX(total.processor, load.processor);
        picoseconds saved = load.shared - MIN(load.shared, THREAD_WAKE_NS * PS_PER_NS);
        with_threads = MAX(with_threads, load.processor - saved);
        busiest_rank = MAX(busiest_rank, MAX(load.nic_out, load.nic_in));
        total.nic_out += run * load.nic_out;
        total.nic_in += run * load.nic_in;
    }

    /* With one chunk, the processor's time and the wire's add up. The more chunks, the more of the
     * two overlaps. But the chunk that fills the pipeline has nothing to overlap with, and finds
     * each rank's other threads asleep. */
    picoseconds nic = MAX(MAX(total.nic_out, total.nic_in) / MAX(1, costs->nics), busiest_rank);
    picoseconds filling =
        plan->path.fill * (total.processor + nic * plan->path.crossings / MAX(1, plan->path.hops));
    return MAX(with_threads, nic) + (MIN(with_threads, nic) + filling) / MAX(1, plan->chunks);
}

/* In place, a result lands where its operand was sent from. If it comes straight back, it must wait
 * for that send's ACK, and then for its own CTS. The ACK travels while the rank reduces its share.
 * On a longer path both are over by then. */
static picoseconds price_turnaround(vb_algo algo, const struct plan *plan,
                                    const struct costs *costs)
{
    int size = plan->layout->size;
    bool only_swaps = algo == VB_ALGO_DOUBLING && size == 1 << log2_down(size);
    bool comes_straight_back = plan->in_place && plan->path.crossings == 2 && !only_swaps;
    picoseconds bytes = (picoseconds)plan->piece_max * plan->element_size;
    if (!comes_straight_back || !costs->rendezvous_bytes || bytes <= costs->rendezvous_bytes)
        return 0;
    picoseconds trip = PS_PER_NS * costs->network.latency_ns;
    return 2 * trip - MIN(2 * bytes * costs->reduce_ps_per_byte, trip);
}

static picoseconds price_latency(vb_algo algo, const struct plan *plan, const struct costs *costs)
{
    picoseconds hops = plan->path.hops, crossings = plan->path.crossings;
    picoseconds switches = plan->layout->oversubscribed ? hops : 0;
    return PS_PER_NS * ((hops - crossings) * costs->local.latency_ns +
                        crossings * costs->network.latency_ns + switches * CONTEXT_SWITCH_NS) +
           price_turnaround(algo, plan, costs);
}

uint64_t sched_predict_ns(vb_algo algo, const struct plan *plan, const struct costs *costs)
{
    const struct layout *layout = plan->layout;
    struct plan typical = {
        .collective = plan->collective,
        .layout = layout,
        .root = layout->order[0],
        .count = plan->count,
        .element_size = plan->element_size,
        .partial_size = plan->partial_size,
        .chunk_bytes = plan->chunk_bytes,
        .window_bytes = plan->window_bytes,
        .deterministic = plan->deterministic,
        .in_place = plan->collective == COLLECTIVE_ALLREDUCE, /* as training calls it */
    };

    picoseconds busy = price_host(algo, &typical, costs, 0);
    if (layout->hosts > 1) {
        picoseconds elsewhere = price_host(algo, &typical, costs, layout->hosts / 2);
        busy = MAX(busy, elsewhere);
    }
    picoseconds nanoseconds = (price_latency(algo, &typical, costs) + busy) / PS_PER_NS;
    return (uint64_t)MIN(nanoseconds, UINT64_MAX);
}
