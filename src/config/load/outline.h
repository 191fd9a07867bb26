/* An outline is a parsed YAML file: a flat tree that knows each value's line. Parsing is most of
 * the cost of loading a configuration, so a file is parsed once, and its outline is reused for as
 * long as the file's bytes stay the same. */
#pragma once

#include "config/config.h"

enum { OUTLINE_DIGEST_BYTES = 32 };

enum outline_kind { OUTLINE_SCALAR, OUTLINE_LIST, OUTLINE_MAPPING, OUTLINE_ALIAS };

/* A list's or mapping's children follow it, with keys and values in turn. */
struct outline_node {
    uint8_t kind;
    bool is_plain; /* a scalar without quotes */
    uint32_t line;
    uint32_t length; /* a scalar's bytes, or the number of children */
    /* The offset of a scalar's text, the node that an alias names, or else the first node that is
     * not a descendant. */
    uint32_t reference;
};

/* It holds no pointer, so it can be copied. The scalars' text follows the nodes. */
struct outline {
    uint8_t digest[OUTLINE_DIGEST_BYTES]; /* of the file */
    size_t size_bytes, node_count;
    struct outline_node nodes[];
};

/* NULL unless the text is one YAML document within the limits, or is empty. `file` is for messages.
 * It leaves the digest to the caller. */
struct outline *outline_parse(struct arena *arena, const char *file, const char *text,
                              size_t length_bytes, struct error *error);

/* outline_check.c: fails, with the line and advice, unless the outline fits the schema. */
bool outline_check(const struct outline *outline, const char *file, struct error *error);

/* outline_fill.c: sets what a checked outline gives, and adds to lists that have entries already.
 * A list that was given, even an empty one, differs from NULL. The settings point into `outline`
 * and `file`. False without memory. */
bool outline_fill(const struct outline *outline, const char *file, struct config *config,
                  struct arena *arena);

static inline const struct outline_node *outline_resolve(const struct outline *outline,
                                                         const struct outline_node *node) {
    return node->kind == OUTLINE_ALIAS ? &outline->nodes[node->reference] : node;
}

static inline const struct outline_node *outline_next_sibling(const struct outline *outline,
                                                              const struct outline_node *node) {
    bool has_children = node->kind == OUTLINE_LIST || node->kind == OUTLINE_MAPPING;
    return has_children ? &outline->nodes[node->reference] : node + 1;
}

/* "" for anything but a scalar. */
static inline const char *outline_text(const struct outline *outline,
                                       const struct outline_node *node) {
    const char *text = (const char *)&outline->nodes[outline->node_count];
    return node->kind == OUTLINE_SCALAR ? text + node->reference : "";
}

static inline bool outline_is_blank(const struct outline_node *node) {
    return node->kind == OUTLINE_SCALAR && node->length == 0;
}

static inline bool outline_is_empty(const struct outline *outline) {
    return outline->node_count == 0 || outline_is_blank(outline->nodes);
}
