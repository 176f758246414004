#include "perf/collectives/bench.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/heap.h"
#include "perf/collectives/buffer.h"
#include "perf/pattern.h"
#include "tools/cuda/application.h"

#define SLOT_ALIGNMENT 256

const char *const device_path_names[PATH_COUNT] = {"mapped", "direct", "staged"};

vb_status bench_open(struct bench *bench)
{
    const struct sweep_options *options = bench->options;
    bench->stride =
        round_up(MAX(options->max_bytes, 1) + options->unalign * sizeof(double), SLOT_ALIGNMENT);
    bench->calls = heap_calloc(options->batch, sizeof *bench->calls);
    bench->works = heap_calloc(options->batch, sizeof(vb_work *[CALL_WORKS_MAX]));
    bench->samples = heap_calloc(options->percentiles ? options->iterations : 1, sizeof(double));
    bench->counts = heap_calloc(vb_size(bench->comm), 2 * sizeof *bench->counts);
    if (!bench->calls || !bench->works || !bench->samples || !bench->counts)
        return VB_ERR_NOMEM;
    if (buffer_is_on_device(options->memory))
        TRY(buffer_alloc(bench->comm, BUFFER_MALLOC, bench->stride, &bench->host_copy));
    size_t bytes = bench->stride * options->batch;
    TRY(buffer_alloc(bench->comm, options->memory, bytes, &bench->in));
    TRY(buffer_alloc(bench->comm, options->memory, bytes, &bench->out));
    for (; options->registers && options->memory == BUFFER_DEVICE_MALLOC && bench->registered < 2;
         bench->registered++)
        TRY(vb_register(bench->comm, bench->registered ? bench->out : bench->in, bytes));
    return VB_OK;
}

/* After a failure, the caller has aborted the group, so Work that is left over ends at once. */
vb_status bench_close(struct bench *bench)
{
    if (bench->works)
        vb_wait_all(bench->works, (size_t)bench->options->batch * CALL_WORKS_MAX);
    free(bench->calls);
    free(bench->works);
    free(bench->samples);
    free(bench->counts);
    free(bench->host_copy);
    while (bench->registered)
        TRY(vb_deregister(bench->comm, --bench->registered ? bench->out : bench->in));
    TRY(buffer_free(bench->comm, bench->options->memory, bench->in));
    return buffer_free(bench->comm, bench->options->memory, bench->out);
}

/* Times and errors are those of all groups together. */
static vb_comm *all_ranks(const struct bench *bench)
{
    return bench->world ?: bench->comm;
}

static int in_blocks(const struct bench *bench, int root)
{
    return swept_in_blocks(bench->operation, vb_rank(bench->comm), vb_size(bench->comm), root);
}

static int out_blocks(const struct bench *bench, int root)
{
    return swept_out_blocks(bench->operation, vb_rank(bench->comm), vb_size(bench->comm), root);
}

static void count_uneven_blocks(struct bench *bench, const struct row *row)
{
    int rank = vb_rank(bench->comm), ranks = vb_size(bench->comm);
    size_t element = vb_dtype_size(row->dtype);
    for (int peer = 0; peer < ranks; peer++) {
        bench->counts[peer] =
            traffic_matrix_bytes(bench->matrix, rank, peer, ranks, row->shared_out) / element;
        bench->counts[ranks + peer] =
            traffic_matrix_bytes(bench->matrix, peer, rank, ranks, row->shared_out) / element;
    }
}

static void lay_out_calls(struct bench *bench, const struct row *row, enum placement placement,
                          const vb_opts *opts)
{
    const struct swept_operation *operation = bench->operation;
    size_t own_block = vb_rank(bench->comm) * row->count * vb_dtype_size(row->dtype);
    size_t shift = bench->options->unalign * vb_dtype_size(row->dtype);
    if (operation->is_uneven)
        count_uneven_blocks(bench, row);
    for (int index = 0; index < bench->options->batch; index++) {
        char *in = (char *)bench->in + index * bench->stride + shift;
        char *out = (char *)bench->out + index * bench->stride + shift;
        if (placement == IN_PLACE) {
            in = out + (operation->in < operation->out ? own_block : 0);
            out += operation->out < operation->in ? own_block : 0;
        }
        bench->calls[index] = (struct call){
            .comm = bench->comm,
            .in = in_blocks(bench, row->root) ? in : NULL,
            .out = out_blocks(bench, row->root) ? out : NULL,
            .count = row->count,
            .in_counts = operation->is_uneven ? bench->counts : NULL,
            .out_counts = operation->is_uneven ? bench->counts + vb_size(bench->comm) : NULL,
            .dtype = row->dtype,
            .op = row->op,
            .root = row->root,
            .opts = opts,
            .blocks = bench->options->batch == 1 || bench->options->one_by_one,
        };
    }
}

static struct pattern pattern_of(const struct bench *bench, int index)
{
    const struct call *call = &bench->calls[index];
    return (struct pattern){call->dtype, call->op, bench->operation->reduces, vb_size(bench->comm),
                            hash_mix(bench->seed, index)};
}

/* The counts are NULL for blocks of one size. */
static struct block block_at(const struct call *call, void *buffer, const size_t *counts, int index)
{
    size_t before = counts ? 0 : index * call->count;
    for (int i = 0; counts && i < index; i++)
        before += counts[i];
    return (struct block){.data = (char *)buffer + before * vb_dtype_size(call->dtype),
                          .count = counts ? counts[index] : call->count};
}

static struct block input_block(const struct call *call, int index)
{
    struct block block = block_at(call, call->in, call->in_counts, index);
    block.source = vb_rank(call->comm);
    block.index = index;
    return block;
}

/* What belongs in a block of the output follows from the collective's shape. */
static struct block output_block(const struct swept_operation *operation, const struct call *call,
                                 int index)
{
    int rank = vb_rank(call->comm), ranks = vb_size(call->comm);
    struct block block = block_at(call, call->out, call->out_counts, index);
    block.source = operation->reduces                 ? PATTERN_REDUCED
                   : operation->out == BLOCK_PER_RANK ? index
                   : operation->root == ROOT_SENDS    ? call->root
                                                      : (rank + ranks - 1) % ranks;
    block.index = operation->in == BLOCK_PER_RANK ? rank : 0;
    return block;
}

static vb_status write_block(const struct bench *bench, const struct pattern *pattern,
                             void (*write)(const struct pattern *, struct block),
                             struct block block)
{
    void *place = block.data;
    block.data = bench->host_copy ?: place;
    write(pattern, block);
    return bench->host_copy
               ? cuda_copy(place, block.data, block.count * vb_dtype_size(pattern->dtype))
               : VB_OK;
}

static vb_status check_block(const struct bench *bench, const struct pattern *pattern,
                             struct block block, uint64_t *wrong)
{
    if (bench->host_copy) {
        TRY(cuda_copy(bench->host_copy, block.data, block.count * vb_dtype_size(pattern->dtype)));
        block.data = bench->host_copy;
    }
    *wrong += pattern_count_wrong(pattern, block);
    return VB_OK;
}

static vb_status write_fresh_data(struct bench *bench)
{
    bench->seed++;
    for (int index = 0; index < bench->options->batch; index++) {
        const struct call *call = &bench->calls[index];
        struct pattern pattern = pattern_of(bench, index);
        /* The input comes last, since in place it shares the output's memory. */
        for (int i = 0; i < out_blocks(bench, call->root); i++)
            TRY(write_block(bench, &pattern, pattern_poison,
                            output_block(bench->operation, call, i)));
        for (int i = 0; i < in_blocks(bench, call->root); i++)
            TRY(write_block(bench, &pattern, pattern_fill, input_block(call, i)));
    }
    return VB_OK;
}

/* Out of place, a changed input is wrong too. */
static vb_status count_wrong(const struct bench *bench, enum placement placement, uint64_t *wrong)
{
    for (int index = 0; index < bench->options->batch; index++) {
        const struct call *call = &bench->calls[index];
        struct pattern pattern = pattern_of(bench, index);
        for (int i = 0; i < out_blocks(bench, call->root); i++)
            TRY(check_block(bench, &pattern, output_block(bench->operation, call, i), wrong));
        for (int i = 0; placement == OUT_OF_PLACE && i < in_blocks(bench, call->root); i++)
            TRY(check_block(bench, &pattern, input_block(call, i), wrong));
    }
    return VB_OK;
}

static vb_status iterate(struct bench *bench)
{
    int batch = bench->options->batch;
    for (int index = 0; index < batch; index++)
        TRY(bench->operation->start(&bench->calls[index], &bench->works[index * CALL_WORKS_MAX]));
    TRY(vb_wait_all(bench->works, (size_t)batch * CALL_WORKS_MAX));
    return bench->options->synchronize ? vb_barrier(bench->comm, NULL, NULL) : VB_OK;
}

static vb_status combine_times(const struct bench *bench, double *times, size_t count)
{
    static const vb_op ops[] = {
        [AVERAGE_MEAN] = VB_AVG, [AVERAGE_MIN] = VB_MIN, [AVERAGE_MAX] = VB_MAX};
    if (bench->options->average == AVERAGE_RANK_0)
        return vb_broadcast(all_ranks(bench), times, count, VB_F64, 0, NULL, NULL);
    return vb_allreduce(all_ranks(bench), times, times, count, VB_F64, ops[bench->options->average],
                        NULL, NULL);
}

static vb_status count_paths(const struct bench *bench, const vb_counters *before, uint64_t *bytes)
{
    vb_counters now = {.size = sizeof now};
    TRY(vb_get_counters(bench->comm, &now));
    bytes[PATH_MAPPED] = now.device_mapped_bytes - before->device_mapped_bytes;
    bytes[PATH_DIRECT] = now.device_direct_bytes - before->device_direct_bytes;
    bytes[PATH_STAGED] = now.device_staged_bytes - before->device_staged_bytes;
    return vb_allreduce(all_ranks(bench), bytes, bytes, PATH_COUNT, VB_U64, VB_SUM, NULL, NULL);
}

static vb_status time_iterations(struct bench *bench, struct result *result)
{
    const struct sweep_options *options = bench->options;
    double us_each_per_ns = 1.0 / MICROSECOND / options->batch;
    for (int i = 0; i < options->warmups; i++)
        TRY(iterate(bench));
    vb_counters before = {.size = sizeof before};
    TRY(vb_get_counters(bench->comm, &before));
    TRY(vb_barrier(all_ranks(bench), NULL, NULL));

    int64_t start = clock_now(), last = start;
    for (int i = 0; i < options->iterations; i++) {
        TRY(iterate(bench));
        /* Reading the clock is a fair part of the smallest operations, so only on request. */
        if (options->percentiles) {
            int64_t now = clock_now();
            bench->samples[i] = (double)(now - last) * us_each_per_ns;
            last = now;
        }
    }
    int64_t elapsed = clock_now() - start;
    result->microseconds = (double)MAX(elapsed, 1) * us_each_per_ns / options->iterations;

    TRY(combine_times(bench, &result->microseconds, 1));
    if (options->percentiles) {
        TRY(combine_times(bench, bench->samples, options->iterations));
        percentiles_take(bench->samples, options->iterations, result->percentile_us);
    }
    return buffer_is_on_device(options->memory) ? count_paths(bench, &before, result->path_bytes)
                                                : VB_OK;
}

static vb_status check_iterations(struct bench *bench, enum placement placement, uint64_t *total)
{
    uint64_t wrong = 0;
    /* In place, each timed iteration has changed the next one's input. */
    if (placement == OUT_OF_PLACE)
        TRY(count_wrong(bench, placement, &wrong));
    for (int i = 0; i < bench->options->checks; i++) {
        uint64_t wrong_now = 0;
        TRY(write_fresh_data(bench));
        TRY(iterate(bench));
        TRY(count_wrong(bench, placement, &wrong_now));
        wrong = MAX(wrong, wrong_now);
    }
    bench->saw_wrong |= wrong > 0;
    return vb_allreduce(all_ranks(bench), &wrong, total, 1, VB_U64, VB_SUM, NULL, NULL);
}

vb_status bench_measure(struct bench *bench, struct row *row, enum placement placement)
{
    struct result *result = &row->results[placement];
    int ranks = vb_size(bench->comm);
    if (!bench->operation->has_in_place)
        placement = OUT_OF_PLACE;
    vb_opts opts = VB_OPTS_INIT;
    opts.algo = bench->options->algo;
    opts.premul_factor = pattern_premul_factor(vb_rank(bench->comm));

    lay_out_calls(bench, row, placement, &opts);
    TRY(write_fresh_data(bench));
    TRY(time_iterations(bench, result));
    size_t bytes = row->bytes - (bench->operation->omits_own_block ? row->bytes / ranks : 0);
    result->algbw = (double)bytes / result->microseconds / 1000;
    result->busbw = result->algbw * bench->operation->bus_factor(ranks);
    return bench->options->checks ? check_iterations(bench, placement, &result->wrong) : VB_OK;
}
