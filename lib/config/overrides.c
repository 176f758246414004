#include "config/overrides.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/heap.h"
#include "config/table.h"

vb_status vb_config_create(vb_config **config)
{
    if (!config)
        return FAIL(VB_ERR_INVALID, "vb_config_create: config is NULL");
    vb_config *made = heap_calloc(1, sizeof *made + setting_count * sizeof made->values[0]);
    if (!made)
        return FAIL_WITHIN(VB_ERR_NOMEM, "vb_config_create");
    *config = made;
    return VB_OK;
}

static void replace(struct given *kept, struct given given)
{
    free(kept->text);
    free(kept->origin);
    *kept = given;
}

void vb_config_destroy(vb_config *config)
{
    if (!config)
        return;
    for (size_t row = 0; row < setting_count; row++)
        replace(&config->values[row], (struct given){0});
    vb_config_destroy(config->defaults);
    free(config->cluster);
    free(config->ignored.fields);
    free(config);
}

vb_status config_give(vb_config *config, const struct setting *setting, struct span text,
                      const char *origin)
{
    struct given given = {span_copy(text), span_copy(span_of(origin))};
    if (!given.text || !given.origin) {
        replace(&given, (struct given){0});
        return VB_ERR_NOMEM;
    }
    replace(&config->values[setting - setting_table], given);
    return VB_OK;
}

vb_status config_merge(vb_config *config, vb_config *upper)
{
    TRY(ignored_add_all(&config->ignored, &upper->ignored));
    for (size_t row = 0; row < setting_count; row++) {
        if (upper->values[row].text)
            replace(&config->values[row], upper->values[row]);
        upper->values[row] = (struct given){0};
    }
    if (upper->cluster) {
        free(config->cluster);
        config->cluster = upper->cluster;
        upper->cluster = NULL;
    }
    return VB_OK;
}

const char *config_lookup(const vb_config *config, const struct setting *setting)
{
    const char *text = config ? config->values[setting - setting_table].text : NULL;
    return text ?: getenv(setting->variable) ?: "";
}

vb_status config_find_setting(const char *name, const struct setting **setting)
{
    if ((*setting = setting_find(name)))
        return VB_OK;
    const struct setting *close = setting_suggest(name);
    struct line_text shown = span_show(span_of(name));
    if (close)
        return FAIL(VB_ERR_INVALID, "%s is not a setting; did you mean %s?", shown.text,
                    close->variable);
    return FAIL(VB_ERR_INVALID, "%s is not a setting", shown.text);
}

static vb_status override(vb_config *config, const char *name, const char *value,
                          const char *origin)
{
    if (!config || !name || !value)
        return FAIL(VB_ERR_INVALID, "%s is NULL", !config ? "config" : !name ? "name" : "value");
    const struct setting *setting;
    TRY(config_find_setting(name, &setting));
    TRY(setting_check(setting, value));
    return config_give(config, setting, span_of(value), origin);
}

vb_status vb_config_set(vb_config *config, const char *name, const char *value)
{
    return WITHIN(override(config, name, value, __func__), "vb_config_set");
}

vb_status vb_config_set_default(vb_config *config, const char *name, const char *value)
{
    if (config && !config->defaults)
        TRY(vb_config_create(&config->defaults));
    return WITHIN(override(config ? config->defaults : NULL, name, value, __func__),
                  "vb_config_set_default");
}

vb_status vb_config_on_wait(vb_config *config, vb_poll_fn poll, void *context)
{
    if (!config || !poll)
        return FAIL(VB_ERR_INVALID, "vb_config_on_wait: %s is NULL", config ? "poll" : "config");
    config->wait_hook = (struct wait_hook){poll, context};
    return VB_OK;
}

static vb_status use_bootstrap(const char *call, vb_config *config, int rank, int size,
                               struct bootstrap bootstrap)
{
    if (!config)
        return FAIL(VB_ERR_INVALID, "%s: config is NULL", call);
    if (!bootstrap.allgather && !(bootstrap.set && bootstrap.get))
        return FAIL(VB_ERR_INVALID, "%s: a callback is NULL", call);
    if (size < 1 || size > WORLD_SIZE_MAX)
        return FAIL(VB_ERR_INVALID, "%s: size is %d, but must be from 1 to %d", call, size,
                    WORLD_SIZE_MAX);
    if (rank < 0 || rank >= size)
        return FAIL(VB_ERR_INVALID, "%s: rank is %d, but must be from 0 to %d", call, rank,
                    size - 1);
    config->bootstrap = bootstrap;
    config->bootstrap_rank = rank;
    config->bootstrap_size = size;
    return VB_OK;
}

vb_status vb_config_use_allgather(vb_config *config, int rank, int size, vb_allgather_fn allgather,
                                  void *context)
{
    return use_bootstrap(__func__, config, rank, size,
                         (struct bootstrap){.allgather = allgather, .context = context});
}

vb_status vb_config_use_store(vb_config *config, int rank, int size, vb_store_set_fn set,
                              vb_store_get_fn get, void *context)
{
    return use_bootstrap(__func__, config, rank, size,
                         (struct bootstrap){.set = set, .get = get, .context = context});
}
