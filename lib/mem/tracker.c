/* A region has a tag for each granule. A chunk's label is in two of them: that of its first
 * granule, and that of its anchor, the granule whose index has the most trailing zeros. Rounding
 * any index of the chunk up or down to some power of two gives the anchor, so a search from the
 * inside takes a few probes whatever the size. */
#include "mem/tracker.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/text.h"

#define CAPACITY_MIN 256U

void tracker_clear(struct tracker *tracker)
{
    free(tracker->labels);
    free(tracker->names);
    free(tracker->spares);
    memset(tracker, 0, sizeof *tracker); /* unoptimized, a literal would take 8 KiB of stack */
}

static vb_status reserve_label(struct tracker *tracker)
{
    if (likely(tracker->spare_count || tracker->ever_used + 1 < tracker->capacity))
        return VB_OK;
    label_id capacity = MAX(2 * tracker->capacity, CAPACITY_MIN);
    struct label *labels = heap_resize(tracker->labels, capacity, sizeof *labels);
    if (!labels)
        return VB_ERR_NOMEM;
    tracker->labels = labels;
    void *names = heap_resize(tracker->names, capacity, sizeof *tracker->names);
    if (!names)
        return VB_ERR_NOMEM;
    tracker->names = names;
    label_id *spares = heap_resize(tracker->spares, capacity, sizeof *spares);
    if (!spares)
        return VB_ERR_NOMEM;
    tracker->spares = spares;
    tracker->capacity = capacity;
    return VB_OK;
}

static void spare_label(struct tracker *tracker, label_id id)
{
    label_id *place = &tracker->warming[tracker->next_warming++ % COUNT_OF(tracker->warming)];
    if (likely(*place))
        tracker->spares[tracker->spare_count++] = *place;
    *place = id;
    __builtin_prefetch(&tracker->labels[id].address, 1);
    __builtin_prefetch(&tracker->labels[id].awaited_work, 1);
}

static void set_tags(const struct bfc_region *region, uint64_t address, size_t bytes, label_id id)
{
    size_t first = bfc_granule(region, address), last = first + bytes / CHUNK_GRANULE - 1;
    unsigned zeros = 63 - __builtin_clzll((first - 1) ^ last);
    region->tags[first] = region->tags[last >> zeros << zeros] = id;
}

static void count_action(struct tracker *tracker, int64_t bytes)
{
    tracker->bytes_in_use += bytes;
    tracker->history[++tracker->actions % POOL_HISTORY] = tracker->bytes_in_use;
    if (tracker->use_gauge)
        *tracker->use_gauge = tracker->bytes_in_use;
    if (unlikely(tracker->observer))
        tracker->observer(tracker->observer_context, tracker->memory, bytes);
}

enum bfc_result tracker_alloc(struct tracker *tracker, struct bfc *bfc, size_t bytes,
                              const char *name, uint64_t *address)
{
    if (reserve_label(tracker) != VB_OK)
        return BFC_NO_HEAP;
    size_t before = bfc->bytes_in_use;
    enum bfc_result result = bfc_alloc(bfc, bytes, address);
    if (result != BFC_OK)
        return result;

    size_t taken = bfc->bytes_in_use - before;
    label_id id =
        tracker->spare_count ? tracker->spares[--tracker->spare_count] : ++tracker->ever_used;
    tracker->labels[id] = (struct label){.address = *address,
                                         .bytes = taken,
                                         .requested_bytes = bytes,
                                         .action = tracker->actions + 1,
                                         .step = tracker->step,
                                         .named = name != NULL};
    if (name)
        text_copy(tracker->names[id], POOL_NAME_MAX, name);
    set_tags(bfc_region_around(bfc, *address), *address, taken, id);

    count_action(tracker, (int64_t)taken);
    tracker->allocations++;
    tracker->total_bytes += taken;
    tracker->peak_bytes_in_use = MAX(tracker->peak_bytes_in_use, tracker->bytes_in_use);
    tracker->largest_allocation = MAX(tracker->largest_allocation, taken);
    return BFC_OK;
}

/* Gives the chunk's size without reading its label, which has likely left the CPU's cache. */
static inline enum bfc_result give_back(struct tracker *tracker, struct bfc *bfc, uint64_t address,
                                        size_t *bytes)
{
    const struct bfc_region *region = bfc_region_around(bfc, address);
    if (unlikely(!region))
        return BFC_FOREIGN;
    const label_id *tag = &region->tags[bfc_granule(region, address)];
    __builtin_prefetch(tag, 1);
    size_t before = bfc->bytes_in_use;
    enum bfc_result result = bfc_free(bfc, address);
    if (likely(result == BFC_OK)) {
        *bytes = before - bfc->bytes_in_use;
        spare_label(tracker, *tag);
        set_tags(region, address, *bytes, 0);
    }
    return result;
}

static void hold(struct tracker *tracker, label_id id, uint64_t awaited_work)
{
    struct label *label = &tracker->labels[id];
    count_action(tracker, -(int64_t)label->bytes);
    label->freed_at_count = tracker->actions - tracker->allocations;
    label->awaited_work = awaited_work;
    *(tracker->first_held ? &tracker->labels[tracker->last_held].next_held : &tracker->first_held) =
        id;
    tracker->last_held = id;
}

enum bfc_result tracker_free(struct tracker *tracker, struct bfc *bfc, uint64_t address,
                             uint64_t awaited_work)
{
    if (unlikely(awaited_work || tracker->first_held)) {
        const struct label *label = tracker_find(tracker, bfc, address);
        if (label && label->freed_at_count)
            return BFC_ALREADY_FREE;
        if (label && label->address == address && awaited_work) {
            hold(tracker, label - tracker->labels, awaited_work);
            return BFC_OK;
        }
    }
    size_t bytes;
    enum bfc_result result = give_back(tracker, bfc, address, &bytes);
    if (likely(result == BFC_OK))
        count_action(tracker, -(int64_t)bytes);
    return result;
}

void tracker_release(struct tracker *tracker, struct bfc *bfc, uint64_t ended_work)
{
    while (tracker->first_held && tracker->labels[tracker->first_held].awaited_work <= ended_work) {
        const struct label *label = &tracker->labels[tracker->first_held];
        size_t bytes;
        tracker->first_held = label->next_held;
        give_back(tracker, bfc, label->address, &bytes);
    }
}

const struct label *tracker_find(const struct tracker *tracker, const struct bfc *bfc,
                                 uint64_t address)
{
    const struct bfc_region *region = bfc_region_around(bfc, address);
    if (!region)
        return NULL;
    size_t granule = bfc_granule(region, address), granules = region->bytes / CHUNK_GRANULE;
    for (size_t stride = 1; stride < 2 * granules; stride *= 2) {
        size_t below = granule & -stride;
        for (size_t probe = below; probe <= below + stride && probe < granules; probe += stride) {
            label_id id = region->tags[probe];
            if (id && address - tracker->labels[id].address < tracker->labels[id].bytes)
                return &tracker->labels[id];
        }
    }
    return NULL;
}

const char *tracker_name(const struct tracker *tracker, const struct label *label)
{
    return label->named ? tracker->names[label - tracker->labels] : "";
}
