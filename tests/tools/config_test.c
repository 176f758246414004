/* verbena config. */
#include <jansson.h>

#include "tests/tools/shell.h"

#define SAMPLE "tests/config/samples/config-proto.pbtxt"
#define GIVEN                                                                                      \
    "VERBENA_CONFIG=" SAMPLE                                                                       \
    " VERBENA_TIMEOUT_MS=7 VERBENA_TOKEN=hunter2 VERBENA_HOST_ID=\"$(printf 'a\\033\\377')\" "

Test(config, shows_values_origins_and_ignored_fields)
{
    struct shell shell;
    shell_run(&shell, GIVEN "verbena config | tr -s ' '", 0);
    expect_output(&shell, "VERBENA_TIMEOUT_MS 7 [environment]\n An operation's deadline.\n", 1);
    expect_output(&shell, "VERBENA_JOB_ID résnet-50 [file " SAMPLE ":26: ", 1);
    expect_output(&shell, "VERBENA_ALGO auto [default]", 1);
    expect_output(&shell, "VERBENA_HOST_ID a?\? [", 1);
    expect_output(&shell, "ignored in " SAMPLE ": graph_options.optimizer_options\n", 1);
    expect_output(&shell, "hunter", 0);
    expect_output(&shell, "warning", 0);
}

Test(config, writes_json)
{
    struct shell shell;
    shell_run(&shell, GIVEN "verbena config --json | sed 's/\"meaning\": .*\"/\"meaning\": 0/'", 0);
    json_t *all = json_loads(shell.output, 0, NULL);
    json_int_t limit;
    double fraction;
    const char *origin, *token, *ignored;
    cr_assert_eq(json_unpack(all, "{s:{s:I}, s:{s:f}, s:{s:s}, s:{s:s}, s:{s:n}, s:{s:[s]}}",
                             "VERBENA_POOL_LIMIT", "value", &limit,
                             "VERBENA_POOL_FRAGMENTATION_FRACTION", "value", &fraction,
                             "VERBENA_TIMEOUT_MS", "origin", &origin, "VERBENA_TOKEN", "value",
                             &token, "VERBENA_JOB", "value", "VERBENA_CONFIG", "ignored", &ignored),
                 0, "%s", shell.output);
    cr_expect(limit == 512 << 20 && fraction == 0.05);
    cr_expect_str_eq(origin, "environment");
    cr_expect_str_eq(token, "(hidden)");
    cr_expect_str_eq(ignored, "device_count");
    json_decref(all);
}

Test(config, fails_on_a_bad_setting_or_option)
{
    struct shell shell;
    shell_run(&shell, "VERBENA_JOB=" SAMPLE "x verbena config", 1);
    expect_output(&shell, "must end in .pb", 1);
    shell_run(&shell, "verbena config job.json", 2);
    expect_output(&shell, "name a file in VERBENA_JOB", 1);
}

Test(config, shows_a_borrowed_value_under_our_name)
{
    struct shell shell;
    shell_run(&shell,
              "NCCL_IB_HCA==mlx5_0:1 NCCL_IB_GID_INDEX=3 NCCL_IB_DISABLE=1 GLOO_SOCKET_IFNAME=lo "
              "NCCL_IB_TC=106 VERBENA_IB_TC=7 verbena config --json | grep -v '\"meaning\"' | "
              "tr -d ' \n\"'",
              0);
    expect_output(&shell, "VERBENA_IB_HCA:{value:=mlx5_0:1,origin:NCCL_IB_HCA,", 1);
    expect_output(&shell, "VERBENA_IB_GID_INDEX:{value:3,origin:NCCL_IB_GID_INDEX,", 1);
    expect_output(&shell, "VERBENA_TRANSPORT:{value:shm,tcp,origin:NCCL_IB_DISABLE,", 1);
    expect_output(&shell, "VERBENA_SOCKET_IFNAME:{value:=lo,origin:GLOO_SOCKET_IFNAME,", 1);
    expect_output(&shell, "VERBENA_IB_TC:{value:7,origin:environment,", 1);
}

Test(config, a_job_runs_whatever_the_site_has_set_for_nccl)
{
    struct shell shell;
    shell_run(&shell,
              "verbena run -n 2 env NCCL_IB_HCA=absent0 NCCL_IB_GID_INDEX=250 NCCL_IB_PKEY=9999 "
              "NCCL_IB_SL=x NCCL_SOCKET_IFNAME=absent0 GLOO_SOCKET_IFNAME=lo "
              "verbena perf send_lat -n 5",
              0);
    expect_output(&shell, "and is passed over", 2 * 5);
    expect_output(&shell, "NCCL_IB_HCA is \"absent0\", and is passed over: it allows no usable", 2);
}
