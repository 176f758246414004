#include "perf/collectives/options.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/names.h"
#include "base/text.h"
#include "config/settings.h"
#include "config/span.h"
#include "perf/collectives/buffer.h"
#include "perf/flag.h"
#include "tools/command.h"

#define REPEATS_MAX 100000000

enum { FLAG_NP = UCHAR_MAX + 1, FLAG_MEMORY, FLAG_ALGO, FLAG_PERCENTILES, FLAG_JSON, FLAG_BUSBW };

static const struct flag {
    int code;
    const char *name;
    const char *value; /* NULL: it takes none */
    const char *help;  /* NULL: nccl-tests has it, and it means nothing here */
} flags[] = {
    {FLAG_NP, "np", "N", "start N ranks here; with 0, be one of a launcher's (0)"},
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
    {'z', "blocking", "0|1", "time a barrier after each iteration too (0)"},
    {'g', "ngpus", "1", "a process is one rank"},
    {'t', "nthreads", "1", "a process is one rank"},
    {FLAG_MEMORY, "memory", "KIND", "pool, malloc or registered (pool)"},
    {FLAG_ALGO, "algo", "NAME", "ring, tree, doubling, direct, local or hierarchical (auto)"},
    {FLAG_PERCENTILES, "percentiles", NULL, "add the iterations' p50, p90, p99 and longest time"},
    {FLAG_JSON, "json", NULL, "print one JSON document in place of the table"},
    {FLAG_BUSBW, "min-busbw", "GB/S", "exit with 3 if the average bus bandwidth is lower"},
    {'h', "help", NULL, "print this"},
    {'p', "parallel_init"},
    {'y', "stream_null"},
    {'T', "timeout"},
    {'G', "cudagraph"},
    {'C', "report_cputime"},
    {'S', "report_timestamps"},
    {'J', "output_file"},
    {'R', "local_register"},
    {'x', "cta_policy"},
    {'D', "device_implementation"},
    {'V', "device_cta_count"},
    {'M', "memory_report"},
    {'u', "unalign"},
    {'I', "per_iter_timing"},
    {'K', "per_iter_skip"},
};

static const char *counterpart_of(int code)
{
    switch (code) {
    case 'T':
        return ": set VERBENA_TIMEOUT_MS";
    case 'J':
        return ": use --json";
    case 'R':
        return ": use --memory registered";
    case 'I':
        return ": use --percentiles";
    default:
        return "";
    }
}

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

static vb_status apply(struct sweep_options *options, int code, const char *text)
{
    int one;
    switch (code) {
    case 'b':
        return flag_size(text, &options->min_bytes);
    case 'e':
        return flag_size(text, &options->max_bytes);
    case 'i':
        return flag_size(text, &options->step_bytes);
    case 'f':
        return flag_integer(text, 1, (int)MIB, &options->step_factor);
    case 'n':
        if (span_equals(span_of(text), "p"))
            return FAIL(VB_ERR_INVALID, "the number of ranks is --np, with two dashes");
        return flag_integer(text, 1, REPEATS_MAX, &options->iterations);
    case 'w':
        return flag_integer(text, 0, REPEATS_MAX, &options->warmups);
    case 'm':
        return flag_integer(text, 1, BATCH_MAX, &options->batch);
    case 'N':
        return flag_integer(text, 0, REPEATS_MAX, &options->cycles);
    case 'c':
        return flag_integer(text, 0, REPEATS_MAX, &options->checks);
    case 'o':
        return parse_op(text, &options->op);
    case 'd':
        return parse_dtype(text, &options->dtype);
    case 'r':
        if (take_word(text, "all", OPTION_ALL, &options->root))
            return VB_OK;
        return flag_integer(text, 0, WORLD_SIZE_MAX - 1, &options->root);
    case 'a':
        return flag_integer(text, AVERAGE_RANK_0, AVERAGE_MAX, &options->average);
    case 'z':
        return flag_integer(text, 0, 1, &options->synchronize);
    case 'g':
    case 't':
        if (flag_integer(text, 1, 1, &one) != VB_OK)
            return FAIL(VB_ERR_INVALID,
                        "it must be 1, as a process is one rank; use --np for more");
        return VB_OK;
    case FLAG_NP:
        return flag_integer(text, 0, WORLD_SIZE_MAX, &options->ranks);
    case FLAG_MEMORY:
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
    case 'h':
        options->help = true;
        return VB_OK;
    default:
        return FAIL(VB_ERR_INVALID, "this flag of nccl-tests is not supported%s",
                    counterpart_of(code));
    }
}

static struct short_text spell(const struct flag *flag)
{
    struct short_text spelling = {""};
    if (flag->code <= UCHAR_MAX)
        text_append(spelling.text, sizeof spelling.text, "-%c, ", flag->code);
    text_append(spelling.text, sizeof spelling.text, "--%s", flag->name);
    return spelling;
}

void options_print_help(const char *title)
{
    printf("usage: verbena %s [OPTION...]\n\n"
           "Times the operation over a range of sizes, and checks its results.\n\n",
           title);
    for (const struct flag *flag = flags; flag->help; flag++) {
        struct short_text usage = spell(flag);
        text_append(usage.text, sizeof usage.text, " %s", flag->value ? flag->value : "");
        printf("  %-24s%s\n", usage.text, flag->help);
    }
}

static int check_together(const char *title, const struct sweep_options *options)
{
    if (options->min_bytes > options->max_bytes)
        return command_misuse(title, "the first size (-b, %s) is above the last (-e, %s)",
                              text_bytes(options->min_bytes).text,
                              text_bytes(options->max_bytes).text);
    if (options->step_bytes == 0 && options->step_factor == 1)
        return command_misuse(title, "with -i 0 the size never grows");
    if (options->json && options->cycles == 0)
        return command_misuse(title, "--json prints at the end, and -N 0 has none");
    return EXIT_SUCCESS;
}

int sweep_parse(int argc, char **argv, struct sweep_options *options)
{
    struct option long_flags[COUNT_OF(flags) + 1] = {0};
    char short_flags[3 * COUNT_OF(flags) + 3] = "+:";
    for (size_t i = 0; i < COUNT_OF(flags); i++) {
        const struct flag *flag = &flags[i];
        int colons = !flag->help   ? optional_argument
                     : flag->value ? required_argument
                                   : no_argument;
        long_flags[i] = (struct option){flag->name, colons, NULL, flag->code};
        if (flag->code <= UCHAR_MAX)
            text_append(short_flags, sizeof short_flags, "%c%.*s", flag->code, colons, "::");
    }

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
    };
    optind = 0;
    for (int code; (code = getopt_long(argc, argv, short_flags, long_flags, NULL)) != -1;) {
        if (code == '?' || code == ':')
            return command_bad_option(code, argv);
        if (apply(options, code, optarg) == VB_OK)
            continue;
        const struct flag *flag = flags;
        while (flag->code != code)
            flag++;
        return command_misuse(argv[0], "%s: %s", spell(flag).text, vb_last_error());
    }
    if (optind < argc)
        return command_misuse(argv[0], "\"%s\" is not an option", argv[optind]);
    return options->help ? EXIT_SUCCESS : check_together(argv[0], options);
}
