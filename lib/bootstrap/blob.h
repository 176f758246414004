/* Bytes and their length: a member info, or a store's value. */
#pragma once

#include "base/util.h"

struct blob {
    uint8_t *data;
    size_t bytes;
};
