/* Tag matching: a first-in, first-out queue for each key. Every call takes constant time, however
 * many keys there are and however long their queues, and none can fail. */
#pragma once

#include "base/hash_table.h"
#include "base/list.h"

struct match_key {
    uint64_t group;
    int64_t tag;
    int source; /* a rank of the job, or VB_ANY_SOURCE */
};

/* The first entry of each queue is in the hash table, and the others form a ring with it. */
struct match_entry {
    struct hash_node node;
    struct list ring;
    struct match_key key;
    bool is_first;
};

void match_append(struct hash_table *table, struct match_entry *entry, struct match_key key);
void match_remove(struct hash_table *table, struct match_entry *entry);
/* The oldest entry with that key, or NULL. */
struct match_entry *match_find(struct hash_table *table, struct match_key key);

/* The item that holds it, or NULL. */
#define match_get(table, key, type, member)                                                        \
    ({                                                                                             \
        struct match_entry *found_entry = match_find(table, key);                                  \
        found_entry ? container_of(found_entry, type, member) : NULL;                              \
    })
