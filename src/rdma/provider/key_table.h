/* The regions and memory windows of one queue pair, for the providers that check keys in software.
 */
#pragma once

#include "rdma/provider/provider.h"

enum { KEY_TABLE_KEYS_MAX = 4096 };

struct memory_key {
    struct region region; /* `remote_key` is the key's value, also for a memory window */
    struct memory_window memory_window;
    uint8_t *memory;
    size_t length_bytes;
    unsigned access;
    bool is_memory_window, is_valid;
    uint32_t bound_region_key;
    struct list_node free_node;
};

/* Entries are kept for reuse, so a steady load allocates nothing. */
struct key_table {
    struct memory_key **keys;
    uint32_t count;
    struct list free_keys;
};

void key_table_init(struct key_table *table);
void key_table_free(struct key_table *table);

/* The key's value is never 0, and takes 20 of its bits from `random_bits`. NULL with errno set. */
struct memory_key *key_add(struct key_table *table, uint32_t random_bits, void *memory,
                           size_t length_bytes, unsigned access);
void key_remove(struct key_table *table, struct memory_key *key);

struct memory_key *key_find(const struct key_table *table,
                            uint32_t value); /* a valid one, or NULL */

/* Where `length_bytes` (not 0) at `address` are, or NULL unless the key allows all of `access`. */
uint8_t *key_translate(const struct key_table *table, uint32_t value, uint64_t address,
                       uint32_t length_bytes, unsigned access);

static inline bool range_covers(const uint8_t *memory, size_t memory_bytes, uint64_t address,
                                uint64_t length_bytes) {
    uint64_t offset_bytes = address - (uintptr_t)memory; /* wraps to a large number if below */
    return offset_bytes <= memory_bytes && length_bytes <= memory_bytes - offset_bytes;
}
