/* Intrusive doubly linked lists. A zeroed node is on no list; a list needs list_init. */
#pragma once

#include "base/common.h"

struct list_node {
    struct list_node *next, *previous;
};

struct list {
    struct list_node ends;
};

/* Runs the body for each node. The body may remove that node, but no other. */
// NOLINTBEGIN(bugprone-macro-parentheses): `node` is a name being declared
#define list_each(node, list)                                                    \
    for (struct list_node *node = (list)->ends.next, *node##_after = node->next; \
         node != &(list)->ends; node = node##_after, node##_after = node->next)
// NOLINTEND(bugprone-macro-parentheses)

static inline void list_init(struct list *list) {
    list->ends.next = list->ends.previous = &list->ends;
}

static inline bool list_is_empty(const struct list *list) {
    return list->ends.next == &list->ends;
}

static inline bool list_is_linked(const struct list_node *node) {
    return node->next != NULL;
}

static inline struct list_node *list_first(const struct list *list) {
    return list_is_empty(list) ? NULL : list->ends.next;
}

static inline void list_insert_after(struct list_node *place, struct list_node *node) {
    node->previous = place;
    node->next = place->next;
    place->next->previous = node;
    place->next = node;
}

static inline void list_append(struct list *list, struct list_node *node) {
    list_insert_after(list->ends.previous, node);
}

static inline void list_prepend(struct list *list, struct list_node *node) {
    list_insert_after(&list->ends, node);
}

/* Does nothing to a node that is on no list. */
static inline void list_remove(struct list_node *node) {
    if (!node->next)
        return;
    node->previous->next = node->next;
    node->next->previous = node->previous;
    node->next = node->previous = NULL;
}

/* Removes and returns the first node, or NULL. */
static inline struct list_node *list_pop(struct list *list) {
    struct list_node *node = list->ends.next;
    if (node == &list->ends)
        return NULL;
    list->ends.next = node->next;
    node->next->previous = &list->ends;
    node->next = node->previous = NULL;
    return node;
}

/* Moves every node of `from` to the end of `to`. */
static inline void list_splice(struct list *to, struct list *from) {
    if (list_is_empty(from))
        return;
    from->ends.next->previous = to->ends.previous;
    to->ends.previous->next = from->ends.next;
    from->ends.previous->next = &to->ends;
    to->ends.previous = from->ends.previous;
    list_init(from);
}
