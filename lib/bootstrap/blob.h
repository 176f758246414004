/* Bytes and their length: a card, or a store's value. */
#pragma once

#include "base/util.h"

struct blob {
    uint8_t *data;
    size_t bytes;
};
