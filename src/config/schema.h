/* The keys of a configuration file. Every mapping fills a structure that starts with a `place`, and
 * every scalar fills a `setting`. */
#pragma once

#include "config/setting.h"

enum { SCHEMA_SCALAR_BYTES_MAX = 4096, SCHEMA_VALUES_MAX = 1 << 20 /* in one file */ };

struct schema {
    const struct field *fields; /* up to one with no key; NULL for a scalar */
    size_t size_bytes;          /* of the structure that it fills */
};

enum field_kind {
    FIELD_SCALAR,  /* a setting */
    FIELD_LIST,    /* a pointer to entries, and their count */
    FIELD_SECTION, /* a pointer to one structure */
};

struct field {
    const char *key; /* in lower case */
    enum field_kind kind;
    bool is_required, is_flag;
    bool is_path;       /* validation joins a relative one to its file's directory */
    bool may_be_single; /* a list of one value needs no brackets */
    size_t offset_bytes, count_offset_bytes;
    const struct schema *schema; /* of a section, or of a list's entries */
};

extern const struct schema config_schema;

/* In any letter case. NULL if there is none. */
const struct field *schema_find(const struct schema *schema, const char *key);

/* Whether a mapping holds a secret, so that no message may quote it. */
bool schema_holds_secret(const struct schema *schema);

/* Every kind of field starts with a pointer, which is NULL if it was not given. `structure` may be
 * NULL here and in field_count. */
static inline const void *field_value(const struct field *field, const void *structure) {
    if (!structure)
        return NULL;
    return *(const void *const *)(const void *)((const char *)structure + field->offset_bytes);
}

/* A section is a list of one entry, or of none. */
static inline size_t field_count(const struct field *field, const void *structure) {
    if (structure && field->kind == FIELD_LIST)
        return *(const size_t *)(const void *)((const char *)structure + field->count_offset_bytes);
    return field_value(field, structure) != NULL;
}

static inline const void *field_entry(const struct field *field, const void *structure,
                                      size_t index) {
    return (const char *)field_value(field, structure) + index * field->schema->size_bytes;
}

static inline const struct setting *field_setting(const struct field *field,
                                                  const void *structure) {
    return (const void *)((const char *)structure + field->offset_bytes);
}

/* The text of a setting that was given. However a flag was spelt, it is "true" or "false". */
const char *field_text(const struct field *field, const struct setting *setting);
