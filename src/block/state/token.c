#include "block/state/token.h"

#include "base/random.h"

#include <openssl/crypto.h>
#include <stdlib.h>

enum { TOKEN_ID = 8, TOKEN_CREATOR = 16, TOKEN_SECRET = 256, SECRET_BYTES = 32 };

/* A dead token stays listed, so that a host learns why. The least recently used come first. */
struct token {
    uint8_t bytes[TOKEN_BYTES];
    struct token_ranges ranges;
    uint64_t start_bytes, end_bytes; /* around all its ranges */
    uint64_t idle_ns, expiry_ns;
    enum scsi_sense_code fate;
    struct list_node node;
};

static struct token *token_of(struct list_node *node) {
    return container_of(node, struct token, node);
}

static void update_bounds(struct block_disk *disk) {
    uint64_t start_bytes = UINT64_MAX, end_bytes = 0;
    list_each (node, &disk->tokens) {
        const struct token *token = token_of(node);
        if (token->fate)
            continue;
        start_bytes = min64(start_bytes, token->start_bytes);
        end_bytes = max64(end_bytes, token->end_bytes);
    }
    /* Every shard reads this cache line for every command. */
    if (atomic_load(&disk->tokens_start_bytes) != start_bytes)
        atomic_store(&disk->tokens_start_bytes, start_bytes);
    if (atomic_load(&disk->tokens_end_bytes) != end_bytes)
        atomic_store(&disk->tokens_end_bytes, end_bytes);
}

static void name_creator(const struct path *path, uint8_t *target) {
    const struct identity *identity = &path->disk->identity;
    target[0] = COPY_TARGET_BY_DESIGNATOR;
    put_be24(target + 29, path_block_bytes(path));
    for (size_t offset = 0; offset + 4 <= identity->designator_bytes;
         offset += 4U + identity->designators[offset + 3]) {
        const uint8_t *designator = identity->designators + offset;
        if (designator[1] == SCSI_DESIGNATOR_NAA && designator[3] <= DISK_NAA_BYTES_MAX)
            memcpy(target + 4, designator, 4U + designator[3]);
    }
}

static void mint(struct token *token, const struct path *path) {
    uint8_t *bytes = token->bytes;
    put_be32(bytes, TOKEN_TYPE_CHANGE_VULNERABLE);
    put_be16(bytes + 6, TOKEN_BYTES - 8);
    random_secret(bytes + TOKEN_ID, 8);
    name_creator(path, bytes + TOKEN_CREATOR);
    put_be64(bytes + 56, token->ranges.total_bytes);
    put_be32(bytes + 96, path_block_bytes(path));
    random_secret(bytes + TOKEN_SECRET, SECRET_BYTES);
    token->start_bytes = UINT64_MAX;
    for (size_t i = 0; i < token->ranges.count; i++) {
        const struct byte_range *range = &token->ranges.ranges[i];
        token->start_bytes = min64(token->start_bytes, range->offset_bytes);
        token->end_bytes = max64(token->end_bytes, range->offset_bytes + range->length_bytes);
    }
}

/* Drops a dead token if it can, and otherwise the least recently used. */
static void make_room(struct block_disk *disk) {
    struct token *victim = NULL;
    size_t count = 0;
    list_each (node, &disk->tokens) {
        if (!victim || (token_of(node)->fate && !victim->fate))
            victim = token_of(node);
        count++;
    }
    if (!victim || count < TOKENS_MAX)
        return;
    list_remove(&victim->node);
    free(victim);
}

bool token_create(const struct path *path, const struct token_ranges *ranges, uint64_t now_ns,
                  uint32_t idle_seconds, uint8_t *bytes) {
    struct block_disk *disk = path->disk;
    struct token *token = calloc(1, sizeof *token);
    if (!token)
        return false;
    token->ranges = *ranges;
    token->idle_ns = idle_seconds * SECOND_NS;
    token->expiry_ns = now_ns + token->idle_ns;
    mint(token, path);
    memcpy(bytes, token->bytes, TOKEN_BYTES);
    server_lock(disk->server);
    make_room(disk);
    list_append(&disk->tokens, &token->node);
    update_bounds(disk);
    server_unlock(disk->server);
    return true;
}

static struct token *find(const struct block_disk *disk, const uint8_t *bytes) {
    list_each (node, &disk->tokens)
        if (get_be64(token_of(node)->bytes + TOKEN_ID) == get_be64(bytes + TOKEN_ID))
            return token_of(node);
    return NULL;
}

static enum scsi_sense_code fate_of(struct token *token, uint64_t now_ns) {
    if (!token->fate && now_ns >= token->expiry_ns)
        token->fate = SENSE_TOKEN_EXPIRED;
    return token->fate;
}

enum scsi_sense_code token_use(struct block_disk *disk, const uint8_t *bytes, uint64_t now_ns,
                               struct token_ranges *ranges) {
    server_lock(disk->server);
    struct token *token = find(disk, bytes);
    enum scsi_sense_code fate = SENSE_TOKEN_UNKNOWN;
    if (token)
        fate = CRYPTO_memcmp(token->bytes, bytes, TOKEN_BYTES) != 0 ? SENSE_TOKEN_CORRUPT
                                                                    : fate_of(token, now_ns);
    if (token && !fate) {
        token->expiry_ns = now_ns + token->idle_ns;
        list_remove(&token->node);
        list_append(&disk->tokens, &token->node);
        if (ranges)
            *ranges = token->ranges;
    }
    server_unlock(disk->server);
    return fate;
}

void token_delete(struct block_disk *disk, const uint8_t *bytes) {
    server_lock(disk->server);
    struct token *token = find(disk, bytes);
    if (token)
        token->fate = SENSE_TOKEN_DELETED;
    update_bounds(disk);
    server_unlock(disk->server);
}

static bool covers(const struct token *token, uint64_t start_bytes, uint64_t end_bytes) {
    if (start_bytes >= token->end_bytes || end_bytes <= token->start_bytes)
        return false;
    for (size_t i = 0; i < token->ranges.count; i++) {
        const struct byte_range *range = &token->ranges.ranges[i];
        if (start_bytes < range->offset_bytes + range->length_bytes &&
            end_bytes > range->offset_bytes)
            return true;
    }
    return false;
}

void tokens_revoke(struct block_disk *disk, uint64_t offset_bytes, uint64_t length_bytes,
                   uint64_t now_ns) {
    server_lock(disk->server);
    list_each (node, &disk->tokens) {
        struct token *token = token_of(node);
        if (!fate_of(token, now_ns) && covers(token, offset_bytes, offset_bytes + length_bytes))
            token->fate = SENSE_TOKEN_REVOKED;
    }
    update_bounds(disk);
    server_unlock(disk->server);
}

void tokens_forget(struct block_disk *disk) {
    list_each (node, &disk->tokens)
        free(token_of(node));
    list_init(&disk->tokens);
    update_bounds(disk);
}
