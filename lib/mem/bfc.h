/* Best fit with coalescing, as in TensorFlow's BFC allocator. It handles addresses as numbers: it
 * never touches the memory, makes no system call and takes no lock. */
#pragma once

#include "mem/bins.h"
#include "verbena.h"

#define BFC_SPLIT_CAP (128 * MIB)

struct bfc_region {
    uint64_t address;
    size_t bytes;
    uint64_t *starts; /* a bit for each granule, and the end: whether a chunk starts there */
    uint32_t *tags;   /* if the allocator is tagged: one for each granule, zeroed, for its owner */
};

struct bfc {
    struct chunk_table table;
    size_t chunk_count; /* free or in use; each has a record in reserve, so a free needs no heap */
    struct bfc_region *regions; /* by address */
    size_t region_count;
    size_t split_cap;
    bool tagged; /* the owner may set it before the first region */
    size_t region_bytes, bytes_in_use;
    struct bins bins;
};

struct bfc_extent {
    uint64_t address;
    size_t bytes;
    bool in_use;
};

enum bfc_result {
    BFC_OK,
    BFC_NO_FIT,
    BFC_NO_HEAP, /* for a record; the last error is set */
    BFC_FOREIGN, /* the address is in no region */
    BFC_ALREADY_FREE,
    BFC_INTERIOR
};

static inline size_t bfc_granule(const struct bfc_region *region, uint64_t address)
{
    return (address - region->address) / CHUNK_GRANULE;
}

/* NULL if there is none. */
static inline const struct bfc_region *bfc_region_around(const struct bfc *bfc, uint64_t address)
{
    const struct bfc_region *region = bfc->regions;
    if (!bfc->region_count)
        return NULL;
    for (size_t count = bfc->region_count; count > 1; count -= count / 2)
        region += region[count / 2].address <= address ? count / 2 : 0;
    return address - region->address < region->bytes ? region : NULL;
}

/* A chunk is split if it is at least twice the request, or if the rest would reach split_cap. */
void bfc_init(struct bfc *bfc, size_t split_cap);
/* Leaves it as after bfc_init, and gives the list of its regions, of which only the addresses and
 * sizes are still valid. The caller frees the list. */
struct bfc_region *bfc_take_regions(struct bfc *bfc);

/* Both numbers are multiples of CHUNK_GRANULE. The next bfc_alloc will need no heap. */
vb_status bfc_add_region(struct bfc *bfc, uint64_t address, size_t bytes);
/* An idle region is one that is wholly free. This removes one if they add up to more than
 * `kept_bytes`: the smallest, unless another is by itself too large to keep. */
bool bfc_remove_idle_region(struct bfc *bfc, size_t kept_bytes, uint64_t *address);
size_t bfc_idle_bytes(const struct bfc *bfc);

enum bfc_result bfc_alloc(struct bfc *bfc, size_t bytes, uint64_t *address);
enum bfc_result bfc_free(struct bfc *bfc, uint64_t address);

/* The chunk that starts at an address of the region. */
struct bfc_extent bfc_chunk_at(const struct bfc *bfc, const struct bfc_region *region,
                               uint64_t address);
/* The chunk that holds an address of a region. */
struct bfc_extent bfc_chunk_around(const struct bfc *bfc, uint64_t address);
size_t bfc_largest_free(const struct bfc *bfc);
