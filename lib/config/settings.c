#include "config/settings.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/log.h"
#include "base/names.h"
#include "base/printable.h"
#include "base/text.h"
#include "config/borrowed.h"
#include "config/bounds.h"
#include "config/messages.h"
#include "config/placement.h"
#include "config/pod.h"
#include "config/table.h"

#define NAME_CAPACITY 128

/* Reads only the name of NAME=value: the value of a mistyped variable may be a secret. */
static bool is_unknown(const char *entry, char name[NAME_CAPACITY])
{
    if (strncmp(entry, SETTING_PREFIX, strlen(SETTING_PREFIX)) != 0)
        return false;
    snprintf(name, NAME_CAPACITY, "%.*s", (int)strcspn(entry, "="), entry);
    printable_copy(name, NAME_CAPACITY, name);
    const struct setting *setting = setting_find(name);
    return !setting || strcmp(setting->variable, name) != 0;
}

static void warn_of_unknown_variables(void)
{
    /* A process that calls vb_init again hears of the same names only once. */
    static _Atomic uint64_t reported;
    char name[NAME_CAPACITY];
    uint64_t names = 0;
    for (char **entry = environ; entry && *entry; entry++)
        if (is_unknown(*entry, name))
            names = hash_text(names, name);
    if (atomic_exchange(&reported, names) == names)
        return;

    for (char **entry = environ; entry && *entry; entry++) {
        if (!is_unknown(*entry, name))
            continue;
        const struct setting *close = setting_suggest(name);
        if (close)
            log_warn("%s is not a setting, and is ignored; did you mean %s?", name,
                     close->variable);
        else
            log_warn("%s is not a setting, and is ignored", name);
    }
}

static vb_status apply_defaults(vb_config *layers, const vb_config *config)
{
    for (size_t row = 0; config && config->defaults && row < setting_count; row++) {
        const struct given *given = &config->defaults->values[row];
        if (given->text)
            TRY(config_give(layers, &setting_table[row], span_of(given->text), given->origin));
    }
    return VB_OK;
}

static vb_status apply_files(vb_config *layers, const vb_config *config, struct settings *settings)
{
    const struct setting *type = setting_find("VERBENA_JOB_TYPE");
    TRY(setting_parse(type, config_lookup(config, type), settings));
    for (vb_config_message message = 0; message <= VB_CONFIG_BATCHING_OPTIONS; message++) {
        const struct setting *setting = message_variable(message);
        const char *path = (const char *)settings + setting->offset;
        TRY(setting_parse(setting, config_lookup(config, setting), settings));
        if (path[0])
            TRY(WITHIN(message_load_file(layers, message, path, settings->job_type), "%s",
                       setting->variable));
    }
    return VB_OK;
}

static vb_status apply_environment_and_config(vb_config *layers, const vb_config *config)
{
    for (size_t row = 0; row < setting_count; row++) {
        const struct setting *setting = &setting_table[row];
        struct span text = span_of(config_lookup(config, setting));
        /* With a bootstrap, a launcher's variables may describe some other group. */
        if (config && config->bootstrap_size && !strstr(setting->variable, SETTING_PREFIX))
            TRY(config_give(layers, setting, span_of(""), "default"));
        else if (config && config->values[row].text)
            TRY(config_give(layers, setting, text, config->values[row].origin));
        else if (text.length)
            TRY(config_give(layers, setting, text, "environment"));
    }
    return config ? ignored_add_all(&layers->ignored, &config->ignored) : VB_OK;
}

static bool error_names(const char *error, const char *variable)
{
    for (const char *at = error; (at = strstr(at, variable)); at++)
        if (at[strlen(variable)] != '_')
            return true;
    return false;
}

/* An error speaks of variables, which the user may have set under another name. */
static void add_origins_to_error(const vb_config *layers)
{
    struct kept_error error = keep_error();
    for (size_t row = 0; row < setting_count; row++) {
        const char *origin = layers->values[row].origin, *variable = setting_table[row].variable;
        const char *place = origin ? strchr(origin, ' ') : NULL;
        if (place && error_names(error.text, variable))
            error_set("%s (%s comes from%s)", vb_last_error(), variable, place);
    }
}

static vb_status check_combinations(const struct settings *settings)
{
    if (settings->deterministic && settings->algo != VB_ALGO_AUTO &&
        settings->algo != VB_ALGO_DIRECT && settings->algo != VB_ALGO_LOCAL)
        return FAIL(VB_ERR_INVALID,
                    "VERBENA_ALGO is %s, which does not reduce in rank order as "
                    "VERBENA_DETERMINISTIC asks; use auto, direct or local",
                    algo_names[settings->algo]);
    if (settings->deterministic && settings->bf16_wire)
        return FAIL(VB_ERR_INVALID, "VERBENA_BF16_WIRE makes the bits depend on placement, which "
                                    "VERBENA_DETERMINISTIC forbids; unset one of them");
    if (settings->etcd_key[0] && !settings->etcd_cert[0])
        return FAIL(VB_ERR_INVALID,
                    "VERBENA_ETCD_KEY is set, but VERBENA_ETCD_CERT is not; set both, or neither");
    return VB_OK;
}

static vb_status fill(const vb_config *layers, const vb_config *config, bool for_launcher,
                      struct settings *settings)
{
    for (size_t row = 0; row < setting_count; row++)
        TRY(setting_parse(&setting_table[row], layers->values[row].text ?: "", settings));
    TRY(check_combinations(settings));
    settings->etcd_tls |= settings->etcd_cacert[0] || settings->etcd_cert[0];
    if (config)
        settings->wait_hook = config->wait_hook;
    if (for_launcher)
        return bounds_derive(settings);
    if (!config || !config->bootstrap_size)
        return placement_find(settings,
                              config && config->cluster ? config->cluster : layers->cluster);
    settings->bootstrap = config->bootstrap;
    settings->rank = config->bootstrap_rank;
    settings->world_size = config->bootstrap_size;
    settings->endpoints[0] = '\0';
    /* Only the route to it counts, so any port will do. */
    struct endpoint store;
    if (config->bootstrap.get && settings->world_size > 1 &&
        endpoint_parse_host(span_of(settings->store_host), &store)) {
        store.port = 1;
        endpoint_format(&store, settings->endpoints, sizeof settings->endpoints);
    }
    return bounds_check_size(settings);
}

/* From the lowest layer up. Only the launcher, which reads a pod's variables, has `count_units`. */
static vb_status apply_layers(vb_config *layers, const vb_config *config,
                              count_units_fn *count_units, struct settings *settings)
{
    bool for_launcher = count_units != NULL;
    TRY(apply_defaults(layers, config));
    TRY(apply_files(layers, config, settings));
    if (for_launcher)
        TRY(pod_load(layers, config, count_units, &settings->node_rank));
    TRY(apply_environment_and_config(layers, config));
    vb_status status = fill(layers, config, for_launcher, settings);
    if (status != VB_OK)
        add_origins_to_error(layers);
    return status;
}

/* The launcher has a user to talk to, so it stays on stderr. */
static void configure_log(const struct settings *settings, bool for_launcher)
{
    const char *file = for_launcher ? "" : settings->debug_file;
    struct line_text shown = span_show(span_of(file));
    bool usable = !file[0] || log_can_write(file);
    log_configure(settings->debug, (int)settings->rank);
    if (!usable)
        log_warn("VERBENA_DEBUG_FILE is \"%s\", which cannot be written: %m; using stderr",
                 shown.text);
    log_use_file(usable ? file : "");
}

static vb_status load(const vb_config *config, count_units_fn *count_units,
                      struct settings *settings, vb_config **kept_layers)
{
    vb_config *layers;
    TRY(vb_config_create(&layers));
    struct settings *loaded = heap_calloc(1, sizeof *loaded);
    if (!loaded) {
        vb_config_destroy(layers);
        return VB_ERR_NOMEM;
    }
    loaded->rank = loaded->node_rank = -1;
    loaded->debug = LOG_WARN;
    vb_status status = apply_layers(layers, config, count_units, loaded);
    struct borrowing *borrowing = NULL;
    if (status == VB_OK)
        status = borrowed_apply(layers, loaded, &borrowing);
    /* After a failure too, since a mistyped name may be its cause. */
    configure_log(loaded, count_units != NULL);
    borrowed_finish(borrowing);
    warn_of_unknown_variables();
    ignored_warn(&layers->ignored);
    if (status == VB_OK)
        *settings = *loaded;
    free(loaded);
    if (status == VB_OK && kept_layers)
        *kept_layers = layers;
    else
        vb_config_destroy(layers);
    return status;
}

vb_status settings_load(const vb_config *config, struct settings *settings)
{
    return load(config, NULL, settings, NULL);
}

vb_status settings_load_with_pod(const vb_config *config, count_units_fn *count_units,
                                 struct settings *settings, vb_config **layers)
{
    return load(config, count_units, settings, layers);
}

vb_status settings_spell(const struct settings *settings, const char *name, char *value,
                         size_t capacity)
{
    if (!name || !value)
        return FAIL(VB_ERR_INVALID, "%s is NULL", name ? "value" : "name");
    const struct setting *setting;
    TRY(config_find_setting(name, &setting));
    char text[SETTING_TEXT_MAX];
    setting_format(setting, settings, text, sizeof text);
    if (strlen(text) >= capacity)
        return FAIL(VB_ERR_INVALID, "%s takes %zu bytes, and there is room for %zu",
                    setting->variable, strlen(text) + 1, capacity);
    text_copy(value, capacity, text);
    return VB_OK;
}

void settings_describe_shared(const struct settings *settings, char *text, size_t capacity)
{
    text[0] = '\0';
    for (size_t row = 0; row < setting_count; row++) {
        if (!setting_table[row].shared)
            continue;
        char value[SETTING_TEXT_MAX];
        setting_format(&setting_table[row], settings, value, sizeof value);
        text_append(text, capacity, "%s=%s\n", setting_table[row].variable, value);
    }
    text_append(text, capacity, "VERBENA_RDZV_BACKEND=%s\n",
                settings_use_etcd(settings) ? "etcd" : "c10d");
    text_append(text, capacity, "a minimum of %" PRId64 " ranks (VERBENA_MIN_REPLICAS)\n",
                settings->min_ranks);
    text_append(text, capacity, "a maximum of %" PRId64 " ranks (VERBENA_MAX_REPLICAS)\n",
                settings->max_ranks);
    if (settings->tuning_file[0])
        text_append(text, capacity,
                    "a VERBENA_TUNING_FILE whose contents have the digest %016" PRIx64 "\n",
                    settings->tuning_digest);
    else
        text_append(text, capacity, "no VERBENA_TUNING_FILE\n");
}
