#include "config/difference.h"

#include "base/json.h"
#include "config/schema.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define OPENSSL_SUPPRESS_DEPRECATED /* the newer interface loads megabytes */
#include <openssl/sha.h>

/* The schema bounds the depth of the recursion here. */
/* NOLINTBEGIN(misc-no-recursion) */

static const char *text_of(const struct field *field, const uint8_t *structure) {
    return field_text(field, field_setting(field, structure));
}

/* The lists of a target or subsystem are compared and printed entry by entry. Every other list is
 * printed as part of the entry that holds it. */
static bool has_parts(const struct field *field) {
    return strcmp(field->key, "targets") == 0 || strcmp(field->key, "subsystems") == 0;
}

static bool same_entry(const struct schema *schema, const uint8_t *a, const uint8_t *b,
                       bool with_lists);

static bool same_field(const struct field *field, const uint8_t *a, const uint8_t *b) {
    if (!field_value(field, a) || !field_value(field, b))
        return field_value(field, a) == field_value(field, b);
    if (field->kind == FIELD_SCALAR)
        return strcmp(text_of(field, a), text_of(field, b)) == 0;
    size_t count = field_count(field, a);
    if (count != field_count(field, b))
        return false;
    for (size_t index = 0; index < count; index++)
        if (!same_entry(field->schema, field_entry(field, a, index), field_entry(field, b, index),
                        true))
            return false;
    return true;
}

static bool same_entry(const struct schema *schema, const uint8_t *a, const uint8_t *b,
                       bool with_lists) {
    if (!schema->fields)
        return compare_settings(a, b) == 0;
    for (const struct field *field = schema->fields; field->key; field++)
        if ((with_lists || field->kind != FIELD_LIST) && !same_field(field, a, b))
            return false;
    return true;
}

struct entry_writer {
    FILE *out;
    SHA256_CTX *secrets; /* or NULL */
};

static void write_entry(const struct entry_writer *writer, const struct schema *schema,
                        const uint8_t *structure, bool with_lists);

static void write_value(const struct entry_writer *writer, const struct field *field,
                        const uint8_t *structure) {
    const char *text = field->kind == FIELD_SCALAR ? text_of(field, structure) : NULL;
    if (text && strcmp(field->key, "secret") == 0) {
        (void)fputs("(hidden)", writer->out);
        if (writer->secrets)
            SHA256_Update(writer->secrets, text, strlen(text) + 1);
    } else if (text) {
        (void)fputs(text, writer->out);
    } else {
        bool has_brackets = field->kind == FIELD_LIST &&
                            !(field->may_be_single && field_count(field, structure) == 1);
        (void)fputs(has_brackets ? "[" : "", writer->out);
        for (size_t index = 0; index < field_count(field, structure); index++) {
            (void)fputs(index ? ", " : "", writer->out);
            write_entry(writer, field->schema, field_entry(field, structure, index), true);
        }
        (void)fputs(has_brackets ? "]" : "", writer->out);
    }
}

static void write_entry(const struct entry_writer *writer, const struct schema *schema,
                        const uint8_t *structure, bool with_lists) {
    if (!schema->fields) {
        (void)fputs(((const struct setting *)(const void *)structure)->text, writer->out);
        return;
    }
    const char *separator = "";
    (void)fputc('{', writer->out);
    for (const struct field *field = schema->fields; field->key; field++) {
        if (!field_value(field, structure) || (field->kind == FIELD_LIST && !with_lists))
            continue;
        (void)fprintf(writer->out, "%s%s: ", separator, field->key);
        separator = ", ";
        write_value(writer, field, structure);
    }
    (void)fputc('}', writer->out);
}

/* An entry as text, with its secrets hidden, for the caller to free. NULL without memory. */
static char *format_entry(const struct field *field, const uint8_t *structure,
                          SHA256_CTX *secrets) {
    char *text = NULL;
    size_t length_bytes = 0;
    struct entry_writer writer = {open_memstream(&text, &length_bytes), secrets};
    if (!writer.out)
        return NULL;
    write_entry(&writer, field->schema, structure, !has_parts(field));
    if (fclose(writer.out) == 0)
        return text;
    free(text);
    return NULL;
}

/* An entry is named by its first setting, or by the first item of its first list: a name, an
 * address, a number or a path. */
static const char *name_of(const struct field *list, const uint8_t *structure) {
    if (list->kind == FIELD_SECTION)
        return "";
    for (const struct field *field = list->schema->fields; field->key; field++) {
        const void *value = field_value(field, structure);
        if (value && field->kind == FIELD_SCALAR)
            return value;
        if (value && field->kind == FIELD_LIST && field_count(field, structure) > 0)
            return ((const struct setting *)value)->text;
    }
    return "";
}

struct listed_entry {
    const uint8_t *structure;
    const char *name;
    unsigned repeat;                        /* how many earlier entries have the same name */
    const struct listed_entry *counterpart; /* in the other configuration, or NULL */
};

struct listing {
    size_t count;
    struct listed_entry *entries, **by_name;
};

static int compare_names(const void *a, const void *b) {
    const struct listed_entry *first = *(struct listed_entry *const *)a,
                              *second = *(struct listed_entry *const *)b;
    int order = strcmp(first->name, second->name);
    return order ? order : (first > second) - (first < second);
}

static void listing_free(struct listing *listing) {
    free(listing->entries);
    free((void *)listing->by_name);
}

/* `structure` may be NULL. The listing must be freed even if this fails. */
static bool list_entries(struct listing *listing, const struct field *field,
                         const uint8_t *structure) {
    size_t count = field_count(field, structure);
    *listing =
        (struct listing){count, calloc(count + 1, sizeof(struct listed_entry)),
                         (struct listed_entry **)calloc(count + 1, sizeof(struct listed_entry *))};
    if (!listing->entries || !listing->by_name)
        return false;
    for (size_t index = 0; index < count; index++) {
        struct listed_entry *entry = listing->by_name[index] = &listing->entries[index];
        entry->structure = field_entry(field, structure, index);
        entry->name = name_of(field, entry->structure);
    }
    qsort((void *)listing->by_name, count, sizeof(struct listed_entry *), compare_names);
    for (size_t index = 1; index < count; index++)
        if (strcmp(listing->by_name[index]->name, listing->by_name[index - 1]->name) == 0)
            listing->by_name[index]->repeat = listing->by_name[index - 1]->repeat + 1;
    return true;
}

static void pair_entries(const struct listing *old, const struct listing *new) {
    for (size_t old_index = 0, new_index = 0; old_index < old->count && new_index < new->count;) {
        struct listed_entry *before = old->by_name[old_index], *after = new->by_name[new_index];
        int order = strcmp(before->name, after->name);
        if (order == 0) {
            before->counterpart = after;
            after->counterpart = before;
        }
        old_index += order <= 0;
        new_index += order >= 0;
    }
}

/* As in "lun 2 of iqn.2026-12.com.example:store". `owner` is a target's name, or empty. */
static json_t *title_of(const struct field *field, const struct listed_entry *entry,
                        const char *owner) {
    char title[1024], escaped[sizeof title];
    if (field->kind == FIELD_SECTION)
        return json_string(field->key);
    (void)snprintf(title, sizeof title, "%.*s %s%s%s", (int)strlen(field->key) - 1, field->key,
                   entry->name, *owner ? " of " : "", owner);
    text_escape(escaped, sizeof escaped, title);
    return entry->repeat ? json_sprintf("%s (%u)", escaped, entry->repeat + 1)
                         : json_string(escaped);
}

static json_t *entry_text(const struct field *field, const struct listed_entry *entry) {
    char *text = entry ? format_entry(field, entry->structure, NULL) : NULL;
    json_t *out = text ? json_text(text) : NULL;
    free(text);
    return out;
}

/* One of the entries may be NULL. Returns NULL without memory. */
static json_t *describe_change(const struct field *field, const struct listed_entry *old,
                               const struct listed_entry *new, const char *owner) {
    json_t *texts[] = {title_of(field, new ? new : old, owner), entry_text(field, new ? old : NULL),
                       entry_text(field, new)};
    const char *title = json_string_value(texts[0]), *before = json_string_value(texts[1]),
               *after = json_string_value(texts[2]);
    json_t *line = NULL;
    if (title && !new)
        line = json_sprintf("- %s", title);
    else if (title && after && !old)
        line = json_sprintf("+ %s: %s", title, after);
    else if (title && after && before)
        line = strcmp(before, after) == 0
                   ? json_sprintf("~ %s: a secret changes", title)
                   : json_sprintf("~ %s: %s becomes %s", title, before, after);
    for (size_t index = 0; index < array_length(texts); index++)
        json_decref(texts[index]);
    return line;
}

struct difference {
    json_t *removals, *others;
};

static bool compare_parts(const struct difference *difference, const struct schema *schema,
                          const uint8_t *from, const uint8_t *to, const char *owner);

static bool compare_lists(const struct difference *difference, const struct field *field,
                          const uint8_t *from, const uint8_t *to, const char *owner);

/* A host's own list of LUNs or namespaces, if nothing else differs. It may have thousands. */
static const struct field *only_changed_map(const struct schema *schema, const uint8_t *from,
                                            const uint8_t *to) {
    const struct field *map = schema_find(schema, "luns");
    if (!map)
        map = schema_find(schema, "namespaces");
    if (!map || !field_value(map, from) || !field_value(map, to))
        return NULL;
    for (const struct field *field = schema->fields; field->key; field++)
        if (field != map && !same_field(field, from, to))
            return NULL;
    return map;
}

static bool compare_entries(const struct difference *difference, const struct field *field,
                            const struct listed_entry *old, const struct listed_entry *new,
                            const char *owner) {
    const uint8_t *from = old ? old->structure : NULL, *to = new ? new->structure : NULL;
    bool is_same = from && to && same_entry(field->schema, from, to, !has_parts(field));
    const struct field *map =
        is_same || has_parts(field) ? NULL : only_changed_map(field->schema, from, to);
    if (map && old && new) {
        char host[2 * NAME_BYTES_MAX + sizeof " in "];
        (void)snprintf(host, sizeof host, "%s in %s", new->name, owner);
        return compare_lists(difference, map, from, to, host);
    }
    if (!is_same && json_array_append_new(new ? difference->others : difference->removals,
                                          describe_change(field, old, new, owner)) != 0)
        return false;
    return !has_parts(field) ||
           compare_parts(difference, field->schema, from, to, (new ? new : old)->name);
}

static bool compare_lists(const struct difference *difference, const struct field *field,
                          const uint8_t *from, const uint8_t *to, const char *owner) {
    struct listing old = {0}, new = {0};
    bool succeeded = list_entries(&old, field, from) && list_entries(&new, field, to);
    if (succeeded)
        pair_entries(&old, &new);
    for (size_t index = 0; succeeded && index < old.count; index++)
        if (!old.entries[index].counterpart)
            succeeded = compare_entries(difference, field, &old.entries[index], NULL, owner);
    for (size_t index = 0; succeeded && index < new.count; index++)
        succeeded = compare_entries(difference, field, new.entries[index].counterpart,
                                    &new.entries[index], owner);
    listing_free(&old);
    listing_free(&new);
    return succeeded;
}

/* Either structure may be NULL. Only what differs is ever written out. */
static bool compare_parts(const struct difference *difference, const struct schema *schema,
                          const uint8_t *from, const uint8_t *to, const char *owner) {
    for (const struct field *field = schema->fields; field->key; field++)
        if (field->kind != FIELD_SCALAR && !same_field(field, from, to) &&
            !compare_lists(difference, field, from, to, owner))
            return false;
    return true;
}

static bool compare_memory(const struct difference *difference, const struct config *from,
                           const struct config *to) {
    if (from->memory_bytes == to->memory_bytes)
        return true;
    json_t *line =
        json_sprintf("~ memory: %s becomes %s",
                     from->memory_bytes ? size_text(from->memory_bytes).text : "the default",
                     to->memory_bytes ? size_text(to->memory_bytes).text : "the default");
    return json_array_append_new(difference->others, line) == 0;
}

static struct address_text metrics_text(const struct config *config) {
    return config->metrics.text ? address_text(&config->metrics_address)
                                : (struct address_text){""};
}

static bool compare_metrics(const struct difference *difference, const struct config *from,
                            const struct config *to) {
    struct address_text old = metrics_text(from), new = metrics_text(to);
    if (strcmp(old.text, new.text) == 0)
        return true;
    if (!*new.text)
        return json_array_append_new(difference->removals, json_string("- metrics")) == 0;
    json_t *line = *old.text ? json_sprintf("~ metrics: %s becomes %s", old.text, new.text)
                             : json_sprintf("+ metrics: %s", new.text);
    return json_array_append_new(difference->others, line) == 0;
}

static const char *flag_text(const struct field *field, const struct config *config) {
    return field_value(field, config) ? text_of(field, (const void *)config) : "false";
}

static bool compare_flags(const struct difference *difference, const struct config *from,
                          const struct config *to) {
    for (const struct field *field = config_schema.fields; field->key; field++) {
        if (!field->is_flag)
            continue;
        const char *old = flag_text(field, from), *new = flag_text(field, to);
        if (strcmp(old, new) != 0 &&
            json_array_append_new(difference->others,
                                  json_sprintf("~ %s: %s becomes %s", field->key, old, new)) != 0)
            return false;
    }
    return true;
}

json_t *config_difference(const struct config *from, const struct config *to) {
    struct difference difference = {json_array(), json_array()};
    if (!compare_memory(&difference, from, to) || !compare_metrics(&difference, from, to) ||
        !compare_flags(&difference, from, to) ||
        !compare_parts(&difference, &config_schema, (const void *)from, (const void *)to, "") ||
        json_array_extend(difference.removals, difference.others) != 0) {
        json_decref(difference.removals);
        difference.removals = NULL;
    }
    json_decref(difference.others);
    return difference.removals;
}

static bool digest_parts(SHA256_CTX *context, const struct schema *schema,
                         const uint8_t *structure) {
    bool succeeded = true;
    for (const struct field *field = schema->fields; succeeded && field->key; field++) {
        if (field->kind == FIELD_SCALAR)
            continue;
        struct listing listing;
        succeeded = list_entries(&listing, field, structure);
        SHA256_Update(context, &listing.count, sizeof listing.count);
        for (size_t index = 0; succeeded && index < listing.count; index++) {
            const uint8_t *entry = listing.by_name[index]->structure;
            char *out = format_entry(field, entry, context);
            succeeded = out && SHA256_Update(context, out, strlen(out) + 1) &&
                        (!has_parts(field) || digest_parts(context, field->schema, entry));
            free(out);
        }
        listing_free(&listing);
    }
    return succeeded;
}

/* NOLINTEND(misc-no-recursion) */

bool config_digest(const struct config *config, uint8_t digest[CONFIG_DIGEST_BYTES]) {
    SHA256_CTX context;
    SHA256_Init(&context);
    SHA256_Update(&context, &config->memory_bytes, sizeof config->memory_bytes);
    struct address_text metrics = metrics_text(config);
    SHA256_Update(&context, metrics.text, strlen(metrics.text));
    SHA256_Update(&context, &config->private_uses, sizeof config->private_uses);
    bool succeeded = digest_parts(&context, &config_schema, (const void *)config);
    SHA256_Final(digest, &context);
    return succeeded;
}
