#include "block/state/medium.h"

#include "block/state/nexus.h"

#include <errno.h>

/* A device knows its own sectors. What lies under a file, only the administrator can say. */
static bool has_atomic_pages(const struct block_disk *disk, const struct store *store) {
    uint32_t physical_bytes =
        store->is_block_device ? store->physical_block_bytes : disk->physical_block_bytes;
    return store->memory || physical_bytes >= PAGE_BYTES;
}

bool medium_describe(const struct block_disk *disk, const struct store *store,
                     struct medium *medium, struct error *error) {
    uint32_t block_bytes =
        disk->block_bytes ? disk->block_bytes : max32(store->block_bytes, BLOCK_BYTES_MIN);
    if (block_bytes < store->block_bytes)
        return fail(error, EINVAL, "its store cannot serve blocks of less than %u bytes",
                    store->block_bytes);
    if (block_bytes > PAGE_BYTES)
        return fail(error, EINVAL, "its blocks of %u bytes are too large: the limit is %zu",
                    block_bytes, PAGE_BYTES);
    if (store->size_bytes < block_bytes && !disk->passthrough)
        return fail(error, EINVAL, "it is smaller than one block of %u bytes: make it larger",
                    block_bytes);
    uint32_t physical_bytes = disk->physical_block_bytes;
    if (!physical_bytes && store->is_block_device)
        physical_bytes = store->physical_block_bytes;
    *medium = (struct medium){
        .memory = store->memory,
        .file_digest = store->file_digest,
        .block_count = store->size_bytes / block_bytes,
        .physical_block_bytes = max32(physical_bytes, block_bytes),
        .layout = store->layout,
        .sharing = store->sharing,
        .block_shift = (uint8_t)__builtin_ctz(block_bytes),
        .read_only = store->read_only,
        .is_thin = store->is_thin,
        .is_sparse = store->is_sparse,
        .is_rotational = store->is_rotational,
        .cannot_compare = store->uncomparable_bytes && block_bytes >= store->uncomparable_bytes,
        .has_write_cache = store->has_write_cache,
        .syncs_durable_writes = store->syncs_durable_writes,
        .has_atomic_pages = has_atomic_pages(disk, store),
    };
    uint32_t least_bytes = max32(store->physical_block_bytes, medium->physical_block_bytes);
    medium->layout.chunk_bytes = max32(store->layout.chunk_bytes, least_bytes);
    medium->layout.discard_unit_bytes = max32(store->layout.discard_unit_bytes, least_bytes);
    return true;
}

void block_disk_grow(struct block_disk *disk, uint64_t size_bytes) {
    server_lock(disk->server);
    uint64_t block_count = size_bytes >> disk->medium.block_shift;
    if (disk->store && block_count > disk->medium.block_count) {
        disk->medium.block_count = block_count;
        disk_raise(disk, EVENT_CAPACITY_CHANGED);
    }
    server_unlock(disk->server);
}
