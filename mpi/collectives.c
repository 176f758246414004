/* All ranks must take the same way, and do not talk about it. So the decision rests only on what
 * MPI makes them agree on:
 *
 *     the communicator, the call, and whether it blocks
 *     a reduction's count, datatype and operation
 *     the bytes of a block, where every rank knows them; never a datatype's shape, or an address
 *
 * A rank with a bad argument also passes its call on. MPI refuses that before it sends anything, so
 * the ranks stay in step. An argument that MPI ignores on a rank is never looked at. */
#include "collectives.h"

#include <stdio.h>
#include <string.h>

#include "errors.h"
#include "requests.h"
#include "summary.h"

#define EVERY_RANK (-1)
/* Verbena polls MPI only in a call that has to wait, but a peer may need this rank's sends. */
#define CALLS_PER_POLL 128

#define EVEN(address, elements, datatype, block_total)                                             \
    ((struct buffer){.base = (char *)(address),                                                    \
                     .type = (datatype),                                                           \
                     .blocks = (block_total),                                                      \
                     .count = (elements)})
#define DENSE(address, length)                                                                     \
    ((struct buffer){.base = (char *)(address),                                                    \
                     .type = MPI_BYTE,                                                             \
                     .blocks = 1,                                                                  \
                     .count = (MPI_Count)(length),                                                 \
                     .layout = {1, 1, true},                                                       \
                     .bytes = (length)})
#define UNEVEN(address, block_counts, places, datatype, block_total)                               \
    ((struct buffer){.base = (char *)(address),                                                    \
                     .type = (datatype),                                                           \
                     .blocks = (block_total),                                                      \
                     .count = -1,                                                                  \
                     .counts = (block_counts),                                                     \
                     .displacements = (places)})

/* ---- Deciding. Each of these gives false if the call is to be passed on. ---- */

INLINE bool conclude(const struct call *call, enum outcome outcome)
{
    if (__builtin_expect(layer.counts_calls, false))
        summary_count(call->kind, call->request, outcome);
    return outcome == CARRIED;
}

INLINE bool begin(struct call *call, enum collective kind, MPI_Comm comm, MPI_Request *request)
{
    *call = (struct call){kind, communicator_find(comm), request};
    return call->communicator || conclude(call, FOREIGN_COMMUNICATOR);
}

INLINE bool require(const struct call *call, bool is_valid)
{
    return is_valid || conclude(call, BAD_ARGUMENT);
}

INLINE bool check_root(const struct call *call, int root)
{
    return require(call, root >= 0 && root < call->communicator->size);
}

/* Negative if a count is, or if they overflow. */
static MPI_Count add_up(struct integers counts, int blocks)
{
    MPI_Count sum = 0;
    for (int block = 0; block < blocks; block++)
        if (!counts.values || integer_at(counts, block) < 0 ||
            __builtin_add_overflow(sum, integer_at(counts, block), &sum))
            return -1;
    return sum;
}

/* Fills in the layout and the bytes. The datatype of a buffer with no elements does not matter. */
INLINE bool measure(const struct call *call, struct buffer *buffer)
{
    MPI_Count elements = -1;
    if (buffer->displacements.values)
        elements = add_up(buffer->counts, buffer->blocks);
    else if (__builtin_mul_overflow(buffer->count, buffer->blocks, &elements))
        elements = -1;
    return require(call, elements >= 0 && buffer->base != MPI_IN_PLACE &&
                             (!elements || (datatype_describe(buffer->type, &buffer->layout) &&
                                            !__builtin_mul_overflow(elements, buffer->layout.size,
                                                                    &buffer->bytes))));
}

INLINE bool find_reduction(const struct call *call, MPI_Datatype type, MPI_Op op,
                           struct reduction *reduction)
{
    return datatype_find_reduction(type, op, reduction) || conclude(call, NO_SUCH_REDUCTION);
}

INLINE bool wins(const struct call *call, size_t bytes)
{
    return (!policy_passes_on(call->kind, call->request, bytes) &&
            (call->communicator->size > 1 || layer.carries_all)) ||
           conclude(call, MPI_IS_FASTER);
}

INLINE bool is_worthwhile(const struct call *call, size_t block_bytes)
{
    return block_bytes ? wins(call, block_bytes) : conclude(call, NO_DATA);
}

/* ---- Carrying. After an error in the call, the rest of these do no harm. ----
 *
 * What is out of line gets a copy of the call or the buffer, made field by field. So the compiler
 * can keep those in registers, and drop most of their fields. */

INLINE void take_on(struct call *call, MPI_Comm comm)
{
    call->is_retry = call->communicator->is_retrying;
    if (__builtin_expect(call->is_retry, false))
        call->communicator->is_retrying = false;
    else
        conclude(call, CARRIED);
    if (__builtin_expect(++call->communicator->calls % CALLS_PER_POLL == 0, false))
        layer_advance_mpi(NULL);
    if (__builtin_expect(!call->communicator->group, false))
        call->error = communicator_open(call->communicator, comm);
}

OUT_OF_LINE static int refuse_own_block(size_t one, size_t other)
{
    char text[160];
    snprintf(
        text, sizeof text,
        "the send and receive arguments disagree on this rank's own block: %zu bytes against %zu",
        one, other);
    return error_make(MPI_ERR_COUNT, text);
}

INLINE void check_own_block(struct call *call, size_t one, size_t other)
{
    if (one != other)
        call->error = refuse_own_block(one, other);
}

OUT_OF_LINE static int make_copy(const struct buffer *buffer, struct staging **staging, int first,
                                 int end)
{
    int code = buffer->layout.is_dense ? staging_create_from_device(buffer, staging)
                                       : staging_create(buffer, staging);
    return code || !*staging ? code : staging_pack(*staging, first, end);
}

/* It packs the blocks from `first` up to `end`. */
INLINE char *stage(struct call *call, const struct buffer *buffer, struct staging **staging,
                   int first, int end)
{
    struct staging *made = NULL;
    struct buffer copy = {buffer->base,
                          buffer->type,
                          buffer->blocks,
                          buffer->count,
                          buffer->counts,
                          buffer->displacements,
                          {buffer->layout.size, buffer->layout.extent, buffer->layout.is_dense},
                          buffer->bytes};
    call->error = call->error ?: make_copy(&copy, &made, first, end);
    *staging = made;
    return made ? made->data : buffer->base;
}

INLINE bool needs_staging(const struct call *call, const struct buffer *buffer)
{
    return __builtin_expect(!buffer->layout.is_dense || call->is_retry, false) && buffer->bytes;
}

/* These two give the address for Verbena. */
INLINE char *input(struct call *call, const struct buffer *buffer)
{
    return needs_staging(call, buffer) ? stage(call, buffer, &call->input, 0, buffer->blocks)
                                       : buffer->base;
}

/* The blocks from `first` up to `end` hold input too. */
INLINE char *output(struct call *call, const struct buffer *buffer, int first, int end)
{
    return needs_staging(call, buffer) ? stage(call, buffer, &call->output, first, end)
                                       : buffer->base;
}

/* Verbena gives these two before it has sent anything, or else once the group has failed. */
static bool deserves_retry(const struct call *call, vb_status status)
{
    return !call->is_retry && (status == VB_ERR_INVALID || status == VB_ERR_NOMEM);
}

OUT_OF_LINE static int finish_slowly(struct call *call, MPI_Comm comm, vb_status status)
{
    if (deserves_retry(call, status)) {
        staging_free(call->input);
        staging_free(call->output);
        call->communicator->is_retrying = true;
        return TRY_AGAIN;
    }
    int code = call->work ? request_start(call) : call_end(call, status);
    if (code == MPI_SUCCESS)
        return code;
    if (call->request)
        *call->request = MPI_REQUEST_NULL;
    return error_raise(comm, code);
}

INLINE int finish(const struct call *call, MPI_Comm comm, vb_work *work, vb_status status)
{
    if (__builtin_expect(status == VB_OK && !call->error && !work && !call->input && !call->output,
                         true))
        return MPI_SUCCESS;
    struct call copy = {call->kind,  call->communicator, call->request, work,
                        call->input, call->output,       call->error,   call->is_retry};
    return finish_slowly(&copy, comm, status);
}

/* Calls one of Verbena's operations with the arguments between the group and the Work. */
#define RUN(call, comm, operation, ...)                                                            \
    ({                                                                                             \
        vb_work *work = NULL;                                                                      \
        vb_status status = (call)->error ? VB_OK                                                   \
                                         : operation((call)->communicator->group, __VA_ARGS__,     \
                                                     (call)->request ? &work : NULL);              \
        finish(call, comm, work, status);                                                          \
    })

int carry_barrier(MPI_Comm comm, MPI_Request *request)
{
    struct call call;
    if (!begin(&call, BARRIER, comm, request) || !wins(&call, NO_SHARED_SIZE))
        return PASS_ON;
    take_on(&call, comm);
    return RUN(&call, comm, vb_barrier, NULL);
}

int carry_bcast(void *buffer, MPI_Count count, MPI_Datatype type, int root, MPI_Comm comm,
                MPI_Request *request)
{
    struct call call;
    struct buffer data = EVEN(buffer, count, type, 1);
    if (!begin(&call, BCAST, comm, request) || !measure(&call, &data) ||
        !is_worthwhile(&call, data.bytes) || !check_root(&call, root))
        return PASS_ON;
    take_on(&call, comm);
    char *bytes =
        root == call.communicator->rank ? input(&call, &data) : output(&call, &data, 0, 0);
    return RUN(&call, comm, vb_broadcast, bytes, data.bytes, VB_U8, root, NULL);
}

/* ---- Reductions ---- */

INLINE bool takes_reduction(const struct call *call, MPI_Count count, MPI_Datatype type, MPI_Op op,
                            struct reduction *reduction)
{
    size_t bytes = 0;
    return find_reduction(call, type, op, reduction) &&
           require(call, count >= 0 && !__builtin_mul_overflow(count, reduction->size, &bytes)) &&
           is_worthwhile(call, bytes);
}

/* Gives the addresses for Verbena. In place, `in` becomes that of the input too. */
INLINE void place_operands(struct call *call, const void **in, size_t in_bytes, void **out,
                           size_t out_bytes)
{
    *in = input(call, &DENSE(*in == MPI_IN_PLACE ? *out : *in, in_bytes));
    *out = output(call, &DENSE(*out, out_bytes), 0, 0);
}

int carry_allreduce(const void *in, void *out, MPI_Count count, MPI_Datatype type, MPI_Op op,
                    MPI_Comm comm, MPI_Request *request)
{
    struct call call;
    struct reduction how;
    if (!begin(&call, ALLREDUCE, comm, request) || !takes_reduction(&call, count, type, op, &how) ||
        !require(&call, out != MPI_IN_PLACE))
        return PASS_ON;
    take_on(&call, comm);
    place_operands(&call, &in, count * how.size, &out, count * how.size);
    return RUN(&call, comm, vb_allreduce, in, out, count * how.parts, how.dtype, how.op, NULL);
}

int carry_reduce(const void *in, void *out, MPI_Count count, MPI_Datatype type, MPI_Op op, int root,
                 MPI_Comm comm, MPI_Request *request)
{
    struct call call;
    struct reduction how;
    if (!begin(&call, REDUCE, comm, request) || !takes_reduction(&call, count, type, op, &how) ||
        !check_root(&call, root) ||
        !require(&call, (root == call.communicator->rank ? out : in) != MPI_IN_PLACE))
        return PASS_ON;
    take_on(&call, comm);
    size_t bytes = count * how.size;
    place_operands(&call, &in, bytes, &out, root == call.communicator->rank ? bytes : 0);
    return RUN(&call, comm, vb_reduce, in, out, count * how.parts, how.dtype, how.op, root, NULL);
}

/* In place, MPI wants this rank's result at the start of the input, where Verbena may still be
 * reading another rank's block. So the result goes through a copy, unless its block is that one. */
static void *place_result(struct call *call, void *out, size_t bytes, bool block_is_first)
{
    if (block_is_first || !bytes || call->output || call->error)
        return out;
    struct staging *made = NULL;
    call->error = staging_create(&DENSE(out, bytes), &made);
    call->output = made;
    return made ? made->data : out;
}

int carry_reduce_scatter_block(const void *in, void *out, MPI_Count count, MPI_Datatype type,
                               MPI_Op op, MPI_Comm comm, MPI_Request *request)
{
    struct call call;
    struct reduction how;
    if (!begin(&call, REDUCE_SCATTER_BLOCK, comm, request) ||
        !takes_reduction(&call, count, type, op, &how) || !require(&call, out != MPI_IN_PLACE))
        return PASS_ON;
    take_on(&call, comm);
    bool in_place = in == MPI_IN_PLACE;
    size_t bytes = count * how.size;
    place_operands(&call, &in, bytes * call.communicator->size, &out, bytes);
    if (in_place)
        out = place_result(&call, out, bytes, call.communicator->rank == 0);
    return RUN(&call, comm, vb_reduce_scatter, in, out, count * how.parts, how.dtype, how.op, NULL);
}

/* Rounded up, so that it is 0 only if all blocks are empty. */
static size_t mean_of(size_t total, int blocks)
{
    return total / blocks + (total % blocks != 0);
}

int carry_reduce_scatter(const void *in, void *out, struct integers counts, MPI_Datatype type,
                         MPI_Op op, MPI_Comm comm, MPI_Request *request)
{
    struct call call;
    struct reduction how;
    if (!begin(&call, REDUCE_SCATTER, comm, request))
        return PASS_ON;
    int rank = call.communicator->rank, size = call.communicator->size;
    MPI_Count total = add_up(counts, size);
    if (!require(&call, total >= 0 && out != MPI_IN_PLACE) ||
        !takes_reduction(&call, (MPI_Count)mean_of(total, size), type, op, &how))
        return PASS_ON;
    take_on(&call, comm);
    bool in_place = in == MPI_IN_PLACE;
    size_t bytes = integer_at(counts, rank) * how.size;
    place_operands(&call, &in, total * how.size, &out, bytes);
    if (in_place)
        out = place_result(&call, out, bytes, add_up(counts, rank) == 0);
    size_t *parts = call.communicator->in.counts;
    bool is_even = true;
    for (int block = 0; block < size && !call.error; block++) {
        parts[block] = integer_at(counts, block) * how.parts;
        is_even &= parts[block] == parts[0];
    }
    /* Only the even forms have a fast path. */
    return is_even ? RUN(&call, comm, vb_reduce_scatter, in, out, parts[0], how.dtype, how.op, NULL)
                   : RUN(&call, comm, vb_reduce_scatterv, in, out, parts, how.dtype, how.op, NULL);
}

/* ---- Blocks of one size ---- */

/* For a call with this rank's `own` block on one side and, if `has_all`, the blocks of all ranks on
 * the other. Gives the bytes of a block, or 0 to pass the call on. */
INLINE size_t takes_blocks(struct call *call, MPI_Comm comm, struct buffer *own, struct buffer *all,
                           bool has_all)
{
    bool in_place = has_all && own->base == MPI_IN_PLACE;
    if (!measure(call, in_place ? all : own))
        return 0;
    size_t bytes = in_place ? all->count * all->layout.size : own->count * own->layout.size;
    if (!is_worthwhile(call, bytes) || (has_all && !in_place && !measure(call, all)))
        return 0;
    take_on(call, comm);
    if (has_all)
        check_own_block(call, bytes, all->count * all->layout.size);
    return bytes;
}

INLINE int gather(struct call *call, MPI_Comm comm, struct buffer own, struct buffer all, int root)
{
    int rank = call->communicator->rank;
    bool has_all = root == rank || root == EVERY_RANK, in_place = own.base == MPI_IN_PLACE;
    size_t bytes = takes_blocks(call, comm, &own, &all, has_all);
    if (!bytes)
        return PASS_ON;
    char *out = has_all ? output(call, &all, rank, rank + in_place) : NULL;
    char *in = in_place ? out + rank * bytes : input(call, &own);
    return root == EVERY_RANK ? RUN(call, comm, vb_allgather, in, out, bytes, VB_U8, NULL)
                              : RUN(call, comm, vb_gather, in, out, bytes, VB_U8, root, NULL);
}

int carry_gather(const void *in, MPI_Count in_count, MPI_Datatype in_type, void *out,
                 MPI_Count out_count, MPI_Datatype out_type, int root, MPI_Comm comm,
                 MPI_Request *request)
{
    struct call call;
    if (!begin(&call, GATHER, comm, request) || !check_root(&call, root))
        return PASS_ON;
    return gather(&call, comm, EVEN(in, in_count, in_type, 1),
                  EVEN(out, out_count, out_type, call.communicator->size), root);
}

int carry_allgather(const void *in, MPI_Count in_count, MPI_Datatype in_type, void *out,
                    MPI_Count out_count, MPI_Datatype out_type, MPI_Comm comm, MPI_Request *request)
{
    struct call call;
    if (!begin(&call, ALLGATHER, comm, request))
        return PASS_ON;
    return gather(&call, comm, EVEN(in, in_count, in_type, 1),
                  EVEN(out, out_count, out_type, call.communicator->size), EVERY_RANK);
}

int carry_scatter(const void *in, MPI_Count in_count, MPI_Datatype in_type, void *out,
                  MPI_Count out_count, MPI_Datatype out_type, int root, MPI_Comm comm,
                  MPI_Request *request)
{
    struct call call;
    if (!begin(&call, SCATTER, comm, request) || !check_root(&call, root))
        return PASS_ON;
    bool is_root = root == call.communicator->rank;
    struct buffer all = EVEN(in, in_count, in_type, call.communicator->size);
    struct buffer own = EVEN(out, out_count, out_type, 1);
    size_t bytes = takes_blocks(&call, comm, &own, &all, is_root);
    if (!bytes)
        return PASS_ON;
    char *from = is_root ? input(&call, &all) : NULL;
    char *to = is_root && out == MPI_IN_PLACE ? from + root * bytes : output(&call, &own, 0, 0);
    return RUN(&call, comm, vb_scatter, from, to, bytes, VB_U8, root, NULL);
}

int carry_alltoall(const void *in, MPI_Count in_count, MPI_Datatype in_type, void *out,
                   MPI_Count out_count, MPI_Datatype out_type, MPI_Comm comm, MPI_Request *request)
{
    struct call call;
    if (!begin(&call, ALLTOALL, comm, request))
        return PASS_ON;
    int size = call.communicator->size;
    struct buffer sent = EVEN(in, in_count, in_type, size),
                  received = EVEN(out, out_count, out_type, size);
    size_t bytes = takes_blocks(&call, comm, &sent, &received, true);
    if (!bytes)
        return PASS_ON;
    char *to = output(&call, &received, 0, in == MPI_IN_PLACE ? size : 0);
    char *from = in == MPI_IN_PLACE ? to : input(&call, &sent);
    return RUN(&call, comm, vb_alltoall, from, to, bytes, VB_U8, NULL);
}

/* ---- Blocks of several sizes ---- */

/* Once the buffer has been through `input` or `output`. */
static void list_blocks(const struct buffer *buffer, const struct staging *staging,
                        struct block_list list)
{
    for (int block = 0; block < buffer->blocks; block++) {
        list.addresses[block] =
            staging ? staging->block[block].packed : block_address(buffer, block);
        list.counts[block] = block_bytes(buffer, block);
    }
}

static bool lie_evenly(struct block_list list, int blocks)
{
    for (int block = 1; block < blocks; block++)
        if (list.counts[block] != list.counts[0] ||
            (uintptr_t)list.addresses[block] !=
                (uintptr_t)list.addresses[0] + block * list.counts[0])
            return false;
    return true;
}

int carry_allgatherv(const void *in, MPI_Count in_count, MPI_Datatype in_type, void *out,
                     struct integers out_counts, struct integers out_places, MPI_Datatype out_type,
                     MPI_Comm comm, MPI_Request *request)
{
    struct call call;
    if (!begin(&call, ALLGATHERV, comm, request))
        return PASS_ON;
    int rank = call.communicator->rank, size = call.communicator->size;
    bool in_place = in == MPI_IN_PLACE;
    struct buffer own = EVEN(in, in_count, in_type, 1),
                  all = UNEVEN(out, out_counts, out_places, out_type, size);
    if (!measure(&call, &all) || !is_worthwhile(&call, mean_of(all.bytes, size)) ||
        (!in_place && !measure(&call, &own)))
        return PASS_ON;
    take_on(&call, comm);
    if (!in_place)
        check_own_block(&call, own.bytes, block_bytes(&all, rank));
    output(&call, &all, rank, rank + in_place);
    char *from = in_place ? NULL : input(&call, &own);
    if (call.error)
        return finish(&call, comm, NULL, VB_OK);

    struct block_list to = call.communicator->out;
    list_blocks(&all, call.output, to);
    from = in_place ? to.addresses[rank] : from;
    return lie_evenly(to, size)
               ? RUN(&call, comm, vb_allgather, from, to.addresses[0], to.counts[0], VB_U8, NULL)
               : RUN(&call, comm, vb_allgather_list, from, to.addresses, to.counts, VB_U8, NULL);
}

/* In the three calls below, a rank knows only its own counts. So the sizes play no part in the
 * decision, and each call is an alltoall, which needs no more. In a gather or a scatter, its blocks
 * are empty except to or from the root. */

static int exchange(struct call *call, MPI_Comm comm, const char *name)
{
    struct block_list in = call->communicator->in, out = call->communicator->out;
    vb_opts opts = VB_OPTS_INIT;
    opts.name = name;
    return RUN(call, comm, vb_alltoall_list, (const void *const *)in.addresses, in.counts,
               out.addresses, out.counts, VB_U8, &opts);
}

static int run_rooted(struct call *call, MPI_Comm comm, struct buffer own, struct buffer all,
                      int root)
{
    const struct communicator *communicator = call->communicator;
    bool gathers = call->kind == GATHERV, is_root = root == communicator->rank;
    bool in_place = is_root && own.base == MPI_IN_PLACE;
    if (!wins(call, NO_SHARED_SIZE) || !check_root(call, root) ||
        (is_root && !measure(call, &all)) || (!in_place && !measure(call, &own)))
        return PASS_ON;
    take_on(call, comm);
    if (is_root && !in_place)
        check_own_block(call, own.bytes, block_bytes(&all, root));
    /* In place, and off the root, the buffer that was not measured has no bytes. */
    char *address = gathers ? input(call, &own) : output(call, &own, 0, 0);
    if (gathers)
        output(call, &all, root, root + in_place);
    else
        input(call, &all);
    if (call->error)
        return finish(call, comm, NULL, VB_OK);

    struct block_list one = gathers ? communicator->in : communicator->out;
    struct block_list many = gathers ? communicator->out : communicator->in;
    memset(one.counts, 0, communicator->size * sizeof *one.counts);
    memset(many.counts, 0, communicator->size * sizeof *many.counts);
    one.addresses[root] = address;
    one.counts[root] = own.bytes;
    if (is_root)
        list_blocks(&all, gathers ? call->output : call->input, many);
    if (is_root && (in_place || address == many.addresses[root]))
        one.counts[root] = many.counts[root] = 0;
    return exchange(call, comm, gathers ? "MPI_Gatherv" : "MPI_Scatterv");
}

int carry_gatherv(const void *in, MPI_Count in_count, MPI_Datatype in_type, void *out,
                  struct integers out_counts, struct integers out_places, MPI_Datatype out_type,
                  int root, MPI_Comm comm, MPI_Request *request)
{
    struct call call;
    if (!begin(&call, GATHERV, comm, request))
        return PASS_ON;
    return run_rooted(&call, comm, EVEN(in, in_count, in_type, 1),
                      UNEVEN(out, out_counts, out_places, out_type, call.communicator->size), root);
}

int carry_scatterv(const void *in, struct integers in_counts, struct integers in_places,
                   MPI_Datatype in_type, void *out, MPI_Count out_count, MPI_Datatype out_type,
                   int root, MPI_Comm comm, MPI_Request *request)
{
    struct call call;
    if (!begin(&call, SCATTERV, comm, request))
        return PASS_ON;
    return run_rooted(&call, comm, EVEN(out, out_count, out_type, 1),
                      UNEVEN(in, in_counts, in_places, in_type, call.communicator->size), root);
}

int carry_alltoallv(const void *in, struct integers in_counts, struct integers in_places,
                    MPI_Datatype in_type, void *out, struct integers out_counts,
                    struct integers out_places, MPI_Datatype out_type, MPI_Comm comm,
                    MPI_Request *request)
{
    struct call call;
    if (!begin(&call, ALLTOALLV, comm, request) || !wins(&call, NO_SHARED_SIZE))
        return PASS_ON;
    int size = call.communicator->size;
    bool in_place = in == MPI_IN_PLACE;
    struct buffer sent = UNEVEN(in, in_counts, in_places, in_type, size);
    struct buffer received = UNEVEN(out, out_counts, out_places, out_type, size);
    if (!measure(&call, &received) || (!in_place && !measure(&call, &sent)))
        return PASS_ON;
    take_on(&call, comm);
    output(&call, &received, 0, in_place ? size : 0);
    if (!in_place)
        input(&call, &sent);
    if (call.error)
        return finish(&call, comm, NULL, VB_OK);

    list_blocks(&received, call.output, call.communicator->out);
    list_blocks(in_place ? &received : &sent, in_place ? call.output : call.input,
                call.communicator->in);
    return exchange(&call, comm, NULL);
}
