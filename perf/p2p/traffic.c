/* A measurement is made of rounds, each of a count that both ranks know: one round, or as many as
 * fill a duration. Buffers are filled before a round and checked after it, outside its time. */
#include "perf/p2p/traffic.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/heap.h"
#include "perf/pattern.h"

#define SAMPLES_MAX (4 * MIB) /* percentiles are of the latest */
#define MARKS_MAX 128
#define ROUND_GROWTH 8

/* Only the rank that times has one that is not empty. */
struct tally {
    uint64_t messages;
    int64_t elapsed;
    double peak_rate;
    double *samples;
    size_t capacity;
    uint64_t sampled;
    double least, most, sum, squares;
};

struct round {
    struct raw_link *raw;
    const struct traffic *traffic;
    struct tally *tally;
    uint64_t count; /* on each lane */
    size_t stride;  /* between the places that messages take in turn */
    unsigned place_mask;
    bool watches; /* the last byte, to see a write arrive */
    struct pattern pattern;
};

static void add_sample(struct tally *tally, double nanoseconds)
{
    double microseconds = nanoseconds / MICROSECOND;
    tally->least = tally->sampled ? MIN(tally->least, microseconds) : microseconds;
    tally->most = MAX(tally->most, microseconds);
    tally->sum += microseconds;
    tally->squares += microseconds * microseconds;
    tally->samples[tally->sampled++ % SAMPLES_MAX] = microseconds;
}

static size_t place_of(const struct round *round, uint64_t number)
{
    return (number & round->place_mask) * round->stride;
}

/* ---- One message ---- */

static struct request *request_at(const struct round *round, struct flow *flow, uint64_t number)
{
    return &flow->requests[number & round->raw->index_mask];
}

static struct request *next_request(struct round *round, struct flow *flow, char *half)
{
    struct request *request = request_at(round, flow, flow->started);
    request->buffer = half + place_of(round, flow->started++);
    request->bytes = round->traffic->bytes;
    return request;
}

static void start_receive(struct round *round, struct raw_lane *lane)
{
    lane->channel->ops->receive(lane->channel, next_request(round, &lane->receives, lane->in));
}

static void start_send(struct round *round, struct raw_lane *lane)
{
    const struct raw_link *raw = round->raw;
    if (lane->channel) {
        lane->channel->ops->send(lane->channel, next_request(round, &lane->sends, lane->out));
        return;
    }
    size_t place = place_of(round, lane->sends.started++);
    enum transfer_kind kind = raw->spec.verb == VERB_READ              ? TRANSFER_READ
                              : raw->spec.ping_pong && !round->watches ? TRANSFER_ANNOUNCED_WRITE
                                                                       : TRANSFER_WRITE;
    lane->window->ops->start(lane->window, &(struct transfer){kind, place, raw->half_bytes + place,
                                                              round->traffic->bytes});
}

static vb_status fail_mismatched(void)
{
    return FAIL(VB_ERR_MISMATCH, "the ranks disagree on a message's length");
}

/* A message counts as received when it is in the buffer, wherever the transport left it. */
static vb_status finish_requests(struct round *round, struct raw_lane *lane)
{
    for (struct flow *flow = &lane->sends; flow->finished < flow->started; flow->finished++) {
        const struct request *request = request_at(round, flow, flow->finished);
        if (!request->done)
            break;
        if (request->mismatched)
            return fail_mismatched();
    }
    for (struct flow *flow = &lane->receives; flow->finished < flow->started; flow->finished++) {
        struct request *request = request_at(round, flow, flow->finished);
        if (!request->done)
            break;
        if (request->mismatched)
            return fail_mismatched();
        if (request->data.at != request->buffer)
            memcpy(request->buffer, request->data.at, request->bytes);
        lane->channel->ops->release(lane->channel, request);
    }
    return VB_OK;
}

static void turn_transport(const struct raw_link *raw)
{
    struct transport *transport = raw->lanes->link->transport;
    transport->ops->flush(transport);
    if (exec_poll(transport->context->executor))
        transport->ops->flush(transport);
    transport->ops->poll(transport);
}

/* One pass over all lanes. */
static vb_status advance(struct round *round)
{
    struct raw_link *raw = round->raw;
    bool moved = false;
    if (raw->spec.verb == VERB_SEND)
        turn_transport(raw);
    for (struct raw_lane *lane = raw->lanes; lane < raw->lanes + raw->spec.lanes; lane++) {
        uint64_t before = lane->sends.finished + lane->receives.finished;
        if (lane->channel) {
            TRY(finish_requests(round, lane));
        } else {
            vb_status status = lane->window->ops->advance(lane->window);
            if (status != VB_OK)
                return FAIL_WITHIN(status, "to %s",
                                   roster_name(&raw->context->roster, raw->peer).text);
            lane->sends.finished = lane->window->finished;
            lane->receives.finished = lane->window->announced;
        }
        moved |= lane->sends.finished + lane->receives.finished != before;
    }
    if (moved)
        raw_link_moved(raw);
    return moved ? raw_link_check(raw) : raw_link_idle(raw);
}

static vb_status await(struct round *round, const struct flow *flow, uint64_t count)
{
    while (flow->finished < count)
        TRY(advance(round));
    return VB_OK;
}

/* ---- Latency ---- */

/* A watched byte counts the messages, and is never the 0 that it starts as. */
static uint8_t marker_of(uint64_t number)
{
    return number % UINT8_MAX + 1;
}

static vb_status ping(struct round *round, struct raw_lane *lane, uint64_t number)
{
    if (lane->sends.started - lane->sends.finished == round->raw->spec.depth)
        TRY(await(round, &lane->sends, lane->sends.finished + 1));
    if (round->watches)
        lane->out[round->traffic->bytes - 1] = (char)marker_of(number);
    start_send(round, lane);
    return VB_OK;
}

static vb_status await_ping(struct round *round, struct raw_lane *lane, uint64_t number)
{
    if (round->watches) {
        const _Atomic uint8_t *last = (const _Atomic uint8_t *)&lane->in[round->traffic->bytes - 1];
        while (atomic_load_explicit(last, memory_order_acquire) != marker_of(number))
            TRY(advance(round));
        return VB_OK;
    }
    if (lane->channel)
        start_receive(round, lane);
    else
        lane->receives.started++;
    return await(round, &lane->receives, lane->receives.started);
}

static vb_status serve_pings(struct round *round)
{
    struct raw_lane *lane = round->raw->lanes;
    for (uint64_t i = 0; i <= round->count; i++) {
        TRY(await_ping(round, lane, i));
        TRY(ping(round, lane, i));
    }
    return await(round, &lane->sends, lane->sends.started);
}

/* A read's time is its round trip, and another message's is half of one. The first is not timed:
 * it waits for the server to get ready. */
static vb_status time_pings(struct round *round)
{
    struct raw_lane *lane = round->raw->lanes;
    bool reads = round->raw->spec.verb == VERB_READ;
    int64_t last = 0;
    for (uint64_t i = 0; i <= round->count; i++) {
        TRY(ping(round, lane, i));
        TRY(reads ? await(round, &lane->sends, lane->sends.started) : await_ping(round, lane, i));
        int64_t now = clock_now();
        if (i) {
            add_sample(round->tally, (double)(now - last) / (reads ? 1 : 2));
            round->tally->elapsed += now - last;
        }
        last = now;
    }
    round->tally->messages += round->count;
    return await(round, &lane->sends, lane->sends.started);
}

/* ---- Bandwidth ---- */

double traffic_peak_rate(const struct mark *marks, size_t count)
{
    double peak = 0;
    for (const struct mark *first = marks; first < marks + count; first++)
        for (const struct mark *last = first + 1; last < marks + count; last++)
            if (last->finished > first->started && last->time > first->time)
                peak = MAX(peak, (double)(last->finished - first->started) * SECOND /
                                     (double)(last->time - first->time));
    return peak;
}

/* A send is done before it has arrived, so the receiver times those. It gives the word to begin. */
static bool times_stream(const struct round *round)
{
    return round->raw->spec.verb == VERB_SEND ? round->traffic->peer_is_client
                                              : round->traffic->client;
}

static vb_status pass_signal(struct raw_link *raw, bool sends)
{
    struct channel *channel = raw->lanes->channel;
    raw->signal = (struct request){0};
    (sends ? channel->ops->send : channel->ops->receive)(channel, &raw->signal);
    for (turn_transport(raw); !raw->signal.done; turn_transport(raw))
        TRY(raw_link_idle(raw));
    if (!sends)
        channel->ops->release(channel, &raw->signal);
    return VB_OK;
}

static struct flow *timed_flow(struct raw_lane *lane)
{
    return lane->channel ? &lane->receives : &lane->sends;
}

/* What one lane has to do in a round, by its flows' counts. */
struct goal {
    uint64_t sends, receives;
    uint64_t sampled;
};

/* Keeps the lane's queues full; whether it has anything left to do. */
static bool feed(struct round *round, struct raw_lane *lane, struct goal *goal, bool samples)
{
    const struct raw_link *raw = round->raw;
    struct flow *timed = timed_flow(lane);
    int64_t now = samples ? clock_now() : 0;
    for (; samples && goal->sampled < timed->finished; goal->sampled++)
        add_sample(round->tally,
                   (double)(now - lane->start_times[goal->sampled & raw->index_mask]));

    uint64_t first = timed->started;
    while (lane->receives.started < MIN(goal->receives, lane->receives.finished + raw->spec.depth))
        start_receive(round, lane);
    while (lane->sends.started < MIN(goal->sends, lane->sends.finished + raw->spec.depth))
        start_send(round, lane);
    for (; samples && first < timed->started; first++)
        lane->start_times[first & raw->index_mask] = now;
    return lane->sends.finished < goal->sends || lane->receives.finished < goal->receives;
}

static struct mark count_lanes(const struct raw_link *raw)
{
    struct mark mark = {0};
    for (int i = 0; i < raw->spec.lanes; i++) {
        mark.started += timed_flow(&raw->lanes[i])->started;
        mark.finished += timed_flow(&raw->lanes[i])->finished;
    }
    return mark;
}

static vb_status stream(struct round *round)
{
    struct raw_link *raw = round->raw;
    const struct traffic *traffic = round->traffic;
    bool times = times_stream(round), two_sided = raw->spec.verb == VERB_SEND;
    int lanes = raw->spec.lanes;
    struct goal goals[lanes];
    for (int i = 0; i < lanes; i++) {
        struct raw_lane *lane = &raw->lanes[i];
        goals[i] = (struct goal){lane->sends.started + (traffic->client ? round->count : 0),
                                 lane->receives.started + (two_sided && times ? round->count : 0),
                                 timed_flow(lane)->started};
    }
    uint64_t total = round->count * lanes, step = divide_up(total, MARKS_MAX);
    struct mark marks[MARKS_MAX + 2] = {count_lanes(raw)}, *mark = marks;
    uint64_t end = mark->finished + total;

    mark->time = clock_now();
    if (two_sided && times)
        TRY(pass_signal(raw, true));
    if (two_sided && traffic->client)
        TRY(pass_signal(raw, false));
    for (;;) {
        bool busy = false;
        for (int i = 0; i < lanes; i++)
            busy |= feed(round, &raw->lanes[i], &goals[i], times && traffic->samples_stream);
        if (!busy)
            break;
        TRY(advance(round));
        struct mark now = count_lanes(raw);
        if (now.finished >= MIN(mark->finished + step, end) && mark->finished < end) {
            now.time = clock_now();
            *++mark = now;
        }
    }
    if (times) {
        struct tally *tally = round->tally;
        tally->messages += total;
        tally->elapsed += mark->time - marks->time;
        tally->peak_rate = MAX(tally->peak_rate, traffic_peak_rate(marks, mark - marks + 1));
    }
    return VB_OK;
}

/* A writer's completions say nothing of what the other CPU sees, but a completion there does. So
 * each lane of a stream ends with an announced write, of a byte that no message uses. */
static vb_status confirm_writes(struct round *round)
{
    struct raw_link *raw = round->raw;
    if (raw->spec.verb != VERB_WRITE || raw->spec.ping_pong)
        return VB_OK;
    size_t spare = raw->half_bytes - 1;
    struct transfer seal = {TRANSFER_ANNOUNCED_WRITE, spare, raw->half_bytes + spare, 1};
    for (int i = 0; i < raw->spec.lanes; i++) {
        struct raw_lane *lane = &raw->lanes[i];
        lane->window->ops->start(lane->window, &seal);
        TRY(await(round, &lane->sends, ++lane->sends.started));
        TRY(await(round, &lane->receives, ++lane->receives.started));
    }
    return VB_OK;
}

/* ---- Data ---- */

static bool gets_data(const struct round *round)
{
    const struct raw_link_spec *spec = &round->raw->spec;
    return spec->verb == VERB_READ ? round->traffic->client
                                   : spec->ping_pong || round->traffic->peer_is_client;
}

enum chore { CHORE_PREPARE, CHORE_CHECK };

/* Every lane and place has data of its own. Gives the wrong bytes that a check finds. */
static uint64_t tend_buffers(const struct round *round, enum chore chore)
{
    const struct raw_link *raw = round->raw;
    size_t bytes = round->traffic->bytes - round->watches;
    uint64_t wrong = 0;
    for (int i = 0, index = 0; i < raw->spec.lanes; i++) {
        const struct raw_lane *lane = &raw->lanes[i];
        for (unsigned place = 0; place <= round->place_mask; place++, index++) {
            size_t offset = place_of(round, place);
            struct block out = {vb_rank(raw->comm), index, lane->out + offset, bytes};
            struct block in = {raw->peer, index, lane->in + offset, bytes};
            if (chore == CHORE_PREPARE) {
                pattern_fill(&round->pattern, out);
                pattern_poison(&round->pattern, in);
            } else if (gets_data(round)) {
                wrong += pattern_count_wrong(&round->pattern, in);
            }
        }
        if (chore == CHORE_PREPARE && round->watches)
            lane->in[bytes] = 0;
    }
    return wrong;
}

/* ---- Rounds ---- */

static vb_status make_room(struct tally *tally, uint64_t more)
{
    size_t wanted = MIN(tally->sampled + more, SAMPLES_MAX);
    if (wanted <= tally->capacity)
        return VB_OK;
    double *samples = heap_resize(tally->samples, wanted, sizeof *samples);
    if (!samples)
        return VB_ERR_NOMEM;
    /* Now, so that no page fault is timed. */
    memset(samples + tally->capacity, 0, (wanted - tally->capacity) * sizeof *samples);
    tally->samples = samples;
    tally->capacity = wanted;
    return VB_OK;
}

static vb_status drive(struct round *round)
{
    const struct raw_link_spec *spec = &round->raw->spec;
    if (!spec->ping_pong)
        return stream(round);
    if (round->traffic->client)
        return time_pings(round);
    return spec->verb == VERB_READ ? VB_OK : serve_pings(round);
}

/* Sleeps until the peer is here too, and then runs the phase with the lock. */
static vb_status after_peer(struct round *round, vb_status (*phase)(struct round *))
{
    struct raw_link *raw = round->raw;
    char word = 0, answer;
    TRY(peer_swap(raw->comm, raw->peer, &word, &answer, 1));
    lock_acquire(&raw->context->lock);
    raw_link_moved(raw);
    vb_status status = raw->context->fault == VB_OK ? phase(round) : raw_link_check(raw);
    lock_release(&raw->context->lock);
    return status;
}

static vb_status run_round(struct raw_link *raw, const struct traffic *traffic, uint64_t count,
                           struct tally *tally, uint64_t *wrong)
{
    const struct window *window = raw->lanes->window;
    struct round round = {
        .raw = raw,
        .traffic = traffic,
        .tally = tally,
        .count = count,
        .stride = round_up(traffic->bytes, CACHE_LINE),
        .watches = window && traffic->bytes <= window->ordered_bytes,
        .pattern = {VB_U8, .ranks = vb_size(raw->comm), .seed = hash_mix(traffic->bytes, count)},
    };
    size_t places = raw->spec.ping_pong ? 1 : MIN(count, RAW_LINK_CYCLE_BYTES / round.stride);
    while (2 * (round.place_mask + 1) <= places)
        round.place_mask = 2 * round.place_mask + 1;
    if (raw->spec.ping_pong || traffic->samples_stream)
        TRY(make_room(tally, count * raw->spec.lanes));
    tend_buffers(&round, CHORE_PREPARE);

    TRY(after_peer(&round, drive));
    TRY(after_peer(&round, confirm_writes));
    *wrong += tend_buffers(&round, CHORE_CHECK);
    return VB_OK;
}

/* Rounds grow until the rest of the time fits in one. A rank that times nothing has no wish. */
static uint64_t wished_count(const struct tally *tally, const struct raw_link *raw, uint64_t last,
                             int64_t duration)
{
    if (!tally->messages)
        return UINT64_MAX;
    double each = (double)MAX(tally->elapsed, 1) * raw->spec.lanes / (double)tally->messages;
    double fitting = ceil((double)MAX(duration - tally->elapsed, 0) / each);
    return (uint64_t)MIN(fitting, (double)(last * ROUND_GROWTH));
}

static vb_status run_rounds(struct raw_link *raw, const struct traffic *traffic,
                            struct tally *tally, uint64_t *wrong)
{
    /* The first message pays for mappings, scratch and cold caches. */
    struct tally unused = {0};
    vb_status status = run_round(raw, traffic, 1, &unused, wrong);
    free(unused.samples);
    TRY(status);
    if (!traffic->seconds)
        return run_round(raw, traffic, traffic->iterations, tally, wrong);
    for (uint64_t count = ROUND_GROWTH, theirs; count; count = MIN(count, theirs)) {
        TRY(run_round(raw, traffic, count, tally, wrong));
        count = wished_count(tally, raw, count, traffic->seconds * SECOND);
        TRY(peer_swap(raw->comm, raw->peer, &count, &theirs, sizeof count));
    }
    return VB_OK;
}

static void summarize(struct tally *tally, struct outcome *outcome)
{
    outcome->messages = tally->messages;
    outcome->rate = (double)tally->messages * SECOND / (double)MAX(tally->elapsed, 1);
    outcome->peak_rate = tally->peak_rate;
    if (!tally->sampled)
        return;
    struct spread *times = &outcome->times;
    size_t kept = MIN(tally->sampled, SAMPLES_MAX);
    percentiles_take(tally->samples, kept, times->percentile);
    times->percentile[PERCENTILE_MAX] = tally->most;
    times->p999 = tally->samples[divide_up(kept * 999, 1000) - 1];
    times->least = tally->least;
    times->mean = tally->sum / (double)tally->sampled;
    times->deviation =
        sqrt(MAX(tally->squares / (double)tally->sampled - times->mean * times->mean, 0));
}

/* Only the client has any. Past SAMPLES_MAX, they lie in a ring. */
static vb_status share_samples(struct raw_link *raw, const struct tally *tally,
                               struct samples *samples)
{
    size_t own = MIN(tally->sampled, SAMPLES_MAX), theirs;
    TRY(peer_swap(raw->comm, raw->peer, &own, &theirs, sizeof own));
    samples->count = MAX(own, theirs);
    if (!(samples->values = heap_calloc(samples->count + 1, sizeof(double))))
        return VB_ERR_NOMEM;
    for (size_t i = 0; tally->samples && i < own; i++)
        samples->values[i] = tally->samples[(tally->sampled - own + i) % SAMPLES_MAX];
    return own ? vb_send(raw->comm, samples->values, own, VB_F64, raw->peer, 0, NULL, NULL)
               : vb_recv(raw->comm, samples->values, theirs, VB_F64, raw->peer, 0, NULL, NULL);
}

vb_status traffic_measure(struct raw_link *raw, const struct traffic *traffic,
                          struct outcome *outcome)
{
    struct tally tally = {0};
    struct outcome own = {0}, theirs;
    vb_status status = run_rounds(raw, traffic, &tally, &own.wrong);
    if (status == VB_OK && traffic->samples)
        status = share_samples(raw, &tally, traffic->samples);
    summarize(&tally, &own);
    free(tally.samples);
    TRY(status);
    TRY(peer_swap(raw->comm, raw->peer, &own, &theirs, sizeof own));
    *outcome = (struct outcome){
        .messages = MAX(own.messages, theirs.messages),
        .rate = own.rate + theirs.rate,
        .peak_rate = own.peak_rate + theirs.peak_rate,
        .times = own.times.mean > theirs.times.mean ? own.times : theirs.times,
        .wrong = own.wrong + theirs.wrong,
    };
    return VB_OK;
}
