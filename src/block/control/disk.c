/* Creating a disk, bringing it online, and destroying it. */
#include "block/control/cluster.h"
#include "block/control/nexus_end.h"
#include "block/control/ownership.h"
#include "block/state/medium.h"
#include "block/state/reservation_file.h"
#include "block/state/token.h"
#include "block/task/range_lock.h"
#include "block/task/throttle.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static void init_io_channels(struct block_disk *disk) {
    for (unsigned i = 0; i < disk->server->shard_count; i++) {
        struct io_channel *channel = &disk->io_channels[i];
        *channel = (struct io_channel){.disk = disk, .shard = disk->server->shards[i].shard};
        list_init(&channel->accesses);
        list_init(&channel->held_tasks);
        list_init(&channel->paths);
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
        .keeps_every_reservation = options->keeps_every_reservation,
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
    list_init(&disk->token_pins);
    list_init(&disk->barriers);
    list_init(&disk->snapshots);
    list_init(&disk->late_writes);
    list_init(&disk->ownership.paths);
    pthread_mutex_init(&disk->late_lock, NULL);
    init_io_channels(disk);
    range_locks_init(disk);
    throttle_init(disk, options->limits);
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
    range_locks_destroy(disk);
    pthread_mutex_destroy(&disk->throttle.lock);
    pthread_mutex_destroy(&disk->late_lock);
    free(disk->reservations);
    free(disk->identity.designators);
    port_groups_free(disk);
    free(disk->reservation_path);
    free(disk->name);
    free(disk);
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
    if (!medium_describe(disk, store, &medium, error) || !read_state(disk, store, error))
        return false;

    server_lock(disk->server);
    if (medium.block_count != disk->medium.block_count)
        disk_raise(disk, EVENT_CAPACITY_CHANGED);
    if (disk->medium.serial && medium.has_write_cache != disk->medium.has_write_cache) {
        disk->cache_epoch++;
        disk_raise(disk, EVENT_SETTINGS_CHANGED);
    }
    disk_raise(disk, EVENT_BECAME_READY);
    medium.serial = disk->medium.serial + 1;
    disk->medium = medium;
    disk->store = store;
    disk->is_detaching = false;
    ownership_reset(disk);
    if (disk->owes_release)
        cluster_update_release(disk, NULL);
    server_unlock(disk->server);
    return true;
}

const char *block_disk_name(const struct block_disk *disk) {
    return disk->name;
}

bool block_disk_set_port_group(struct block_disk *disk, const struct port_group_options *settings) {
    bool has_changed;
    server_lock(disk->server);
    bool is_set = port_group_configure(disk, settings, &has_changed);
    if (has_changed) {
        /* Hosts get the event when a transition ends, and not when it begins. */
        if (settings->state != PORT_TRANSITIONING)
            disk_raise(disk, EVENT_PORT_STATE_CHANGED);
        disk_changed(disk);
        cluster_update_group(disk, &(struct group_state){settings->id, settings->state,
                                                         settings->preferred, CAUSE_IMPLICIT});
    }
    server_unlock(disk->server);
    return is_set;
}
