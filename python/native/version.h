/* Which PyTorch this is built against. setup.py refuses one before 2.8. */
#pragma once

#include <torch/csrc/api/include/torch/version.h>

#define PYTORCH_AT_LEAST(major, minor)                                                             \
    (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major)*100 + (minor))

#if PYTORCH_AT_LEAST(2, 9)
#define OVERRIDE_FROM_2_9 override
#else
#define OVERRIDE_FROM_2_9
#endif
