#include <criterion/criterion.h>

#include "base/hash_table.h"

#define NODES 3000

static size_t released;

static void count_release(struct hash_node *node)
{
    released++;
}

Test(hash_table, finds_each_node_of_a_key_as_it_grows_and_shrinks)
{
    static struct hash_node nodes[NODES];
    struct hash_table table = {0};
    for (int i = 0; i < NODES; i++)
        hash_table_insert(&table, &nodes[i], i / 3);
    for (int i = 0; i < NODES; i += 3)
        hash_table_remove(&table, &nodes[i]);
    for (int key = 0; key < NODES / 3; key++) {
        unsigned found = 0;
        for (struct hash_node *node = hash_table_find(&table, key); node;
             node = hash_node_seek(node->next, key))
            found |= 1U << (node - nodes - 3 * key);
        cr_assert_eq(found, 6);
    }
    cr_assert_null(hash_table_find(&table, NODES));
    hash_table_clear(&table, count_release);
    cr_assert_eq(released, NODES / 3 * 2);
    cr_assert_null(hash_table_find(&table, 0));
}
