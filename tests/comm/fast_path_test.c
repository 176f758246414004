/* The fast path must do just what the general path does. A small blocking call takes the first, and
 * an asynchronous one the second. */
#include <string.h>

#include "session/session.h"
#include "tests/support/job.h"
#include "tests/support/steady.h"

#define RANKS_MAX 5
#define BUFFER_BYTES (RANKS_MAX * CACHED_BYTES_MAX)

struct small_call {
    enum collective kind;
    vb_dtype dtype;
    vb_op op;
    vb_algo algo;
    size_t count;
    int root;
    bool in_place;
};

struct outcome {
    uint64_t bytes_sent, bytes_staged;
    _Alignas(8) uint8_t in[BUFFER_BYTES], out[BUFFER_BYTES];
};

/* The fast path makes no Work. */
static uint64_t works_made(vb_comm *comm)
{
    lock_acquire(&comm->engine->lock);
    uint64_t serials = comm->engine->serials;
    lock_release(&comm->engine->lock);
    return serials;
}

static vb_status start(vb_comm *comm, const struct small_call *call, uint8_t *in, uint8_t *out,
                       vb_work **work)
{
    vb_opts opts = VB_OPTS_INIT;
    opts.algo = call->algo;
    size_t count = call->count, own = call->in_place * count * vb_dtype_size(call->dtype);
    own *= vb_rank(comm);
    out = call->in_place ? in : out;
    switch (call->kind) {
    case COLLECTIVE_ALLREDUCE:
        return vb_allreduce(comm, in, out, count, call->dtype, call->op, &opts, work);
    case COLLECTIVE_REDUCE:
        return vb_reduce(comm, in, out, count, call->dtype, call->op, call->root, &opts, work);
    case COLLECTIVE_REDUCE_SCATTER:
        return vb_reduce_scatter(comm, in, out + own, count, call->dtype, call->op, &opts, work);
    case COLLECTIVE_BROADCAST:
        return vb_broadcast(comm, in, count, call->dtype, call->root, &opts, work);
    case COLLECTIVE_ALLGATHER:
        return vb_allgather(comm, in + own, out, count, call->dtype, &opts, work);
    case COLLECTIVE_GATHER:
        return vb_gather(comm, in + own, out, count, call->dtype, call->root, &opts, work);
    case COLLECTIVE_SCATTER:
        return vb_scatter(comm, in, out + own, count, call->dtype, call->root, &opts, work);
    case COLLECTIVE_ALLTOALL:
        return vb_alltoall(comm, in, out, count, call->dtype, &opts, work);
    default:
        return vb_barrier(comm, &opts, work);
    }
}

/* With some to spare, which must stay as they are. */
static size_t bytes_touched(vb_comm *comm, const struct small_call *call)
{
    return MIN(vb_size(comm) * call->count * vb_dtype_size(call->dtype) + KIB, BUFFER_BYTES);
}

/* The bytes make finite floats of many sizes, so the order of a reduction shows in its bits. Each
 * rank draws whether its input and its output lie in `pooled`. */
static void run(vb_comm *comm, const struct small_call *call, uint64_t seed, bool blocking,
                struct outcome *pooled, struct outcome *outcome)
{
    size_t bytes = bytes_touched(comm, call);
    seed = hash_mix(seed, vb_rank(comm));
    uint8_t *in = (seed >> 8) % 4 ? outcome->in : pooled->in;
    uint8_t *out = (seed >> 16) % 4 ? outcome->out : pooled->out;
    for (size_t i = 0; i < bytes; i++)
        in[i] = ((seed = hash_mix(seed, i)) & 0x8b) | 0x30;
    memset(out, 0x5a, bytes);
    vb_counters before = counters_of(comm);
    vb_work *work;
    MUST(start(comm, call, in, out, blocking ? NULL : &work));
    if (!blocking)
        MUST(vb_wait(work));
    vb_counters after = counters_of(comm);
    outcome->bytes_sent = after.shm_bytes + after.tcp_bytes - before.shm_bytes - before.tcp_bytes;
    outcome->bytes_staged = after.staged_bytes - before.staged_bytes;
    memmove(outcome->in, in, bytes);
    memmove(outcome->out, out, bytes);
}

static struct small_call draw_call(uint64_t seed, int number, int size)
{
    static const vb_dtype dtypes[] = {VB_F32, VB_BF16, VB_F16, VB_F64, VB_I8};
    static const vb_op ops[] = {VB_SUM, VB_AVG, VB_PROD, VB_MAX};
    struct small_call call = {.kind = number % COLLECTIVE_COUNT,
                              .algo = number / COLLECTIVE_COUNT % ALGO_COUNT,
                              .dtype = dtypes[(seed >> 8) % COUNT_OF(dtypes)],
                              .op = ops[(seed >> 16) % COUNT_OF(ops)],
                              .root = (int)((seed >> 24) % size),
                              .in_place = seed >> 32 & 1};
    size_t most = STEP_BUFFERED_BYTES / vb_dtype_size(call.dtype);
    size_t most_on_host = CACHED_BYTES_MAX / vb_dtype_size(call.dtype);
    call.count =
        (size_t[]){0, 1, 7, most - 1, most, most + 1, 3 * most, most_on_host}[(seed >> 40) % 8];
    return call;
}

/* Each call runs on the general path, then on the fast path, and then on both at once. */
static void compare_paths(vb_comm *comm, int rank, int size)
{
    enum { CALLS = 2 * COLLECTIVE_COUNT * ALGO_COUNT };
    static struct outcome general, other;
    void *pooled;
    MUST(vb_alloc(comm, sizeof(struct outcome), &pooled));
    uint64_t works_before = works_made(comm), asynchronous = 0, longer = 0;
    for (int number = 0; number < CALLS; number++) {
        uint64_t seed = hash_mix(hash_mix(0, number), size);
        struct small_call call = draw_call(seed, number, size);
        check_context("call %d", number);
        run(comm, &call, seed, false, pooled, &general);
        asynchronous++;
        for (int mixed = 0; mixed < 2; mixed++) {
            bool blocking = !mixed || (seed >> (48 + rank) & 1);
            run(comm, &call, seed, blocking, pooled, &other);
            asynchronous += !blocking;
            longer += blocking && call.count * vb_dtype_size(call.dtype) > STEP_BUFFERED_BYTES;
            CHECK_EQ(general.bytes_sent, other.bytes_sent);
            if (job_network() == ON_SHM) /* TCP also stages each message that comes early */
                CHECK_EQ(general.bytes_staged, other.bytes_staged);
            CHECK(memcmp(general.in, other.in, bytes_touched(comm, &call)) == 0);
            CHECK(memcmp(general.out, other.out, bytes_touched(comm, &call)) == 0);
        }
    }
    /* A slow peer makes the fast path hand over, but some calls wait for nobody. A rank on its own
     * takes the general path only until it has a spare step, and for the longer calls. */
    uint64_t blocking = 3 * CALLS - asynchronous;
    uint64_t as_work = works_made(comm) - works_before - asynchronous;
    CHECK(as_work < (size == 1 ? longer + (blocking - longer) / 10 : blocking));
}

JOB_OF(fast_path, matches_the_general_path, compare_paths, .ranks = 1, .up_to = RANKS_MAX,
       .networks = ON_EACH)
/* With no spinning, it hands over at the first message that has not come. */
JOB_OF(fast_path, hands_over_at_any_step, compare_paths, .ranks = 4, .networks = ON_EACH,
       .settings = "VERBENA_SPIN_US=0")
JOB_OF(fast_path, hands_over_a_send_that_is_still_staging, compare_paths, .ranks = 2, .up_to = 3,
       .settings = "LATE_EXECUTOR=7 VERBENA_CHUNK_BYTES=4096")

/* The root of a broadcast waits for nobody, if it sends a copy. */
JOB(fast_path, takes_longer_calls_only_from_outside_the_pool, .ranks = 2)
{
    static char ordinary[8 * KIB];
    void *buffers[] = {NULL, ordinary};
    MUST(vb_alloc(comm, sizeof ordinary, &buffers[0]));
    for (int outside = 0; outside < 2; outside++) {
        int fast = 0;
        for (int call = 0; call < 100; call++) {
            MUST(vb_barrier(comm, NULL, NULL));
            uint64_t before = works_made(comm);
            MUST(vb_broadcast(comm, buffers[outside], sizeof ordinary, VB_U8, 0, NULL, NULL));
            fast += works_made(comm) == before;
        }
        CHECK(rank == 1 || (fast > 0) == outside);
    }
}

/* Makes allreduces of so many lengths, and gives how many found their schedule in the cache. */
static size_t count_hits(vb_comm *comm, size_t shortest, size_t lengths)
{
    struct schedule_cache *cache = &comm->communicator->collectives.schedules;
    uint8_t values[STEP_BUFFERED_BYTES];
    struct operation operation = operation_agree_on(values, 1, VB_U8, VB_SUM);
    size_t hits = 0;
    for (size_t count = shortest; count < shortest + lengths; count++) {
        operation.call.count = count;
        hits += schedule_cache_find(cache, &operation) != NULL;
        memset(values, 1, sizeof values);
        MUST(vb_allreduce(comm, values, values, count, VB_U8, VB_SUM, NULL, NULL));
        CHECK(values[count - 1] == vb_size(comm) && values[count] == 1);
        CHECK(cache->count <= CACHED_SCHEDULES);
    }
    return hits;
}

static size_t count_settled_hits(vb_comm *comm, size_t shortest, size_t lengths)
{
    for (int cycle = 0; cycle < 8; cycle++)
        count_hits(comm, shortest, lengths);
    return count_hits(comm, shortest, lengths);
}

/* A cycle that fits, one that is a tenth too long, and a new one in a cache full of the old. */
JOB(fast_path, keeps_the_schedules_of_a_long_cycle, .ranks = 1, .up_to = 2)
{
    enum { TOO_MANY = CACHED_SCHEDULES * 11 / 10 };
    CHECK_EQ(count_settled_hits(comm, 1, CACHED_SCHEDULES), CACHED_SCHEDULES);
    CHECK(count_settled_hits(comm, 1, TOO_MANY) > TOO_MANY * 2 / 3);
    CHECK_EQ(count_settled_hits(comm, 500, CACHED_SCHEDULES / 2), CACHED_SCHEDULES / 2);
}

/* The background thread listens for the receives, and must give way. */
JOB(fast_path, stays_open_beside_pending_receives, .ranks = 1)
{
    enum { GROUPS = 100, IN_A_ROW = 20 };
    vb_comm *groups[GROUPS];
    vb_work *works[GROUPS];
    int32_t values[GROUPS], sum = 1;
    for (int i = 0; i < GROUPS; i++) {
        MUST(vb_split(comm, 0, 0, &groups[i]));
        MUST(vb_recv(groups[i], &values[i], 1, VB_I32, 0, 0, NULL, &works[i]));
    }
    for (int fast = 0; fast < IN_A_ROW;) {
        uint64_t before = works_made(comm);
        MUST(vb_allreduce(comm, &sum, &sum, 1, VB_I32, VB_SUM, NULL, NULL));
        fast = works_made(comm) == before ? fast + 1 : 0;
    }
    for (int32_t i = 0; i < GROUPS; i++) {
        MUST(vb_send(groups[i], &i, 1, VB_I32, 0, 0, NULL, NULL));
        MUST(vb_wait(works[i]));
        CHECK_EQ(values[i], i);
        MUST(vb_finalize(groups[i]));
    }
}
