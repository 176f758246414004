#include "mem/chunk_table.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/heap.h"

#define CAPACITY_MIN 256U
#define CAPACITY_MAX (1U << 29)
#define BUCKETS_PER_RECORD 4 /* at least, so that most searches end at an empty bucket */

vb_status chunk_table_reserve(struct chunk_table *table, size_t count)
{
    if (likely(count < table->capacity))
        return VB_OK;
    if (count >= CAPACITY_MAX)
        return FAIL(VB_ERR_NOMEM, "the pool cannot have more than %u chunks", CAPACITY_MAX - 1);
    chunk_id capacity = MAX(table->capacity, CAPACITY_MIN);
    while (capacity <= count)
        capacity *= 2;
    struct chunk *chunks = heap_resize(table->chunks, capacity, sizeof *chunks);
    if (!chunks)
        return VB_ERR_NOMEM;
    table->chunks = chunks;
    void *buckets =
        heap_resize(table->buckets, capacity, BUCKETS_PER_RECORD * sizeof *table->buckets);
    if (!buckets)
        return VB_ERR_NOMEM;
    table->buckets = buckets;
    table->capacity = capacity;
    return VB_OK;
}

void chunk_table_clear(struct chunk_table *table)
{
    free(table->chunks);
    free(table->buckets);
    *table = (struct chunk_table){0};
}

static uint64_t edge_address(const struct chunk *chunk, enum edge edge)
{
    return chunk->address + (edge == EDGE_END ? chunk->bytes : 0);
}

static chunk_id *bucket_of(const struct chunk_table *table, enum edge edge, uint64_t address)
{
    uint64_t hash = address * UINT64_C(0x9e3779b97f4a7c15); /* Fibonacci hashing */
    return &table->buckets[hash >> (64 - table->bucket_bits)][edge];
}

static inline void link_edges(struct chunk_table *table, chunk_id id)
{
    struct chunk *chunk = &table->chunks[id];
    for (enum edge edge = EDGE_START; edge <= EDGE_END; edge++) {
        chunk_id *bucket = bucket_of(table, edge, edge_address(chunk, edge));
        chunk->next[edge] = *bucket;
        *bucket = id;
    }
}

/* Only while no record is spare. */
static void widen(struct chunk_table *table)
{
    table->bucket_bits = MAX(table->bucket_bits + 1, __builtin_ctz(CAPACITY_MIN));
    memset(table->buckets, 0, sizeof *table->buckets << table->bucket_bits);
    for (chunk_id id = 1; id <= table->ever_used; id++)
        link_edges(table, id);
}

/* Spare records are chained through `parent`. */
chunk_id chunk_table_add(struct chunk_table *table, uint64_t address, size_t bytes, bool in_use)
{
    chunk_id id = table->spare;
    if (likely(id)) {
        table->spare = table->chunks[id].parent;
    } else {
        if ((table->ever_used + 1) * BUCKETS_PER_RECORD > 1U << table->bucket_bits)
            widen(table);
        id = ++table->ever_used;
    }
    struct chunk *chunk = &table->chunks[id];
    chunk->address = address;
    chunk->bytes = bytes;
    chunk->in_use = in_use;
    link_edges(table, id);
    return id;
}

void chunk_table_remove(struct chunk_table *table, chunk_id id)
{
    struct chunk *chunk = &table->chunks[id];
    for (enum edge edge = EDGE_START; edge <= EDGE_END; edge++) {
        chunk_id *link = bucket_of(table, edge, edge_address(chunk, edge));
        while (*link != id)
            link = &table->chunks[*link].next[edge];
        *link = chunk->next[edge];
    }
    chunk->parent = table->spare;
    table->spare = id;
}

chunk_id chunk_table_find(const struct chunk_table *table, enum edge edge, uint64_t address)
{
    chunk_id id = *bucket_of(table, edge, address);
    while (id && edge_address(&table->chunks[id], edge) != address)
        id = table->chunks[id].next[edge];
    return id;
}
