/* usage: random_calls SEED STEPS FOLDER
 *
 * Makes random MPI calls, and writes a digest of each one's buffers to FOLDER/RANK. A correct MPI
 * always writes the same, so tests/mpi/check compares a run with the layer to one without.
 *
 * The ranks draw alike what MPI makes them agree on. Each draws the rest for itself: its datatypes,
 * its displacements, whether it uses a large-count form, and how it waits. */
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define RANKS_MAX 16
#define COMMUNICATORS 5
#define PENDING_MAX 6
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

static int world_rank;
static FILE *digests;
static MPI_Comm communicators[COMMUNICATORS];

/* ---- Drawing ---- */

static uint64_t shared, own;

static unsigned draw(uint64_t *state, size_t bound)
{
    uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 31) * UINT64_C(0xd6e8feb86659fd93);
    bits = (bits ^ bits >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return (bits >> 32) % bound;
}

static int draw_count(void)
{
    static const unsigned bounds[] = {1, 3, 3, 40, 40, 300, 3000, 40000};
    return (int)draw(&shared, bounds[draw(&shared, COUNT_OF(bounds))] + 1);
}

/* ---- Buffers ---- */

/* One side of a call. With no memory, it is what a rank may pass where MPI ignores it. */
struct side {
    unsigned char *memory;
    size_t bytes, compared_bytes;
    void *address;
    MPI_Datatype type;
    bool owns_type;
    int count, counts[RANKS_MAX], places[RANKS_MAX];
    MPI_Count large_counts[RANKS_MAX];
    MPI_Aint large_places[RANKS_MAX];
    bool from_mpi;
};

static const struct side ignored = {.type = MPI_DATATYPE_NULL, .count = -1};

static void allocate(struct side *side, size_t bytes)
{
    side->bytes = side->compared_bytes = bytes;
    if ((side->from_mpi = draw(&own, 4) == 0))
        MPI_Alloc_mem((MPI_Aint)bytes + 1, MPI_INFO_NULL, (void *)&side->memory);
    else
        side->memory = malloc(bytes + 1);
    side->address = side->memory;
    unsigned first = draw(&own, 256);
    for (size_t i = 0; i < bytes; i++)
        side->memory[i] = first + i * 7 + (i >> 8);
}

/* Ways to describe a pair of ints. */
enum shape { TWO_INTS, CONTIGUOUS, STRIDED, REVERSED, ABSOLUTE, SHAPE_COUNT };

static MPI_Datatype make_pair(enum shape shape, void *memory)
{
    MPI_Datatype inner, pair;
    MPI_Aint address;
    MPI_Get_address(memory, &address);
    if (shape == CONTIGUOUS)
        MPI_Type_contiguous(2, MPI_INT, &pair);
    else if (shape == REVERSED)
        MPI_Type_indexed(2, (int[]){1, 1}, (int[]){1, 0}, MPI_INT, &pair);
    else if (shape == ABSOLUTE)
        MPI_Type_create_hindexed(1, (int[]){2}, &address, MPI_INT, &pair);
    else {
        MPI_Type_vector(2, 1, 2, MPI_INT, &inner);
        MPI_Type_create_resized(inner, 0, 4 * sizeof(int), &pair);
        MPI_Type_free(&inner);
    }
    MPI_Type_commit(&pair);
    return pair;
}

/* Blocks of that many pairs. Scattered ones have gaps, and may lie in reverse order. */
static struct side make_side(const int *pairs, int blocks, bool is_scattered)
{
    struct side side = {.type = MPI_INT};
    enum shape shape = draw(&own, 2) ? TWO_INTS : draw(&own, SHAPE_COUNT);
    int elements = shape == TWO_INTS ? 2 : 1, end = 0;
    is_scattered = is_scattered && draw(&own, 2);
    bool is_backwards = is_scattered && draw(&own, 2);
    for (int i = 0; i < blocks; i++) {
        int block = is_backwards ? blocks - 1 - i : i;
        end += is_scattered ? (int)draw(&own, 3) : 0;
        side.large_counts[block] = side.counts[block] = pairs[block] * elements;
        side.large_places[block] = side.places[block] = end * elements;
        end += pairs[block];
    }
    side.count = side.counts[0];
    allocate(&side, (end + 1) * sizeof(int) * (shape == STRIDED ? 4 : 2));
    if ((side.owns_type = shape != TWO_INTS))
        side.type = make_pair(shape, side.memory);
    if (shape == ABSOLUTE)
        side.address = MPI_BOTTOM;
    return side;
}

static void write_digest(int step, const char *name, struct side *side)
{
    uint64_t digest = 0;
    for (size_t i = 0; i < side->compared_bytes; i++)
        digest = (digest + side->memory[i]) * UINT64_C(0x100000001b3);
    fprintf(digests, "step %d, %s, %zu bytes: %016llx\n", step, name, side->compared_bytes,
            (unsigned long long)digest);
    if (side->from_mpi)
        MPI_Free_mem(side->memory);
    else
        free(side->memory);
}

/* ---- Calls ---- */

static struct call {
    int step;
    const char *name;
    MPI_Comm comm;
    int rank, size, root;
    bool blocks, in_place;
    struct side in, out;
} calls[PENDING_MAX];
static MPI_Request requests[2 * PENDING_MAX];
static int pending;

#define ISSUE(call, Name, name_, suffix, ...)                                                      \
    ((call)->name = #Name,                                                                         \
     (call)->blocks ? MPI_##Name##suffix(__VA_ARGS__, (call)->comm)                                \
                    : MPI_I##name_##suffix(__VA_ARGS__, (call)->comm, &requests[2 * pending]))
#define LIST(...) __VA_ARGS__

/* The second list has the arguments of the large-count form. */
#if MPI_VERSION >= 4
#define CALL_UNEVEN(call, Name, name, small, large)                                                \
    (draw(&own, 2) ? ISSUE(call, Name, name, , LIST small)                                         \
                   : ISSUE(call, Name, name, _c, LIST large))
#else
#define CALL_UNEVEN(call, Name, name, small, large) ISSUE(call, Name, name, , LIST small)
#endif
#define CALL(call, Name, name, ...) CALL_UNEVEN(call, Name, name, (__VA_ARGS__), (__VA_ARGS__))

#define EVEN(side) (side).address, (side).count, (side).type
#define UNEVEN(side) (side).address, (side).counts, (side).places, (side).type
#define LARGE(side) (side).address, (side).large_counts, (side).large_places, (side).type

static struct side in_place(void)
{
    struct side side = ignored;
    side.address = MPI_IN_PLACE;
    return side;
}

static void draw_counts(const struct call *call, int *counts, bool is_even)
{
    is_even = draw(&shared, 4) == 0 || is_even;
    for (int rank = 0; rank < call->size; rank++)
        counts[rank] = is_even && rank ? counts[0] : draw_count();
}

static void barrier(struct call *call)
{
    call->name = "Barrier";
    if (call->blocks)
        MPI_Barrier(call->comm);
    else
        MPI_Ibarrier(call->comm, &requests[2 * pending]);
}

static void broadcast(struct call *call)
{
    call->out = make_side((int[]){draw_count()}, 1, false);
    CALL(call, Bcast, bcast, EVEN(call->out), call->root);
}

/* Makes this rank's block on one side and, if it has them, all ranks' on the other. */
static bool make_blocks(struct call *call, bool has_all, struct side *one, struct side *all)
{
    bool is_even = draw(&shared, 2);
    int pairs[RANKS_MAX] = {0};
    draw_counts(call, pairs, is_even);
    *one = has_all && call->in_place ? in_place() : make_side(&pairs[call->rank], 1, false);
    *all = has_all ? make_side(pairs, call->size, !is_even) : ignored;
    return is_even;
}

static void gather(struct call *call)
{
    if (make_blocks(call, call->rank == call->root, &call->in, &call->out))
        CALL(call, Gather, gather, EVEN(call->in), EVEN(call->out), call->root);
    else
        CALL_UNEVEN(call, Gatherv, gatherv, (EVEN(call->in), UNEVEN(call->out), call->root),
                    (EVEN(call->in), LARGE(call->out), call->root));
}

static void scatter(struct call *call)
{
    if (make_blocks(call, call->rank == call->root, &call->out, &call->in))
        CALL(call, Scatter, scatter, EVEN(call->in), EVEN(call->out), call->root);
    else
        CALL_UNEVEN(call, Scatterv, scatterv, (UNEVEN(call->in), EVEN(call->out), call->root),
                    (LARGE(call->in), EVEN(call->out), call->root));
}

static void allgather(struct call *call)
{
    if (make_blocks(call, true, &call->in, &call->out))
        CALL(call, Allgather, allgather, EVEN(call->in), EVEN(call->out));
    else
        CALL_UNEVEN(call, Allgatherv, allgatherv, (EVEN(call->in), UNEVEN(call->out)),
                    (EVEN(call->in), LARGE(call->out)));
}

static void alltoall(struct call *call)
{
    bool is_even = draw(&shared, 2);
    int even = draw_count(), pairs[RANKS_MAX][RANKS_MAX] = {0}, received[RANKS_MAX] = {0};
    for (int from = 0; from < call->size; from++)
        for (int to = 0; to < call->size; to++)
            pairs[from][to] = is_even                       ? even
                              : call->in_place && to < from ? pairs[to][from]
                                                            : draw_count();
    for (int from = 0; from < call->size; from++)
        received[from] = pairs[from][call->rank];
    call->in = call->in_place ? in_place() : make_side(pairs[call->rank], call->size, !is_even);
    call->out = make_side(received, call->size, !is_even);
#ifdef OPEN_MPI
    /* Its own MPI_Ialltoallv in place can send part of another rank's block. */
    call->blocks |= call->in_place && !is_even;
#endif
    if (is_even)
        CALL(call, Alltoall, alltoall, EVEN(call->in), EVEN(call->out));
    else
        CALL_UNEVEN(call, Alltoallv, alltoallv, (UNEVEN(call->in), UNEVEN(call->out)),
                    (LARGE(call->in), LARGE(call->out)));
}

/* ---- Reductions ---- */

enum family { SIGNED, UNSIGNED, REAL, COMPLEX, BOOLEAN, BYTES, PAIRS };

struct arithmetic {
    MPI_Datatype type;
    enum family family;
    MPI_Op op;
};

static MPI_Op user_op;

static void add_ints(void *in, void *inout, int *count, MPI_Datatype *type)
{
    for (int i = 0; i < 2 * *count; i++)
        ((int *)inout)[i] += ((int *)in)[i];
}

static struct arithmetic draw_arithmetic(void)
{
    const struct arithmetic types[] = {{MPI_FLOAT, REAL},
                                       {MPI_DOUBLE, REAL},
                                       {MPI_FLOAT, REAL},
                                       {MPI_DOUBLE, REAL},
                                       {MPI_SIGNED_CHAR, SIGNED},
                                       {MPI_SHORT, SIGNED},
                                       {MPI_INT, SIGNED},
                                       {MPI_LONG, SIGNED},
                                       {MPI_INT64_T, SIGNED},
                                       {MPI_UINT8_T, UNSIGNED},
                                       {MPI_UINT16_T, UNSIGNED},
                                       {MPI_UNSIGNED, UNSIGNED},
                                       {MPI_UINT64_T, UNSIGNED},
                                       {MPI_C_FLOAT_COMPLEX, COMPLEX},
                                       {MPI_C_DOUBLE_COMPLEX, COMPLEX},
                                       {MPI_C_BOOL, BOOLEAN},
                                       {MPI_BYTE, BYTES},
                                       {MPI_2INT, PAIRS}};
    const MPI_Op ops[] = {MPI_SUM,  MPI_PROD, MPI_MIN, MPI_MAX,  MPI_BAND,   MPI_BOR,
                          MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR, MPI_MAXLOC, user_op};
    static const struct {
        int first, count;
    } allowed[] = {[SIGNED] = {0, 10}, [UNSIGNED] = {0, 10}, [REAL] = {0, 4},  [COMPLEX] = {0, 2},
                   [BOOLEAN] = {7, 3}, [BYTES] = {4, 3},     [PAIRS] = {10, 2}};
    struct arithmetic drawn = types[draw(&shared, COUNT_OF(types))];
    drawn.op = ops[allowed[drawn.family].first + draw(&shared, allowed[drawn.family].count)];
    return drawn;
}

/* The values are such that no order of reducing rounds or overflows, or gives a zero a sign. */
static struct side make_operands(struct arithmetic how, int count)
{
    struct side side = {.type = how.type, .count = count};
    int size;
    MPI_Type_size(how.type, &size);
    allocate(&side, (size_t)count * size);
    size /= how.family == COMPLEX || how.family == PAIRS ? 2 : 1;
    bool is_real = how.family == REAL || how.family == COMPLEX;
    bool may_be_negative = how.family != COMPLEX &&
                           (how.family != UNSIGNED || (how.op != MPI_SUM && how.op != MPI_PROD));
    for (size_t at = 0; at < side.bytes; at += size) {
        int64_t value = may_be_negative ? (int)draw(&own, 4) - 1 : 1 + (int)draw(&own, 2);
        value = how.family == BOOLEAN ? value & 1 : is_real && !value ? 3 : value;
        if (how.family == COMPLEX && how.op == MPI_PROD && at / size % 2)
            value = 0;
        float single = (float)value;
        double twice = (double)value;
        memcpy(side.memory + at,
               !is_real    ? (void *)&value
               : size == 4 ? (void *)&single
                           : (void *)&twice,
               size);
    }
    return side;
}

static void make_reduction(struct call *call, struct arithmetic how, int in_count, int out_count)
{
    call->in = call->in_place ? in_place() : make_operands(how, in_count);
    call->out = make_operands(how, call->in_place ? in_count : out_count);
    /* MPI leaves open what becomes of the rest of the input. */
    call->out.compared_bytes = call->out.count ? call->out.bytes / call->out.count * out_count : 0;
}

static void allreduce(struct call *call)
{
    struct arithmetic how = draw_arithmetic();
    int count = draw_count();
    make_reduction(call, how, count, count);
    if (draw(&shared, 10))
        CALL(call, Allreduce, allreduce, call->in.address, call->out.address, count, how.type,
             how.op);
    else
        CALL(call, Scan, scan, call->in.address, call->out.address, count, how.type, how.op);
}

static void reduce(struct call *call)
{
    struct arithmetic how = draw_arithmetic();
    int count = draw_count();
    if (call->rank == call->root)
        make_reduction(call, how, count, count);
    else
        call->in = make_operands(how, count);
    CALL(call, Reduce, reduce, call->in.address, call->out.address, count, how.type, how.op,
         call->root);
}

static void reduce_scatter(struct call *call)
{
    struct arithmetic how = draw_arithmetic();
    bool is_even = draw(&shared, 2);
    int counts[RANKS_MAX] = {0}, total = 0;
    draw_counts(call, counts, is_even);
    for (int rank = 0; rank < call->size; rank++)
        total += counts[rank];
    make_reduction(call, how, total, counts[call->rank]);
    struct side *out = &call->out;
    for (int rank = 0; rank < call->size; rank++)
        out->large_counts[rank] = out->counts[rank] = counts[rank];
    if (is_even)
        CALL(call, Reduce_scatter_block, reduce_scatter_block, call->in.address, out->address,
             counts[0], how.type, how.op);
    else
        CALL_UNEVEN(call, Reduce_scatter, reduce_scatter,
                    (call->in.address, out->address, out->counts, how.type, how.op),
                    (call->in.address, out->address, out->large_counts, how.type, how.op));
}

/* Its requests stay pending during later collectives. */
static void send_around(struct call *call)
{
    int pairs = draw_count();
    call->name = "Isend";
    call->in = make_side(&pairs, 1, false);
    call->out = make_side(&pairs, 1, false);
    MPI_Irecv(EVEN(call->out), (call->rank + 1) % call->size, 0, call->comm,
              &requests[2 * pending]);
    MPI_Isend(EVEN(call->in), (call->rank + call->size - 1) % call->size, 0, call->comm,
              &requests[2 * pending + 1]);
}

/* ---- Waiting ---- */

static bool any_is_pending(void)
{
    for (int i = 0; i < 2 * pending; i++)
        if (requests[i] != MPI_REQUEST_NULL)
            return true;
    return false;
}

static void wait_once(unsigned way)
{
    int count = 2 * pending, flag = 0, index, indices[2 * PENDING_MAX], last = count - 1;
    MPI_Status statuses[2 * PENDING_MAX];
    while (requests[last] == MPI_REQUEST_NULL)
        last--;
    switch (way) {
    case 0:
        MPI_Wait(&requests[last], statuses);
        break;
    case 1:
        MPI_Test(&requests[last], &flag, MPI_STATUS_IGNORE);
        break;
    case 2:
        MPI_Waitall(count, requests, statuses);
        break;
    case 3:
        MPI_Testall(count, requests, &flag, statuses);
        break;
    case 4:
        MPI_Waitany(count, requests, &index, statuses);
        break;
    case 5:
        MPI_Testany(count, requests, &index, &flag, statuses);
        break;
    case 6:
        MPI_Waitsome(count, requests, &index, indices, statuses);
        break;
    case 7:
        MPI_Testsome(count, requests, &index, indices, statuses);
        break;
#if MPI_VERSION * 10 + MPI_SUBVERSION >= 41
    case 8:
        MPI_Request_get_status_all(count, requests, &flag, statuses);
        if (flag)
            MPI_Waitall(count, requests, statuses);
        break;
    case 9:
        MPI_Request_get_status_any(count, requests, &index, &flag, statuses);
        if (flag)
            MPI_Wait(&requests[index], statuses);
        break;
#endif
    default:
        MPI_Request_get_status(requests[last], &flag, statuses);
        if (flag)
            MPI_Wait(&requests[last], statuses);
    }
}

static void finish_calls(void)
{
    for (unsigned way = draw(&own, 11); any_is_pending();)
        wait_once(way);
    for (struct call *call = calls; call < calls + pending; call++) {
        write_digest(call->step, call->name, &call->in);
        write_digest(call->step, call->name, &call->out);
    }
    pending = 0;
}

static void start_call(int step, MPI_Comm comm)
{
    static void (*const kinds[])(struct call *) = {
        barrier,   broadcast, gather,         gather,         scatter,    scatter,
        allgather, allgather, alltoall,       alltoall,       allreduce,  allreduce,
        allreduce, reduce,    reduce_scatter, reduce_scatter, send_around};
    struct call *call = &calls[pending];
    *call = (struct call){step, .comm = comm, .in = ignored, .out = ignored};
    MPI_Comm_rank(comm, &call->rank);
    MPI_Comm_size(comm, &call->size);
    call->root = (int)draw(&shared, call->size);
    call->blocks = draw(&shared, 2);
    call->in_place = draw(&shared, 3) == 0;
    requests[2 * pending] = requests[2 * pending + 1] = MPI_REQUEST_NULL;
    kinds[draw(&shared, COUNT_OF(kinds))](call);
    if (call->in.owns_type)
        MPI_Type_free(&call->in.type);
    if (call->out.owns_type)
        MPI_Type_free(&call->out.type);
    pending++;
}

/* ---- Communicators ---- */

static MPI_Comm derive(MPI_Comm parent)
{
    MPI_Comm made = MPI_COMM_NULL;
    MPI_Request request;
    MPI_Group all, some;
    int rank, size;
    MPI_Comm_rank(parent, &rank);
    MPI_Comm_size(parent, &size);
    switch (draw(&shared, 6)) {
    case 0:
        MPI_Comm_dup(parent, &made);
        break;
    case 1:
        MPI_Comm_idup(parent, &made, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        break;
    case 2:
        MPI_Comm_split(parent, draw(&own, 4) == 0, (int)draw(&own, 4), &made);
        break;
    case 3:
        MPI_Comm_split_type(parent, MPI_COMM_TYPE_SHARED, -rank, MPI_INFO_NULL, &made);
        break;
    case 4:
        MPI_Cart_create(parent, 1, &size, (int[]){1}, 0, &made);
        break;
    default:
        MPI_Comm_group(parent, &all);
        MPI_Group_excl(all, size > 1, (int[]){0}, &some);
        if (rank > 0 || size == 1)
            MPI_Comm_create_group(parent, some, 1, &made);
        MPI_Group_free(&some);
        MPI_Group_free(&all);
    }
    return made;
}

static void take_step(int step)
{
    MPI_Comm comm = communicators[draw(&shared, COMMUNICATORS)];
    bool replaces = draw(&shared, 12) == 0, waits = draw(&shared, 3) == 0;
    if (replaces) {
        MPI_Comm *slot = &communicators[1 + draw(&shared, COMMUNICATORS - 1)];
        finish_calls();
        comm = step % 2 ? MPI_COMM_WORLD : comm;
        MPI_Comm made = comm == MPI_COMM_NULL ? comm : derive(comm);
        if (*slot != MPI_COMM_NULL)
            MPI_Comm_free(slot);
        *slot = made;
    } else if (comm != MPI_COMM_NULL) {
        start_call(step, comm);
    }
    if (waits || pending == PENDING_MAX)
        finish_calls();
}

int main(int argc, char **argv)
{
    int size;
    char path[4096];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    snprintf(path, sizeof path, "%s/%d", argc == 4 ? argv[3] : "", world_rank);
    if (argc != 4 || size > RANKS_MAX || !(digests = fopen(path, "w"))) {
        fprintf(stderr, "usage: random_calls SEED STEPS FOLDER, on up to %d ranks\n", RANKS_MAX);
        return MPI_Abort(MPI_COMM_WORLD, 2);
    }
    setlinebuf(digests);
    MPI_Op_create(add_ints, true, &user_op);
    communicators[0] = MPI_COMM_WORLD;
    for (int i = 1; i < COMMUNICATORS; i++)
        MPI_Comm_dup(MPI_COMM_WORLD, &communicators[i]);

    uint64_t seed = strtoull(argv[1], NULL, 10);
    for (int step = 0; step < strtol(argv[2], NULL, 10); step++) {
        shared = seed << 40 | (uint64_t)step << 8;
        own = shared + 1 + world_rank;
        take_step(step);
    }
    finish_calls();
    MPI_Op_free(&user_op);
    MPI_Finalize();
    return fclose(digests) != 0;
}
