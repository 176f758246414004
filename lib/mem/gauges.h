/* A part's size and use, for whoever cannot take the pool's locks. See pool_publish. */
#pragma once

#include <stdint.h>

#include "mem/memory_kind.h"

struct pool_gauges {
    uint64_t region_bytes, bytes_in_use, scratch_bytes;
};
