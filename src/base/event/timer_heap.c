#include "base/event/timer_heap.h"

static struct timer *meld(struct timer *a, struct timer *b) {
    if (!a || !b)
        return a ? a : b;
    struct timer *parent = b->deadline_ns < a->deadline_ns ? b : a;
    struct timer *child = parent == a ? b : a;
    child->before = parent;
    child->sibling = parent->child;
    if (parent->child)
        parent->child->before = child;
    parent->child = child;
    return parent;
}

static struct timer *detach_first(struct timer **siblings) {
    struct timer *first = *siblings;
    if (first) {
        *siblings = first->sibling;
        first->sibling = first->before = NULL;
    }
    return first;
}

/* Pairs from the left, then melds from the right: this is what keeps the heap shallow. */
static struct timer *meld_siblings(struct timer *siblings) {
    struct timer *pairs = NULL, *root = NULL;
    while (siblings) {
        struct timer *first = detach_first(&siblings);
        struct timer *pair = meld(first, detach_first(&siblings));
        pair->sibling = pairs;
        pairs = pair;
    }
    while (pairs)
        root = meld(root, detach_first(&pairs));
    return root;
}

void timer_heap_insert(struct timer **root, struct timer *timer) {
    timer->child = timer->sibling = timer->before = NULL;
    timer->running = true;
    *root = meld(*root, timer);
}

void timer_heap_remove(struct timer **root, struct timer *timer) {
    struct timer *children = meld_siblings(timer->child);
    timer->running = false;
    if (timer == *root) {
        *root = children;
        return;
    }
    if (timer->before->child == timer)
        timer->before->child = timer->sibling;
    else
        timer->before->sibling = timer->sibling;
    if (timer->sibling)
        timer->sibling->before = timer->before;
    *root = meld(*root, children);
}
