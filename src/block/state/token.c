#include "block/state/token.h"

#include <openssl/crypto.h>
#include <stdlib.h>

/* A token that is no longer valid stays listed, so that a host learns why. The least recently used
 * come first in a disk's list. */
struct token {
    struct token_value value;
    struct token_ranges ranges;
    uint64_t start_bytes, end_bytes; /* around all its ranges */
    uint64_t idle_ns, expiry_ns;
    enum block_result refusal; /* BLOCK_OK while it is valid */
    struct list_node node;
};

static struct token *token_of(struct list_node *node) {
    return container_of(node, struct token, node);
}

static struct byte_range pinned_range(struct list_node *node) {
    return container_of(node, struct token_pin, node)->range;
}

static void update_bounds(struct block_disk *disk) {
    uint64_t start_bytes = UINT64_MAX, end_bytes = 0;
    list_each (node, &disk->tokens) {
        const struct token *token = token_of(node);
        if (token->refusal)
            continue;
        start_bytes = min64(start_bytes, token->start_bytes);
        end_bytes = max64(end_bytes, token->end_bytes);
    }
    list_each (node, &disk->token_pins) {
        start_bytes = min64(start_bytes, pinned_range(node).offset_bytes);
        end_bytes = max64(end_bytes, range_end_bytes(pinned_range(node)));
    }
    /* Every shard reads this cache line for every command, so it is written only on a change. */
    if (atomic_load(&disk->tokens_start_bytes) != start_bytes)
        atomic_store(&disk->tokens_start_bytes, start_bytes);
    if (atomic_load(&disk->tokens_end_bytes) != end_bytes)
        atomic_store(&disk->tokens_end_bytes, end_bytes);
}

/* Drops a token that is no longer valid if it can, and otherwise the least recently used. */
static void make_room(struct block_disk *disk) {
    struct token *victim = NULL;
    size_t count = 0;
    list_each (node, &disk->tokens) {
        if (!victim || (token_of(node)->refusal && !victim->refusal))
            victim = token_of(node);
        count++;
    }
    if (!victim || count < TOKENS_MAX)
        return;
    list_remove(&victim->node);
    free(victim);
}

bool token_create(struct block_disk *disk, const struct token_value *value,
                  const struct token_ranges *ranges, uint64_t now_ns, uint32_t idle_seconds) {
    struct token *token = malloc(sizeof *token);
    if (!token)
        return false;
    *token = (struct token){.value = *value,
                            .ranges = *ranges,
                            .start_bytes = UINT64_MAX,
                            .idle_ns = idle_seconds * SECOND_NS,
                            .expiry_ns = now_ns + idle_seconds * SECOND_NS};
    for (size_t i = 0; i < ranges->count; i++) {
        token->start_bytes = min64(token->start_bytes, ranges->ranges[i].offset_bytes);
        token->end_bytes = max64(token->end_bytes, range_end_bytes(ranges->ranges[i]));
    }
    server_lock(disk->server);
    make_room(disk);
    list_append(&disk->tokens, &token->node);
    update_bounds(disk);
    server_unlock(disk->server);
    return true;
}

static struct token *find(const struct block_disk *disk, const struct token_value *value) {
    list_each (node, &disk->tokens)
        if (token_of(node)->value.id == value->id)
            return token_of(node);
    return NULL;
}

static enum block_result check_expiry(struct token *token, uint64_t now_ns) {
    if (!token->refusal && now_ns >= token->expiry_ns)
        token->refusal = BLOCK_TOKEN_EXPIRED;
    return token->refusal;
}

static enum block_result use(struct block_disk *disk, const struct token_value *value,
                             uint64_t now_ns, struct token_ranges *ranges) {
    struct token *token = find(disk, value);
    if (!token)
        return BLOCK_TOKEN_UNKNOWN;
    if (CRYPTO_memcmp(token->value.bytes, value->bytes, TOKEN_BYTES) != 0)
        return BLOCK_TOKEN_CORRUPT;
    if (check_expiry(token, now_ns))
        return token->refusal;
    token->expiry_ns = now_ns + token->idle_ns;
    list_remove(&token->node);
    list_append(&disk->tokens, &token->node);
    if (ranges)
        *ranges = token->ranges;
    return BLOCK_OK;
}

enum block_result token_use(struct block_disk *disk, const struct token_value *value,
                            uint64_t now_ns, struct token_ranges *ranges) {
    server_lock(disk->server);
    enum block_result result = use(disk, value, now_ns, ranges);
    server_unlock(disk->server);
    return result;
}

void token_delete(struct block_disk *disk, const struct token_value *value) {
    server_lock(disk->server);
    struct token *token = find(disk, value);
    if (token)
        token->refusal = BLOCK_TOKEN_DELETED;
    update_bounds(disk);
    server_unlock(disk->server);
}

enum block_result token_pin(struct block_disk *disk, const struct token_value *value,
                            uint64_t now_ns, struct token_pin *pin) {
    server_lock(disk->server);
    enum block_result result = use(disk, value, now_ns, NULL);
    if (result == BLOCK_OK) /* the disk's bounds cover it already */
        list_append(&disk->token_pins, &pin->node);
    server_unlock(disk->server);
    return result;
}

void token_unpin(struct block_disk *disk, struct token_pin *pin) {
    server_lock(disk->server);
    list_remove(&pin->node);
    update_bounds(disk);
    server_unlock(disk->server);
}

static bool overlaps(const struct token *token, struct byte_range range) {
    if (range.offset_bytes >= token->end_bytes || range_end_bytes(range) <= token->start_bytes)
        return false;
    for (size_t i = 0; i < token->ranges.count; i++)
        if (ranges_overlap(token->ranges.ranges[i], range))
            return true;
    return false;
}

bool tokens_revoke(struct block_disk *disk, struct byte_range range, uint64_t now_ns) {
    server_lock(disk->server);
    list_each (node, &disk->tokens) {
        struct token *token = token_of(node);
        if (!check_expiry(token, now_ns) && overlaps(token, range))
            token->refusal = BLOCK_TOKEN_REVOKED;
    }
    bool is_pinned = false;
    list_each (node, &disk->token_pins)
        is_pinned |= ranges_overlap(pinned_range(node), range);
    update_bounds(disk);
    server_unlock(disk->server);
    return !is_pinned;
}

void tokens_forget(struct block_disk *disk) {
    list_each (node, &disk->tokens)
        free(token_of(node));
    list_init(&disk->tokens);
    update_bounds(disk);
}
