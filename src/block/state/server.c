/* The block server, and the notice to its shards that a disk has changed. */
#include "block/state/disk_state.h"

#include <errno.h>
#include <stdlib.h>

struct block_server *block_server_create(struct shard *const *shards, unsigned shard_count,
                                         struct workers *workers, struct error *error) {
    struct block_server *server =
        calloc(1, sizeof *server + shard_count * sizeof server->shards[0]);
    if (!server) {
        fail(error, ENOMEM, "no memory for the block layer");
        return NULL;
    }
    pthread_mutex_init(&server->lock, NULL);
    list_init(&server->nexuses);
    server->workers = workers;
    server->shard_count = shard_count;
    for (unsigned i = 0; i < shard_count; i++) {
        server->shards[i].shard = shards[i];
        list_init(&server->shards[i].sessions);
    }
    return server;
}

void block_server_destroy(struct block_server *server) {
    if (server)
        pthread_mutex_destroy(&server->lock);
    free(server);
}

unsigned block_server_shard_count(const struct block_server *server) {
    return server->shard_count;
}

void block_server_refuse_changes(struct block_server *server, bool refuses) {
    server->refuses_changes = refuses;
}

bool block_server_has_changes(const struct block_server *server) {
    return server->change_count > 0;
}

void disk_changed(struct block_disk *disk) {
    struct block_server *server = disk->server;
    atomic_fetch_add(&disk->generation, 1);
    for (unsigned i = 0; i < server->shard_count; i++) {
        struct server_shard *shard = &server->shards[i];
        if (shard->watcher_count && !shard->is_notice_posted) {
            shard->is_notice_posted = true;
            loop_post(shard->shard->loop, &shard->notice);
        }
    }
}

void block_server_set_gateway_digest(struct block_server *server, uint32_t id_digest) {
    server->gateway_digest = id_digest;
}

uint32_t block_server_gateway_digest(const struct block_server *server) {
    return server->gateway_digest;
}
