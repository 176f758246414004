/* A treap: a search tree by address that is also a heap on a hash of the address. The hash gives it
 * the shape that inserting in a random order would, so it stays shallow. */
#include "mem/span_tree.h"

/* After one round of mixing, evenly spaced addresses would still show their pattern. */
static uint64_t priority(const struct span_node *node)
{
    return hash_mix(hash_mix(0, (uintptr_t)node->span.base), 0);
}

static bool is_below(const struct span_node *one, const struct span_node *other)
{
    return (uintptr_t)one->span.base < (uintptr_t)other->span.base;
}

static struct span_node **link_towards(struct span_node *parent, const struct span_node *node)
{
    return is_below(node, parent) ? &parent->lower : &parent->higher;
}

void span_tree_insert(struct span_tree *tree, struct span_node *node)
{
    struct span_node **link = &tree->root;
    while (*link && priority(*link) > priority(node))
        link = link_towards(*link, node);

    /* The node takes this subtree's place, and splits it into its own two children. */
    struct span_node *rest = *link, **lower = &node->lower, **higher = &node->higher;
    while (rest) {
        if (is_below(rest, node)) {
            *lower = rest;
            lower = &rest->higher;
            rest = rest->higher;
        } else {
            *higher = rest;
            higher = &rest->lower;
            rest = rest->lower;
        }
    }
    *lower = *higher = NULL;
    *link = node;
}

void span_tree_remove(struct span_tree *tree, struct span_node *node)
{
    struct span_node **link = &tree->root;
    while (*link != node)
        link = link_towards(*link, node);

    /* Its two children merge into its place. */
    struct span_node *lower = node->lower, *higher = node->higher;
    while (lower && higher) {
        if (priority(lower) > priority(higher)) {
            *link = lower;
            link = &lower->higher;
            lower = lower->higher;
        } else {
            *link = higher;
            link = &higher->lower;
            higher = higher->lower;
        }
    }
    *link = lower ? lower : higher;
}
