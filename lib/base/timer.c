/* The timers form a pairing heap: a tree in which no timer is due before its parent. */
#include "base/timer.h"

/* Joins two heaps, either of which may be empty. */
static struct timer *meld(struct timer *one, struct timer *other)
{
    if (!one || !other)
        return one ? one : other;
    struct timer *parent = other->due < one->due ? other : one;
    struct timer *child = parent == one ? other : one;
    child->previous = parent;
    child->sibling = parent->child;
    if (child->sibling)
        child->sibling->previous = child;
    parent->child = child;
    return parent;
}

/* Takes the first heap off a list of siblings. */
static struct timer *pop(struct timer **siblings)
{
    struct timer *first = *siblings;
    if (first) {
        *siblings = first->sibling;
        first->sibling = first->previous = NULL;
    }
    return first;
}

/* Melding in pairs first is what keeps the tree shallow. */
static struct timer *meld_all(struct timer *siblings)
{
    struct timer *pairs = NULL, *all = NULL;
    while (siblings) {
        struct timer *first = pop(&siblings), *pair = meld(first, pop(&siblings));
        pair->sibling = pairs;
        pairs = pair;
    }
    while (pairs)
        all = meld(all, pop(&pairs));
    return all;
}

void timers_remove(struct timers *timers, struct timer *timer)
{
    if (!timer->previous)
        timers->first = NULL;
    else if (timer->previous->child == timer)
        timer->previous->child = timer->sibling;
    else
        timer->previous->sibling = timer->sibling;
    if (timer->sibling)
        timer->sibling->previous = timer->previous;
    timers->first = meld(timers->first, meld_all(timer->child));
    timer->child = timer->sibling = timer->previous = NULL;
}

void timers_set(struct timers *timers, struct timer *timer, int64_t due)
{
    timers_cancel(timers, timer);
    timer->due = due;
    if (due != NEVER)
        timers->first = meld(timers->first, timer);
}

void timers_run(struct timers *timers, int64_t now)
{
    while (timers->first && timers->first->due <= now) {
        struct timer *timer = timers->first;
        timers_remove(timers, timer);
        timer->expired(timer, now);
    }
}
