/* Makes a configured disk's store and logical unit, and keeps their files in the state directory.
 */
#pragma once

#include "server/medium.h"
#include "server/runtime.h"

/* A failure is logged: only what needs those directories fails, when it does. */
void prepare_disk_state(const struct runtime *runtime);

struct block_disk *create_unit(const struct runtime *runtime, const struct config_disk *config,
                               const struct disk_identity *identity, struct error *error);

/* Notes that a disk's file has existed, and so must not be made again. Blocks. */
bool record_creation(const struct state *state, const char *path, struct error *error);

/* Fails with EMEDIUMTYPE if the store is not what `known` describes, unless it `accepts` any.
 * Blocks. Any thread may call it. */
struct store *open_store(const struct runtime *runtime, const struct config_disk *config,
                         const struct medium_record *known, bool accepts, struct error *error);
