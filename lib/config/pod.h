/* The PET_* variables, through which Kubeflow and Flyte give a pod torchrun's options. */
#pragma once

#include "config/overrides.h"

/* Applies them to the layer. The config may be NULL; it overrides them, and can name the
 * backend. */
vb_status pod_load(vb_config *layer, const vb_config *config, vb_status (*count_cores)(int *cores),
                   int64_t *node_rank);
