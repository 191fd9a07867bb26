/* Reads the table of exports, from any thread and without a lock. export.c replaces it. */
#include "nfs/files/volume.h"

const struct export_entry *export_at(struct file_layer *layer, size_t index) {
    struct export_table *table = &layer->tables[layer->table_version % 2];
    return index < table->count ? table->entries[index] : NULL;
}

static const struct export_entry *search_table(struct export_table *table, uint64_t id) {
    for (size_t low = 0, high = table->count; low < high;) {
        size_t middle = (low + high) / 2;
        const struct export_entry *entry = table->by_id[middle];
        if (entry->tree->id == id)
            return entry;
        if (entry->tree->id < id)
            low = middle + 1;
        else
            high = middle;
    }
    return NULL;
}

const struct export_entry *export_find(struct file_layer *layer, uint64_t id) {
    for (;;) {
        uint64_t version = layer->table_version;
        const struct export_entry *entry = search_table(&layer->tables[version % 2], id);
        if (version == layer->table_version)
            return entry;
    }
}

const struct export_description *file_layer_export(struct file_layer *layer, size_t index) {
    const struct export_entry *entry = export_at(layer, index);
    return entry ? &entry->description : NULL;
}

enum export_state file_layer_export_state(struct file_layer *layer, size_t index) {
    const struct export_entry *entry = export_at(layer, index);
    enum export_state state = entry ? entry->tree->state : EXPORT_OFFLINE;
    return entry && state == EXPORT_READ_ONLY && entry->description.trusts_inode_numbers
               ? EXPORT_ONLINE
               : state;
}

int file_layer_export_path_code(struct file_layer *layer, size_t index) {
    const struct export_entry *entry = export_at(layer, index);
    return entry && entry->tree->state != EXPORT_OFFLINE ? entry->tree->path_code : 0;
}

bool file_layer_export_failure(struct file_layer *layer, size_t index, struct error *failure) {
    const struct export_entry *entry = export_at(layer, index);
    if (!entry)
        return false;
    pthread_mutex_lock(&entry->tree->location_lock);
    *failure = entry->tree->failure;
    pthread_mutex_unlock(&entry->tree->location_lock);
    return failure->code != 0;
}
