/* What a site's scripts for nccl-tests and perftest do. */
#include <criterion/criterion.h>
#include <stdio.h>
#include <string.h>

#include "config/file.h"
#include "perf/collectives/options.h"
#include "perf/collectives/variables.h"
#include "perf/p2p/options.h"
#include "tests/perf/command.h"

#define SMALL " -b 4K -e 4K -n 2 -w 0"
/* The rest of the script runs in a folder of its own. */
#define IN_FOLDER "cd $(mktemp -d) && trap 'rm -r $PWD' EXIT; "

/* ---- nccl-tests ---- */

Test(site, the_least_bandwidth_is_a_gate)
{
    struct shell *shell = run_script(3, "NCCL_TESTS_MIN_BW=1000 verbena perf allreduce -g 2" SMALL);
    expect_output(shell, " FAILED\n", 1);
    expect_output(shell, "is below 900 GB/s, which is 90% of NCCL_TESTS_MIN_BW", 1);
    run_script(0, "export NCCL_TESTS_MIN_BW=1000; verbena perf barrier -n 1 && "
                  "verbena perf allreduce -g 2 --min-busbw 1e-9" SMALL);
    expect_output(run_script(2, "NCCL_TESTS_MIN_BW=fast verbena perf allreduce"),
                  "NCCL_TESTS_MIN_BW is \"fast\"", 1);
}

Test(site, a_split_is_read_in_each_spelling)
{
    static const struct {
        const char *variable, *value;
        int color_of_13; /* -1: it is refused */
    } cases[] = {
        {"NCCL_TESTS_SPLIT_MASK", "0x7", 5},    {"NCCL_TESTS_SPLIT_MASK", "1c", 12},
        {"NCCL_TESTS_SPLIT_MASK", "seven", -1}, {"NCCL_TESTS_SPLIT", "AND 0x7", 5},
        {"NCCL_TESTS_SPLIT", "&0b110", 4},      {"NCCL_TESTS_SPLIT", "or 2\r", 15},
        {"NCCL_TESTS_SPLIT", "MOD 8", 5},       {"NCCL_TESTS_SPLIT", "%010", 5},
        {"NCCL_TESTS_SPLIT", "/ 4", 3},         {"NCCL_TESTS_SPLIT", "DIV 0", -1},
        {"NCCL_TESTS_SPLIT", "MOD", -1},        {"NCCL_TESTS_SPLIT", "XOR 1", -1},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct sweep_options options = {0};
        setenv(cases[i].variable, cases[i].value, 1);
        int color = variables_read(&options) == VB_OK ? split_color(options.split, 13) : -1;
        cr_expect_eq(color, cases[i].color_of_13, "%s gave %d", cases[i].value, color);
        unsetenv(cases[i].variable);
    }
}

Test(site, a_split_runs_groups_side_by_side)
{
    /* Groups of 2 and 1: the rows are those of rank 0's, for the roots that both have. */
    struct shell *shell =
        run_script(0, "NCCL_TESTS_SPLIT_MASK=0x1 verbena perf gather --np 3 -r -1" SMALL);
    expect_output(shell, "Rank  1 Group  1", 1);
    expect_output(shell, "Rank  2 Group  0", 1);
    expect_output(shell, " 4096           512 ", 1);
    expect_output(shell, "values : 0 OK", 1);
    shell = run_script(2, "NCCL_TESTS_SPLIT='OR 0x7ffffff1' verbena perf reduce --np 3 -r 1");
    expect_output(shell, "they go from 0 to 0", 1);
}

Test(site, each_process_stands_for_g_times_t_ranks)
{
    static const char *const starts[] = {
        "verbena perf allgather --np 2 -t 2", "verbena run -n 2 verbena perf allgather -g 2",
        "port=$(verbena run -n 1 printenv MASTER_PORT); task() { MASTER_PORT=$port "
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=localhost "
        "SLURMD_NODENAME=localhost SLURM_PROCID=$1 SLURM_LOCALID=$((1 - $1)) "
        "verbena perf allgather -g 2" SMALL "; }; task 1 & task 0 && wait $! #"};
    for (size_t i = 0; i < COUNT_OF(starts); i++) {
        struct shell *shell = run_script(0, "export NCCL_TESTS_SPLIT='MOD 2'; %s" SMALL, starts[i]);
        expect_output(shell, "nRanks 4 ", 1);
        expect_output(shell, "Rank  1 Group  0", 1);
        expect_output(shell, "Rank  2 Group  1", 1);
        expect_output(shell, "values : 0 OK", 1);
    }
    expect_output(run_script(0, "verbena perf allreduce -g 3" SMALL), "nRanks 3 ", 1);
    run_script(3, "verbena run -n 2 verbena perf allreduce -g 2 --min-busbw 1e9" SMALL);
}

Test(site, the_flags_of_nccl_tests_run)
{
    struct shell *shell = run_script(
        0, "verbena perf all_reduce_perf_mpi -g 2 -G 0 -R 0 -p 0 -T 60 -y 1 -x 2 -V 16 -D 0 -C 0 "
           "-I 0 -K 0 -U 0 --memory 1 -S 1 -u 3 -z 2 -m 2 -d double" SMALL);
    expect_output(shell, "values : 0 OK", 1);
    expect_output(shell, "timestamp", 1);
    expect_output(shell, "# Memory usage         : pool ", 1);
    shell = run_script(0, "verbena perf reduce_scatter -g 2 -R 2 --memory malloc -z 3 -u 1" SMALL);
    expect_output(shell, "memory registered", 1);
}

Test(site, the_timeout_ends_a_run_that_is_stuck)
{
    /* Rank 0 stops when the pipe that nobody reads is full, and rank 1 waits for it. */
    struct shell *shell = run_script(
        0, IN_FOLDER
        "mkfifo held; exec 3<>held; "
        "verbena run -n 2 sh -c 'exec verbena perf allreduce -T 1 -b 8 -e 8 -n 1 -N 0 "
        ">held' 2>&1 | { grep -m 1 -o 'waited 1000 ms'; cat <&3 >/dev/null & cat >/dev/null; "
        "kill $!; }");
    expect_output(shell, "waited 1000 ms", 1);
}

Test(site, the_output_file_has_the_keys_of_nccl_tests)
{
    json_t *document = output_as_json(
        run_script(0, IN_FOLDER
                   "echo earlier >a.json; NCCL_TESTS_MIN_BW=1e-9 VERBENA_TOKEN=secret "
                   "verbena perf sendrecv -g 2 -J a.json" SMALL " | grep -c 'Avg bus' >count && "
                   "[ $(cat count a.json | tr -d '\\n') = 1earlier ] && ! grep secret a.json.0 && "
                   "cat a.json.0"));
    int gpus, size, right, fast;
    double busbw, wrong, in_place;
    cr_assert_eq(json_unpack(document, "{s{si} s[{si s{sf sf} s{sf}}!] s{sb} s{sb}}", "config",
                             "ngpus", &gpus, "results", "size", &size, "out_of_place", "bus_bw",
                             &busbw, "nwrong", &wrong, "in_place", "time", &in_place,
                             "out_of_bounds", "okay", &right, "average_bus_bandwidth", "okay",
                             &fast),
                 0);
    cr_expect(gpus == 2 && size == 4096 && busbw > 0 && !wrong && in_place > 0 && right && fast);
    json_decref(document);
    expect_output(run_script(1, "verbena perf allreduce -J /no/such.json"), "-J: cannot write", 1);
}

Test(site, hypercube_counts_the_others_blocks)
{
    json_t *document =
        output_as_json(run_script(0, "verbena perf hypercube_perf -g 4 --json" SMALL));
    json_t *row = json_array_get(json_object_get(document, "results"), 0);
    json_t *result = json_object_get(row, "in_place");
    cr_expect(number_at(row, "size") == 4096 && number_at(document, "wrong") == 0);
    cr_expect(is_near(number_at(result, "busbw"), 3072 / number_at(result, "time_us") / 1000));
    json_decref(document);
}

Test(site, alltoallv_follows_its_variables)
{
#define ALLTOALLV "NCCL_TESTS_ALLTOALLV_"
    struct shell *shell =
        run_script(0, ALLTOALLV "SPREAD=0.5 " ALLTOALLV "PRINT_SUMMARY=1 "
                                "verbena perf alltoallv_perf -g 3 -b 960 -e 960 -n 2");
    expect_output(shell, "send_bytes=960 recv_bytes=960 ", 3);
    static const struct {
        const char *matrix;
        int status;
        const char *says;
    } cases[] = {
        {"0 100 9\\r\\n\\r\\n1e3\\t17 9\\r\\n9 9 9", 0, "rank=1 send_bytes=2032 recv_bytes=224 "},
        {"0 9000\\n0 0", 2, "-b and -e must be the same, and at least 18000"},
        {"1 2\\n3", 2, "line 2 has 1 numbers, but a square of 2 rows needs 2"},
        {"1,2\\n3,4", 2, "line 1: \"1,2\" is not a number of bytes"},
        {"1", 2, "has 1 rows, for 2 ranks"},
        {"", 2, "it has no numbers"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        shell = run_script(cases[i].status,
                           IN_FOLDER "printf '%s' >m; " ALLTOALLV "MATRIX_FILE=m " ALLTOALLV
                                     "MATRIX_SCALE=2 " ALLTOALLV "PRINT_SUMMARY=1 "
                                     "verbena perf alltoallv --np 2" SMALL,
                           cases[i].matrix);
        expect_output(shell, cases[i].says, 1);
    }
}

Test(site, a_link_or_a_copy_runs_the_test_of_its_name)
{
    struct shell *shell =
        run_script(2, IN_FOLDER
                   "self=$(command -v verbena); cp $self all_reduce_perf; "
                   "for name in ib_send_bw ib_write_bw ib_atomic_lat; do ln -s $self $name; done; "
                   "./all_reduce_perf -g 2" SMALL " && ./ib_send_bw --np 2 -n 5 && "
                   "./ib_write_bw --help | head -1 && ./ib_atomic_lat");
    expect_output(shell, "perf allreduce: nRanks 2", 1);
    expect_output(shell, "Send BW Test", 1);
    expect_output(shell, "usage: verbena perf write_bw", 1);
    expect_output(shell, "ib_atomic_lat is not supported", 1);
}

/* ---- perftest ---- */

Test(site, the_flags_of_perftest_run)
{
    struct shell *shell = run_script(
        0, "VERBENA_EAGER_BYTES=0 verbena perf ib_read_bw --np 2 -n 9 -c RC --perform_warm_up "
           "--ipv6 -NF -Q 1 -u 14 -o 4 -r 512 -H -l 1 -f 0 --reversed --cpu_util --use_hugepages");
    expect_output(shell, "TX depth        : 4\n", 1);
    expect_output(shell, "MsgRate[Mpps]    CPU_Util[%]\n 65536      9                0.00 ", 1);
    run_script(3, "verbena perf send_bw --np 2 -n 5 -w 1e12");
    expect_output(run_script(3, "verbena perf send_bw --np 2 -n 5 -y 1e9"), "Mpps, is below", 1);
    expect_output(run_script(0, "verbena perf write_bw -V"), "Version: " VB_VERSION "\n", 1);
}

Test(site, output_is_one_number_and_out_json_has_it_too)
{
    static const char *const cases[][3] = {{"send_bw", "bandwidth", "BW_average"},
                                           {"read_bw", "message_rate", "MsgRate"},
                                           {"send_lat", "latency", "t_avg"}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        json_t *both = output_as_json(run_script(
            0,
            IN_FOLDER "echo [$(verbena perf %s --np 2 -n 50 -s 8 --output=%s --out_json),"
                      "$(cat perftest_out.json)]",
            cases[i][0], cases[i][1]));
        json_t *results = json_object_get(json_array_get(both, 1), "results");
        double printed = json_number_value(json_array_get(both, 0));
        cr_expect_float_eq(printed, number_at(results, cases[i][2]), 1e-4 * printed + 1e-6);
        cr_expect(number_at(results, "MsgSize") == 8 && number_at(results, "n_iterations") == 50);
        json_decref(both);
    }
}

Test(site, a_histogram_lists_every_sample)
{
    struct shell *shell = run_script(
        0, "verbena perf send_lat --np 2 -n 200 -H -U | awk -F, '/^#, usec/ {list++; last = 0} "
           "/^[0-9]+, / {count++; sum[list] += $2; falls += list == 2 && $2 < last; last = $2} "
           "END {print list, count, falls, (sum[1] - sum[2]) ^ 2 < 1e-6 * sum[1] ^ 2}'");
    cr_expect_str_eq(shell->output, "2 400 0 1\n");
}

Test(site, an_endless_run_prints_row_after_row)
{
    struct shell *shell = run_script(0, "VERBENA_TRANSPORT=tcp verbena perf send_lat --np 2 -D 1 "
                                        "--run_infinitely --output latency 2>/dev/null | head -2");
    expect_output(shell, "\n", 2);
}

/* ---- Both ---- */

Test(site, each_refusal_names_its_flag_and_is_in_the_manual)
{
    char *page, name[64];
    cr_assert_eq(file_read("docs/benchmarks.md", "a page", MIB, &page, &(size_t){0}), VB_OK);
    const char *section = strstr(page, "## What is refused");
    cr_assert_not_null(section);
    const struct flag_table *tables[] = {&sweep_flags, &p2p_flags};
    struct p2p_options options = {.kind = &(struct p2p_kind){VERB_SEND}};
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        const struct flag_row *rows = tables[i]->rows;
        for (const struct flag_row *row = rows; row < rows + tables[i]->count; row++) {
            if (!row->why_refused)
                continue;
            snprintf(name, sizeof name, "`--%s`", row->name);
            cr_expect_not_null(strstr(section, name), "the manual lacks %s", name);
            cr_expect_eq(tables[i]->apply(&options, row, "7"), VB_ERR_INVALID, "%s", name);
        }
    }
    free(page);
    expect_output(run_script(2, "verbena perf write_bw --use_rocm 0"),
                  "--use_rocm: this flag of perftest is not supported", 1);
}
