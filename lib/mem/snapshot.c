#include "mem/snapshot.h"

#include <string.h>

#include "base/heap.h"
#include "base/text.h"
#include "mem/pool_internal.h"

static void describe_chunk(const vb_pool *pool, struct bfc_extent extent,
                           struct snapshot_chunk *chunk)
{
    chunk->address = extent.address;
    chunk->bytes = extent.bytes;
    if (!extent.in_use)
        return;
    const struct label *label = tracker_find(&pool->tracker, &pool->user.bfc, extent.address);
    chunk->requested_bytes = label->requested_bytes;
    chunk->action = label->action;
    chunk->step = label->step;
    chunk->freed_at_count = label->freed_at_count;
    chunk->in_use = !label->freed_at_count;
    text_copy(chunk->name, sizeof chunk->name, tracker_name(&pool->tracker, label));
}

static void fill(const vb_pool *pool, struct pool_snapshot *snapshot)
{
    const struct tracker *tracker = &pool->tracker;
    snapshot->allocations = tracker->allocations;
    snapshot->actions = tracker->actions;
    snapshot->bytes_in_use = tracker->bytes_in_use;
    snapshot->peak_bytes_in_use = tracker->peak_bytes_in_use;
    snapshot->largest_allocation = tracker->largest_allocation;
    memcpy(snapshot->history, tracker->history, sizeof snapshot->history);

    const struct bfc *bfc = &pool->user.bfc;
    for (size_t i = bfc->region_count; i--;) {
        const struct bfc_region *region = &bfc->regions[i];
        for (uint64_t address = region->address; address < region->address + region->bytes;) {
            struct bfc_extent extent = bfc_chunk_at(bfc, region, address);
            describe_chunk(pool, extent, &snapshot->chunks[snapshot->chunk_count++]);
            address += extent.bytes;
        }
    }
}

vb_status pool_take_snapshot(vb_pool *pool, struct pool_snapshot **snapshot)
{
    owner_catch_up(pool);
    pthread_mutex_lock(&pool->user.lock);
    struct pool_snapshot *taken =
        heap_calloc(1, sizeof *taken + pool->user.bfc.chunk_count * sizeof *taken->chunks);
    if (taken)
        fill(pool, taken);
    pthread_mutex_unlock(&pool->user.lock);
    if (!taken)
        return VB_ERR_NOMEM;
    *snapshot = taken;
    return VB_OK;
}
