/* The bins, which keep free chunks ordered by size and then by address. */
#pragma once

#include "mem/chunk_table.h"

#define CHUNK_GRANULE ((size_t)256)
#define BIN_COUNT 21
#define SUBBIN_BITS 5
#define SUBBINS_PER_BIN (1U << SUBBIN_BITS)

/* One of the equal ranges of sizes into which a bin is split, like TLSF's second level. Below 16
 * KiB it is a single size. */
struct subbin {
    chunk_id root, first;
};

struct bins {
    uint32_t occupied_bins, occupied_subbins[BIN_COUNT]; /* a bit for each */
    struct subbin subbins[BIN_COUNT * SUBBINS_PER_BIN];
};

/* Bin b starts at 256 << b bytes, and the last has no end. */
static inline unsigned bin_of(size_t bytes)
{
    unsigned log2 = 63 - __builtin_clzll(bytes / CHUNK_GRANULE);
    return MIN(log2, BIN_COUNT - 1);
}

/* A chunk's size and address must not change between these two. */
void bins_insert(struct bins *bins, struct chunk *chunks, chunk_id id);
void bins_remove(struct bins *bins, struct chunk *chunks, chunk_id id);

/* The smallest chunk of at least that size, and of those the lowest; or 0. */
chunk_id bins_best_fit(const struct bins *bins, const struct chunk *chunks, size_t bytes);
chunk_id bins_largest(const struct bins *bins, const struct chunk *chunks);
