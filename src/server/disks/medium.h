/* A record of each disk's medium as hosts last saw it, so that a store which has shrunk or been
 * swapped is not served. It is kept in the state directory under the disk's identity. Every call
 * here blocks, and any thread may make it. */
#pragma once

#include "server/disks/identity.h"
#include "server/runtime/state.h"

#include <string.h>

/* Zero and "" stand for what is not known. */
struct medium_record {
    uint64_t size_bytes;
    uint32_t block_bytes;
    char device_id[STORE_DEVICE_ID_BYTES];
    /* Of the path at which `device_id` was found, or to which `create` applied. */
    uint64_t path_digest;
    /* A file that took its place while it was served: its inode and modification time. */
    int64_t replacement_inode, replacement_ns;
};

/* A disk without a record gets an empty one. A damaged one fails with EMEDIUMTYPE. */
bool medium_load(const struct state *state, const struct derived_identity *identity,
                 struct medium_record *record, struct error *error);

/* Logs a failure, and returns false. The disk is served all the same. */
bool medium_save(const struct state *state, const struct derived_identity *identity,
                 const struct medium_record *record);

void medium_forget(const struct state *state, const struct derived_identity *identity);

/* Records the file that is now at the disk's path as one that must not be served. */
void medium_note_replacement(const struct state *state, const struct derived_identity *identity,
                             const struct config_disk *config);
/* Fails with EMEDIUMTYPE while that file is still there, and has not been written since. */
bool medium_check_not_replaced(const struct medium_record *known, const struct config_disk *config,
                               struct error *error);

uint64_t medium_path_digest(const char *path);
struct medium_record medium_of(const struct config_disk *config, const struct store *store);

/* The least that the store must still hold. An administrator may lower it by setting `capacity`. */
uint64_t medium_least_bytes(const struct medium_record *known, const struct config_disk *config);

/* Fails with EMEDIUMTYPE, naming the difference. */
bool medium_check_unchanged(const struct medium_record *known, const struct medium_record *found,
                            const struct config_disk *config, struct error *error);

static inline bool medium_equals(const struct medium_record *a, const struct medium_record *b) {
    return a->size_bytes == b->size_bytes && a->block_bytes == b->block_bytes &&
           a->replacement_inode == b->replacement_inode && a->path_digest == b->path_digest &&
           strcmp(a->device_id, b->device_id) == 0;
}
