/* Loads the settings. Each layer overrides the ones before it: defaults, NCCL's and Gloo's
 * variables, config files, a pod's variables, the environment, and vb_config calls. */
#pragma once

#include "config/resolved.h"

/* The config may be NULL. Configures the log, and warns of unknown VERBENA_* variables. */
vb_status settings_load(const vb_config *config, struct settings *settings);
/* The same for the command, which also reads a pod's PET_* variables. It does no placement: rank,
 * world_size and endpoints are as they were given, or unset. `count_units` is called only if the
 * pod asks for a rank on each core or GPU.
 *
 * Unless `layers` is NULL, it gets a config with each setting that some layer gives, its origin,
 * and the files' ignored fields. The caller destroys that. */
vb_status settings_load_with_pod(const vb_config *config, count_units_fn *count_units,
                                 struct settings *settings, vb_config **layers);

/* Writes "NAME=value\n" for each setting that all ranks must share, in the table's order, and
 * then the job's bounds and a digest of the tuning. */
void settings_describe_shared(const struct settings *settings, char *text, size_t capacity);
/* For vb_get_setting. */
vb_status settings_spell(const struct settings *settings, const char *name, char *value,
                         size_t capacity);
