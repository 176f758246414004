/* Device buffers, on the simulated driver. */
#include <dlfcn.h>
#include <string.h>

#include "rules.h"

static void *driver;
#define CUDA(name, parameters, ...)                                                                \
    CHECK(((int(*) parameters)dlsym(driver, #name))(__VA_ARGS__) == 0)

void load_driver(void)
{
    CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)));
}

/* Rank 1 keeps to host memory. This MPI would crash on the others' buffers. */
void check_device(void)
{
    void *context, *buffer = many;
    MPI_Request request;
    int block = MANY / size;
    fill_many();
    if (rank != 1) {
        CUDA(cuInit, (unsigned), 0);
        CUDA(cuDevicePrimaryCtxRetain, (void **, int), &context, 0);
        CUDA(cuCtxSetCurrent, (void *), context);
        CUDA(cuMemAlloc_v2, (void **, size_t), &buffer, sizeof many);
        CUDA(cuMemcpyHtoD_v2, (void *, void *, size_t), buffer, many, sizeof many);
    }
    MPI_Iallreduce(MPI_IN_PLACE, buffer, 2, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Reduce_scatter_block(MPI_IN_PLACE, buffer, block, MPI_INT, MPI_SUM, WORLD);
    int counts[] = {1, 1, 1}, places[] = {block, block + 2, block + 4};
    CHECK(size == COUNT_OF(counts));
    MPI_Gatherv((int *)buffer + 1, 1, MPI_INT, buffer, counts, places, MPI_INT, 0, WORLD);
    if (rank != 1)
        CUDA(cuMemcpyDtoH_v2, (void *, void *, size_t), many, buffer, sizeof many);
    CHECK(many[block - 1] == ((rank + 1) * block - 1) * size);
    CHECK(rank != 0 || (many[block] == size * size && many[block + 4] == (2 * block + 1) * size));
}

/* ---- Memory that Verbena refuses, and the layer copies through the host ---- */

enum { HOST, FIRST_GPU, SECOND_GPU, OWN_CONTEXT, NO_CONTEXT, KINDS };
enum { INTS = 16, CALLS = 13, MAPPING_BYTES = 2 << 20 };

static void *contexts[KINDS];

/* By cuMemCreate, in half of the addresses that it reserves. The arrays are the driver's structs.
 */
static int *map_memory(int gpu)
{
    const int properties[8] = {1, 0, 1, gpu}, access[] = {1, gpu, 3};
    unsigned long long handle;
    int *memory;
    CUDA(cuMemCreate, (void *, size_t, const void *, long), &handle, MAPPING_BYTES, properties, 0);
    CUDA(cuMemAddressReserve, (int **, size_t, size_t, void *, long), &memory, 2 * MAPPING_BYTES, 0,
         NULL, 0);
    CUDA(cuMemMap, (int *, size_t, size_t, unsigned long long, long), memory, MAPPING_BYTES, 0,
         handle, 0);
    CUDA(cuMemSetAccess, (int *, size_t, const void *, size_t), memory, MAPPING_BYTES, access, 1);
    return memory;
}

/* Room for an input, and then an output. */
static int *allocate(int kind)
{
    int *memory = many;
    if (kind == OWN_CONTEXT)
        CUDA(cuCtxCreate_v2, (void **, unsigned, int), &contexts[kind], 0, 0);
    else
        CUDA(cuDevicePrimaryCtxRetain, (void **, int), &contexts[kind], kind > FIRST_GPU);
    CUDA(cuCtxSetCurrent, (void *), contexts[kind]);
    if (kind == NO_CONTEXT)
        memory = map_memory(1);
    else if (kind != HOST)
        CUDA(cuMemAlloc_v2, (int **, size_t), &memory, sizeof(int[2 * INTS]));
    return memory;
}

static void copy(int kind, int *to, const int *from)
{
    CUDA(cuCtxPushCurrent_v2, (void *), contexts[kind]);
    CUDA(cuMemcpy, (int *, const int *, size_t), to, from, sizeof(int[INTS]));
    CUDA(cuCtxPopCurrent_v2, (void **), &(void *){0});
}

/* Each collective that has data, on two ranks with root 1. */
static void call(int which, bool blocks, bool in_place, int *in, int *out)
{
    const int counts[] = {3, 2}, places[] = {5, 1}, pairs[] = {2, 2};
    const void *sent = in_place ? MPI_IN_PLACE : in, *to_root = rank == 1 ? sent : in;
    void *from_root = in_place && rank == 1 ? MPI_IN_PLACE : out;
    MPI_Request request = MPI_REQUEST_NULL;
#define CALL(Name, name, ...)                                                                      \
    if (which-- == 0)                                                                              \
    blocks ? MPI_##Name(__VA_ARGS__, WORLD) : MPI_I##name(__VA_ARGS__, WORLD, &request)
    CALL(Bcast, bcast, out, 3, MPI_INT, 1);
    CALL(Reduce, reduce, to_root, out, 3, MPI_INT, MPI_SUM, 1);
    CALL(Allreduce, allreduce, sent, out, 3, MPI_INT, MPI_SUM);
    CALL(Reduce_scatter_block, reduce_scatter_block, sent, out, 3, MPI_INT, MPI_SUM);
    CALL(Reduce_scatter, reduce_scatter, sent, out, counts, MPI_INT, MPI_SUM);
    CALL(Gather, gather, to_root, 3, MPI_INT, out, 3, MPI_INT, 1);
    CALL(Scatter, scatter, in, 3, MPI_INT, from_root, 3, MPI_INT, 1);
    CALL(Allgather, allgather, sent, 3, MPI_INT, out, 3, MPI_INT);
    CALL(Alltoall, alltoall, sent, 3, MPI_INT, out, 3, MPI_INT);
    CALL(Gatherv, gatherv, to_root, counts[rank], MPI_INT, out, counts, places, MPI_INT, 1);
    CALL(Scatterv, scatterv, in, counts, places, MPI_INT, from_root, counts[rank], MPI_INT, 1);
    CALL(Allgatherv, allgatherv, sent, counts[rank], MPI_INT, out, counts, places, MPI_INT);
    CALL(Alltoallv, alltoallv, sent, pairs, places, MPI_INT, out, pairs, places, MPI_INT);
    CHECK(which < 0);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void compare_with_host(int *const *memory, int in_kind, int out_kind)
{
    for (int form = 0; form < 4 * CALLS; form++) {
        int *in = memory[in_kind], *out = memory[out_kind] + INTS;
        int expected[2][INTS], got[2][INTS];
        for (int i = 0; i < 2 * INTS; i++)
            expected[i / INTS][i % INTS] = 1000 * form + 100 * rank + i;
        copy(in_kind, in, expected[0]);
        copy(out_kind, out, expected[1]);
        call(form / 4, form & 1, form & 2, expected[0], expected[1]);
        call(form / 4, form & 1, form & 2, in, out);
        copy(in_kind, got[0], in);
        copy(out_kind, got[1], out);
        CHECK(memcmp(got, expected, sizeof got) == 0);
    }
}

/* The input is still on its way, in the default stream of the `writer`'s context. */
static void waits_for_input(int *in, int writer, int current)
{
    static int value;
    void *context;
    CUDA(cuCtxSetCurrent, (void *), contexts[writer]);
    CUDA(cuMemsetD32Async, (int *, unsigned, size_t, void *), in, ++value, 1, NULL);
    CUDA(cuCtxSetCurrent, (void *), contexts[current]);
    MPI_Allreduce(in, many, 1, MPI_INT, MPI_SUM, WORLD);
    CUDA(cuCtxGetCurrent, (void **), &context);
    CHECK(many[0] == 2 * value && context == contexts[current]);
}

/* The default stream would wait for a blocking stream, so a capture of that bars a call. */
static void leaves_a_capture_intact(int *memory, int kind, bool stream_blocks)
{
    void *stream, *graph;
    CUDA(cuCtxSetCurrent, (void *), contexts[kind]);
    CUDA(cuStreamCreate, (void **, unsigned), &stream, !stream_blocks);
    CUDA(cuStreamBeginCapture_v2, (void *, int), stream, 0);
    int code = MPI_Bcast(memory, 1, MPI_INT, 0, WORLD);
    if (stream_blocks)
        check_error(code, MPI_ERR_ARG, "being captured");
    else
        CHECK(code == MPI_SUCCESS);
    CUDA(cuStreamEndCapture, (void *, void **), stream, &graph);
}

void check_refused_memory(void)
{
    int *memory[KINDS];
    CHECK(size == 2);
    CUDA(cuInit, (unsigned), 0);
    for (int kind = 0; kind < KINDS; kind++)
        memory[kind] = allocate(kind);
    MPI_Bcast(memory[FIRST_GPU], 1, MPI_INT, 0, WORLD); /* which makes it the rank's GPU */

    /* The ranks differ in their kinds, so often only one of them is refused. */
    for (int kind = 0; kind < KINDS; kind++)
        compare_with_host(memory, (kind + rank) % KINDS, (kind + 3 * rank + 1) % KINDS);
    compare_with_host(memory, SECOND_GPU, SECOND_GPU);

    waits_for_input(memory[OWN_CONTEXT], OWN_CONTEXT, SECOND_GPU);
    waits_for_input(map_memory(0), OWN_CONTEXT, OWN_CONTEXT);
    waits_for_input(memory[FIRST_GPU], OWN_CONTEXT, OWN_CONTEXT);

    /* A bad buffer is still refused. That sends nothing, so the ranks stay in step. */
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    check_error(MPI_Bcast(memory[SECOND_GPU], MANY, MPI_INT, 0, WORLD), MPI_ERR_ARG,
                "past the end");
    check_error(MPI_Bcast(memory[NO_CONTEXT], MAPPING_BYTES + 1, MPI_BYTE, 0, WORLD), MPI_ERR_ARG,
                "past the end");
    leaves_a_capture_intact(memory[FIRST_GPU], FIRST_GPU, true);
    leaves_a_capture_intact(memory[SECOND_GPU], SECOND_GPU, true);
    leaves_a_capture_intact(memory[SECOND_GPU], SECOND_GPU, false);
    check_error(MPI_Allreduce(memory[SECOND_GPU], NULL, 1, MPI_INT, MPI_SUM, WORLD), MPI_ERR_ARG,
                "NULL");
    CHECK(MPI_Bcast(memory[SECOND_GPU], 1, MPI_INT, 0, WORLD) == MPI_SUCCESS);
}
