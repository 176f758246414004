/* Spans that do not overlap, in order of address. Every call takes logarithmic time on average,
 * whatever the order in which spans come and go. It takes no lock. */
#pragma once

#include "mem/pool_span.h"

struct span_node {
    struct span_node *lower, *higher;
    struct pool_span span;
};

/* Zeroed, it is empty. */
struct span_tree {
    struct span_node *root;
};

void span_tree_insert(struct span_tree *tree, struct span_node *node);
void span_tree_remove(struct span_tree *tree, struct span_node *node);

/* The span that holds the address, or else the next one above it, or NULL. */
static inline struct span_node *span_tree_from(const struct span_tree *tree, const void *address)
{
    struct span_node *above = NULL;
    for (struct span_node *node = tree->root; node;) {
        uintptr_t base = (uintptr_t)node->span.base;
        if ((uintptr_t)address - base < node->span.bytes)
            return node;
        if ((uintptr_t)address < base) {
            above = node;
            node = node->lower;
        } else {
            node = node->higher;
        }
    }
    return above;
}

/* The lowest span that shares a byte with the range, or NULL. */
static inline struct span_node *span_tree_overlap(const struct span_tree *tree, const void *start,
                                                  size_t bytes)
{
    struct span_node *node = span_tree_from(tree, start);
    return node && (uintptr_t)node->span.base < (uintptr_t)start + bytes ? node : NULL;
}
