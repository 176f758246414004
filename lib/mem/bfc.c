/* Chunks tile each region, and no two free ones are neighbours. A bitmap marks where each starts.
 * Only free and large chunks have a record: a small one in use ends at the next mark. So the state
 * of very many allocations still fits in the CPU's cache, and they cost little more than few. */
#include "mem/bfc.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"

#define LARGE_CHUNK (256 * KIB) /* two cache lines of marks */

void bfc_init(struct bfc *bfc, size_t split_cap)
{
    *bfc = (struct bfc){.split_cap = split_cap};
}

static void free_region(const struct bfc_region *region)
{
    free(region->starts);
    free(region->tags);
}

struct bfc_region *bfc_take_regions(struct bfc *bfc)
{
    struct bfc_region *regions = bfc->regions;
    for (size_t i = 0; i < bfc->region_count; i++)
        free_region(&regions[i]);
    chunk_table_clear(&bfc->table);
    bfc_init(bfc, bfc->split_cap);
    return regions;
}

static bool is_marked(const struct bfc_region *region, uint64_t address)
{
    size_t granule = bfc_granule(region, address);
    return address % CHUNK_GRANULE == 0 && region->starts[granule / 64] >> (granule % 64) & 1;
}

static void flip_mark(const struct bfc_region *region, uint64_t address)
{
    size_t granule = bfc_granule(region, address);
    region->starts[granule / 64] ^= UINT64_C(1) << (granule % 64);
}

static size_t bytes_to_next_mark(const struct bfc_region *region, uint64_t address)
{
    size_t granule = bfc_granule(region, address), word = granule / 64;
    uint64_t marks = region->starts[word] & (~UINT64_C(1) << (granule % 64));
    while (!marks)
        marks = region->starts[++word];
    return (word * 64 + __builtin_ctzll(marks) - granule) * CHUNK_GRANULE;
}

static void add_free_chunk(struct bfc *bfc, uint64_t address, size_t bytes)
{
    bins_insert(&bfc->bins, bfc->table.chunks, chunk_table_add(&bfc->table, address, bytes, false));
}

/* Gives its size. */
static size_t remove_free_chunk(struct bfc *bfc, chunk_id id)
{
    size_t bytes = bfc->table.chunks[id].bytes;
    bins_remove(&bfc->bins, bfc->table.chunks, id);
    chunk_table_remove(&bfc->table, id);
    return bytes;
}

static chunk_id find_free_chunk(const struct bfc *bfc, enum edge edge, uint64_t address)
{
    chunk_id id = chunk_table_find(&bfc->table, edge, address);
    return id && !bfc->table.chunks[id].in_use ? id : 0;
}

vb_status bfc_add_region(struct bfc *bfc, uint64_t address, size_t bytes)
{
    TRY(chunk_table_reserve(&bfc->table, bfc->chunk_count + 2));
    struct bfc_region *regions = heap_resize(bfc->regions, bfc->region_count + 1, sizeof *regions);
    if (!regions)
        return VB_ERR_NOMEM;
    bfc->regions = regions;
    size_t granules = bytes / CHUNK_GRANULE;
    struct bfc_region added = {address, bytes, heap_calloc(granules / 64 + 1, sizeof *added.starts),
                               bfc->tagged ? heap_calloc(granules, sizeof *added.tags) : NULL};
    if (!added.starts || (bfc->tagged && !added.tags)) {
        free_region(&added);
        return VB_ERR_NOMEM;
    }

    size_t place = bfc->region_count++;
    for (; place && regions[place - 1].address > address; place--)
        regions[place] = regions[place - 1];
    regions[place] = added;
    bfc->region_bytes += bytes;
    bfc->chunk_count++;
    flip_mark(&regions[place], address);
    flip_mark(&regions[place], address + bytes);
    add_free_chunk(bfc, address, bytes);
    return VB_OK;
}

/* The free chunk that is the whole region, or 0. */
static chunk_id idle_chunk(const struct bfc *bfc, const struct bfc_region *region)
{
    chunk_id id = find_free_chunk(bfc, EDGE_START, region->address);
    return id && bfc->table.chunks[id].bytes == region->bytes ? id : 0;
}

bool bfc_remove_idle_region(struct bfc *bfc, size_t kept_bytes, uint64_t *address)
{
    struct bfc_region *chosen = NULL, *end = bfc->regions + bfc->region_count;
    size_t idle_bytes = 0;
    for (struct bfc_region *region = bfc->regions; region < end; region++) {
        if (!idle_chunk(bfc, region))
            continue;
        idle_bytes += region->bytes;
        if (!chosen || region->bytes < chosen->bytes || region->bytes > kept_bytes)
            chosen = region;
        if (region->bytes > kept_bytes)
            break;
    }
    if (!chosen || idle_bytes <= kept_bytes)
        return false;
    *address = chosen->address;
    bfc->region_bytes -= remove_free_chunk(bfc, idle_chunk(bfc, chosen));
    bfc->chunk_count--;
    free_region(chosen);
    bfc->region_count--;
    memmove(chosen, chosen + 1, (end - chosen - 1) * sizeof *chosen);
    return true;
}

size_t bfc_idle_bytes(const struct bfc *bfc)
{
    size_t bytes = 0;
    for (size_t i = 0; i < bfc->region_count; i++)
        if (idle_chunk(bfc, &bfc->regions[i]))
            bytes += bfc->regions[i].bytes;
    return bytes;
}

enum bfc_result bfc_alloc(struct bfc *bfc, size_t bytes, uint64_t *address)
{
    if (bytes > bfc->region_bytes)
        return BFC_NO_FIT;
    bytes = round_up(MAX(bytes, 1), CHUNK_GRANULE);
    chunk_id id = bins_best_fit(&bfc->bins, bfc->table.chunks, bytes);
    if (!id)
        return BFC_NO_FIT;
    if (chunk_table_reserve(&bfc->table, bfc->chunk_count + 1) != VB_OK)
        return BFC_NO_HEAP;

    uint64_t start = bfc->table.chunks[id].address;
    size_t rest = remove_free_chunk(bfc, id) - bytes;
    if (rest && rest >= MIN(bytes, bfc->split_cap)) {
        flip_mark(bfc_region_around(bfc, start), start + bytes);
        add_free_chunk(bfc, start + bytes, rest);
        bfc->chunk_count++;
    } else {
        bytes += rest;
    }
    if (bytes >= LARGE_CHUNK)
        chunk_table_add(&bfc->table, start, bytes, true);
    bfc->bytes_in_use += bytes;
    *address = start;
    return BFC_OK;
}

/* Takes away the boundary at an address, if a free chunk of the region has that edge there. Gives
 * that chunk's size, or 0. */
static size_t absorb(struct bfc *bfc, const struct bfc_region *region, enum edge edge,
                     uint64_t address)
{
    if (address == region->address || address == region->address + region->bytes)
        return 0;
    chunk_id id = find_free_chunk(bfc, edge, address);
    if (!id)
        return 0;
    flip_mark(region, address);
    bfc->chunk_count--;
    return remove_free_chunk(bfc, id);
}

enum bfc_result bfc_free(struct bfc *bfc, uint64_t address)
{
    const struct bfc_region *region = bfc_region_around(bfc, address);
    if (unlikely(!region))
        return BFC_FOREIGN;
    if (unlikely(!is_marked(region, address)))
        return bfc_chunk_around(bfc, address).in_use ? BFC_INTERIOR : BFC_ALREADY_FREE;
    chunk_id id = chunk_table_find(&bfc->table, EDGE_START, address);
    if (unlikely(id && !bfc->table.chunks[id].in_use))
        return BFC_ALREADY_FREE;

    size_t bytes = id ? bfc->table.chunks[id].bytes : bytes_to_next_mark(region, address);
    if (id)
        chunk_table_remove(&bfc->table, id);
    bfc->bytes_in_use -= bytes;
    size_t before = absorb(bfc, region, EDGE_END, address);
    size_t after = absorb(bfc, region, EDGE_START, address + bytes);
    add_free_chunk(bfc, address - before, before + bytes + after);
    return BFC_OK;
}

struct bfc_extent bfc_chunk_at(const struct bfc *bfc, const struct bfc_region *region,
                               uint64_t address)
{
    chunk_id id = chunk_table_find(&bfc->table, EDGE_START, address);
    if (!id)
        return (struct bfc_extent){address, bytes_to_next_mark(region, address), true};
    const struct chunk *chunk = &bfc->table.chunks[id];
    return (struct bfc_extent){address, chunk->bytes, chunk->in_use};
}

struct bfc_extent bfc_chunk_around(const struct bfc *bfc, uint64_t address)
{
    const struct bfc_region *region = bfc_region_around(bfc, address);
    size_t granule = bfc_granule(region, address), word = granule / 64;
    uint64_t marks = region->starts[word] & ~(~UINT64_C(1) << (granule % 64));
    while (!marks)
        marks = region->starts[--word];
    size_t first = word * 64 + 63 - __builtin_clzll(marks);
    return bfc_chunk_at(bfc, region, region->address + first * CHUNK_GRANULE);
}

size_t bfc_largest_free(const struct bfc *bfc)
{
    chunk_id id = bins_largest(&bfc->bins, bfc->table.chunks);
    return id ? bfc->table.chunks[id].bytes : 0;
}
