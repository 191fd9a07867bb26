/* The table of exports. */
#include "nfs/file_volume.h"

#include <stdio.h>
#include <stdlib.h>

const char *path_below(const char *directory, const char *path) {
    size_t length_bytes = strcmp(directory, "/") == 0 ? 0 : strlen(directory);
    if (strncmp(directory, path, length_bytes) != 0)
        return NULL;
    const char *rest = path + length_bytes;
    return *rest == '\0' || *rest == '/' ? rest + strspn(rest, "/") : NULL;
}

static int compare_id(const void *id, const void *entry) {
    uint64_t a = *(const uint64_t *)id, b = (*(struct export_entry *const *)entry)->share->id;
    return (a > b) - (a < b);
}

static int compare_entries(const void *a, const void *b) {
    return compare_id(&(*(struct export_entry *const *)a)->share->id, b);
}

const struct export_entry *export_find(struct file_layer *layer, uint64_t id) {
    const struct export_table *table = atomic_load(&layer->exports);
    struct export_entry **found =
        bsearch(&id, table->by_id, table->count, sizeof *table->by_id, compare_id);
    return found ? *found : NULL;
}

static void free_table(struct export_table *table) {
    for (size_t index = 0; index < table->count; index++) {
        struct export_description *description = &table->entries[index].description;
        free((void *)description->fsid);
        free((void *)description->listen);
        free((void *)description->clients);
    }
    free(table->by_id);
    free(table);
}

void export_tables_free(struct file_layer *layer) {
    for (struct export_table *table = atomic_load(&layer->exports), *next; table; table = next) {
        next = table->replaced;
        free_table(table);
    }
    for (struct list_node *node; (node = list_pop(&layer->shares));)
        share_free(container_of(node, struct share, node));
}

static struct share *share_for(struct file_layer *layer, const struct export_description *export) {
    char *name;
    uint64_t id;
    if (asprintf(&name, "%s=%s", export->fsid ? "fsid" : "path",
                 export->fsid ? export->fsid : export->path) < 0)
        return NULL;
    bool hashed = handle_key_hash(layer->key, name, strlen(name), &id);
    free(name);
    if (!hashed)
        return NULL;
    list_each (node, &layer->shares) {
        struct share *share = container_of(node, struct share, node);
        if (share->id == id && strcmp(share->path, export->path) == 0)
            return share;
    }
    struct share *share = share_create(layer, id, export->path);
    if (share)
        list_append(&layer->shares, &share->node);
    return share;
}

static void *copy_of(const void *bytes, size_t length_bytes) {
    void *copy = malloc(length_bytes + 1);
    return copy && length_bytes ? memcpy(copy, bytes, length_bytes) : copy;
}

static bool fill_entry(struct file_layer *layer, struct export_entry *entry,
                       const struct export_description *export) {
    struct export_description *copy = &entry->description;
    entry->share = share_for(layer, export);
    if (!entry->share)
        return false;
    *copy = *export;
    copy->path = entry->share->path;
    copy->fsid = export->fsid ? strdup(export->fsid) : NULL;
    copy->listen = copy_of(export->listen, export->listen_count * sizeof *export->listen);
    copy->clients = copy_of(export->clients, export->client_count * sizeof *export->clients);
    return (copy->fsid || !export->fsid) && copy->listen && copy->clients;
}

static bool relate_entries(struct export_table *table, struct error *error) {
    for (size_t outer = 0; outer < table->count; outer++) {
        struct export_entry *entry = &table->entries[outer];
        const char *path = entry->description.path;
        for (size_t inner = 0; inner < table->count; inner++) {
            const struct share *other = table->entries[inner].share;
            const char *rest = path_below(path, other->path);
            if (inner == outer)
                continue;
            if (rest && !*rest)
                return fail(error, EINVAL,
                            "%s is exported twice: list all its clients in one export", path);
            if (other->id == entry->share->id)
                return fail(error, EINVAL, "%s and %s have the same fsid: give each its own", path,
                            other->path);
            entry->has_inner_exports |= rest != NULL;
        }
    }
    return true;
}

static struct export_table *build_table(struct file_layer *layer,
                                        const struct export_description *exports, size_t count) {
    struct export_table *table = calloc(1, sizeof *table + count * sizeof *table->entries);
    if (!table)
        return NULL;
    table->count = count;
    table->by_id = calloc(count + 1, sizeof *table->by_id);
    bool is_whole = table->by_id != NULL;
    for (size_t index = 0; is_whole && index < count; index++) {
        table->by_id[index] = &table->entries[index];
        is_whole = fill_entry(layer, &table->entries[index], &exports[index]);
    }
    if (!is_whole) {
        free_table(table);
        return NULL;
    }
    qsort(table->by_id, count, sizeof *table->by_id, compare_entries);
    return table;
}

bool file_layer_set_exports(struct file_layer *layer, const struct export_description *exports,
                            size_t count, struct error *error) {
    if (count > EXPORTS_MAX)
        return fail(error, E2BIG, "%zu exports are more than the limit of %d", count, EXPORTS_MAX);
    for (size_t index = 0; index < count; index++)
        if (exports[index].path[0] != '/' || strlen(exports[index].path) > EXPORT_PATH_BYTES_MAX)
            return fail(error, EINVAL,
                        "the export %.100s needs an absolute path of at most %d bytes",
                        exports[index].path, EXPORT_PATH_BYTES_MAX);
    struct export_table *table = build_table(layer, exports, count);
    if (!table)
        return fail(error, ENOMEM, "no memory for the exports");
    if (!relate_entries(table, error)) {
        free_table(table);
        return false;
    }
    for (size_t index = 0; index < count; index++)
        share_serve(table->entries[index].share);
    struct export_table *replaced = table->replaced = atomic_load(&layer->exports);
    atomic_store(&layer->exports, table);
    for (size_t index = 0; replaced && index < replaced->count; index++) {
        struct share *share = replaced->entries[index].share;
        const struct export_entry *successor = export_find(layer, share->id);
        if (!successor || successor->share != share)
            share_retire(share);
    }
    return true;
}

const struct export_description *file_layer_export(struct file_layer *layer, size_t index) {
    const struct export_table *table = atomic_load(&layer->exports);
    return index < table->count ? &table->entries[index].description : NULL;
}

bool file_layer_export_is_online(struct file_layer *layer, size_t index) {
    const struct export_table *table = atomic_load(&layer->exports);
    return index < table->count && atomic_load(&table->entries[index].share->is_online);
}
