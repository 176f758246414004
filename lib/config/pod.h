/* The PET_* variables, through which Kubeflow and Flyte give a pod torchrun's options. */
#pragma once

#include "config/overrides.h"

/* Lays them over the layer. The config, which may be NULL, lies above, and can name the backend. */
vb_status pod_load(vb_config *layer, const vb_config *config, vb_status (*count_cores)(int *cores),
                   int64_t *node_rank);
