#include "base/hash_table.h"

#include <stdlib.h>

#include "base/heap.h"

static size_t count_buckets(const struct hash_table *table)
{
    return table->buckets ? table->bucket_count : HASH_TABLE_FIRST_BUCKETS;
}

static void link_node(struct hash_table *table, struct hash_node *node)
{
    struct hash_node **bucket = hash_table_bucket(table, node->key);
    node->next = *bucket;
    *bucket = node;
}

/* Frees the buckets, and gives all nodes as one list. */
static struct hash_node *unlink_all(struct hash_table *table)
{
    struct hash_node *all = NULL, **buckets = table->buckets ?: table->first_buckets;
    for (size_t i = 0; i < count_buckets(table); i++) {
        for (struct hash_node *node; (node = buckets[i]); all = node) {
            buckets[i] = node->next;
            node->next = all;
        }
    }
    free(table->buckets);
    table->buckets = NULL;
    return all;
}

static void grow(struct hash_table *table)
{
    size_t bucket_count = 4 * count_buckets(table);
    struct hash_node **buckets = heap_calloc(bucket_count, sizeof(struct hash_node *));
    if (!buckets)
        return;
    struct hash_node *node = unlink_all(table);
    table->buckets = buckets;
    table->bucket_count = bucket_count;
    for (struct hash_node *next; node; node = next) {
        next = node->next;
        link_node(table, node);
    }
}

void hash_table_insert(struct hash_table *table, struct hash_node *node, uint64_t key)
{
    if (++table->count > count_buckets(table))
        grow(table);
    node->key = key;
    link_node(table, node);
}

void hash_table_remove(struct hash_table *table, struct hash_node *node)
{
    struct hash_node **place = hash_table_bucket(table, node->key);
    while (*place != node)
        place = &(*place)->next;
    *place = node->next;
    table->count--;
}

void hash_table_clear(struct hash_table *table, void (*release)(struct hash_node *node))
{
    table->count = 0;
    for (struct hash_node *node = unlink_all(table), *next; node && release; node = next) {
        next = node->next;
        release(node);
    }
}
