/* Ranges of addresses. */
#pragma once

#include "base/util.h"

struct range {
    uintptr_t start, end;
};

static inline struct range range_of(uintptr_t start, size_t bytes)
{
    return (struct range){start, start + bytes};
}

/* Whether they share a byte, so an empty range overlaps nothing. */
static inline bool ranges_overlap(struct range one, struct range other)
{
    return MAX(one.start, other.start) < MIN(one.end, other.end);
}
