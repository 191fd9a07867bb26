/* Creates the block disk and opens the store for a configured disk, and keeps their files in the
 * state directory. */
#pragma once

#include "server/disks/medium.h"
#include "server/runtime/runtime.h"

/* A failure is only logged. Whatever needs those directories will fail when it uses them. */
void disks_make_state_directories(const struct runtime *runtime);

struct block_disk *disk_create_block(const struct runtime *runtime,
                                     const struct config_disk *config,
                                     const struct derived_identity *identity, struct error *error);

/* Notes that a disk's file has existed, and so must not be made again. Blocks. */
bool disk_record_creation(const struct state *state, const char *path, struct error *error);

bool disk_forget_creation(const struct state *state, const char *path, struct error *error);

/* Whether the file of a disk with `create` is missing, and would not be made. Blocks. */
enum file_loss {
    NO_LOSS,
    LOSS_OF_PATH,       /* its path has had a file, but no host has had a disk of this identity */
    LOSS_OF_KNOWN_DISK, /* hosts have had this disk */
};

enum file_loss disk_find_loss(const struct state *state, const char *path,
                              const struct derived_identity *identity);

/* Fails with EMEDIUMTYPE if the store is not what `known` describes, unless it `accepts` any.
 * Blocks. Any thread may call it. */
struct store *disk_open_store(const struct runtime *runtime, const struct config_disk *config,
                              const struct medium_record *known, bool accepts, struct error *error);

/* Resolves a disk's path, but follows no symbolic link that an NFS client could have written. */
bool disk_resolve_path(const struct config_disk *config, char location[PATH_MAX],
                       struct error *error);

/* Removes what the state directory holds for an identity that will never be used again. */
void disk_forget_identity(const struct state *state, const struct derived_identity *identity);
