/* A disk's life, as the server sees it. */
#include "block/state/draft.h"
#include "block/state/token.h"

#include <errno.h>
#include <stdlib.h>

enum { BLOCK_BYTES_MIN = 512 };

static void init_io_channels(struct block_disk *disk) {
    for (unsigned i = 0; i < disk->server->shard_count; i++) {
        struct io_channel *io_channel = &disk->io_channels[i];
        *io_channel = (struct io_channel){.disk = disk, .shard = disk->server->shards[i].shard};
        list_init(&io_channel->accesses);
        list_init(&io_channel->held_tasks);
        list_init(&io_channel->paths);
    }
}

static uint8_t supported_transitions(const struct block_disk_options *options) {
    if (options->passthrough)
        return 0; /* the device reports its own */
    return (options->without_implicit_transitions ? 0 : TRANSITIONS_IMPLICIT) |
           (options->without_explicit_transitions ? 0 : TRANSITIONS_EXPLICIT);
}

static bool disk_init(struct block_disk *disk, struct block_server *server,
                      const struct block_disk_options *options) {
    const char *path = options->shared ? NULL : options->reservation_path;
    *disk = (struct block_disk){
        .server = server,
        .name = strdup(options->name ? options->name : ""),
        .reservation_path = path ? strdup(path) : NULL,
        .transitions = supported_transitions(options),
        .is_shared = options->shared,
        .medium.block_shift = (uint8_t)__builtin_ctz(max32(options->block_bytes, BLOCK_BYTES_MIN)),
        .block_bytes = options->block_bytes,
        .physical_block_bytes = options->physical_block_bytes,
        .read_only = options->read_only,
        .write_cache = options->write_cache,
        .cache_epoch = 1,
        .passthrough = options->passthrough,
    };
    list_init(&disk->itl_nexuses);
    list_init(&disk->tokens);
    list_init(&disk->barriers);
    list_init(&disk->late_writes);
    pthread_mutex_init(&disk->late_lock, NULL);
    init_io_channels(disk);
    work_queue_init(&disk->save_queue, server->workers, 1);
    work_queue_init(&disk->announce_queue, server->workers, 1);
    return disk->name && (!path || disk->reservation_path) &&
           identity_init(&disk->identity, options) &&
           port_groups_init(disk, options->port_groups, options->port_group_count);
}

struct block_disk *block_disk_create(struct block_server *server,
                                     const struct block_disk_options *options,
                                     struct error *error) {
    struct block_disk *disk = aligned_alloc(
        CACHE_LINE_BYTES, sizeof *disk + server->shard_count * sizeof disk->io_channels[0]);
    if (disk && disk_init(disk, server, options))
        return disk;
    block_disk_destroy(disk);
    fail(error, ENOMEM, "no memory for another disk");
    return NULL;
}

void block_disk_destroy(struct block_disk *disk) {
    if (!disk)
        return;
    server_lock(disk->server);
    list_each (node, &disk->itl_nexuses)
        itl_destroy(container_of(node, struct itl_nexus, disk_node), NULL);
    tokens_forget(disk);
    server_unlock(disk->server);
    for (unsigned i = 0; i < disk->server->shard_count; i++)
        free(disk->io_channels[i].counts);
    pthread_mutex_destroy(&disk->late_lock);
    free(disk->reservations);
    free(disk->identity.designators);
    port_groups_free(disk);
    free(disk->reservation_path);
    free(disk->name);
    free(disk);
}

static bool describe_medium(const struct block_disk *disk, const struct store *store,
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
    if (!physical_bytes && store->has_physical_blocks)
        physical_bytes = store->physical_block_bytes;
    *medium = (struct medium){
        .memory = store->memory,
        .file_digest = store->file_digest,
        .block_count = store->size_bytes / block_bytes,
        .physical_block_bytes = max32(physical_bytes, block_bytes),
        .layout = store->layout,
        .block_shift = (uint8_t)__builtin_ctz(block_bytes),
        .read_only = store->read_only,
        .is_thin = store->is_thin,
        .is_rotational = store->is_rotational,
        .cannot_compare = store->uncomparable_bytes && block_bytes >= store->uncomparable_bytes,
        .has_write_cache = store->has_write_cache,
    };
    uint32_t least_bytes = max32(store->physical_block_bytes, medium->physical_block_bytes);
    medium->layout.chunk_bytes = max32(store->layout.chunk_bytes, least_bytes);
    medium->layout.discard_unit_bytes = max32(store->layout.discard_unit_bytes, least_bytes);
    return true;
}

static bool read_reservations(struct block_disk *disk, struct error *error) {
    server_lock(disk->server);
    bool are_known = disk->reservations != NULL;
    server_unlock(disk->server);
    struct reservations *loaded =
        are_known ? NULL : reservations_load(disk->reservation_path, error);
    if (!loaded)
        return are_known;
    server_lock(disk->server);
    if (disk->reservations) /* an administrator cleared them meanwhile */
        free(loaded);
    else
        disk->reservations = loaded;
    server_unlock(disk->server);
    return true;
}

static bool read_state(struct block_disk *disk, const struct store *store, struct error *error) {
    if (disk->is_shared != (store->cluster != NULL))
        return fail(error, EINVAL, "a disk cannot change between a shared store and a local one");
    if (!disk->is_shared)
        return read_reservations(disk, error);
    return identity_bind(&disk->identity, store->cluster->store_id, error) &&
           cluster_join(disk, store->cluster, error);
}

bool block_disk_attach(struct block_disk *disk, struct store *store, struct error *error) {
    struct medium medium = {0};
    if (!describe_medium(disk, store, &medium, error) || !read_state(disk, store, error))
        return false;

    server_lock(disk->server);
    if (medium.block_count != disk->medium.block_count)
        disk_raise(disk, EVENT_CAPACITY_CHANGED, NULL);
    disk_raise(disk, EVENT_BECAME_READY, NULL);
    medium.serial = disk->medium.serial + 1;
    disk->medium = medium;
    disk->store = store;
    disk->is_detaching = false;
    if (disk->owes_release)
        cluster_update_release(disk, NULL);
    server_unlock(disk->server);
    return true;
}

const char *block_disk_name(const struct block_disk *disk) {
    return disk->name;
}

void block_disk_grow(struct block_disk *disk, uint64_t size_bytes) {
    server_lock(disk->server);
    uint64_t block_count = size_bytes >> disk->medium.block_shift;
    if (disk->store && block_count > disk->medium.block_count) {
        disk->medium.block_count = block_count;
        disk_raise(disk, EVENT_CAPACITY_CHANGED, NULL);
    }
    server_unlock(disk->server);
}

/* A flush happens inside the barrier, where no detachment can take the store away. */
struct disk_flush {
    struct barrier barrier;
    struct store_request request;
    bool detaches;
    struct cluster *cluster; /* to leave afterwards */
    struct job leaving;
    int code;
    block_disk_done *done;
    void *context;
};

static void flushed(struct store_request *request, int code) {
    struct disk_flush *flush = container_of(request, struct disk_flush, request);
    flush->code = code;
    barrier_leave(&flush->barrier);
}

static void start_flush(struct barrier *barrier) {
    struct disk_flush *flush = container_of(barrier, struct disk_flush, barrier);
    struct block_disk *disk = barrier->disk;
    server_lock(disk->server);
    struct store *store = disk->store;
    if (flush->detaches) {
        flush->cluster = store ? store->cluster : NULL;
        disk->store = NULL;
        tokens_forget(disk);
        disk_changed(disk);
    }
    server_unlock(disk->server);
    if (!store || !store->has_write_cache || store->read_only) {
        barrier_leave(barrier);
        return;
    }
    struct store_queue *queue = store->operations->queue(store, barrier->shard);
    flush->request = (struct store_request){.action = STORE_FLUSH, .done = flushed};
    queue->submit(queue, &flush->request);
}

static void report_flush(struct job *leaving) {
    struct disk_flush *flush = container_of(leaving, struct disk_flush, leaving);
    flush->done(flush->context, flush->code);
    free(flush);
}

static void stop_listening(struct job *leaving) {
    struct cluster *cluster = container_of(leaving, struct disk_flush, leaving)->cluster;
    cluster->operations->listen(cluster, NULL, NULL);
}

/* The listener may be waiting for the barrier, and the lane for this gateway's announcements. */
static void finish_flush(struct barrier *barrier) {
    struct disk_flush *flush = container_of(barrier, struct disk_flush, barrier);
    flush->leaving = (struct job){.run = stop_listening, .done = report_flush};
    if (flush->cluster)
        job_submit(&barrier->disk->announce_queue, barrier->shard->loop, &flush->leaving);
    else
        report_flush(&flush->leaving);
}

static bool queue_flush(struct block_disk *disk, struct shard *shard, bool detaches,
                        block_disk_done *done, void *context) {
    struct disk_flush *flush = malloc(sizeof *flush);
    if (!flush)
        return false;
    *flush = (struct disk_flush){
        .barrier = {.disk = disk,
                    .shard = shard,
                    .hold = detaches ? HOLD_EVERYTHING : HOLD_NOTHING,
                    .entered = start_flush,
                    .left = finish_flush},
        .detaches = detaches,
        .done = done,
        .context = context,
    };
    server_lock(disk->server);
    disk->is_detaching |= detaches;
    barrier_enter_with_lock(&flush->barrier);
    server_unlock(disk->server);
    return true;
}

bool block_disk_flush(struct block_disk *disk, struct shard *shard, block_disk_done *done,
                      void *context) {
    return queue_flush(disk, shard, false, done, context);
}

bool block_disk_detach(struct block_disk *disk, struct shard *shard, block_disk_done *done,
                       void *context) {
    return queue_flush(disk, shard, true, done, context);
}
