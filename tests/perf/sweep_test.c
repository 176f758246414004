/* The real command, on ranks that it starts. */
#include <stdio.h>

#include "tests/perf/command.h"

Test(sweep, sizes_and_bus_factors_are_those_of_nccl_tests)
{
    /* 10,000 bytes of float on 3 ranks. A block is rounded down to 16 bytes. */
    static const struct {
        const char *test;
        int size, count;
        double factor;
    } cases[] = {
        {"allreduce", 10000, 2500, 4 / 3.0}, {"reduce", 10000, 2500, 1},
        {"broadcast", 10000, 2500, 1},       {"sendrecv", 10000, 2500, 1},
        {"allgather", 9984, 832, 2 / 3.0},   {"reduce_scatter", 9984, 832, 2 / 3.0},
        {"gather", 9984, 832, 2 / 3.0},      {"scatter", 9984, 832, 2 / 3.0},
        {"alltoall", 9984, 832, 2 / 3.0},    {"alltoallv", 9984, 832, 2 / 3.0},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct shell *shell = run_script(
            0, "verbena perf %s --np 3 -b 10000 -e 10000 -r 1 -n 2 --json", cases[i].test);
        json_t *document = output_as_json(shell);
        int ok, size, count, wrong;
        double time, algbw, busbw;
        cr_assert_eq(json_unpack(document, "{sb s[{si si s{sf sf sf si}}!]}", "ok", &ok, "results",
                                 "size", &size, "count", &count, "out_of_place", "time_us", &time,
                                 "algbw", &algbw, "busbw", &busbw, "wrong", &wrong),
                     0, "%s", shell->output);
        cr_expect(ok && wrong == 0 && size == cases[i].size && count == cases[i].count, "%s",
                  shell->output);
        cr_expect(is_near(algbw, size / time / 1000) && is_near(busbw, algbw * cases[i].factor),
                  "%s", shell->output);
        json_decref(document);
    }
}

/* The sweep must have that many rows, each of 13 columns, and no wrong element. */
static void expect_clean_rows(const char *arguments, int rows)
{
    struct shell *shell =
        run_script(0,
                   "table=$(verbena perf %s -n 2 -w 1) && echo \"$table\" |"
                   " awk '!/^#/ && NF == 13 && $9 == 0 && $10 > 0 && $13 == 0 {rows++}"
                   " END {print \"rows\", rows + 0}'",
                   arguments);
    char expected[32];
    snprintf(expected, sizeof expected, "rows %d\n", rows);
    cr_expect_str_eq(shell->output, expected, "%s: %s", arguments, shell->output);
}

Test(sweep, checks_every_type_and_reduction)
{
    /* 7 integer types with 8 reductions, 4 float types with 6, and bool with 7. */
    expect_clean_rows("allreduce --np 3 -d all -o all -b 9K -e 9K", 87);
    expect_clean_rows("reduce_scatter --np 2 -d all -o all -b 1K -e 1K", 87);
    expect_clean_rows("alltoall --np 2 -d all -o all -b 1K -e 1K", 12);
}

Test(sweep, covers_roots_memory_and_operations_in_flight)
{
    expect_clean_rows("reduce --np 3 -r all -b 0 -e 256K -f 64 --memory malloc", 3 * 5);
    expect_clean_rows("broadcast --np 3 -r all -b 4 -e 256K -f 256 -m 3 --algo tree", 3 * 3);
    expect_clean_rows("gather --np 3 -r all -b 1K -e 3K -i 1K --memory registered -a 0", 3 * 3);
    expect_clean_rows("scatter --np 3 -r all -b 1K -e 1K -N 2 -z 1 -a 2", 3 * 2);
    expect_clean_rows("sendrecv --np 3 -b 4 -e 256K -f 256 -m 4 -c 3", 3);
    expect_clean_rows("sendrecv -b 64K -e 64K", 1);
}

Test(sweep, the_header_shows_ranks_and_transports)
{
    struct shell *shell = run_script(
        0, "VERBENA_TRANSPORT=tcp VERBENA_SOCKET_IFNAME=lo verbena run -n 2 verbena perf barrier");
    expect_output(shell, "via tcp\n", 2);
    expect_output(shell, "#  Rank  1 Pid", 1);
    expect_output(shell, "0      none    none      -1", 1);
}

Test(sweep, percentiles_rise_and_follow_the_usual_columns)
{
    struct shell *shell = run_script(
        0, "verbena perf allreduce --np 2 -b 1K -e 1K -n 200 --percentiles | awk '!/^#/ {"
           " print NF, (0 < $14 && $14 <= $15 && $15 <= $16 && $16 <= $17 && $6 <= $17) }'");
    cr_expect_str_eq(shell->output, "21 1\n");
}

Test(sweep, what_is_not_checked_is_not_called_right)
{
    struct shell *shell = run_script(0, "verbena perf allreduce -b 1K -e 1K -c 0");
    expect_output(shell, "N/A", 3);
    expect_output(shell, "OK", 0);
}

Test(sweep, the_threshold_sets_the_exit_status)
{
    struct shell *shell =
        run_script(0, "verbena perf allreduce --np 2 -b 64K -e 64K -n 2 --min-busbw 1e-9");
    expect_output(shell, " OK\n", 2);
    shell = run_script(3, "verbena perf allreduce --np 2 -b 64K -e 64K -n 2 --min-busbw 1e9");
    expect_output(shell, " FAILED\n", 1);
    expect_output(shell, "is below 1e+09 GB/s", 1);
}

Test(sweep, a_rank_that_fails_ends_the_others_with_its_reason)
{
    struct shell *shell =
        run_script(1, "verbena run -n 2 sh -c '[ $RANK = 0 ] || export VERBENA_POOL_LIMIT=4M;"
                      " exec verbena perf allreduce -b 8M -e 8M'");
    expect_output(shell, "verbena: rank 0: ", 1);
    expect_output(shell, "verbena: rank 1: ", 1);
    expect_output(shell, "Avg bus bandwidth", 0);
}

Test(sweep, an_endless_sweep_ends_when_its_output_is_lost)
{
    struct shell *shell = run_script(1, "verbena perf allreduce -b 8 -e 8 -N 0 >/dev/full");
    expect_output(shell, "cannot write the table: No space left on device", 1);
    expect_output(shell, "cannot write", 1);
}
