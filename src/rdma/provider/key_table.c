#include "rdma/provider/key_table.h"

#include <errno.h>
#include <stdlib.h>

/* The index lies above the low byte, which changes when a memory window is bound. */
enum { INDEX_SHIFT = 8, INDEX_MASK = (KEY_TABLE_KEYS_MAX - 1) << INDEX_SHIFT };

static uint32_t index_of(uint32_t value) {
    return (value & INDEX_MASK) >> INDEX_SHIFT;
}

void key_table_init(struct key_table *table) {
    *table = (struct key_table){0};
    list_init(&table->free_keys);
}

void key_table_free(struct key_table *table) {
    for (uint32_t i = 0; i < table->count; i++)
        free(table->keys[i]);
    free((void *)table->keys);
}

static struct memory_key *grow(struct key_table *table) {
    if (table->count == KEY_TABLE_KEYS_MAX) {
        errno = ENOMEM;
        return NULL;
    }
    struct memory_key **keys =
        reallocarray(table->keys, (size_t)table->count + 1, sizeof(struct memory_key *));
    if (!keys)
        return NULL;
    table->keys = keys;
    struct memory_key *key = calloc(1, sizeof *key);
    if (key) {
        key->region.remote_key = table->count << INDEX_SHIFT;
        keys[table->count++] = key;
    }
    return key;
}

struct memory_key *key_add(struct key_table *table, uint32_t random_bits, void *memory,
                           size_t length_bytes, unsigned access) {
    struct list_node *node = list_pop(&table->free_keys);
    struct memory_key *key = node ? container_of(node, struct memory_key, free_node) : grow(table);
    if (!key)
        return NULL;
    uint32_t last = key->region.remote_key;
    uint32_t value = (last & INDEX_MASK) | (random_bits & ~(uint32_t)INDEX_MASK);
    while (value == last || value >> INDEX_SHIFT == 0)
        value += (uint32_t)KEY_TABLE_KEYS_MAX << INDEX_SHIFT;
    *key = (struct memory_key){
        .region = {value, value},
        .memory_window = {value},
        .memory = memory,
        .length_bytes = length_bytes,
        .access = access,
        .is_valid = true,
    };
    return key;
}

void key_remove(struct key_table *table, struct memory_key *key) {
    key->is_valid = false;
    list_append(&table->free_keys, &key->free_node);
}

struct memory_key *key_find(const struct key_table *table, uint32_t value) {
    if (index_of(value) >= table->count)
        return NULL;
    struct memory_key *key = table->keys[index_of(value)];
    return key->is_valid && key->region.remote_key == value ? key : NULL;
}

uint8_t *key_translate(const struct key_table *table, uint32_t value, uint64_t address,
                       uint32_t length_bytes, unsigned access) {
    const struct memory_key *key = key_find(table, value);
    if (!key || (key->access & access) != access ||
        !range_covers(key->memory, key->length_bytes, address, length_bytes))
        return NULL;
    if (key->is_memory_window && !key_find(table, key->bound_region_key))
        return NULL;
    return key->memory + (address - (uintptr_t)key->memory);
}
