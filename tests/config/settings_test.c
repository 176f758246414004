/* Settings from the environment and from vb_config_set. */
#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <stdio.h>
#include <string.h>

#include "base/log.h"
#include "base/names.h"
#include "config/table.h"
#include "tests/config/environment.h"

Test(settings, defaults)
{
    struct settings settings = LOAD("HOME=/");
    cr_expect(settings.rank == 0 && settings.world_size == 1 && !settings.endpoints[0]);
    cr_expect(settings.timeout_ms == 600000 && settings.heartbeat_timeout_ms == 30000);
    cr_expect(settings.join_timeout_ms == 300000 && settings.finalize_timeout_ms == 600000);
    cr_expect(settings.spin_us == 200 && settings.progress_cpu == -1 && settings.huge_pages == 1);
    cr_expect(settings.ib_timeout == 20 && settings.ib_retry_count == 7);
    cr_expect(settings.ib_gid_index == -1 && settings.debug == LOG_WARN);
    cr_expect(!settings.transports && !settings.algo && !settings.chunk_bytes);
}

Test(settings, take_values_as_people_type_them)
{
    struct settings settings =
        LOAD("VERBENA_ALGO= Ring\r", "VERBENA_TRANSPORT=TCP , shm,", "VERBENA_DEBUG=info",
             "VERBENA_TIMEOUT_MS=\t010 \r\n", "VERBENA_IB_TC=0x68", "VERBENA_HUGE_PAGES=Off",
             "VERBENA_JOB_ID= My Job%s\r", "VERBENA_SPIN_US=", "VERBENA_IB_TIMEOUT= \r");
    cr_expect_eq(settings.algo, VB_ALGO_RING);
    cr_expect_eq(settings.transports, 1 << TRANSPORT_TCP | 1 << TRANSPORT_SHM);
    cr_expect_eq(settings.debug, LOG_INFO);
    cr_expect(settings.timeout_ms == 10 && settings.ib_tc == 104 && settings.huge_pages == 0);
    cr_expect_str_eq(settings.job_id, "My Job%s");
    cr_expect(settings.spin_us == 200 && settings.ib_timeout == 20);
}

static int64_t parsed(const char *variable, const char *text)
{
    const struct setting *setting = setting_find(variable);
    struct settings settings;
    if (setting_parse(setting, text, &settings) != VB_OK)
        return -1;
    return *(int64_t *)((char *)&settings + setting->offset);
}

Test(settings, sizes)
{
    const struct {
        const char *text;
        int64_t bytes;
    } cases[] = {
        {"0", 0},         {"4096", 4096},     {"100B", 100},    {"4k", 4096},
        {"4KB", 4096},    {"4 KiB", 4096},    {"2Mi", 2 * MIB}, {"1.5G", 3 * GIB / 2},
        {".5m", MIB / 2}, {"1t", 1024 * GIB}, {"1.5", -1},      {"-1", -1},
        {"G", -1},        {"1,5G", -1},       {"1.2.3G", -1},   {"1e9", -1},
        {"4KK", -1},      {"nan", -1},        {"0.00001K", -1}, {"99999999999999999999G", -1},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        cr_expect_eq(parsed("VERBENA_POOL_LIMIT", cases[i].text), cases[i].bytes, "%s",
                     cases[i].text);
    cr_expect_eq(parsed("VERBENA_CHUNK_BYTES", "0"), 0);
    cr_expect_eq(parsed("VERBENA_CHUNK_BYTES", "63"), -1);
    cr_expect_eq(parsed("VERBENA_CHUNK_BYTES", "64"), 64);
    cr_expect_eq(parsed("VERBENA_CHUNK_BYTES", "16M"), 16 * MIB);
    cr_expect_eq(parsed("VERBENA_CHUNK_BYTES", "16777217"), -1);
}

Test(settings, switches)
{
    const char *off[] = {"0", "FALSE", "off", "No"}, *on[] = {"1", "True", "ON", "yes"};
    for (size_t i = 0; i < COUNT_OF(on); i++) {
        cr_expect_eq(parsed("VERBENA_HUGE_PAGES", off[i]), 0);
        cr_expect_eq(parsed("VERBENA_DETERMINISTIC", on[i]), 1);
    }
    cr_expect_eq(parsed("VERBENA_DETERMINISTIC", "2"), -1);
}

Test(settings, a_bad_value_is_named_with_what_is_allowed)
{
    EXPECT_REFUSAL("VERBENA_IB_SL is \"16\", but must be an integer from 0 to 15",
                   "VERBENA_IB_SL=16");
    EXPECT_REFUSAL("VERBENA_ALGO is \"rign\", but must be one of auto, ring,", "VERBENA_ALGO=rign");
    EXPECT_REFUSAL("\"tcp,rdma\", but must be a comma list from shm, verbs, tcp",
                   "VERBENA_TRANSPORT=tcp,rdma");
    EXPECT_REFUSAL("must be 0, or a size from 64 B to 16 MiB", "VERBENA_CHUNK_BYTES=1G");
    EXPECT_REFUSAL("VERBENA_TRANSPORT", "VERBENA_TRANSPORT=,");
    EXPECT_REFUSAL("\"10s\"", "VERBENA_TIMEOUT_MS=10s");
    EXPECT_REFUSAL("from 1 to", "VERBENA_TIMEOUT_MS=0");
    EXPECT_REFUSAL("from 1 to", "VERBENA_TIMEOUT_MS=99999999999999999999");

    static char entry[sizeof "VERBENA_JOB_ID=" + SETTING_TEXT_MAX];
    snprintf(entry, sizeof entry, "VERBENA_JOB_ID=%0*d", SETTING_TEXT_MAX, 0);
    EXPECT_REFUSAL("VERBENA_JOB_ID has 1024 bytes, but may have at most 1023", entry);
}

Test(settings, deterministic_mode_needs_an_ordered_algorithm)
{
    EXPECT_REFUSAL("use auto, direct or local", "VERBENA_DETERMINISTIC=1", "VERBENA_ALGO=ring");
    EXPECT_REFUSAL("hierarchical", "VERBENA_DETERMINISTIC=1", "VERBENA_ALGO=hierarchical");
    cr_expect_eq(LOAD("VERBENA_DETERMINISTIC=1", "VERBENA_ALGO=direct").algo, VB_ALGO_DIRECT);
    cr_expect_eq(LOAD("VERBENA_DETERMINISTIC=1", "VERBENA_ALGO=local").algo, VB_ALGO_LOCAL);
}

Test(settings, a_key_for_etcd_needs_its_certificate)
{
    EXPECT_REFUSAL("VERBENA_ETCD_CERT is not", "VERBENA_ETCD_KEY=key.pem");
    cr_expect(LOAD("VERBENA_ETCD_KEY=key.pem", "VERBENA_ETCD_CERT=cert.pem").etcd_tls);
}

Test(settings, shared_ones_are_described_in_one_spelling)
{
    struct settings settings = LOAD("VERBENA_ALGO=DIRECT", "VERBENA_DETERMINISTIC=yes",
                                    "VERBENA_CHUNK_BYTES=1k", "VERBENA_TRANSPORT=tcp");
    char text[512];
    settings_describe_shared(&settings, text, sizeof text);
    cr_expect_str_eq(text, "VERBENA_MAX_RESTARTS=-1\nVERBENA_ALGO=direct\nVERBENA_DETERMINISTIC=1\n"
                           "VERBENA_CHUNK_BYTES=1024\nVERBENA_RING_ORDER=\nVERBENA_BF16_WIRE="
                           "0\nVERBENA_MAX_BATCH_SIZE=0\n"
                           "VERBENA_HEARTBEAT_TIMEOUT_MS=30000\nVERBENA_RDZV_BACKEND=c10d\n"
                           "a minimum of 0 ranks (VERBENA_MIN_REPLICAS)\n"
                           "a maximum of 0 ranks (VERBENA_MAX_REPLICAS)\nno VERBENA_TUNING_FILE\n");
}

Test(settings, an_unknown_variable_gets_one_warning_without_its_value, .init = cr_redirect_stderr)
{
    for (int i = 0; i < 2; i++)
        LOAD("VERBENA_TIMEOUT=secret", "VERBENA_TRANSPROT=secret", "VERBENA_algo=ring",
             "VERBENA_COLOUR=secret", "VERBENAS=1");
    cr_expect_str_eq(
        logged_text(),
        "verbena[0]: warning: VERBENA_TIMEOUT is not a setting, and is ignored; did you mean "
        "VERBENA_TIMEOUT_MS?\n"
        "verbena[0]: warning: VERBENA_TRANSPROT is not a setting, and is ignored; did you mean "
        "VERBENA_TRANSPORT?\n"
        "verbena[0]: warning: VERBENA_algo is not a setting, and is ignored; did you mean "
        "VERBENA_ALGO?\n"
        "verbena[0]: warning: VERBENA_COLOUR is not a setting, and is ignored\n");
}

Test(config, overrides_the_environment)
{
    environment_replace(ENVIRONMENT("VERBENA_TIMEOUT_MS=junk", "VERBENA_SPIN_US=5", "RANK=0",
                                    "VERBENA_IB_SL=3", "WORLD_SIZE=4", "MASTER_ADDR=head"));
    vb_config *config;
    cr_assert_eq(vb_config_create(&config), VB_OK);
    cr_expect_eq(vb_config_set(config, "VERBENA_TIMEOUT_MS", "1"), VB_OK);
    cr_expect_eq(vb_config_set(config, "verbena_timeout_ms", "2500"), VB_OK);
    cr_expect_eq(vb_config_set(config, "VERBENA_TIMEOUT_MS", "soon"), VB_ERR_INVALID);
    cr_expect(strstr(vb_last_error(), "VERBENA_TIMEOUT_MS is \"soon\""));
    cr_expect_eq(vb_config_set(config, "VERBENA_SPIN_US", ""), VB_OK);
    cr_expect_eq(vb_config_set(config, "RANK", "3"), VB_OK);
    cr_expect_eq(vb_config_set(config, "MASTER_PORT", "99"), VB_OK);

    struct settings settings;
    cr_assert_eq(settings_load(config, &settings), VB_OK, "%s", vb_last_error());
    cr_expect(settings.timeout_ms == 2500 && settings.spin_us == 200 && settings.ib_sl == 3);
    cr_expect(settings.rank == 3 && settings.world_size == 4);
    cr_expect_str_eq(settings.endpoints, "head:99");
    vb_config_destroy(config);
}

static int no_allgather(void *context, const void *mine, void *all, size_t bytes)
{
    return 1;
}

Test(config, refuses_bad_arguments)
{
    vb_config *config;
    cr_expect_eq(vb_config_create(NULL), VB_ERR_INVALID);
    cr_assert_eq(vb_config_create(&config), VB_OK);
    cr_expect_eq(vb_config_set(config, "VERBENA_ALOG", "secret"), VB_ERR_INVALID);
    cr_expect_str_eq(vb_last_error(),
                     "vb_config_set: VERBENA_ALOG is not a setting; did you mean VERBENA_ALGO?");
    cr_expect_eq(vb_config_set(NULL, "RANK", "0"), VB_ERR_INVALID);
    cr_expect_eq(vb_config_set(config, NULL, "0"), VB_ERR_INVALID);
    cr_expect_eq(vb_config_set(config, "RANK", NULL), VB_ERR_INVALID);
    cr_expect_eq(vb_config_use_allgather(config, 2, 2, no_allgather, NULL), VB_ERR_INVALID);
    cr_expect_eq(vb_config_use_allgather(config, 0, 0, no_allgather, NULL), VB_ERR_INVALID);
    cr_expect_eq(vb_config_use_allgather(config, 0, 2, NULL, NULL), VB_ERR_INVALID);
    cr_expect_eq(vb_config_use_store(config, 0, 2, NULL, NULL, NULL), VB_ERR_INVALID);
    vb_config_destroy(config);
    vb_config_destroy(NULL);
}

Test(config, a_bootstrap_replaces_the_launchers_variables)
{
    environment_replace(ENVIRONMENT("RANK=junk", "VERBENA_RDZV_ENDPOINT=head:1", "PMI_RANK=7"));
    vb_config *config;
    cr_assert_eq(vb_config_create(&config), VB_OK);
    cr_assert_eq(vb_config_use_allgather(config, 1, 3, no_allgather, config), VB_OK);
    struct settings settings;
    cr_assert_eq(settings_load(config, &settings), VB_OK, "%s", vb_last_error());
    cr_expect(settings.rank == 1 && settings.world_size == 3 && !settings.endpoints[0]);
    cr_expect(settings.bootstrap.allgather == no_allgather && settings.bootstrap.context == config);
    vb_config_destroy(config);
}
