/* NCCL's and Gloo's variables, and the log's file. */
#include "config/borrowed.h"

#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "config/file.h"
#include "tests/config/environment.h"

static const char *value_of(const struct settings *settings, const char *variable)
{
    static char text[SETTING_TEXT_MAX];
    setting_format(setting_find(variable), settings, text, sizeof text);
    return text;
}

Test(borrowed, each_variable_is_read_in_its_own_syntax, .init = cr_redirect_stderr)
{
    static const char *const cases[][3] = {
        {"NCCL_SOCKET_IFNAME=^docker,veth", "VERBENA_SOCKET_IFNAME", "^docker,veth"},
        {"NCCL_SOCKET_IFNAME==absent0,lo", "VERBENA_SOCKET_IFNAME", "=absent0,lo"},
        {"NCCL_SOCKET_IFNAME=l", "VERBENA_SOCKET_IFNAME", "l"},
        {"GLOO_SOCKET_IFNAME= lo\r\n", "VERBENA_SOCKET_IFNAME", "=lo"},
        {"NCCL_IB_HCA=^=mlx5_1,mlx5_4", "VERBENA_IB_HCA", "^=mlx5_1,mlx5_4"},
        {"NCCL_IB_HCA==mlx5_0:1:0:0,mlx5_1::0:1,", "VERBENA_IB_HCA", "=mlx5_0:1,mlx5_1"},
        {"NCCL_IB_GID_INDEX=3", "VERBENA_IB_GID_INDEX", "3"},
        {"NCCL_IB_GID_INDEX=3\t# RoCE v2", "VERBENA_IB_GID_INDEX", "3"},
        {"NCCL_IB_DISABLE=1#until the switch is back", "VERBENA_TRANSPORT", "shm,tcp"},
        {"NCCL_IB_GID_INDEX=-1", "VERBENA_IB_GID_INDEX", "-1"},
        {"NCCL_IB_PKEY=1", "VERBENA_IB_PKEY", "1"},
        {"NCCL_IB_TC=0x6a", "VERBENA_IB_TC", "106"},
        {"NCCL_IB_SL=010", "VERBENA_IB_SL", "8"},
        {"NCCL_IB_TIMEOUT=22", "VERBENA_IB_TIMEOUT", "22"},
        {"NCCL_IB_TIMEOUT=32", "VERBENA_IB_TIMEOUT", "0"},
        {"NCCL_IB_RETRY_CNT=5", "VERBENA_IB_RETRY_CNT", "5"},
        {"NCCL_IB_QPS_PER_CONNECTION=4", "VERBENA_IB_QPS_PER_CONNECTION", "4"},
        {"NCCL_IB_DISABLE=1", "VERBENA_TRANSPORT", "shm,tcp"},
        {"NCCL_IB_ECE_ENABLE=0", "VERBENA_IB_ECE", "0"},
        {"NCCL_IB_ADAPTIVE_ROUTING=1", "VERBENA_IB_ADAPTIVE_ROUTING", "1"},
        {"NCCL_IB_DISABLE=0", "VERBENA_TRANSPORT", ""},
        {"NCCL_NET=socket", "VERBENA_TRANSPORT", "shm,tcp"},
        {"NCCL_NET=IB", "VERBENA_TRANSPORT", ""},
        {"NCCL_P2P_DISABLE=1", "VERBENA_GPU_MAPPED", "0"},
        {"NCCL_P2P_LEVEL=LOC", "VERBENA_GPU_MAPPED", "0"},
        {"NCCL_P2P_LEVEL=NVL", "VERBENA_GPU_MAPPED", "1"},
        {"NCCL_NET_GDR_LEVEL=0", "VERBENA_GPU_DIRECT", "0"},
        {"NCCL_NET_GDR_LEVEL=PHB", "VERBENA_GPU_DIRECT", "1"},
        {"NCCL_DEBUG=info", "VERBENA_DEBUG", "INFO"},
        {"NCCL_DEBUG=ABORT", "VERBENA_DEBUG", "INFO"},
        {"NCCL_DEBUG_FILE=/tmp/%h.%p", "VERBENA_DEBUG_FILE", "/tmp/%h.%p"},
        {"NCCL_DEBUG_FILE=/dev/stdout", "VERBENA_DEBUG_FILE", ""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct settings settings = LOAD(cases[i][0]);
        const char *value = value_of(&settings, cases[i][1]);
        cr_expect_str_eq(value, cases[i][2], "%s gave \"%s\"", cases[i][0], value);
    }
    cr_expect_str_eq(logged_text(), "");
}

Test(borrowed, ours_wins_and_then_the_first_that_is_usable, .init = cr_redirect_stderr)
{
    struct settings settings =
        LOAD("VERBENA_IB_TC=0", "NCCL_IB_TC=junk", "VERBENA_IB_SL= ", "NCCL_IB_SL=2",
             "VERBENA_TRANSPORT=verbs", "NCCL_IB_DISABLE=1", "NCCL_SOCKET_IFNAME=l",
             "GLOO_SOCKET_IFNAME=lo");
    cr_expect(settings.ib_tc == 0 && settings.ib_sl == 2 && !settings.borrowed.transports);
    cr_expect_str_eq(value_of(&settings, "VERBENA_TRANSPORT"), "verbs");
    cr_expect_str_eq(settings.socket_ifname, "l");
    settings = LOAD("NCCL_SOCKET_IFNAME=^", "GLOO_SOCKET_IFNAME=lo");
    cr_expect_str_eq(settings.borrowed.socket_ifname, "GLOO_SOCKET_IFNAME");
    cr_expect_not_null(strstr(logged_text(), "NCCL_SOCKET_IFNAME is \"^\""));
}

Test(borrowed, an_unusable_value_gets_one_warning, .init = cr_redirect_stderr)
{
    for (int i = 0; i < 2; i++) {
        struct settings settings =
            LOAD("NCCL_SOCKET_IFNAME=absent", "GLOO_SOCKET_IFNAME=l", "NCCL_IB_DISABLE=true",
                 "NCCL_IB_RETRY_CNT=13", "NCCL_DEBUG_FILE=/no/such/%h", "NCCL_CONF_FILE=/no/such");
        cr_expect(!settings.socket_ifname[0] && !settings.transports && !settings.debug_file[0]);
        cr_expect_eq(settings.ib_retry_count, 7);
    }
#define WARNING(variable, value, reason)                                                           \
    "verbena[0]: warning: " variable " is \"" value "\", and is passed over: " reason "\n"
#define NO_INTERFACE "it allows no interface that is up with an address here"
    // clang-format off
    cr_expect_str_eq(logged_text(),
        WARNING("NCCL_CONF_FILE", "/no/such", "cannot open /no/such: No such file or directory")
        WARNING("NCCL_SOCKET_IFNAME", "absent", NO_INTERFACE)
        WARNING("GLOO_SOCKET_IFNAME", "l", NO_INTERFACE)
        WARNING("NCCL_IB_DISABLE", "true", "it is not a whole number")
        WARNING("NCCL_IB_RETRY_CNT", "13", "VERBENA_IB_RETRY_CNT takes an integer from 0 to 7")
        WARNING("NCCL_DEBUG_FILE", "/no/such/%h", "it cannot be written: No such file or directory"));
    // clang-format on
}

static char folder[] = "/tmp/verbena-borrowed-XXXXXX";

static void enter_folder(void)
{
    cr_assert(mkdtemp(folder) && chdir(folder) == 0);
    cr_redirect_stderr();
}

static void remove_folder(void)
{
    cr_expect_eq(rmdir(folder), 0, "a file is left in %s", folder);
}

Test(borrowed, nccls_file_lies_below_the_environment, .init = enter_folder, .fini = remove_folder)
{
    FILE *file = fopen(".nccl.conf", "w");
    fputs(BYTE_ORDER_MARK "NCCL_IB_HCA==mlx5_0\r\n#NCCL_IB_PKEY=1\r\n\r\nNCCL_IB_SL = 3\r\n"
                          "NCCL_IB_SL=4\nNCCL_IB_TC=1\nNCCL_IB_TIMEOUT=1\nNCCL_IB_GID_INDEX=x",
          file);
    fclose(file);
    for (int named = 0; named < 2; named++) {
        struct settings settings = LOAD(named ? "NCCL_CONF_FILE=./.nccl.conf" : "HOME=.",
                                        "NCCL_IB_TC=2", "NCCL_IB_TIMEOUT=");
        cr_expect_str_eq(settings.ib_hca, "=mlx5_0");
        cr_expect(settings.ib_pkey_index == 0 && settings.ib_sl == 3 && settings.ib_tc == 2);
        cr_expect_eq(settings.ib_timeout, 20);
    }
    cr_expect_not_null(strstr(logged_text(), "NCCL_IB_GID_INDEX in ./.nccl.conf is \"x\""));
    unlink(".nccl.conf");
}

Test(debug_file, takes_every_line, .init = enter_folder, .fini = remove_folder)
{
    char host[96] = "", path[256] = "", expected[512] = "", *text;
    gethostname(host, sizeof host - 1);
    for (int i = 0; i < 2; i++) {
        cr_assert_eq(chdir(folder), 0);
        LOAD("VERBENA_DEBUG_FILE=log.%h.%p.%%p.%x%");
        cr_assert_eq(chdir("/"), 0);
        log_warn("line %d", i);
        text_append(expected, sizeof expected, "%s verbena[0]: warning: line %d\n", host, i);
    }
    text_append(path, sizeof path, "%s/log.%s.%d.%%p.%%x%%", folder, host, getpid());
    cr_assert_eq(file_read(path, "a log", MIB, &text, &(size_t){0}), VB_OK, "%s", vb_last_error());
    cr_expect_str_eq(text, expected);
    cr_expect_str_eq(logged_text(), "");
    free(text);
    unlink(path);
}

Test(debug_file, stderr_stands_in_for_one_that_cannot_be_written, .init = cr_redirect_stderr)
{
    LOAD("VERBENA_DEBUG_FILE=/tmp");
    LOAD("VERBENA_DEBUG_FILE=/dev/full");
    log_warn("kept");
    cr_expect_str_eq(logged_text(), "verbena[0]: warning: VERBENA_DEBUG_FILE is \"/tmp\", which "
                                    "cannot be written: Is a directory; using stderr\n"
                                    "verbena[0]: warning: kept\n");
}

Test(borrowed, the_manual_has_a_row_for_each)
{
    char *page, row[128];
    cr_assert_eq(file_read("docs/nccl.md", "a page", MIB, &page, &(size_t){0}), VB_OK);
    for (size_t i = 0; i < borrowed_variable_count; i++) {
        snprintf(row, sizeof row, "| `%s` | `%s` |", borrowed_variables[i].theirs,
                 borrowed_variables[i].ours);
        cr_expect_not_null(strstr(page, row), "no %s", row);
    }
    free(page);
}
