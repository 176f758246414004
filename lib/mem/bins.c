/* Each subbin is a treap: a search tree that is also a heap on a hash of the ids, which keeps it
 * shallow. With links to parents, a removal needs no search and under two rotations on average.
 * Most requests take a subbin's first chunk, which needs no search either. */
#include "mem/bins.h"

static unsigned subbin_of(size_t bytes)
{
    unsigned bin = bin_of(bytes);
    size_t share = (bytes / (CHUNK_GRANULE / SUBBINS_PER_BIN) >> bin) - SUBBINS_PER_BIN;
    return bin * SUBBINS_PER_BIN + MIN(share, SUBBINS_PER_BIN - 1);
}

static uint32_t priority(chunk_id id)
{
    return (uint32_t)hash_mix(0, id);
}

static bool comes_after(const struct chunk *a, const struct chunk *b)
{
    return (a->bytes > b->bytes) | ((a->bytes == b->bytes) & (a->address > b->address));
}

static chunk_id *link_to(chunk_id *root, struct chunk *chunks, chunk_id id)
{
    struct chunk *parent = &chunks[chunks[id].parent];
    return chunks[id].parent ? &parent->child[parent->child[1] == id] : root;
}

/* Record 0 is a sentinel: writes to a missing child go there, which saves a branch. */
static void rotate_up(chunk_id *root, struct chunk *chunks, chunk_id id)
{
    chunk_id parent = chunks[id].parent;
    bool side = chunks[parent].child[1] == id;
    chunk_id inner = chunks[id].child[!side];
    *link_to(root, chunks, parent) = id;
    chunks[id].parent = chunks[parent].parent;
    chunks[id].child[!side] = parent;
    chunks[parent].parent = id;
    chunks[parent].child[side] = inner;
    chunks[inner].parent = parent;
}

static chunk_id outermost(const struct chunk *chunks, chunk_id id, bool side)
{
    while (chunks[id].child[side])
        id = chunks[id].child[side];
    return id;
}

void bins_insert(struct bins *bins, struct chunk *chunks, chunk_id id)
{
    struct chunk *chunk = &chunks[id];
    unsigned index = chunk->subbin = subbin_of(chunk->bytes);
    struct subbin *subbin = &bins->subbins[index];
    chunk_id *link = &subbin->root, parent = 0;
    if (!subbin->root) {
        subbin->first = id;
        bins->occupied_bins |= 1U << (index / SUBBINS_PER_BIN);
        bins->occupied_subbins[index / SUBBINS_PER_BIN] |= 1U << (index % SUBBINS_PER_BIN);
    } else if (comes_after(&chunks[subbin->first], chunk)) {
        parent = subbin->first;
        link = &chunks[parent].child[0];
        subbin->first = id;
    }
    while (*link) {
        parent = *link;
        link = &chunks[parent].child[comes_after(chunk, &chunks[parent])];
    }
    *link = id;
    chunk->parent = parent;
    chunk->child[0] = chunk->child[1] = 0;
    while (chunk->parent && priority(id) > priority(chunk->parent))
        rotate_up(&subbin->root, chunks, id);
}

void bins_remove(struct bins *bins, struct chunk *chunks, chunk_id id)
{
    struct chunk *chunk = &chunks[id];
    struct subbin *subbin = &bins->subbins[chunk->subbin];
    chunk_id *child = chunk->child;
    if (subbin->first == id)
        subbin->first = child[1] ? outermost(chunks, child[1], 0) : chunk->parent;
    while (child[0] && child[1])
        rotate_up(&subbin->root, chunks, child[priority(child[1]) > priority(child[0])]);
    chunk_id heir = child[0] | child[1];
    *link_to(&subbin->root, chunks, id) = heir;
    chunks[heir].parent = chunk->parent;
    if (subbin->root)
        return;
    unsigned bin = chunk->subbin / SUBBINS_PER_BIN;
    bins->occupied_subbins[bin] &= ~(1U << (chunk->subbin % SUBBINS_PER_BIN));
    if (!bins->occupied_subbins[bin])
        bins->occupied_bins &= ~(1U << bin);
}

static chunk_id subbin_best_fit(const struct subbin *subbin, const struct chunk *chunks,
                                size_t bytes)
{
    if (subbin->first && chunks[subbin->first].bytes >= bytes)
        return subbin->first;
    chunk_id best = 0;
    for (chunk_id id = subbin->root; id;) {
        bool fits = chunks[id].bytes >= bytes;
        best = fits ? id : best;
        id = chunks[id].child[!fits];
    }
    return best;
}

chunk_id bins_best_fit(const struct bins *bins, const struct chunk *chunks, size_t bytes)
{
    unsigned index = subbin_of(bytes), bin = index / SUBBINS_PER_BIN;
    chunk_id best = subbin_best_fit(&bins->subbins[index], chunks, bytes);
    if (best)
        return best;
    /* Every chunk of a later subbin fits. */
    uint32_t later_subbins = bins->occupied_subbins[bin] & (~1U << (index % SUBBINS_PER_BIN));
    if (!later_subbins) {
        uint32_t later_bins = bins->occupied_bins & (~1U << bin);
        if (!later_bins)
            return 0;
        bin = __builtin_ctz(later_bins);
        later_subbins = bins->occupied_subbins[bin];
    }
    return bins->subbins[bin * SUBBINS_PER_BIN + __builtin_ctz(later_subbins)].first;
}

chunk_id bins_largest(const struct bins *bins, const struct chunk *chunks)
{
    if (!bins->occupied_bins)
        return 0;
    unsigned bin = 31 - __builtin_clz(bins->occupied_bins);
    unsigned subbin = 31 - __builtin_clz(bins->occupied_subbins[bin]);
    return outermost(chunks, bins->subbins[bin * SUBBINS_PER_BIN + subbin].root, 1);
}
