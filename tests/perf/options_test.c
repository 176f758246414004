#include "perf/collectives/bench.h"
#include "perf/collectives/buffer.h"
#include "perf/flag.h"
#include "tests/perf/command.h"

Test(options, sizes_are_read_as_people_type_them)
{
    static const struct {
        const char *text;
        size_t bytes;
    } sizes[] = {{"0", 0},
                 {"8", 8},
                 {"8B", 8},
                 {"64k", 64 * KIB},
                 {"1.5M", 3 * MIB / 2},
                 {" 2 GiB\r\n", 2 * GIB},
                 {"128MB", 128 * MIB},
                 {"64Ki", 64 * KIB},
                 {"1T", 1024 * GIB}};
    size_t bytes;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        cr_assert_eq(flag_size(sizes[i].text, &bytes), VB_OK, "%s", vb_last_error());
        cr_expect_eq(bytes, sizes[i].bytes);
    }
    static const char *const bad[] = {"",    "M",     "-1",   "1X",  "1MM", "nan",
                                      "inf", "1025G", "1,5M", "1.5", "0.5"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        cr_expect_eq(flag_size(bad[i], &bytes), VB_ERR_INVALID, "%s", bad[i]);
}

Test(options, long_names_are_those_of_nccl_tests)
{
    char *argv[] = {
        "perf allreduce", "--minbytes=1K",       "--maxbytes=2K",    "--stepbytes=3",
        "--stepfactor=4", "--iters=5",           "--warmup_iters=6", "--agg_iters=7",
        "--run_cycles=8", "--check=9",           "--op=MulSum",      "--datatype= Half\r",
        "--root=all",     "--average=3",         "--blocking=1",     "--ngpus=1",
        "--nthreads=1",   "--memory=Registered", "--algo=TREE",      NULL};
    struct sweep_options options;
    int exit_status;
    cr_assert(sweep_parse(COUNT_OF(argv) - 1, argv, &options, &exit_status));
    cr_expect(options.min_bytes == KIB && options.max_bytes == 2 * KIB);
    cr_expect(options.step_bytes == 3 && options.step_factor == 4);
    cr_expect(options.iterations == 5 && options.warmups == 6 && options.batch == 7);
    cr_expect(options.cycles == 8 && options.checks == 9 && options.synchronize);
    cr_expect(options.op == VB_PREMUL_SUM && options.dtype == VB_F16);
    cr_expect(options.root == OPTION_ALL && options.average == AVERAGE_MAX);
    cr_expect(options.memory == BUFFER_REGISTERED && options.algo == VB_ALGO_TREE);
}

Test(options, a_message_names_what_is_wrong)
{
    static const char *const cases[][2] = {
        {"", "usage: verbena perf TEST"},
        {"allreduc", "\"allreduc\" is not a test"},
        {"allreduce 8M", "\"8M\" is not an option; see `verbena perf allreduce --help`"},
        {"allreduce -b", "-b needs a value"},
        {"allreduce -b 8Q", "-b, --minbytes: \"8Q\" is not a size"},
        {"allreduce -e 1M", "the first size (-b, 32 MiB) is above the last (-e, 1 MiB)"},
        {"allreduce -i 0", "never grows"},
        {"allreduce -n 0", "-n, --iters: \"0\" is not a whole number from 1"},
        {"allreduce -np 2", "--np, with two dashes"},
        {"allreduce -g 0", "--ngpus: \"0\" is not a whole number from 1"},
        {"allreduce -g 64 -t 4", "-g times -t is over 128"},
        {"hypercube --np 3", "3, is not a power of two"},
        {"ib_atomic_bw", "ib_atomic_bw is not supported: Verbena uses no atomics"},
        {"allreduce -G 1", "-G, --cudagraph: this flag of nccl-tests is not supported"},
        {"allreduce --per_iter_timing=1", "use --percentiles; it may only be 0"},
        {"allreduce -d f8e4m3", "\"f8e4m3\" is not one of int8,"},
        {"allreduce -o band", "band"},
        {"allreduce --memory gpu", "not one of pool, malloc, registered"},
        {"allreduce --min-busbw fast", "not a number above 0"},
        {"allreduce --json -N 0", "-N 0"},
        {"barrier --min-busbw 1", "moves no data"},
        {"reduce -r 1", "-r 1 is not a rank"},
        {"reduce -r 2 --np 2", "they go from 0 to 1"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct shell *shell = run_script(2, "verbena perf %s", cases[i][0]);
        expect_output(shell, cases[i][1], 1);
    }
}

Test(options, tests_have_the_spellings_of_nccl_tests)
{
    struct shell *shell = run_script(
        0, "for test in all_reduce all_reduce_perf AllReduce reducescatter reduce_perf; do"
           " verbena perf $test --help | grep usage; done");
    expect_output(shell, "perf allreduce [", 3);
    expect_output(shell, "perf reduce_scatter [", 1);
    expect_output(shell, "perf reduce [", 1);
}

Test(percentiles, are_taken_by_nearest_rank)
{
    double samples[200], values[PERCENTILE_COUNT];
    for (int i = 0; i < 200; i++)
        samples[i] = 200 - i;
    percentiles_take(samples, 200, values);
    cr_expect(values[0] == 100 && values[1] == 180 && values[2] == 198 && values[3] == 200);
    percentiles_take(samples + 6, 1, values);
    cr_expect(values[0] == 7 && values[3] == 7);
}
