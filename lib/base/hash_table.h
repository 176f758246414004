/* An intrusive hash table with 64-bit keys. Inserting cannot fail: a table that finds no memory to
 * grow only gets slower. */
#pragma once

#include "base/util.h"

#define HASH_TABLE_FIRST_BUCKETS 8

struct hash_node {
    struct hash_node *next;
    uint64_t key;
};

/* Zero it to start. */
struct hash_table {
    size_t count;
    size_t bucket_count;        /* of `buckets`; a power of two */
    struct hash_node **buckets; /* NULL while the first buckets will do */
    struct hash_node *first_buckets[HASH_TABLE_FIRST_BUCKETS];
};

void hash_table_insert(struct hash_table *table, struct hash_node *node, uint64_t key);
void hash_table_remove(struct hash_table *table, struct hash_node *node);
/* Empties the table and frees its memory. Each node goes to `release`, unless that is NULL. */
void hash_table_clear(struct hash_table *table, void (*release)(struct hash_node *node));

static inline struct hash_node **hash_table_bucket(struct hash_table *table, uint64_t key)
{
    uint64_t hash = hash_mix(0, key);
    return table->buckets ? &table->buckets[hash & (table->bucket_count - 1)]
                          : &table->first_buckets[hash % HASH_TABLE_FIRST_BUCKETS];
}

/* Several nodes may have one key. This gives the first such from `node` on, or NULL. */
static inline struct hash_node *hash_node_seek(struct hash_node *node, uint64_t key)
{
    while (node && node->key != key)
        node = node->next;
    return node;
}

static inline struct hash_node *hash_table_find(struct hash_table *table, uint64_t key)
{
    return hash_node_seek(*hash_table_bucket(table, key), key);
}

/* An item with that key, or NULL. */
#define hash_table_get(table, key, type, member)                                                   \
    ({                                                                                             \
        struct hash_node *found_node = hash_table_find(table, key);                                \
        found_node ? container_of(found_node, type, member) : NULL;                                \
    })
