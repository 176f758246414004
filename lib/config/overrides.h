/* A config is one layer of settings: from the vb_config calls, from files, or from a pod. */
#pragma once

#include "config/cluster.h"
#include "config/table.h"

struct given {
    char *text; /* NULL leaves the setting to the layers below */
    /* A kind and, unless the variable itself gave it, a space and the place: "file a.json: x".
     * A borrowed value's kind is the variable that lent it. */
    char *origin;
};

struct vb_config {
    struct bootstrap bootstrap;
    int bootstrap_rank, bootstrap_size; /* the size is 0 without a bootstrap */
    struct wait_hook wait_hook;
    vb_config *defaults; /* from vb_config_set_default, or NULL */
    struct cluster *cluster;
    struct ignored_list ignored;
    struct given values[]; /* by row of the table */
};

/* Copies the text and the origin. It does not check the value. */
vb_status config_give(vb_config *config, const struct setting *setting, struct span text,
                      const char *origin);
/* Moves the upper layer's values and cluster, and adds its ignored fields. On an error, no value
 * moves. */
vb_status config_merge(vb_config *config, vb_config *upper);
/* As setting_find, with an error that suggests a name. */
vb_status config_find_setting(const char *name, const struct setting **setting);
/* What the config or else the environment says, or "". The config may be NULL. */
const char *config_lookup(const vb_config *config, const struct setting *setting);
