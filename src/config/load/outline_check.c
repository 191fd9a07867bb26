/* Compares an outline with the schema, before any memory is spent on what it describes. */
#include "config/load/outline.h"
#include "config/schema.h"

#include <stdio.h>
#include <string.h>

/* The schema bounds the depth of the recursion here. */
/* NOLINTBEGIN(misc-no-recursion) */

struct outline_walk {
    const struct outline *outline;
    const char *file;
    struct error *error;
    size_t value_count, text_bytes; /* with aliases counted at each use */
};

static struct place place_of(const struct outline_walk *walk, const struct outline_node *node) {
    return (struct place){walk->file, node->line};
}

struct key_list {
    char text[320];
};

static struct key_list list_keys(const struct schema *schema) {
    struct key_list keys = {""};
    for (const struct field *field = schema->fields; field->key; field++) {
        size_t used_bytes = strlen(keys.text);
        (void)snprintf(keys.text + used_bytes, sizeof keys.text - used_bytes, "%s%s",
                       used_bytes ? ", " : "", field->key);
    }
    return keys;
}

static bool refuse_key(const struct outline_walk *walk, const struct schema *schema,
                       const struct outline_node *key) {
    struct place place = place_of(walk, key);
    /* An unquoted comma turns the rest of a secret into a key. */
    if (schema_holds_secret(schema))
        return fail_at(walk->error, &place,
                       "unknown key beside a secret; use %s, and put a secret in quotes",
                       list_keys(schema).text);
    const char *text = outline_text(walk->outline, key), *colon = strchr(text, ':');
    if (colon) /* what follows is a value, and may be a secret */
        return fail_at(walk->error, &place, "unknown key '%.*s:'; put a space after the colon",
                       (int)min_size((size_t)(colon - text), 60), text);
    return fail_at(walk->error, &place, "unknown key '%.60s'; the keys here are %s", text,
                   list_keys(schema).text);
}

static bool check_value(struct outline_walk *walk, const struct schema *schema, bool is_list,
                        const char *key, const struct outline_node *node);

static bool check_mapping(struct outline_walk *walk, const struct schema *schema, const char *key,
                          const struct outline_node *node) {
    const struct outline *outline = walk->outline;
    const struct field *fields = schema->fields;
    struct place place = place_of(walk, node);
    if (node->kind != OUTLINE_MAPPING)
        return fail_at(walk->error, &place, "%s needs 'key: value' pairs here; its keys are %s",
                       key, list_keys(schema).text);
    uint64_t given = 0;
    for (const struct outline_node *pair = node + 1; pair < &outline->nodes[node->reference];) {
        const struct outline_node *name = outline_resolve(outline, pair);
        const struct outline_node *value = outline_next_sibling(outline, pair);
        const struct field *field = schema_find(schema, outline_text(outline, name));
        if (!field)
            return refuse_key(walk, schema, name);
        struct place again = place_of(walk, name);
        if (given >> (field - fields) & 1)
            return fail_at(walk->error, &again, "the key '%s' is given twice; remove one",
                           field->key);
        given |= UINT64_C(1) << (field - fields);
        bool is_single =
            field->may_be_single && outline_resolve(outline, value)->kind != OUTLINE_LIST;
        if (!check_value(walk, field->schema, field->kind == FIELD_LIST && !is_single, field->key,
                         value))
            return false;
        pair = outline_next_sibling(outline, value);
    }
    for (const struct field *field = fields; field->key; field++)
        if (field->is_required && !(given >> (field - fields) & 1))
            return fail_at(walk->error, &place, "this entry of %s lacks the key '%s'; add it", key,
                           field->key);
    return true;
}

static bool check_list(struct outline_walk *walk, const struct schema *schema, const char *key,
                       const struct outline_node *node) {
    struct place place = place_of(walk, node);
    if (outline_is_blank(node))
        return true;
    if (node->kind != OUTLINE_LIST)
        return fail_at(walk->error, &place,
                       "%s must be a list; write [A, B], or start each entry with '- '", key);
    for (const struct outline_node *entry = node + 1;
         entry < &walk->outline->nodes[node->reference];
         entry = outline_next_sibling(walk->outline, entry))
        if (!check_value(walk, schema, false, key, entry))
            return false;
    return true;
}

static bool check_scalar(struct outline_walk *walk, const char *key,
                         const struct outline_node *node) {
    struct place place = place_of(walk, node);
    if (node->kind != OUTLINE_SCALAR)
        return fail_at(walk->error, &place,
                       "%s takes a single value; remove the brackets or, if they are part of it, "
                       "put it in quotes",
                       key);
    const char *text = outline_text(walk->outline, node);
    if (outline_is_blank(node) ||
        (node->is_plain && (strcmp(text, "~") == 0 || strcmp(text, "null") == 0)))
        return fail_at(walk->error, &place, "%s has no value; give one, or remove the key", key);
    walk->text_bytes += node->length;
    if (strnlen(text, SCHEMA_SCALAR_BYTES_MAX) == node->length)
        return true;
    return fail_at(walk->error, &place,
                   "%s holds a NUL or is over the limit of %d bytes; shorten it", key,
                   SCHEMA_SCALAR_BYTES_MAX);
}

/* For a list, `schema` is that of its entries. */
static bool check_value(struct outline_walk *walk, const struct schema *schema, bool is_list,
                        const char *key, const struct outline_node *node) {
    node = outline_resolve(walk->outline, node);
    if (++walk->value_count > SCHEMA_VALUES_MAX || walk->text_bytes > CONFIG_TEXT_BYTES_MAX) {
        struct place place = place_of(walk, node);
        return fail_at(walk->error, &place,
                       "aliases expand the file beyond the limit of a million values or 16 MiB; "
                       "use fewer");
    }
    if (is_list)
        return check_list(walk, schema, key, node);
    return schema && schema->fields ? check_mapping(walk, schema, key, node)
                                    : check_scalar(walk, key, node);
}

/* NOLINTEND(misc-no-recursion) */

bool outline_check(const struct outline *outline, const char *file, struct error *error) {
    struct outline_walk walk = {.outline = outline, .file = file, .error = error};
    return outline_is_empty(outline) ||
           check_value(&walk, &config_schema, false, "a configuration", outline->nodes);
}
