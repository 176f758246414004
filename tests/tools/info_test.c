/* These hold on a host with RDMA and on one without. */
#include <jansson.h>
#include <linux/capability.h>
#include <sys/prctl.h>

#include "tests/tools/shell.h"
#include "verbena.h"

static struct shell shell;

static json_t *run_json(const char *script)
{
    shell_start(&shell, script, false);
    shell_finish(&shell);
    json_t *root = json_loads(shell.output, 0, NULL);
    cr_assert_not_null(root, "%s", shell.output);
    return root;
}

Test(info, json_shows_the_limits_and_settings_in_force)
{
    json_t *root = run_json("ulimit -n 200; ulimit -Sn 100; ulimit -l 64; VERBENA_HUGE_PAGES=0 "
                            "VERBENA_KERNELS=portable verbena info --json");
    const char *version, *kernels, *huge_pages;
    int cpus, memlock, soft, hard;
    cr_assert_eq(json_unpack(root, "{s:s, s:s, s:s, s:{s:i}, s:{s:i, s:i, s:i}, s:[]}", "version",
                             &version, "kernels", &kernels, "huge_pages", &huge_pages, "topology",
                             "cpus", &cpus, "limits", "memlock_bytes", &memlock, "descriptors",
                             &soft, "descriptors_hard", &hard, "ports"),
                 0);
    cr_expect_str_eq(version, VB_VERSION);
    cr_expect_str_eq(kernels, "portable");
    cr_expect_str_eq(huge_pages, "off");
    cr_expect(cpus > 0 && memlock == 65536 && soft == 100 && hard == 200);
    cr_expect_eq(shell.status, 0);
    json_decref(root);
}

Test(info, check_fails_exactly_when_there_is_an_obstacle)
{
    json_t *root = run_json("verbena info --check --json");
    cr_expect_eq(shell.status, json_array_size(json_object_get(root, "obstacles")) > 0);
    json_decref(root);
}

Test(info, having_no_port_is_an_obstacle)
{
    shell_run(&shell, "VERBENA_IB_HCA=absent verbena info", 0);
    shell_run(&shell, "VERBENA_IB_HCA=absent verbena info --check", 1);
    bool has_ports = shell_count(&shell, "\nport ");
    expect_output(&shell, has_ports ? "leaves out every port" : "no RDMA device; load", 1);
}

Test(info, a_filter_that_allows_no_interface_is_an_obstacle)
{
    shell_run(&shell, "VERBENA_SOCKET_IFNAME=absent verbena info --check", 1);
    expect_output(&shell, "- VERBENA_SOCKET_IFNAME is \"absent\", which allows none", 1);
    shell_run(&shell, "VERBENA_SOCKET_IFNAME=lo verbena info", 0);
    expect_output(&shell, "VERBENA_SOCKET_IFNAME", 0);
}

Test(info, low_memlock_gives_the_limit_the_need_and_the_fix)
{
    prctl(PR_CAPBSET_DROP, CAP_IPC_LOCK); /* only root can, and only root needs to */
    shell_run(&shell, "ulimit -l 64; VERBENA_POOL_LIMIT=192M verbena info --check", 1);
    expect_output(&shell, "the memlock limit is 64 KiB", 1);
    expect_output(&shell, "at least 256 MiB; run `ulimit -l unlimited`", 1);
}

Test(info, works_before_the_ranks_have_a_place)
{
    shell_run(&shell, "MASTER_ADDR=127.0.0.1 WORLD_SIZE=8 verbena info", 0);
    expect_output(&shell, "version      " VB_VERSION, 1);
}

Test(info, a_bad_setting_is_an_error_that_names_it)
{
    shell_run(&shell, "VERBENA_IB_GID_INDEX=many verbena info", 1);
    expect_output(&shell, "verbena: VERBENA_IB_GID_INDEX", 1);
    shell_run(&shell, "VERBENA_TOPO_FILE=/no/such.xml verbena info", 1);
    expect_output(&shell, "/no/such.xml: No such file", 1);
}
