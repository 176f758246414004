/* The collective tests: one operation, over types, reductions, roots and sizes. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/names.h"
#include "config/resolved.h"
#include "perf/collectives/buffer.h"
#include "perf/collectives/expand.h"
#include "perf/collectives/report.h"
#include "perf/collectives/variables.h"
#include "perf/perf.h"
#include "reduce/reduce.h"
#include "tools/command.h"
#include "tools/cuda/application.h"

struct sweep {
    struct bench bench;
    int group, roots; /* this rank's colour, and the size of the smallest group */
    /* Only rank 0 has any: one on stdout, and perhaps one in a file. */
    const struct report_format *formats[2];
    struct report reports[2];
    int output_count;
    uint64_t results, wrong, path_bytes[PATH_COUNT];
    double busbw_sum;
};

/* Whether a flag's value, which may be OPTION_ALL, takes in a candidate. */
static bool selects(int option, int candidate)
{
    return option == OPTION_ALL || option == candidate;
}

static vb_status run_row(struct sweep *sweep, struct row row, size_t bytes)
{
    const struct swept_operation *operation = sweep->bench.operation;
    int ranks = vb_size(sweep->bench.comm);
    row.count = swept_count(operation, bytes, row.dtype, ranks);
    row.bytes = row.count * vb_dtype_size(row.dtype) * swept_blocks(operation, ranks);
    if (operation->is_uneven) {
        row.shared_out = row.bytes;
        row.bytes = traffic_matrix_most(sweep->bench.matrix, ranks, row.shared_out);
        row.count = sweep->bench.matrix->cells ? 0 : row.count;
    }
    for (int placement = 0; placement < bench_placements(operation); placement++) {
        TRY(bench_measure(&sweep->bench, &row, placement));
        sweep->results++;
        sweep->wrong += row.results[placement].wrong;
        sweep->busbw_sum += row.results[placement].busbw;
        for (int path = 0; path < PATH_COUNT; path++)
            sweep->path_bytes[path] += row.results[placement].path_bytes[path];
    }
    for (int i = 0; i < sweep->output_count; i++)
        TRY(sweep->formats[i]->row(&sweep->reports[i], &row));
    return VB_OK;
}

static size_t next_size(const struct sweep_options *options, size_t bytes)
{
    return options->step_factor > 1 ? MAX(bytes * options->step_factor, 1)
                                    : bytes + options->step_bytes;
}

static vb_status run_roots_and_sizes(struct sweep *sweep, vb_dtype dtype, vb_op op)
{
    const struct sweep_options *options = sweep->bench.options;
    bool rooted = sweep->bench.operation->root != NO_ROOT;
    for (int root = 0; root < sweep->roots; root++) {
        if (!selects(options->root, root))
            continue;
        struct row row = {.dtype = dtype, .op = op, .root = rooted ? root : -1};
        for (size_t bytes = options->min_bytes; bytes <= options->max_bytes;
             bytes = next_size(options, bytes))
            TRY(run_row(sweep, row, bytes));
    }
    return VB_OK;
}

static vb_status run_cycle(struct sweep *sweep)
{
    const struct sweep_options *options = sweep->bench.options;
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++)
        for (int op = 0; op < OP_COUNT; op++)
            if (selects(options->dtype, dtype) && selects(options->op, op) &&
                reduce_check(dtype, op) == VB_OK)
                TRY(run_roots_and_sizes(sweep, dtype, op));
    return VB_OK;
}

static void add_output(struct sweep *sweep, const struct report_format *format,
                       struct report report)
{
    sweep->formats[sweep->output_count] = format;
    sweep->reports[sweep->output_count++] = report;
}

static vb_status begin_reports(struct sweep *sweep)
{
    struct member *members;
    TRY(members_gather(sweep->bench.world, sweep->group, &members));
    vb_status status = VB_OK;
    for (int i = 0; i < sweep->output_count && status == VB_OK; i++)
        status = sweep->formats[i]->begin(&sweep->reports[i], members, vb_size(sweep->bench.world));
    free(members);
    return status;
}

static vb_status measure_memory(vb_comm *world, uint64_t *bytes)
{
    vb_counters counters = {.size = sizeof counters};
    TRY(vb_get_counters(world, &counters));
    bytes[USE_POOL] = counters.pool_bytes;
    bytes[USE_SCRATCH] = counters.scratch_bytes;
    bytes[USE_DEVICE_POOL] = counters.device_pool_bytes;
    bytes[USE_DEVICE_SCRATCH] = counters.device_scratch_bytes;
    return vb_allreduce(world, bytes, bytes, USE_COUNT, VB_U64, VB_MAX, NULL, NULL);
}

static vb_status run(struct sweep *sweep, struct summary *summary)
{
    const struct sweep_options *options = sweep->bench.options;
    TRY(bench_open(&sweep->bench));
    TRY(begin_reports(sweep));
    for (int64_t cycle = 0; cycle < options->cycles || options->cycles == 0; cycle++)
        TRY(run_cycle(sweep));

    summary->wrong = sweep->wrong;
    memcpy(summary->path_bytes, sweep->path_bytes, sizeof summary->path_bytes);
    summary->failed = sweep->wrong || sweep->bench.saw_wrong;
    summary->busbw = sweep->busbw_sum / (double)sweep->results;
    /* Groups of other sizes have other figures, and all go by the one that is printed. */
    if (options->split.operation)
        TRY(vb_broadcast(sweep->bench.world, &summary->busbw, 1, VB_F64, 0, NULL, NULL));
    summary->too_slow = summary->busbw < options->min_busbw;
    if (options->reports_memory)
        TRY(measure_memory(sweep->bench.world, summary->memory_bytes));
    for (int i = 0; i < sweep->output_count; i++)
        TRY(sweep->formats[i]->end(&sweep->reports[i], summary));
    return VB_OK;
}

static int judge(const struct sweep *sweep, const struct summary *summary)
{
    const struct sweep_options *options = sweep->bench.options;
    if (sweep->bench.saw_wrong)
        command_complain("rank %d got wrong results", vb_rank(sweep->bench.world));
    if (summary->too_slow && sweep->output_count)
        command_complain("the average bus bandwidth, %g GB/s, is below %g GB/s%s", summary->busbw,
                         options->min_busbw,
                         options->site_busbw ? ", which is 90% of NCCL_TESTS_MIN_BW" : "");
    return perf_outcome(summary->failed, summary->too_slow);
}

static int run_in_group(struct sweep *sweep, const struct perf_test *test, char **argv)
{
    struct bench *bench = &sweep->bench;
    struct report report = {test->name,    test->subject,        bench->options,
                            bench->matrix, vb_size(bench->comm), argv};
    if (vb_rank(bench->world) == 0 && bench->options->output_file)
        add_output(sweep, &report_nccl_json, report);
    if (vb_rank(bench->world) == 0)
        add_output(sweep, bench->options->json ? &report_json : &report_table, report);

    struct summary summary = {0};
    int status = run(sweep, &summary) == VB_OK ? judge(sweep, &summary) : perf_fail(bench->world);
    for (int i = 0; i < sweep->output_count; i++) {
        json_decref(sweep->reports[i].document);
        if (sweep->reports[i].file)
            fclose(sweep->reports[i].file);
    }
    if (bench_close(bench) != VB_OK && status == EXIT_SUCCESS)
        status = perf_fail(bench->world);
    return status;
}

/* ---- Groups ---- */

/* Whether the test can run on a group of that size. */
static vb_status check_group(const struct bench *bench, int ranks)
{
    const struct traffic_matrix *matrix = bench->matrix;
    if (bench->options->root >= ranks)
        return FAIL(VB_ERR_INVALID, "-r %d is not a rank: they go from 0 to %d",
                    bench->options->root, ranks - 1);
    if (bench->operation->needs_power_of_two && ranks & (ranks - 1))
        return FAIL(VB_ERR_INVALID, "the number of ranks, %d, is not a power of two", ranks);
    if (!matrix->cells)
        return VB_OK;
    if (ranks > matrix->dimension)
        return FAIL(VB_ERR_INVALID, "NCCL_TESTS_ALLTOALLV_MATRIX_FILE has %d rows, for %d ranks",
                    matrix->dimension, ranks);
    size_t needed = traffic_matrix_most(matrix, ranks, 0);
    if (bench->options->min_bytes != bench->options->max_bytes ||
        bench->options->max_bytes < needed)
        return FAIL(
            VB_ERR_INVALID,
            "with this NCCL_TESTS_ALLTOALLV_MATRIX_FILE, -b and -e must be the same, and at "
            "least %zu",
            needed);
    return VB_OK;
}

static int color_of(const struct sweep_options *options, int rank)
{
    return split_color(options->split, rank / sweep_ranks_per_process(options));
}

/* Every rank checks every group, so that all come to the same end. */
static vb_status check_groups(struct sweep *sweep, int ranks)
{
    const struct sweep_options *options = sweep->bench.options;
    struct split split = options->split;
    int *sizes = heap_calloc(ranks, sizeof *sizes);
    if (!sizes)
        return VB_ERR_NOMEM;
    /* Without the bits that OR sets in all of them, no colour is above its rank. */
    for (int rank = 0; rank < ranks; rank++)
        sizes[color_of(options, rank) & ~(split.operation == '|' ? split.operand : 0)]++;
    vb_status status = VB_OK;
    sweep->roots = ranks;
    for (int color = 0; color < ranks && status == VB_OK; color++) {
        if (sizes[color]) {
            sweep->roots = MIN(sweep->roots, sizes[color]);
            status = check_group(&sweep->bench, sizes[color]);
        }
    }
    free(sizes);
    return status;
}

static int run_in_world(struct sweep *sweep, const struct perf_test *test, char **argv)
{
    struct bench *bench = &sweep->bench;
    if (check_groups(sweep, vb_size(bench->world)) != VB_OK)
        return command_misuse(argv[0], "%s", vb_last_error());
    bench->comm = bench->world;
    if (!bench->options->split.operation)
        return run_in_group(sweep, test, argv);
    sweep->group = color_of(bench->options, vb_rank(bench->world));
    if (vb_split(bench->world, sweep->group, 0, &bench->comm) != VB_OK)
        return perf_fail(bench->world);
    return perf_leave(bench->comm, run_in_group(sweep, test, argv));
}

static vb_status join(const struct sweep_options *options, int64_t gpu, vb_comm **world)
{
    /* A job whose ranks join with a CUDA context uses larger chunks. */
    if (buffer_is_on_device(options->memory))
        TRY(WITHIN(cuda_start_for_rank(gpu), "--memory %s", memory_names[options->memory]));
    struct short_text timeout_ms = {""};
    text_append(timeout_ms.text, sizeof timeout_ms.text, "%d000", options->timeout_s);
    vb_config *config;
    TRY(vb_config_create(&config));
    vb_status status =
        options->timeout_s ? vb_config_set(config, "VERBENA_TIMEOUT_MS", timeout_ms.text) : VB_OK;
    if (status == VB_OK)
        status = vb_init(config, world);
    vb_config_destroy(config);
    return status;
}

static int start(struct sweep *sweep, const struct perf_test *test, int argc, char **argv)
{
    const struct sweep_options *options = sweep->bench.options;
    int64_t gpu, ranks = (int64_t)options->processes * sweep_ranks_per_process(options);
    if (ranks > WORLD_SIZE_MAX)
        return command_misuse(argv[0], "--np times -g is over %d", WORLD_SIZE_MAX);
    if (ranks && check_groups(sweep, (int)ranks) != VB_OK)
        return command_misuse(argv[0], "%s", vb_last_error());
    int exit_status;
    if (!expand_into_ranks(test, options, argc, argv, &gpu, &exit_status))
        return exit_status;
    vb_status joined = join(options, gpu, &sweep->bench.world);
    if (joined != VB_OK)
        return command_conclude(joined);
    return perf_leave(sweep->bench.world, run_in_world(sweep, test, argv));
}

/* As in nccl-tests, one command line serves every test: a flag that does not apply is ignored. */
static void drop_unused(const struct swept_operation *operation, struct sweep_options *options)
{
    if (!operation->reduces)
        options->op = VB_SUM;
    if (operation->root == NO_ROOT)
        options->root = 0;
    if (operation->in == NO_BLOCK) {
        options->min_bytes = options->max_bytes = 0;
        options->dtype = VB_U8;
        options->checks = 0;
    }
    if (operation->in == NO_BLOCK || options->min_busbw > 0)
        options->site_busbw = 0;
    options->min_busbw = MAX(options->min_busbw, options->site_busbw);
}

int sweep_main(const struct perf_test *test, int argc, char **argv)
{
    const struct swept_operation *operation = test->subject;
    struct sweep_options options;
    int exit_status;
    if (!sweep_parse(argc, argv, &options, &exit_status))
        return exit_status;
    drop_unused(operation, &options);
    if (operation->in == NO_BLOCK && options.min_busbw > 0)
        return command_misuse(argv[0], "--min-busbw: this test moves no data");
    if (options.dtype != OPTION_ALL && options.op != OPTION_ALL &&
        reduce_check(options.dtype, options.op) != VB_OK)
        return command_misuse(argv[0], "%s", vb_last_error());

    struct traffic_matrix matrix = {0};
    struct sweep sweep = {
        .bench = {.operation = operation, .options = &options, .matrix = &matrix}};
    exit_status = !operation->is_uneven || traffic_matrix_read(&matrix) == VB_OK
                      ? start(&sweep, test, argc, argv)
                      : command_misuse(argv[0], "%s", vb_last_error());
    free(matrix.cells);
    return exit_status;
}
