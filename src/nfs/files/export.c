/* Replaces the table of exports at a reconfiguration, while calls go on reading the old one. */
#include "nfs/files/export_access.h"
#include "nfs/files/export_path.h"
#include "nfs/files/volume.h"

#include <stdio.h>
#include <stdlib.h>

static void free_entry(struct export_entry *entry) {
    free((void *)entry->description.name);
    free((void *)entry->description.fsid);
    free((void *)entry->description.listen);
    free((void *)entry->description.clients);
    free(entry);
}

void exports_free(struct file_layer *layer) {
    for (struct list_node *node; (node = list_pop(&layer->trees));) {
        struct export_tree *tree = container_of(node, struct export_tree, node);
        for (struct export_entry *entry = tree->entries, *earlier; entry; entry = earlier) {
            earlier = entry->earlier;
            free_entry(entry);
        }
        export_tree_free(tree);
    }
}

static struct export_tree *tree_for(struct file_layer *layer,
                                    const struct export_description *export) {
    char *name;
    if (asprintf(&name, "%s=%s", export->fsid ? "fsid" : "path",
                 export->fsid ? export->fsid : export->path) < 0)
        return NULL;
    uint64_t id = handle_key_hash(&layer->key, name, strlen(name));
    free(name);
    list_each (node, &layer->trees) {
        struct export_tree *tree = container_of(node, struct export_tree, node);
        if (tree->id == id && strcmp(tree->path, export->path) == 0)
            return tree;
    }
    struct export_tree *tree = export_tree_create(layer, id, export->path);
    if (tree)
        list_append(&layer->trees, &tree->node);
    return tree;
}

static void *copy_of(const void *bytes, size_t length_bytes) {
    void *copy = malloc(length_bytes + 1);
    return copy && length_bytes ? memcpy(copy, bytes, length_bytes) : copy;
}

/* The copy holds the hosts' names too. */
static struct export_client *copy_clients(const struct export_description *export) {
    size_t size_bytes = export->client_count * sizeof *export->clients;
    for (size_t index = 0; index < export->client_count; index++)
        size_bytes += export->clients[index].host ? strlen(export->clients[index].host) + 1 : 0;
    struct export_client *clients = malloc(size_bytes + 1);
    if (!clients)
        return NULL;
    char *text = (char *)(clients + export->client_count);
    for (size_t index = 0; index < export->client_count; index++) {
        clients[index] = export->clients[index];
        const char *host = clients[index].host;
        if (host) {
            clients[index].host = text;
            text = stpcpy(text, host) + 1;
        }
    }
    return clients;
}

static bool same_hosts(const struct export_client *a, const struct export_client *b) {
    if (a->host || b->host)
        return a->host && b->host && strcmp(a->host, b->host) == 0;
    if (a->is_anyone || b->is_anyone)
        return a->is_anyone == b->is_anyone;
    return a->from.prefix_bits == b->from.prefix_bits &&
           address_same_host(&a->from.base, &b->from.base);
}

/* Both are of one tree, so their path and fsid are the same. */
static bool same_options(const struct export_description *a, const struct export_description *b) {
    bool is_same = strcmp(export_name(a), export_name(b)) == 0 && a->crossmnt == b->crossmnt &&
                   a->manage_gids == b->manage_gids && a->is_async == b->is_async &&
                   a->trusts_inode_numbers == b->trusts_inode_numbers &&
                   a->listen_count == b->listen_count && a->client_count == b->client_count;
    for (size_t index = 0; is_same && index < a->listen_count; index++)
        is_same = address_same_host(&a->listen[index], &b->listen[index]);
    for (size_t index = 0; is_same && index < a->client_count; index++)
        is_same = same_hosts(&a->clients[index], &b->clients[index]) &&
                  export_clients_have_same_options(&a->clients[index], &b->clients[index]);
    return is_same;
}

/* Finds or makes the tree's entry with these options. Returns NULL if memory ran out. */
static const struct export_entry *obtain_entry(struct export_tree *tree,
                                               const struct export_description *export,
                                               bool has_inner_exports, bool has_grafts) {
    struct export_entry *entry;
    for (entry = tree->entries; entry; entry = entry->earlier)
        if (entry->has_inner_exports == has_inner_exports && entry->has_grafts == has_grafts &&
            same_options(&entry->description, export))
            return entry;
    entry = malloc(sizeof *entry);
    if (!entry)
        return NULL;
    *entry = (struct export_entry){*export, tree, has_inner_exports, has_grafts, tree->entries};
    struct export_description *copy = &entry->description;
    copy->path = tree->path;
    copy->name = strdup(export_name(export));
    copy->fsid = export->fsid ? strdup(export->fsid) : NULL;
    copy->listen = copy_of(export->listen, export->listen_count * sizeof *export->listen);
    copy->clients = copy_clients(export);
    if (copy->name && (copy->fsid || !export->fsid) && copy->listen && copy->clients)
        return tree->entries = entry;
    free_entry(entry);
    return NULL;
}

static const struct export_entry *entry_for(struct file_layer *layer,
                                            const struct export_description *exports,
                                            char *const *locations, size_t count, size_t index,
                                            struct error *error) {
    const struct export_description *export = &exports[index];
    bool has_inner_exports = false, has_grafts = false;
    for (const struct export_description *other = exports; other < exports + count; other++) {
        const char *rest = other == export ? NULL : path_below(export->path, other->path);
        if (rest && !*rest) {
            fail(error, EINVAL, "%s is exported twice: list all its clients in one export",
                 export->path);
            return NULL;
        }
        has_grafts |= export_is_grafted(export, other);
        const char *location = locations[other - exports];
        has_inner_exports |= rest || (other != export && locations[index] && location &&
                                      path_below(locations[index], location));
    }
    struct export_tree *tree = tree_for(layer, export);
    const struct export_entry *entry =
        tree ? obtain_entry(tree, export, has_inner_exports, has_grafts) : NULL;
    if (!entry)
        fail(error, ENOMEM, "no memory for the exports");
    return entry;
}

static int compare_entries(const void *left, const void *right) {
    uint64_t a = (*(struct export_entry *const *)left)->tree->id,
             b = (*(struct export_entry *const *)right)->tree->id;
    return compare64(a, b);
}

/* The exports' real paths are compared too, because a symbolic link can put one export inside
 * another. */
static bool find_entries(struct file_layer *layer, const struct export_description *exports,
                         size_t count, const struct export_entry **entries, struct error *error) {
    char *locations[EXPORTS_MAX], location[PATH_MAX];
    bool is_found = true;
    for (size_t index = 0; index < count; index++) {
        struct export_tree *tree = tree_for(layer, &exports[index]);
        locations[index] = tree && export_tree_locate(tree, location) ? strdup(location) : NULL;
    }
    for (size_t index = 0; is_found && index < count; index++)
        is_found = (entries[index] = entry_for(layer, exports, locations, count, index, error));
    for (size_t index = 0; index < count; index++)
        free(locations[index]);
    return is_found;
}

static bool fill_table(struct file_layer *layer, struct export_table *table,
                       const struct export_description *exports, size_t count,
                       struct error *error) {
    const struct export_entry *entries[EXPORTS_MAX], *sorted[EXPORTS_MAX];
    if (!find_entries(layer, exports, count, entries, error))
        return false;
    memcpy((void *)sorted, (const void *)entries, count * sizeof *entries);
    qsort((void *)sorted, count, sizeof *sorted, compare_entries);
    for (size_t index = 1; index < count; index++)
        if (sorted[index - 1]->tree->id == sorted[index]->tree->id)
            return fail(error, EINVAL, "%s and %s have the same fsid: give each its own",
                        sorted[index - 1]->tree->path, sorted[index]->tree->path);
    for (size_t index = 0; index < count; index++) {
        table->entries[index] = entries[index];
        table->by_id[index] = sorted[index];
    }
    table->count = count;
    return true;
}

/* Directories are opened last, because how one is found depends on what else is exported. */
static void switch_tables(struct file_layer *layer, struct export_table *old,
                          struct export_table *new) {
    for (size_t index = 0; index < new->count; index++)
        new->entries[index]->tree->is_served = true;
    resolver_refresh(layer->resolver);
    layer->table_version++;
    for (size_t index = 0; index < old->count; index++) {
        struct export_tree *tree = old->entries[index]->tree;
        const struct export_entry *successor = export_find(layer, tree->id);
        if (!successor || successor->tree != tree)
            export_tree_retire(tree);
    }
    for (size_t index = 0; index < new->count; index++)
        export_tree_open(new->entries[index]->tree);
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
    struct export_table *old = &layer->tables[layer->table_version % 2],
                        *new = &layer->tables[(layer->table_version + 1) % 2];
    if (!fill_table(layer, new, exports, count, error))
        return false;
    switch_tables(layer, old, new);
    return true;
}
