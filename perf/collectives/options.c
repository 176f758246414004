#include "perf/collectives/options.h"

#include <limits.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/names.h"
#include "config/settings.h"
#include "config/span.h"
#include "perf/collectives/buffer.h"
#include "perf/collectives/variables.h"
#include "perf/flag.h"
#include "tools/command.h"
#include "tools/flag_table.h"

#define BATCH_MAX 4096
#define RANKS_PER_PROCESS_MAX 128

enum {
    FLAG_NP = FLAG_LONG_ONLY,
    FLAG_MEMORY,
    FLAG_ALGO,
    FLAG_PERCENTILES,
    FLAG_JSON,
    FLAG_BUSBW,
    FLAG_EXPANDED
};

static const struct flag_row rows[] = {
    {FLAG_NP, "np", "N", "start N processes here; with 0, be one of a launcher's (0)"},
    {'b', "minbytes", "SIZE", "the first size (32M)"},
    {'e', "maxbytes", "SIZE", "the last size (32M)"},
    {'i', "stepbytes", "SIZE", "add this between sizes (1M)"},
    {'f', "stepfactor", "N", "multiply by this instead"},
    {'n', "iters", "N", "timed iterations (20)"},
    {'w', "warmup_iters", "N", "iterations before those (5)"},
    {'m', "agg_iters", "N", "operations in flight in each iteration (1)"},
    {'N', "run_cycles", "N", "repeat the sweep; 0 is without end (1)"},
    {'c', "check", "N", "checked iterations on fresh data; 0 checks nothing (1)"},
    {'o', "op", "OP", "sum, prod, min, max, avg, mulsum, band, bor, bxor or all (sum)"},
    {'d', "datatype", "TYPE", "float, double, half, bfloat16, int32, ... or all (float)"},
    {'r', "root", "RANK", "a rank, or all (0)"},
    {'a', "average", "0|1|2|3", "rank 0's time, or the ranks' mean, least or greatest (1)"},
    {'z', "blocking", "0|1|2|3",
     "1 or 3: a barrier ends each iteration; 2: no overlap with -m (0)"},
    {'g', "ngpus", "N", "run N ranks in place of each process (1)"},
    {'t', "nthreads", "N", "N times as many again (1)"},
    {'T', "timeout", "SECONDS", "each operation's deadline; 0 is VERBENA_TIMEOUT_MS (0)"},
    {'R', "local_register", "0|1|2", "1 or 2: register the buffers, unless they are a pool's (0)"},
    {'u', "unalign", "N", "shift the buffers by N elements (0)"},
    {'S', "report_timestamps", "0|1", "end each row with the date and time (0)"},
    {'M', "memory_report", "0|1", "report the memory that a rank took (0)"},
    {'J', "output_file", "FILE", "also write nccl-tests' JSON, to a new file"},
    {'p', "parallel_init", "0|1", "accepted: ranks always start in parallel"},
    {'y', "stream_null", "0|1", "accepted: the default stream is always used"},
    {'x', "cta_policy", "0|1|2", "accepted: it concerns NCCL's kernels"},
    {'V', "device_cta_count", "N", "accepted: it concerns NCCL's kernels"},
    {FLAG_MEMORY, "memory", "KIND", "pool, malloc, registered, device or device-malloc (pool)"},
    {FLAG_ALGO, "algo", "NAME", "ring, tree, doubling, direct, local or hierarchical (auto)"},
    {FLAG_PERCENTILES, "percentiles", NULL, "add the iterations' p50, p90, p99 and longest time"},
    {FLAG_JSON, "json", NULL, "print one JSON document in place of the table"},
    {FLAG_BUSBW, "min-busbw", "GB/S", "exit with 3 if the average bus bandwidth is lower"},
    {FLAG_EXPANDED, "expanded"}, /* private: for the ranks that -g starts */

    /* The rest of nccl-tests'. */
    ONLY('G', "cudagraph", "0", "an operation cannot be captured in a CUDA graph"),
    ONLY('C', "report_cputime", "0", "a call blocks, so there is no time of its launch alone"),
    ONLY('I', "per_iter_timing", "0", "use --percentiles"),
    ONLY('K', "per_iter_skip", "0", "use -w and --percentiles"),
    ONLY('U', "tuning", "0", "use `verbena perf model`"),
    ONLY('D', "device_implementation", "0", "it needs NCCL's device API"),
    REFUSED('H', "host_rma_implementation", "it needs NCCL's one-sided API"),
};

const char *sweep_dtype_name(vb_dtype dtype)
{
    static const char *const differing[DTYPE_COUNT] = {
        [VB_F16] = "half", [VB_F32] = "float", [VB_F64] = "double"};
    return differing[dtype] ? differing[dtype] : dtype_names[dtype];
}

const char *sweep_op_name(vb_op op)
{
    return op == VB_PREMUL_SUM ? "mulsum" : op_names[op];
}

static bool take_word(const char *text, const char *word, int meaning, int *value)
{
    if (!span_equals(span_of(text), word))
        return false;
    *value = meaning;
    return true;
}

static vb_status parse_dtype(const char *text, int *dtype)
{
    for (int i = 0; i < DTYPE_COUNT; i++)
        if (take_word(text, sweep_dtype_name(i), i, dtype))
            return VB_OK;
    return take_word(text, "all", OPTION_ALL, dtype) ? VB_OK
                                                     : flag_choice(text, dtype_names, dtype);
}

static vb_status parse_op(const char *text, int *op)
{
    if (take_word(text, sweep_op_name(VB_PREMUL_SUM), VB_PREMUL_SUM, op))
        return VB_OK;
    return take_word(text, "all", OPTION_ALL, op) ? VB_OK : flag_choice(text, op_names, op);
}

static vb_status apply(void *context, const struct flag_row *row, const char *text)
{
    struct sweep_options *options = context;
    int number;
    switch (row->code) {
    case 'b':
        return flag_size(text, &options->min_bytes);
    case 'e':
        return flag_size(text, &options->max_bytes);
    case 'i':
        return flag_size(text, &options->step_bytes);
    case 'f':
        return flag_integer(text, 1, (int)MIB, &options->step_factor);
    case 'n':
        return flag_integer(text, 1, FLAG_ITERATIONS_MAX, &options->iterations);
    case 'w':
        return flag_integer(text, 0, FLAG_ITERATIONS_MAX, &options->warmups);
    case 'm':
        return flag_integer(text, 1, BATCH_MAX, &options->batch);
    case 'N':
        return flag_integer(text, 0, FLAG_ITERATIONS_MAX, &options->cycles);
    case 'c':
        return flag_integer(text, 0, FLAG_ITERATIONS_MAX, &options->checks);
    case 'o':
        return parse_op(text, &options->op);
    case 'd':
        return parse_dtype(text, &options->dtype);
    case 'r':
        if (take_word(text, "all", OPTION_ALL, &options->root) ||
            take_word(text, "-1", OPTION_ALL, &options->root))
            return VB_OK;
        return flag_integer(text, 0, WORLD_SIZE_MAX - 1, &options->root);
    case 'a':
        return flag_integer(text, AVERAGE_RANK_0, AVERAGE_MAX, &options->average);
    case 'z':
        TRY(flag_integer(text, 0, 3, &number));
        options->synchronize = number % 2;
        options->one_by_one = number == 2;
        return VB_OK;
    case 'g':
        return flag_integer(text, 1, RANKS_PER_PROCESS_MAX, &options->gpus);
    case 't':
        return flag_integer(text, 1, RANKS_PER_PROCESS_MAX, &options->threads);
    case 'T':
        return flag_integer(text, 0, INT_MAX / 4, &options->timeout_s);
    case 'R':
        return flag_integer(text, 0, 2, &options->registers);
    case 'u':
        return flag_integer(text, 0, (int)MIB, &options->unalign);
    case 'S':
        return flag_integer(text, 0, 1, &options->timestamps);
    case 'M':
        return flag_integer(text, 0, 1, &options->reports_memory);
    case 'J':
        options->output_file = text;
        return VB_OK;
    case 'p':
    case 'y':
    case 'x':
    case 'V':
        return flag_integer(text, 0, INT_MAX, &number);
    case FLAG_NP:
        return flag_integer(text, 0, WORLD_SIZE_MAX, &options->processes);
    case FLAG_EXPANDED:
        options->expanded = true;
        return VB_OK;
    case FLAG_MEMORY: /* also nccl-tests' long name for -M */
        if (flag_integer(text, 0, 1, &options->reports_memory) == VB_OK)
            return VB_OK;
        return flag_choice(text, memory_names, &options->memory);
    case FLAG_ALGO:
        return flag_choice(text, algo_names, &options->algo);
    case FLAG_BUSBW:
        return flag_positive(text, &options->min_busbw);
    case FLAG_PERCENTILES:
        options->percentiles = true;
        return VB_OK;
    case FLAG_JSON:
        options->json = true;
        return VB_OK;
    default:
        return flag_refuse("nccl-tests", row, text);
    }
}

static int check_together(const char *title, const struct sweep_options *options)
{
    if (flag_check_sizes(options->min_bytes, options->max_bytes) != VB_OK)
        return command_misuse(title, "%s", vb_last_error());
    if (options->step_bytes == 0 && options->step_factor == 1)
        return command_misuse(title, "with -i 0 the size never grows");
    if ((options->json || options->output_file) && options->cycles == 0)
        return command_misuse(title, "JSON is written at the end, and -N 0 has none");
    if (sweep_ranks_per_process(options) > RANKS_PER_PROCESS_MAX)
        return command_misuse(title, "-g times -t is over %d", RANKS_PER_PROCESS_MAX);
    return EXIT_SUCCESS;
}

const struct flag_table sweep_flags = {
    .rows = rows,
    .count = COUNT_OF(rows),
    .about = "Times the operation over a range of sizes, and checks its results. The variables of\n"
             "nccl-tests apply, such as NCCL_TESTS_MIN_BW and NCCL_TESTS_SPLIT.",
    .apply = apply};

bool sweep_parse(int argc, char **argv, struct sweep_options *options, int *exit_status)
{
    *options = (struct sweep_options){
        .min_bytes = 32 * MIB,
        .max_bytes = 32 * MIB,
        .step_bytes = MIB,
        .step_factor = 1,
        .iterations = 20,
        .warmups = 5,
        .checks = 1,
        .batch = 1,
        .cycles = 1,
        .dtype = VB_F32,
        .op = VB_SUM,
        .average = AVERAGE_MEAN,
        .gpus = 1,
        .threads = 1,
        .first_gpu = -1,
    };
    if (!flag_table_parse(&sweep_flags, argc, argv, options, NULL, exit_status))
        return false;
    if (options->registers && options->memory == BUFFER_MALLOC)
        options->memory = BUFFER_REGISTERED;
    *exit_status = variables_read(options) == VB_OK
                       ? check_together(argv[0], options)
                       : command_misuse(argv[0], "%s", vb_last_error());
    return *exit_status == EXIT_SUCCESS;
}
