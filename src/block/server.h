/* What all disks and sessions have in common. One block server serves any number of targets. */
#pragma once

#include "base/event/shard.h"

struct block_server;
struct workers;

/* `shards[i]->index` is i. The array is copied, and the shards may run on one loop. `workers` saves
 * reservations. It may be NULL if no disk is shared or has a `reservation_path`. */
struct block_server *block_server_create(struct shard *const *shards, unsigned shard_count,
                                         struct workers *workers, struct error *error);

/* Once every session has closed and every disk is destroyed. */
void block_server_destroy(struct block_server *server);

unsigned block_server_shard_count(const struct block_server *server);

/* The digest of the id under which this server joins clusters: see store/cluster.h. Set it before
 * any session opens. It is 0 otherwise. */
void block_server_set_gateway_digest(struct block_server *server, uint32_t id_digest);
uint32_t block_server_gateway_digest(const struct block_server *server);

/* From any thread. While changes are refused, a host that would change a disk's reservations,
 * settings or port groups is told that the disk is busy. Once those that had begun have ended too,
 * no host can gain a reservation. */
void block_server_refuse_changes(struct block_server *server, bool refuses);
bool block_server_has_changes(const struct block_server *server);
