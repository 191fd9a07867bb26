/* Tokens stand for ranges of a disk as they were at one moment. No data is kept: the first write to
 * any of those ranges revokes the token. Each function takes the lock, unless it says otherwise. */
#pragma once

#include "block/io/copy.h"

struct token_ranges {
    size_t count;
    uint64_t total_bytes;
    struct byte_range ranges[TOKEN_RANGES_MAX];
};

/* From inside a barrier that holds writes. Fills in `bytes`; false without memory. */
bool token_create(const struct path *path, const struct token_ranges *ranges, uint64_t now_ns,
                  uint32_t idle_seconds, uint8_t *bytes);

/* SENSE_NONE, and a new lease of life, if the token is this disk's and alive. Otherwise why not.
 * `ranges` may be NULL. */
enum scsi_sense_code token_use(struct block_disk *disk, const uint8_t *bytes, uint64_t now_ns,
                               struct token_ranges *ranges);
void token_delete(struct block_disk *disk, const uint8_t *bytes);

/* Without the lock: false unless a write there may have a token to revoke. */
static inline bool tokens_may_cover(struct block_disk *disk, uint64_t offset_bytes,
                                    uint64_t length_bytes) {
    return offset_bytes < atomic_load(&disk->tokens_end_bytes) &&
           offset_bytes + length_bytes > atomic_load(&disk->tokens_start_bytes);
}

void tokens_revoke(struct block_disk *disk, uint64_t offset_bytes, uint64_t length_bytes,
                   uint64_t now_ns);
void tokens_forget(struct block_disk *disk); /* needs the lock */
