/* A token stands for ranges of a disk as they were at one moment, so that a host can have them
 * copied later. No data is kept: the first write to any of those ranges revokes the token. Each
 * function takes the lock, unless it says otherwise. */
#pragma once

#include "block/state/disk_state.h"

enum {
    TOKEN_BYTES = 512,
    TOKEN_RANGES_MAX = 64,
    TOKENS_MAX = 128, /* of one disk */
};

/* The front end makes a token's bytes, which must hold a secret, and says which id they carry. */
struct token_value {
    uint64_t id;
    uint8_t bytes[TOKEN_BYTES];
};

struct token_ranges {
    size_t count;
    uint64_t total_bytes;
    struct byte_range ranges[TOKEN_RANGES_MAX];
};

/* Part of a token that a store is sharing with another range. Those blocks go straight to their
 * destination, so a write to them must wait. */
struct token_pin {
    struct byte_range range;
    struct list_node node;
};

/* Only from inside a barrier that holds writes: a write that began earlier could otherwise change
 * the ranges without revoking the token. False without memory. */
bool token_create(struct block_disk *disk, const struct token_value *value,
                  const struct token_ranges *ranges, uint64_t now_ns, uint32_t idle_seconds);

/* If the token is this disk's and is valid, restarts its idle time, fills in `ranges` unless that
 * is NULL, and returns BLOCK_OK. Otherwise it returns the reason. */
enum block_result token_use(struct block_disk *disk, const struct token_value *value,
                            uint64_t now_ns, struct token_ranges *ranges);
void token_delete(struct block_disk *disk, const struct token_value *value);

/* Like token_use. If it returns BLOCK_OK, the pin holds until token_unpin. */
enum block_result token_pin(struct block_disk *disk, const struct token_value *value,
                            uint64_t now_ns, struct token_pin *pin);
void token_unpin(struct block_disk *disk, struct token_pin *pin);

/* Takes no lock. False unless a write to this range may have a token to revoke. */
static inline bool tokens_may_cover(struct block_disk *disk, struct byte_range range) {
    return range.offset_bytes < atomic_load(&disk->tokens_end_bytes) &&
           range_end_bytes(range) > atomic_load(&disk->tokens_start_bytes);
}

/* For a write. False if a pin is in its way: it must then wait, and call this again. */
bool tokens_revoke(struct block_disk *disk, struct byte_range range, uint64_t now_ns);
void tokens_forget(struct block_disk *disk); /* the caller holds the lock */
