#include "p2p/match.h"

static uint64_t hash_of(struct match_key key)
{
    return hash_mix(hash_mix(key.group, key.source), key.tag);
}

struct match_entry *match_find(struct hash_table *table, struct match_key key)
{
    uint64_t hash = hash_of(key);
    for (struct hash_node *node = hash_table_find(table, hash); node;
         node = hash_node_seek(node->next, hash)) {
        struct match_entry *entry = container_of(node, struct match_entry, node);
        if (entry->key.group == key.group && entry->key.tag == key.tag &&
            entry->key.source == key.source)
            return entry;
    }
    return NULL;
}

void match_append(struct hash_table *table, struct match_entry *entry, struct match_key key)
{
    struct match_entry *first = match_find(table, key);
    entry->key = key;
    entry->is_first = !first;
    if (first) {
        list_append(&first->ring, &entry->ring);
    } else {
        list_init(&entry->ring);
        hash_table_insert(table, &entry->node, hash_of(key));
    }
}

void match_remove(struct hash_table *table, struct match_entry *entry)
{
    if (entry->is_first) {
        hash_table_remove(table, &entry->node);
        if (!list_empty(&entry->ring)) {
            struct match_entry *next = container_of(entry->ring.next, struct match_entry, ring);
            next->is_first = true;
            hash_table_insert(table, &next->node, hash_of(next->key));
        }
    }
    list_remove(&entry->ring);
}
