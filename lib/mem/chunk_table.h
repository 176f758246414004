/* The allocator's records of chunks, found by id or by the address of their start or end. */
#pragma once

#include "base/util.h"
#include "verbena.h"

typedef uint32_t chunk_id; /* an index into the records; 0 is none */

enum edge { EDGE_START, EDGE_END };

struct chunk {
    uint64_t address;
    size_t bytes;
    chunk_id next[2];          /* in its bucket, by edge */
    chunk_id parent, child[2]; /* in its subbin, while it is free */
    uint16_t subbin;
    bool in_use;
};

/* Zeroed, it is empty. Capacity that was never used takes address space, but no pages. */
struct chunk_table {
    struct chunk *chunks;
    chunk_id (*buckets)[2]; /* by edge */
    chunk_id capacity, ever_used, spare;
    unsigned bucket_bits; /* follows ever_used, so that few records fill few cache lines */
};

/* Makes room for so many in all. It may move them. */
vb_status chunk_table_reserve(struct chunk_table *table, size_t count);
void chunk_table_clear(struct chunk_table *table);

/* Takes reserved room. */
chunk_id chunk_table_add(struct chunk_table *table, uint64_t address, size_t bytes, bool in_use);
void chunk_table_remove(struct chunk_table *table, chunk_id id);
chunk_id chunk_table_find(const struct chunk_table *table, enum edge edge, uint64_t address);
